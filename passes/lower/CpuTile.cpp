#include "passes/lower/CpuTile.h"

#include "ir/support/Index.h"
#include "passes/cost/Coefficients.h"

#include <algorithm>
#include <cmath>

namespace fusec::planning {
namespace {

constexpr int64_t vectorRegisters = 16;
constexpr int64_t mostVectorsPerRow = 4;
constexpr int64_t mostPackedFloats = 1 << 15;
constexpr int64_t nearestCacheFloats = 7000; ///< What is left of it beside the other operand.

Tile oneRow(const TensorInfo &stage, const Run &run) {
  int64_t lanes = std::min(roundUp(run.length, vectorFloats), mostVectorsPerRow * vectorFloats);
  return {run, run.length == 1 ? 1 : lanes, Sizes(stage.rank, 1)};
}

/// Finds the tile of a contraction that takes the fewest cycles on a processor that starts two
/// loads and two multiply-adds in each.
class TileSearch {
public:
  TileSearch(const TensorInfo &stage, const Sizes &extents) : stage(stage), extents(extents) {}

  void tryAlong(const Run &run, int packed = -1) {
    Tile tile = oneRow(stage, run);
    tile.packed = packed;
    for (; tile.lanes > 0; tile.lanes -= vectorFloats)
      for (int held : {0, 1}) {
        tile.held = held;
        tryRows(tile, stage.rank - 1);
      }
  }

  /// An operand such as a filter bank, which runs along one output axis alone, can supply lanes.
  void tryPacking(int side) {
    llvm::SmallVector<int, 4> used;
    for (int axis = 0; axis < stage.rank; ++axis)
      if (extents[axis] > 1 && stage.accesses[side].uses(axis))
        used.push_back(axis);
    if (used.size() == 1 && stage.contraction->sideOf(used[0]) == side)
      tryAlong({used[0], used[0], extents[used[0]]}, side);
  }

  Tile best;

private:
  void tryRows(Tile &tile, int axis) {
    if (axis < 0) {
      if (double cycles = cyclesOf(tile); cycles < fewest) {
        fewest = cycles;
        best = tile;
      }
      return;
    }
    int64_t most = tile.run.holds(axis) ? 1 : (vectorRegisters - 1) / volume(tile.extents);
    for (int64_t extent = most; extent >= 1; --extent)
      if (extents[axis] % extent == 0) {
        tile.extents[axis] = extent;
        tryRows(tile, axis - 1);
      }
  }

  [[nodiscard]] double cyclesPerVectorLoad(const Tile &tile, int64_t floatsRead) const {
    if (tile.packed >= 0)
      return floatsRead <= nearestCacheFloats ? cost.nearLoad : cost.farLoad;
    if (tile.run.stride < 0 || tile.run.stride > 2)
      return cost.gather;
    return tile.run.stride == 2 ? cost.alternateLoad : cost.unalignedLoad;
  }

  /// Infinite if the tile does not fit in registers.
  [[nodiscard]] double cyclesPerTerm(const Tile &tile, int64_t vectors, int64_t terms) const {
    int64_t sums = volume(tile.extents) * vectors, registers = sums;
    double perVector = cyclesPerVectorLoad(tile, terms * vectors * vectorFloats);
    double loading = 0;
    for (int side : {0, 1}) {
      bool isVector = tile.run.isUsedBy(stage.accesses[side]);
      int64_t perRow = isVector ? vectors : 1, loads = perRow * tile.rowsOf(stage.accesses[side]);
      loading += static_cast<double>(loads) * (isVector ? perVector : cost.nearLoad);
      registers += loads == sums ? 1 : side == tile.held ? loads : perRow;
    }
    return registers > vectorRegisters
               ? INFINITY
               : std::max({static_cast<double>(sums) / 2, loading, cost.productLatency}) +
                     loading / 4;
  }

  [[nodiscard]] double cyclesOf(const Tile &tile) const {
    int64_t outputs = 1, terms = 1; // Without the run.
    for (int axis = 0; axis < stage.axisCount(); ++axis)
      (axis < stage.rank ? outputs : terms) *= tile.run.holds(axis) ? 1 : extents[axis];
    if (tile.packed >= 0 && terms * tile.lanes > mostPackedFloats)
      return INFINITY;
    double perTerm = 0;
    if (int64_t pieces = tile.run.length / tile.lanes; pieces > 0)
      perTerm = static_cast<double>(pieces) *
                cyclesPerTerm(tile, ceilDiv(tile.lanes, vectorFloats), terms);
    if (int64_t rest = tile.run.length % tile.lanes; rest > 0)
      perTerm += cyclesPerTerm(tile, ceilDiv(rest, vectorFloats), terms);
    int64_t tiles = outputs / volume(tile.extents);
    double cycles = perTerm * static_cast<double>(terms * tiles);
    if (tile.packed >= 0)
      return cycles + cost.transposition * static_cast<double>((outputs + terms) * tile.run.length);
    int64_t finishing = tile.run.first < stage.rank ? ceilDiv(tile.run.length, vectorFloats)
                                                    : tile.lanes / vectorFloats + 3;
    return cycles + static_cast<double>(outputs * finishing);
  }

  const TensorInfo &stage;
  const Sizes &extents;
  const Coefficients &cost = coefficientsFor(Target::cpu());
  double fewest = INFINITY;
};

} // namespace

int64_t Tile::rowsOf(const Access &access) const {
  int64_t rows = 1;
  for (int axis = 0; axis < static_cast<int>(extents.size()); ++axis)
    rows *= access.uses(axis) ? extents[axis] : 1;
  return rows;
}

Tile chooseTile(const TensorInfo &stage, const Sizes &extents, const Run &outputs,
                const Run &terms) {
  if (stage.contraction) {
    TileSearch search(stage, extents);
    search.tryAlong(outputs);
    if (terms.length > 1)
      search.tryAlong(terms);
    search.tryPacking(0);
    search.tryPacking(1);
    return search.best;
  }
  auto merit = [](const Run &run) {
    return static_cast<double>(std::min(run.length, 2 * vectorFloats)) /
           (run.stride < 0 || run.stride > 2 ? 16 : 1);
  };
  bool alongTerms =
      stage.stage->combiner == Combiner::Sum && terms.length > 1 && merit(terms) > merit(outputs);
  return oneRow(stage, alongTerms ? terms : outputs);
}

} // namespace fusec::planning
