// Sets of axes, and the index variables that run over axes.
#pragma once

#include "ir/support/Index.h"
#include "ir/support/Tensor.h"

#include <llvm/ADT/ArrayRef.h>

namespace fusec {

inline const std::string batchAxis = "n";

/// An attribute holds a set of axes as one string: "hw", or "head,t," if a name is longer.
std::string joinAxes(llvm::ArrayRef<std::string> names);
std::vector<std::string> splitAxes(std::string_view axes);
bool hasAxis(std::string_view axes, const std::string &name);
std::string axesOf(const Shape &shape);

/// Where an axis goes if nothing else decides: n, then those with other names, then c, h and w. In
/// a volume, which has h, the depth d comes after c.
int usualPlace(const std::string &axis, bool inVolume = false);
/// [n, c], [n, c, w], [n, c, h, w] or [n, c, d, h, w]; also [n] alone.
Shape usualShape(llvm::ArrayRef<int64_t> sizes);
constexpr size_t mostUsualAxes = 5;
/// `wanted`, with a number if `taken` has that name.
std::string freshAxis(const std::string &wanted, const Shape &taken);
/// The axes of one sample: all but the batch.
Shape sampleOf(Shape shape);

/// The variables of a shape's axes, and their ranges.
std::vector<Expr> ownIndices(const Shape &shape);
Extents extentsOf(const Shape &shape, const Shape &more = {});
/// The row-major position of an element, and of the one that those variables stand for.
Expr rowMajorIndex(llvm::ArrayRef<Expr> subscripts, const Shape &shape);
Expr flatIndex(const Shape &shape);
/// The element at a row-major position.
std::vector<Expr> subscriptsAt(const Shape &shape, const Expr &position);
/// Makes the variables of a shape's axes stand for these values.
Bindings bindAxes(const Shape &shape, llvm::ArrayRef<Expr> values);

} // namespace fusec
