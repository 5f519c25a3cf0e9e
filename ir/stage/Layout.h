// Where the elements of a tensor lie in global memory.
#pragma once

#include "ir/support/Expr.h"
#include "ir/support/Tensor.h"

#include <algorithm>
#include <array>

namespace fusec {

/// Elements in a vector, and rows of the core matrices that tensor cores take.
constexpr int64_t vectorLength = 8;

/// Row-major, or blocked: an array of vectors, whose lanes are eight neighbours along one axis.
/// That axis's vectors come first, then the other axes in their order, and the channel last:
///   [n/8][h][w][c][n%8]
/// Where that axis is short, another is cut into slabs, and each of its elements has a lane for
/// each slab. Here h is cut into 4 slabs of 16 rows:
///   [n/2][h%16][w][c][n%2][h/16]
/// A lane that holds no element is zero.
struct Layout {
  int vector = -1, channel = -1; ///< Positions among the axes, as `cut` is.
  int cut = -1;
  int64_t slabs = 1; ///< It divides the length of a vector.
  int64_t pitch = 0; ///< From the first row of a slab to that of the next.
  /// Before and after its own rows, a slab repeats so many of its neighbours', or zeros. A window
  /// that crosses its border then stays in its lane.
  std::array<int64_t, 2> halo{};
  /// The vectors are followed by a byte for each four lanes, with a bit for each that is above zero
  /// or NaN. A rectifier's gradient reads only those.
  bool hasSigns = false;

  [[nodiscard]] bool isBlocked() const { return vector >= 0; }
  /// Of each slab, without the halo. Slabs overlap if the last one needs more than the pitch.
  [[nodiscard]] int64_t rows(const Shape &shape) const {
    return std::max(pitch, shape[cut].size - (slabs - 1) * pitch);
  }
  /// Whether both put each element into the same lane.
  [[nodiscard]] bool hasLanesOf(const Layout &other) const {
    return vector == other.vector && cut == other.cut && slabs == other.slabs &&
           pitch == other.pitch;
  }
  bool operator==(const Layout &) const = default;

  /// The sizes of a vector's indices. They are the tensor's, but that along the vector's axis they
  /// count vectors, and along the cut a slab's rows with its halo.
  [[nodiscard]] Shape shapeInVectors(Shape shape) const;
  /// From the slowest axis to the fastest.
  [[nodiscard]] std::vector<int> order(int rank) const;
  /// Of the vector with these indices, in which a slab's own rows count from 0.
  [[nodiscard]] Expr vectorIndex(const Shape &shape, std::vector<Expr> indices) const;
  /// Where an element lies, counted in elements.
  [[nodiscard]] Expr offsetOf(const Shape &shape, std::vector<Expr> indices) const;
  /// With the lanes that hold none, and the halos.
  [[nodiscard]] int64_t elements(const Shape &shape) const;
  /// How far the second element along each axis lies from the first.
  [[nodiscard]] llvm::SmallVector<int64_t, 8> strides(const Shape &shape) const;
};

/// The slab that owns a place along the cut axis.
Expr slabOf(const Expr &index, int64_t slabs, int64_t pitch);

} // namespace fusec
