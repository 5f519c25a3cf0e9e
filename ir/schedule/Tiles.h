// The mapping of a part that computes blocked tensors: see ir/stage/Layout.h.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace fusec {

/// The axes that a product on tiles is brought to. `channel` is that of the operand that taps move
/// over: an axis of the sum, or in a sum over vectors the columns.
enum TileAxis { vectorAxis, rowAxis, channelAxis, hAxis, wAxis, yAxis, xAxis, tileAxisCount };
inline constexpr std::string_view tileAxisNames[] = {"vector", "row", "channel", "h",
                                                     "w",      "y",   "x"};
using TileSizes = std::array<int64_t, tileAxisCount>;
/// Rows and columns.
using Size2D = std::array<int64_t, 2>;

/// A block loops over tiles of the result, and for each over tiles of the sum. Its first four warps
/// copy the operands into a ring of slots, and the others, in units, multiply them.
struct ProductSchedule {
  std::string stage;
  bool warpgroups = false; ///< A unit is four warps that use wgmma, or else one that uses mma.sync.
  bool gathersTaps = false; ///< The taps count as further channels, which suits few of those.
  TileSizes perUnit{1, 1, 1, 1, 1, 1, 1}, units{1, 1, 1, 1, 1, 1, 1};
  int slots = 2;
  int64_t splits = 1; ///< Of a sum over vectors: the partial sums, each by blocks of its own.
  int64_t blocks = 1;
  bool sparse = false; ///< The weights are 2:4, and are packed without their zeros.
  /// For reports, where both are possible: the cycles of the best schedule that is dense if this
  /// one is sparse, or the reverse.
  int64_t passedOver = 0;
  /// The right operand, if the warps that copy compute it in the slots.
  std::string prologue = {};
  /// Neighbouring tiles that a block takes in a row, and whose sums over pixels it carries on.
  Size2D run{1, 1};

  [[nodiscard]] int64_t tile(int axis) const { return perUnit[axis] * units[axis]; }
  [[nodiscard]] int warpsPerUnit() const { return warpgroups ? 4 : 1; }
  [[nodiscard]] int warps() const {
    int64_t count = warpsPerUnit();
    for (int64_t along : units)
      count *= along;
    return static_cast<int>(count);
  }
};

/// A thread has one channel of a few lanes, and works through a chunk of the map, patch by patch.
struct ThreadSchedule {
  int64_t lanes = 2;   ///< Of a vector.
  Size2D patch{1, 1};  ///< Pixels of the smallest map. Their loads are shared.
  Size2D unroll{1, 1}; ///< Patches whose loads are in flight together.
  Size2D chunk{1, 1};  ///< Patches.
  /// The chunks of a row take its patches in turn. That suits a sum along what is innermost in
  /// memory.
  bool interleaved = false;
  /// What an epilogue loads before its tile's products, so that it need not wait for it after them.
  bool earlyLookups = false; ///< The values per channel or lane.
  bool earlyFetches = false; ///< The blocked tensors. A chunk is then unrolled whole.
};

/// A block loops over the columns of products whose results it does not store: see passes/chain.
struct ChainSchedule {
  bool warpgroups = false;
  int64_t step = 16; ///< Columns.
  int slots = 2;
};

struct TileSchedule {
  ProductSchedule product; ///< With no stage, the part only streams through its inputs.
  ThreadSchedule threads;
  bool isPrologue = false; ///< No schedule states such a part: it is taken out of a product's.
};

} // namespace fusec
