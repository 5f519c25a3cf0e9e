// What the passes of a step do with index formulas.
#pragma once

#include "ir/graph/Guards.h"
#include "passes/step/Builder.h"

namespace fusec::step {

/// Adds a formula whose loads name nodes. If it sums products, each factor that is more than a
/// load, such as one with padding, becomes a tensor first, so that the rest is a plain product.
Value addFormula(Builder &builder, const Shape &shape, Formula formula);

/// One place where a formula reads a tensor, with what its gradient there is.
struct Contribution {
  Expr load, term;
  Guards guards;
};

/// The gradient of the loaded tensor, whose shape is `target`: the sum of the term over all values
/// of the indices that lead to each of its elements. The indices are those of `outputs` and of
/// `reduction`.
Formula solveForLoad(const Shape &target, const Shape &outputs, const Shape &reduction,
                     Contribution contribution, bool isProduct);

/// What `g`, the gradient of the formula `y`, adds to the gradient of its input `x`: pairs of a
/// tensor and a term. The tensor is not `x` itself if that only pads another.
std::vector<std::pair<Value, Value>> formulaGradients(Value y, Value x, Value g);

} // namespace fusec::step
