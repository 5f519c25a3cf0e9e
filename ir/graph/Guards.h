// Conditions on indices, and the proofs that a formula's subscripts stay inside their tensors.
#pragma once

#include "ir/graph/Formula.h"

#include <set>

namespace fusec {

/// Conditions that all hold, in the order in which they are tested.
using Guards = std::vector<Expr>;

/// Whether it depends on index variables alone, and on no data.
bool isOnIndices(const Expr &e);
std::set<std::string> variablesOf(const Expr &e);

Expr negation(const Expr &condition);
/// Appends the operands of a chain of &&.
void addGuards(Guards &guards, const Expr &condition);
/// `value` where all the guards hold, and else `otherwise`.
Expr guarded(llvm::ArrayRef<Expr> guards, const Expr &value, double otherwise = 0);

/// For a comparison of indices by < or <=, what is at least 0 exactly when it holds. Else null.
Expr slackOf(const Expr &comparison);
/// Whether the extents, with at most one of the guards, show such a comparison to hold.
bool followsDirectly(const Expr &claim, llvm::ArrayRef<Expr> guards, const Extents &extents);
/// The same, but it also tries all values of the variables, if they are not too many. If it finds
/// some that break the claim, `counterexample` receives them.
bool follows(const Expr &claim, llvm::ArrayRef<Expr> guards, const Extents &extents,
             Bindings *counterexample = nullptr);

/// Whether every load of a body, whose loads name nodes, is sure to stay inside its tensor.
bool staysInside(const Graph &graph, const Expr &body, const Extents &extents,
                 const Guards &guards = {});

} // namespace fusec
