// Small tools for the passes that read and rewrite stages.
#pragma once

#include "ir/graph/Axes.h"
#include "passes/fuse/Dataflow.h"

namespace fusec::planning {

/// `name`, lengthened until no tensor has it.
std::string freshName(std::string name, const Dataflow &dataflow);
Shape shapeOf(const std::string &tensor, const Dataflow &dataflow);

using fusec::extentsOf;
/// Of its output and reduction axes.
Extents extentsOf(const Stage &stage);
/// The condition that `indices` name an element of a tensor.
Expr withinShape(const std::vector<Expr> &indices, const Shape &shape);

template <typename List> void moveToEnd(List &list, int position) {
  std::rotate(list.begin() + position, list.begin() + position + 1, list.end());
}

bool uses(const Expr &e, const std::string &variable);
/// Whether `e` reads a tensor or the step's data.
bool readsData(const Expr &e);
/// Whether it reads the data of a sample, which has to exist.
bool readsSamples(const Expr &e);
/// The operands of a chain of `&&`.
std::vector<Expr> conjuncts(const Expr &condition);
/// The same condition, with each of those operands once.
Expr withoutRepeats(const Expr &condition);

/// Whether a stage is one load for the real samples, and zero for those beyond the batch.
bool masksSamples(const Stage &stage);

Stage copyOf(const std::string &tensor, const Shape &shape, std::string name, Role role,
             Origin origin);
/// Whether a stage only moves elements, and perhaps puts zeros among them, as padding does.
bool isGuardedCopy(const Stage &stage);
/// Of such a copy: its load, and the condition under which it is not zero.
std::pair<Expr, Expr> guardedLoad(const Stage &copy);
void redirectLoads(Stage &stage, llvm::function_ref<std::string(const std::string &)> rename);

} // namespace fusec::planning
