#include "passes/tile/Slot.h"

#include <llvm/ADT/STLExtras.h>

#include <numeric>

namespace fusec::tiling {
namespace {

Box weightsBox(const ProductSchedule &schedule) {
  return {{{yAxis, schedule.tile(yAxis)},
           {xAxis, schedule.tile(xAxis)},
           {channelAxis, schedule.tile(channelAxis) / termsPerVector(schedule),
            termsPerVector(schedule)},
           {rowAxis, schedule.tile(rowAxis) / vectorLength, vectorLength},
           {rowAxis, vectorLength}}};
}

/// A unit's columns are neighbours in w and in the vector. With a stride, the pixels that one tap
/// reads are therefore set apart from those of the next.
Box pixelsBox(const ProductForm &form, const ProductSchedule &schedule) {
  Box box{{{vectorAxis, schedule.units[vectorAxis], schedule.perUnit[vectorAxis]},
           {channelAxis, schedule.tile(channelAxis) / vectorLength, vectorLength}}};
  for (int i : {0, 1}) {
    auto [stride, dilation] = form.windows[i];
    int64_t taps = schedule.tile(yAxis + i), period = stride / std::gcd(stride, dilation);
    int64_t shift = dilation * period / stride;
    box.dimensions.push_back({yAxis + i, std::min(taps, period)});
    box.dimensions.push_back({hAxis + i, schedule.tile(hAxis + i) + (taps - 1) / period * shift});
    if (taps > 1)
      box.overlaps.push_back({yAxis + i, hAxis + i, period, shift});
  }
  box.dimensions.append({{vectorAxis, schedule.perUnit[vectorAxis]}, {channelAxis, vectorLength}});
  return box;
}

Box gradientBox(const ProductSchedule &schedule) {
  return {{{vectorAxis, schedule.tile(vectorAxis)},
           {hAxis, schedule.tile(hAxis)},
           {wAxis, schedule.tile(wAxis)},
           {rowAxis, schedule.tile(rowAxis) / vectorLength, vectorLength},
           {rowAxis, vectorLength}}};
}

/// A unit's columns are neighbours in the channel and in x.
Box windowsBox(const ProductForm &form, const ProductSchedule &schedule) {
  Box box{{{vectorAxis, schedule.tile(vectorAxis)},
           {channelAxis, schedule.units[channelAxis], schedule.perUnit[channelAxis]}}};
  for (int i : {0, 1}) {
    int64_t taps = schedule.tile(yAxis + i), pixels = schedule.tile(hAxis + i);
    if (taps == 1) {
      box.dimensions.push_back({hAxis + i, pixels});
      continue;
    }
    box.dimensions.push_back({yAxis + i, (pixels - 1) * form.windows[i].stride + taps});
    box.overlaps.push_back({hAxis + i, yAxis + i, 1, form.windows[i].stride});
  }
  box.dimensions.append({{channelAxis, schedule.perUnit[channelAxis] / vectorLength, vectorLength},
                         {channelAxis, vectorLength}});
  return box;
}

/// Of a step, along the axes of the sum that are not in a vector.
int64_t coreMatricesDeep(const ProductForm &form, const ProductSchedule &schedule) {
  int64_t count = 1;
  for (int axis = 0; axis < tileAxisCount; ++axis)
    count *= form.summed[axis] ? schedule.tile(axis) : 1;
  return form.sumsVectors ? count : count / termsPerVector(schedule);
}

} // namespace

int64_t Box::vectors() const {
  int64_t count = 1;
  for (const Dimension &dimension : dimensions)
    count *= dimension.extent;
  return count;
}

Expr Box::indexOf(std::array<Expr, tileAxisCount> distances) const {
  for (const auto &[from, to, period, shift] : overlaps) {
    distances[to] = distances[to] + distances[from] / period * shift;
    distances[from] = distances[from] % period;
  }
  Expr index = integer(0);
  for (const auto &[axis, extent, step] : dimensions) {
    index = index * extent + distances[axis] / step;
    distances[axis] = distances[axis] % step;
  }
  return index;
}

int64_t Box::strideOf(int axis, int64_t step) const {
  std::array<Expr, tileAxisCount> distances;
  distances.fill(integer(0));
  distances[axis] = integer(step);
  return indexOf(distances)->integer;
}

llvm::SmallVector<int64_t, 8> Box::spread(int64_t threads,
                                          llvm::function_ref<bool(int axis)> choosesSlice) const {
  constexpr int64_t copiesPerChoice = 8; // That take as long as its branches and addresses.
  llvm::SmallVector<int64_t, 8> ways(dimensions.size(), 1);
  ways.back() = vectorLength;
  auto copies = [&](size_t doubled) {
    int64_t all = 1, choices = 0;
    for (size_t d = 0; d < ways.size(); ++d) {
      int64_t rounds = ceilDiv(dimensions[d].extent, ways[d] * (d == doubled ? 2 : 1));
      all *= rounds;
      if (choosesSlice && choosesSlice(dimensions[d].axis))
        choices = std::max<int64_t>(choices, 1) * rounds;
    }
    return all + copiesPerChoice * choices;
  };
  for (threads /= vectorLength; threads > 1; threads /= 2) {
    auto merit = [&](size_t d) {
      return std::tuple(-copies(d), dimensions[d].axis == dimensions.back().axis, d);
    };
    size_t best = 0;
    for (size_t d = 1; d + 1 < ways.size(); ++d)
      best = merit(d) > merit(best) ? d : best;
    ways[best] *= 2;
  }
  return ways;
}

Tiling::Tiling(const ProductForm &form, const ProductSchedule &schedule, const Target &target)
    : form(form), schedule(schedule),
      instruction(*findInstruction(target, schedule.warpsPerUnit(), schedule.sparse)),
      left(form.sumsVectors ? gradientBox(schedule) : weightsBox(schedule)),
      right(form.sumsVectors ? windowsBox(form, schedule) : pixelsBox(form, schedule)),
      rowTiles(schedule.perUnit[rowAxis] / 16 / schedule.warpsPerUnit()),
      lines(schedule.perUnit[form.sumsVectors ? yAxis : hAxis]),
      columnTiles(form.sumsVectors
                      ? schedule.perUnit[xAxis] * schedule.perUnit[channelAxis] / vectorLength
                      : schedule.perUnit[wAxis] * schedule.perUnit[vectorAxis]),
      depth(coreMatricesDeep(form, schedule) / 2) {
  for (const Box::Dimension &dimension : right.dimensions)
    lookupPlaces *= form.prologue.varies[dimension.axis] ? dimension.extent : 1;
  for (size_t axis = 0; axis < form.axes.size(); ++axis)
    (form.summed[axis] ? steps : tiles) *= count(static_cast<int>(axis));
}

int64_t Tiling::count(int axis) const { return ceilDiv(form.extent(axis), tile(axis)); }

Expr Tiling::placeOfLane(const Expr &vector, const Expr &lane, int64_t input) const {
  bool isSwizzled = schedule.warpgroups && !isHalf(operandType(instruction.precision));
  Expr within = isSwizzled && !transposes() ? swizzled(vector, lane) : lane;
  if (input > 0)
    return (vector + (input - 1) * right.vectors()) * vectorLength + right.vectors() * pitch() +
           within;
  return vector * vectorLength + vector / vectorLength * (vectorLength * (pitch() - vectorLength)) +
         within;
}

int64_t Tiling::packedTiles() const {
  int64_t product = 1;
  for (int axis = 0; axis < static_cast<int>(form.axes.size()); ++axis)
    product *= movesWeights(axis) ? count(axis) : 1;
  return product;
}

bool Tiling::keepsWeights() const {
  // The rows are the lowest digit of a tile's number.
  return !form.sumsVectors && schedule.slots % steps == 0 &&
         packedTiles() == steps * count(rowAxis) && schedule.blocks % count(rowAxis) == 0;
}

const char *whyIllegal(const ProductForm &form, const ProductSchedule &schedule,
                       const Target &target) {
  constexpr int64_t longestTile = 1024, mostWarps = 12;
  if (const char *missing = whyNoInstruction(target, schedule.warpsPerUnit(), false))
    return missing;
  if (schedule.sparse && !form.isSparse)
    return "its weights are not known to be 2:4 along the channels of the sum";
  if (schedule.sparse && !findInstruction(target, schedule.warpsPerUnit(), true))
    return "sparse instructions need bf16 or f16";
  if (schedule.sparse && schedule.perUnit[channelAxis] % 32 != 0)
    return "sparse instructions take 32 channels at a time";
  for (int axis = 0; axis < tileAxisCount; ++axis) {
    if (schedule.perUnit[axis] < 1 || schedule.perUnit[axis] > longestTile ||
        schedule.units[axis] < 1 || schedule.units[axis] > mostWarps)
      return "a tile's size is out of range";
    if (schedule.units[axis] > 1 && (form.summed[axis] || axis == xAxis))
      return "units can share out neither a sum nor x";
  }
  if (schedule.warps() > mostWarps)
    return "at most 12 warps multiply";
  if (schedule.perUnit[rowAxis] % (int64_t{16} * schedule.warpsPerUnit()) != 0)
    return "a warp's rows are a multiple of 16, and a warpgroup's of 64";
  if (form.sumsVectors ? schedule.perUnit[channelAxis] % vectorLength != 0 ||
                             coreMatricesDeep(form, schedule) % 2 != 0
                       : schedule.perUnit[channelAxis] % 16 != 0)
    return "columns come in eights, and the terms of a step in sixteens";
  for (int i : {0, 1}) {
    int64_t taps = schedule.tile(yAxis + i);
    if (taps > 1 &&
        (taps != form.extent(yAxis + i) || (form.sumsVectors && form.windows[i].dilation > 1)))
      return "a tile has one tap or all, and over vectors only one that is dilated";
  }
  Tiling tiling(form, schedule, target);
  if (tiling.accumulators() > mostAccumulators(schedule.warps()))
    return "a thread's sums do not fit in its registers";
  if (schedule.slots < 1 || schedule.slots > mostSlots || tiling.sharedBytes() > target.sharedBytes)
    return "the slots do not fit in shared memory";
  if (schedule.splits < 1 || (schedule.splits > 1 && !form.sumsVectors) ||
      (schedule.splits - 1) * tiling.stepsPerSplit() >= tiling.steps)
    return "only a sum over vectors can be split, and no part of it may be empty";
  for (int i : {0, 1})
    if (int64_t run = schedule.run[i];
        run != 1 && (run < 1 || form.sumsVectors || schedule.units[hAxis + i] > 1 ||
                     tiling.count(hAxis + i) % run != 0))
      return "a run divides the tiles along an axis of pixels that units do not share out";
  if (schedule.blocks < 1 || schedule.blocks > tiling.runs())
    return "each block needs a tile";
  if (schedule.blocks < tiling.runs() && tiling.steps % schedule.splits != 0)
    return "where the parts of a sum differ in length, each needs a block of its own";
  return nullptr;
}

} // namespace fusec::tiling
