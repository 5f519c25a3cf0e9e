// A contraction, read off its subscripts as a loop nest of matrix products.
#pragma once

#include "ir/schedule/Tiles.h"
#include "passes/tile/Layout.h"

#include <optional>

namespace fusec::tiling {

/// Whether a tensor is in memory, so that it is read and not computed where it is needed.
using IsStored = llvm::function_ref<bool(const std::string &)>;

/// A factor: `inside ? tensor[indices] : 0`, in the form's axes.
struct Operand {
  std::string tensor;
  Shape shape;
  std::vector<Expr> indices; ///< Of a blocked tensor, the first is the group.
  Expr inside;
};

/// The moving operand depends on a pixel axis and its tap only as pixel * stride + tap * dilation.
struct Window {
  int64_t stride = 1, dilation = 1;
};

/// One of two forms. With weights, the samples are an axis of the result:
///   result[group, row, h, w] = sum[across, y, x] left[row, across, y, x] * moving[group, ...]
/// Over samples, they are summed:
///   result[row, across, y, x] = sum[group, h, w] left[group, row, h, w] * moving[group, ...]
/// Any further axis, such as a group of channels, is a plain loop around these.
struct ProductForm {
  bool overSamples = false;
  Shape axes;               ///< Those of TileAxis, then the further ones.
  std::vector<bool> summed; ///< Per axis.
  Operand left, moving;
  std::array<Window, 2> windows;
  std::vector<Expr> resultIndices; ///< The stage's output axes, from the form's.
  Bindings fromResult;             ///< The form's axes that are not summed, from the stage's.

  [[nodiscard]] int64_t extent(int axis) const { return axes[axis].size; }
  /// Of the table of a sum over samples: the partial sum, the further axes, row, y, x and across.
  [[nodiscard]] Shape tableShape(int64_t splits) const;
};

/// Whether a load takes the reader's own sample, at a place that is the same for all samples.
bool isUniformLoad(const Expr &load);

/// Nothing if the stage is no such product, or has no taps to gather.
std::optional<ProductForm> productForm(const Stage &stage, const Dataflow &dataflow,
                                       IsStored isStored, bool gathersTaps);

} // namespace fusec::tiling
