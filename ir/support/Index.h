// Integer arithmetic on indices: a normal form, ranges and simplification.
#pragma once

#include "ir/support/Expr.h"

#include <llvm/ADT/SmallVector.h>

namespace fusec {

/// Variable `name` runs over [0, extents[name]). Nothing is assumed of the others.
using Extents = std::map<std::string, int64_t>;

/// constant + sum of factor * atom, where an atom is a variable, a quotient, a remainder or a call.
struct LinearForm {
  struct Term {
    Expr atom;
    int64_t factor;
  };
  llvm::SmallVector<Term, 4> terms;
  int64_t constant = 0;
};

LinearForm linearForm(const Expr &index, const Extents &extents);

/// Doubles, so that an unknown bound can be huge without overflowing.
struct IndexRange {
  double low = -1e18, high = 1e18;
  [[nodiscard]] bool isKnown() const { return low > -1e17 && high < 1e17; }
};
IndexRange rangeOf(const Expr &index, const Extents &extents);

/// Normalises the integer parts of `e`, and drops the comparisons that the extents decide.
Expr simplify(const Expr &e, const Extents &extents);

/// index + offset, written as a difference if the offset is negative.
inline Expr offsetBy(const Expr &index, int64_t offset) {
  return offset < 0 ? index - -offset : index + offset;
}

inline int64_t ceilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t floorDiv(int64_t a, int64_t b) { return a >= 0 ? a / b : -ceilDiv(-a, b); }
inline int64_t roundUp(int64_t a, int64_t b) { return ceilDiv(a, b) * b; }

} // namespace fusec
