// What each elementwise operator does to one element. Constants are folded through it as well.
#pragma once

#include "ir/graph/Graph.h"
#include "ir/support/Expr.h"

#include <llvm/ADT/ArrayRef.h>

namespace fusec {

/// An index or a condition as a Float; a condition is 1 or 0.
Expr asFloat(const Expr &e);

/// The operands may have any type. A comparison gives a Bool, and the others a Float.
Expr applyToElements(Op op, llvm::ArrayRef<Expr> operands);

/// The same on numbers.
double foldElementwise(Op op, llvm::ArrayRef<double> x);

} // namespace fusec
