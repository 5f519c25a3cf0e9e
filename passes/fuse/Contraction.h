// The roles of the axes in a sum of products of two loads. They follow from the subscripts alone,
// so a convolution, its gradients and a product of two activations are one case, at any rank.
#pragma once

#include "ir/support/Expr.h"
#include "ir/support/Tensor.h"

#include <array>

namespace fusec::planning {

/// Axes are numbered as a stage's are: the result's, and then the sum's.
struct Contraction {
  using Axes = llvm::SmallVector<int, 4>;

  /// A subscript `outer * outerStep + summed * summedStep + offset`, whose two axes occur in no
  /// other subscript of that factor.
  struct Window {
    int side, outer, summed;
    int64_t outerStep, summedStep;
  };

  Contraction(const std::array<Expr, 2> &factors, const Shape &outputs, const Shape &sums);

  /// Of an axis of the result: the factor that alone runs along it, or else `batchSide`.
  [[nodiscard]] int sideOf(int axis) const;
  static constexpr int batchSide = 2;

  /// The result's axes by side: the rows and the columns of the matrix product, and its batch.
  std::array<Axes, 3> sides;
  Axes summed;
  llvm::SmallVector<Window, 3> windows;
};

} // namespace fusec::planning
