// A contraction as a loop nest of matrix products, for the layouts of its tensors.
#pragma once

#include "ir/schedule/Tiles.h"
#include "passes/tile/Frame.h"

#include <optional>

namespace fusec::tiling {

/// Whether a tensor is in memory, so that it is read and not computed where it is needed.
using IsStored = llvm::function_ref<bool(const std::string &)>;
using LayoutOf = llvm::function_ref<Layout(const std::string &)>;

/// A factor: `inside ? tensor[indices] : 0`, in the form's axes.
struct Operand {
  Stored tensor;             ///< If it is read by vectors, with the layout that it needs for that.
  std::vector<Expr> indices; ///< Of such a vector, and else of an element.
  Expr inside;
  int side; ///< Among the stage's factors.
  /// Of a concatenation: its other tensors. At most one of them all is `inside` in any place.
  std::vector<Operand> others = {};
  bool isMasked = false; ///< See View.
};

/// The right operand depends on a pixel axis and its tap only as pixel * stride + tap * dilation.
struct Window {
  int64_t stride = 1, dilation = 1;
};

/// What it takes to compute a vector of the right operand in a slot. See Prologue.h.
struct PrologueLoad {
  int64_t inputs = 0; ///< Vectors. Without a prologue there are none.
  /// The floats that a thread looks up, and the form's axes along which they differ.
  int64_t lookups = 0;
  std::array<bool, tileAxisCount> varies{};
  double instructions = 0; ///< Per lane.
  double readBytes = 0;    ///< Of the whole part.
  bool stores = false;
};

/// One of two forms. In the first, vectors are an axis of the result, and the left operand, which
/// is usually a layer's weights, is packed ahead from any layout:
///   result[vector, row, h, w] = sum[channel, y, x] left[row, channel, y, x] * right[vector, ...]
/// In the second, they are summed:
///   result[row, channel, y, x] = sum[vector, h, w] left[vector, row, h, w] * right[vector, ...]
/// Any further axis, such as a depth, a head or a group of channels, is a plain loop around these.
struct ProductForm {
  bool sumsVectors = false;
  Operand left, right;
  /// In the first form: the right operand's vectors run along the sum, and not along the result's.
  bool isTransposed = false;
  bool isSparse = false;    ///< In the first form: the left operand is 2:4 along the channel.
  Shape axes;               ///< Those of TileAxis, then the further ones.
  std::vector<bool> summed; ///< Per axis.
  std::array<Window, 2> windows;
  std::vector<Expr> resultIndices; ///< The stage's output axes, from the form's.
  Bindings fromResult;             ///< The form's axes that are not summed, from the stage's.
  PrologueLoad prologue;

  [[nodiscard]] int64_t extent(int axis) const { return axes[axis].size; }
  /// Each tensor of the operands that are not packed.
  [[nodiscard]] std::vector<Operand> slicesInSlots() const;
  /// Of the table of a sum over vectors: the partial sum, the further axes, row, y, x and channel.
  [[nodiscard]] Shape tableShape(int64_t splits) const;
};

/// A stage that is `inside ? load : 0`, such as padding, which a product can read through.
struct View {
  Expr load, inside;
  Layout layout = {};    ///< That the tensor behind it needs, for the view to have its own.
  bool isMasked = false; ///< Its lanes are samples, and zeros for those beyond the batch.
};

/// One for such a stage, one for each slice of a concatenation, and else none. `behind` gives the
/// shape of a tensor, and the channel that it would rather have.
std::vector<View> viewsOf(const Stage &stage, const Layout &layout,
                          llvm::function_ref<Stored(const std::string &)> behind);

/// Nothing if the stage is no such product, or has no taps to gather. Without `layoutOf`, the
/// layouts are the stages' own.
std::optional<ProductForm> productForm(const Stage &stage, const Dataflow &dataflow,
                                       IsStored isStored, bool gathersTaps,
                                       LayoutOf layoutOf = nullptr);

} // namespace fusec::tiling
