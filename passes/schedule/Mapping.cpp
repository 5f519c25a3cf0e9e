#include "passes/schedule/Mapping.h"

#include "ir/support/Index.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {
namespace {

/// Instructions that a stage may unroll into.
constexpr int64_t unrollBudget = 1200;

/// Whether block-local indices of the reader give block-local indices of the tensor, unshifted.
bool sharesLineUp(const BlockSchedule &schedule, int stage, int operand, int dimension,
                  const Subscript &subscript) {
  for (const auto &split : schedule.partition.splits) {
    const Slice &reader = split->slices[stage];
    const Slice &read = split->slices[operand];
    bool readerSliced =
        llvm::any_of(subscript.terms, [&](const auto &term) { return term.axis == reader.axis; });
    if (readerSliced != (read.axis == dimension) ||
        (readerSliced && (reader.offset != 0 || read.offset != 0)))
      return false;
  }
  return true;
}

bool subscriptStaysInThread(const Subscript &subscript, const Mapping &reader,
                            const AxisMapping &read) {
  int64_t low = subscript.offset, high = subscript.offset;
  int followers = 0;
  for (const auto &term : subscript.terms) {
    const AxisMapping &axis = reader.axes[term.axis];
    if (!axis.runUnrolled || !axis.roundsUnrolled)
      return false;
    if (axis.threads > 1) {
      if (axis.dimension != read.dimension || axis.run % term.divisor != 0 ||
          term.factor * axis.run != read.run * term.divisor)
        return false;
      ++followers;
    }
    int64_t reach =
        term.factor * (((axis.threads > 1 ? axis.run : axis.perThread()) - 1) / term.divisor);
    (reach < 0 ? low : high) += reach;
  }
  if (read.threads == 1)
    return followers == 0;
  return followers == 1 && !subscript.irregular && low >= 0 && high < read.run;
}

} // namespace

Sizes denseStrides(llvm::ArrayRef<int64_t> extents) {
  Sizes strides(extents.size(), 1);
  for (size_t axis = extents.size(); axis > 1; --axis)
    strides[axis - 2] = strides[axis - 1] * extents[axis - 1];
  return strides;
}

int Team::warps() const { return warpStride(-1); }

int Team::laneShift(int dimension) const {
  int bits = 0;
  for (size_t i = dimension + 1; i < dimensions.size(); ++i)
    bits += dimensions[i].laneBits();
  return bits;
}

int Team::warpStride(int dimension) const {
  int stride = 1;
  for (size_t i = dimension + 1; i < dimensions.size(); ++i)
    stride *= dimensions[i].warps;
  return stride;
}

int64_t tileSize(const TensorInfo &tensor, const Mapping &mapping) {
  int64_t size = 1;
  for (int axis = 0; axis < tensor.rank; ++axis)
    size *= mapping.streams ? mapping.axes[axis].run : mapping.axes[axis].perThread();
  return size;
}

int64_t warpPartials(const TensorInfo &tensor, const BlockSchedule &schedule,
                     const Mapping &mapping) {
  int64_t count = 1;
  for (size_t axis = tensor.rank; axis < mapping.axes.size(); ++axis)
    if (int dimension = mapping.axes[axis].dimension; dimension >= 0)
      count *= schedule.teams[mapping.team].dimensions[dimension].warps;
  return count;
}

std::optional<Mapping> mapOntoTeam(const Part &part, const BlockSchedule &schedule, int stage,
                                   int team) {
  const TensorInfo &tensor = part[stage];
  const Sizes &extents = schedule.tensors[stage].extents;
  Mapping mapping{Mapping::Kind::Team, team};
  for (int64_t extent : extents)
    mapping.axes.push_back({-1, 1, 1, extent});

  bool sumsAcrossThreads = schedule.tensors[stage].crossesCluster;
  const auto &dimensions = schedule.teams[team].dimensions;
  for (size_t d = 0; d < dimensions.size(); ++d) {
    int axis = part.subgraph.axisIn(stage, dimensions[d].axisClass);
    if (axis < 0 || (axis >= tensor.rank && tensor.stage->combiner != Combiner::Sum))
      continue;
    int64_t threads = int64_t{dimensions[d].warps} * dimensions[d].lanes;
    int64_t run = ceilDiv(extents[axis], threads * dimensions[d].rounds);
    mapping.axes[axis] = {static_cast<int>(d), threads, ceilDiv(extents[axis], threads * run), run};
    sumsAcrossThreads |= axis >= tensor.rank && threads > 1;
  }

  if (tileSize(tensor, mapping) > largestTile) {
    mapping.streams = true;
    if (sumsAcrossThreads || tileSize(tensor, mapping) > largestTile)
      return {};
    for (int axis = 0; axis < tensor.rank; ++axis)
      mapping.axes[axis].roundsUnrolled = mapping.axes[axis].rounds == 1;
  }
  // Reduction loops nest as all the rounds, then all the runs; the innermost are unrolled.
  int64_t size = tileSize(tensor, mapping) * (std::min(tensor.bodyCost, 14) + 1);
  for (bool runs : {true, false})
    for (int axis = tensor.axisCount() - 1; axis >= tensor.rank; --axis) {
      AxisMapping &loops = mapping.axes[axis];
      int64_t trips = runs ? loops.run : loops.rounds;
      size = std::min(size * trips, 2 * unrollBudget);
      (runs ? loops.runUnrolled : loops.roundsUnrolled) = trips == 1 || size <= unrollBudget;
    }
  return mapping;
}

bool storesPairs(const TensorInfo &tensor, const TensorSchedule &plan) {
  int last = tensor.rank - 1;
  return tensor.contraction->sideOf(last) == 1 - plan.mapping.matrix.rowOperand &&
         tensor.axes[last].size % 2 == 0 && plan.extents[last] % 2 == 0;
}

bool staysInThread(const Part &part, const BlockSchedule &schedule, int stage, int access) {
  int operand = part.subgraph.operands[stage][access];
  const Mapping &reader = schedule.tensors[stage].mapping;
  const Mapping &read = schedule.tensors[operand].mapping;
  if (reader.kind != Mapping::Kind::Team || read.kind != Mapping::Kind::Team ||
      reader.team != read.team || read.streams)
    return false;
  const auto &subscripts = part[stage].accesses[access].subscripts;
  for (int dimension = 0; dimension < part[operand].rank; ++dimension)
    if (!subscriptStaysInThread(subscripts[dimension], reader, read.axes[dimension]) ||
        !sharesLineUp(schedule, stage, operand, dimension, subscripts[dimension]))
      return false;
  return true;
}

} // namespace fusec::planning
