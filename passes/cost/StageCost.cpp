#include "passes/cost/StageCost.h"

#include "ir/support/Index.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace fusec::planning {
namespace {

/// For addresses and the values in flight within a stage.
constexpr int workingRegisters = 44;
constexpr int mostRegistersPerThread = 255;

/// What a warp moves to or from L2. Shared memory leaves L1 too small to count on.
struct Sectors {
  double sectors = 0; ///< Of 32 bytes.
  double pieces = 0;  ///< Their ends waste part of a sector, which a store has to merge.

  void add(LaneAddresses addresses, int64_t width, double times) {
    std::ranges::sort(addresses);
    int64_t floats = width, separate = 1;
    for (int lane = 1; lane < warpSize; ++lane) {
      int64_t gap = addresses[lane] - addresses[lane - 1];
      floats += gap > 8 ? width : gap;
      separate += gap > 8 ? 1 : 0;
    }
    sectors += times * static_cast<double>(floats) / 8;
    pieces += times * static_cast<double>(separate);
  }
};

/// What one thread does for a stage. Coefficients.h says what each of these counts.
struct ThreadFeatures {
  double arithmetic = 0, addressings = 0, guards = 0, factorGuards = 0, loopTrips = 0;
  double globalLoads = 0, sharedLoads = 0, quotients = 0, shuffles = 0;
  double flatTerms = 0, flatOutputs = 0, flatAxes = 0, clusterSends = 0;
  Sectors loaded, stored, streamed;
  double sharedPasses = 0;
  double globalRounds = 0, barriers = 0, laneBits = 0, partialSums = 0;
  double warps = 1; ///< That do this.

  [[nodiscard]] double instructions(const Coefficients &cost) const {
    return arithmetic + addressings * cost.addressing + guards * cost.guard +
           factorGuards * cost.factorGuard + loopTrips * cost.loopTrip +
           globalLoads * cost.globalLoad + sharedLoads * cost.sharedLoad +
           quotients * cost.quotient + shuffles * cost.shuffle + flatTerms * cost.flatTerm +
           flatOutputs * cost.flatOutput + flatAxes * cost.flatAxis +
           clusterSends * cost.clusterSend;
  }
  /// Of its warp, through the one pipe that serves loads, stores and shuffles.
  [[nodiscard]] double memoryPasses(const Coefficients &cost) const {
    return sharedPasses + shuffles + loaded.sectors + loaded.pieces * cost.loadPiece +
           stored.sectors * cost.storeSector + stored.pieces * cost.storePiece +
           streamed.sectors * cost.streamedSector + streamed.pieces * cost.streamedPiece;
  }
  [[nodiscard]] double waiting(const Coefficients &cost) const {
    return globalRounds * cost.globalLatency + barriers * cost.barrier +
           laneBits * cost.shuffleLatency + partialSums * cost.partialSum;
  }
};

/// How many times the loops that are not unrolled repeat the unrolled code.
double serialTrips(const TensorInfo &tensor, const Mapping &mapping, int axes) {
  double trips = 1;
  for (const AxisMapping &axis :
       llvm::ArrayRef<AxisMapping>(mapping.axes).take_front(std::min(axes, tensor.axisCount())))
    trips *= static_cast<double>((axis.roundsUnrolled ? 1 : axis.rounds) *
                                 (axis.runUnrolled ? 1 : axis.run));
  return trips;
}

/// Distinct elements that the unrolled code loads: overlapping windows share their loads.
double distinctLoads(const Access &access, const Mapping &mapping) {
  int64_t count = 1;
  for (const Subscript &subscript : access.subscripts) {
    int64_t points = 1, span = 1;
    for (const auto &term : subscript.terms) {
      const AxisMapping &axis = mapping.axes[term.axis];
      int64_t values = axis.runUnrolled ? ceilDiv(axis.run, term.divisor) : 1;
      points *= values;
      span += std::abs(term.factor) * (values - 1);
      count *= axis.roundsUnrolled ? axis.rounds : 1;
    }
    count *= std::min(points, span);
  }
  return static_cast<double>(count);
}

/// Neighbouring floats that one aligned load of shared memory gives a thread.
int vectorWidth(const Access &access, const Mapping &mapping, int64_t rowLength) {
  if (access.subscripts.empty() || access.subscripts.back().irregular)
    return 1;
  for (const auto &term : access.subscripts.back().terms)
    if (const AxisMapping &axis = mapping.axes[term.axis];
        term.factor == 1 && term.divisor == 1 && axis.runUnrolled)
      for (int width : {4, 2})
        if (axis.run % width == 0 && rowLength % width == 0)
          return width;
  return 1;
}

Sizes globalStrides(const TensorInfo &tensor) {
  Sizes sizes;
  for (int axis = 0; axis < tensor.rank; ++axis)
    sizes.push_back(tensor.axes[axis].size);
  return denseStrides(sizes);
}

/// Counts the features of a stage that is flat or in a team.
class FeatureCounter {
public:
  FeatureCounter(const Part &part, const BlockSchedule &schedule, int stage, const Target &target,
                 const Coefficients &cost)
      : part(part), schedule(schedule), stage(stage), tensor(part[stage]),
        plan(schedule.tensors[stage]), mapping(plan.mapping), target(target), cost(cost) {
    inTeam() ? countInTeam() : countFlat();
  }

  ThreadFeatures features;

private:
  [[nodiscard]] bool inTeam() const { return mapping.kind == Mapping::Kind::Team; }
  [[nodiscard]] llvm::ArrayRef<int64_t> shareOf(int other) const {
    return llvm::ArrayRef<int64_t>(schedule.tensors[other].extents).take_front(part[other].rank);
  }
  [[nodiscard]] LaneAddresses lanesOf(const Access &access, llvm::ArrayRef<int64_t> strides) const {
    return laneAddresses(part, schedule, stage, access, strides);
  }
  [[nodiscard]] int widthOf(const Access &access, int other) const {
    return inTeam() && part[other].rank > 0 ? vectorWidth(access, mapping, shareOf(other).back())
                                            : 1;
  }

  void countLoads(size_t index, double count) {
    const Access &access = tensor.accesses[index];
    int operand = part.subgraph.operands[stage][index];
    if (schedule.tensors[operand].place == Place::Global) {
      double inFlight = inTeam() ? 32 : 4;
      features.globalLoads += count;
      features.loaded.add(lanesOf(access, globalStrides(part[operand])), 1, count);
      features.globalRounds +=
          std::ceil(count / inFlight) / static_cast<double>(tensor.accesses.size());
      return;
    }
    double width = widthOf(access, operand);
    int conflicts = bankConflicts(lanesOf(access, denseStrides(shareOf(operand)))) - 1;
    features.sharedLoads += count / width;
    features.sharedPasses +=
        count / width * std::max(std::sqrt(width), 1 + cost.bankConflict * conflicts);
    features.barriers += part.isInput(operand) ? 0 : 0.5; // Independent stages share theirs.
    for (const Subscript &subscript : access.subscripts)
      for (const auto &term : subscript.terms) // Unrolling makes the others constant.
        if (inTeam() && mapping.axes[term.axis].run % term.divisor != 0)
          features.quotients += count * static_cast<double>(term.divisor);
  }

  void countStores(double count) {
    Access own = ownAccess(tensor);
    int width = widthOf(own, stage);
    // Nothing waits for a store, so it counts for little until it has to go out to memory.
    bool streams = 4 * static_cast<double>(tensor.elements) > cacheBytesOf(target, cost) / 8;
    if (part.isStored(stage))
      (streams ? features.streamed : features.stored)
          .add(lanesOf(own, globalStrides(tensor)), width, count / width);
    if (plan.place == Place::Shared)
      features.sharedPasses +=
          count / width * bankConflicts(lanesOf(own, denseStrides(shareOf(stage))));
  }

  void countFlat() {
    int64_t outputs = volume(shareOf(stage));
    auto rounds = static_cast<double>(ceilDiv(outputs, schedule.threads));
    double terms =
        rounds * static_cast<double>(volume(plan.extents)) / static_cast<double>(outputs);
    features.arithmetic = terms * tensor.bodyCost + rounds * tensor.finishCost;
    features.flatTerms = terms;
    features.flatOutputs = rounds;
    features.flatAxes = rounds * tensor.rank;
    features.warps =
        static_cast<double>(ceilDiv(std::min<int64_t>(outputs, schedule.threads), warpSize));
    for (size_t a = 0; a < tensor.accesses.size(); ++a)
      countLoads(a, tensor.accesses[a].inFinish ? rounds : terms);
    countStores(rounds);
    if (plan.crossesCluster) { // One pass sends, and one after a barrier collects.
      features.addressings += 2;
      features.clusterSends += rounds * schedule.partition.cluster();
      features.barriers += 2;
    }
  }

  void countInTeam() {
    double points = 1, outputs = 1, overhangs = 0;
    for (int axis = 0; axis < tensor.axisCount(); ++axis) {
      const AxisMapping &loops = mapping.axes[axis];
      points *= static_cast<double>(loops.perThread());
      outputs *= axis < tensor.rank ? static_cast<double>(loops.perThread()) : 1;
      overhangs += loops.perThread() * loops.threads > plan.extents[axis] ? 1 : 0;
    }
    double trips = serialTrips(tensor, mapping, tensor.axisCount());
    features.arithmetic = points * tensor.bodyCost + outputs * tensor.finishCost;
    (tensor.contraction ? features.factorGuards : features.guards) = points * overhangs;
    features.loopTrips = trips - 1;
    features.addressings = 1;
    features.warps = schedule.teams[mapping.team].warps();
    for (size_t a = 0; a < tensor.accesses.size(); ++a)
      if (const Access &access = tensor.accesses[a]; !plan.fromRegister[a])
        countLoads(a, distinctLoads(access, mapping) *
                          (access.inFinish ? serialTrips(tensor, mapping, tensor.rank) : trips));
    if (part.isStored(stage) || plan.place == Place::Shared)
      features.arithmetic += outputs + 3;
    countStores(outputs);
    countSumsAcrossThreads();
  }

  void countSumsAcrossThreads() {
    const Team &team = schedule.teams[mapping.team];
    auto tile = static_cast<double>(tileSize(tensor, mapping));
    int bits = 0;
    for (int axis = tensor.rank; axis < tensor.axisCount(); ++axis)
      if (int d = mapping.axes[axis].dimension; d >= 0)
        bits += team.dimensions[d].laneBits();
    features.laneBits = bits;
    features.shuffles = bits > 0 ? 1.5 * (tile - 1) + bits : 0;
    double partials = static_cast<double>(warpPartials(tensor, schedule, mapping)) *
                      (plan.crossesCluster ? schedule.partition.cluster() : 1);
    if (partials == 1)
      return;
    bool lanesShareTheTile = bits == team.laneShift(-1) && tile <= warpSize;
    double reads = tensor.readers.empty() ? tile / (1 << bits) + tile
                   : lanesShareTheTile    ? partials + tile
                                          : partials * tile;
    features.sharedLoads += reads;
    features.sharedPasses += reads;
    features.addressings += 2;
    features.barriers += 1;
    features.partialSums = partials;
  }

  const Part &part;
  const BlockSchedule &schedule;
  int stage;
  const TensorInfo &tensor;
  const TensorSchedule &plan;
  const Mapping &mapping;
  const Target &target;
  const Coefficients &cost;
};

/// Of a multiprocessor, for one stage of all its resident blocks.
double stageCycles(const Part &part, const BlockSchedule &schedule, int stage, const Target &target,
                   const Coefficients &cost) {
  const TensorSchedule &plan = schedule.tensors[stage];
  if (plan.mapping.kind == Mapping::Kind::Matrix)
    return matrixCycles(part[stage], schedule, plan.extents, plan.mapping.matrix, target.precision,
                        cost);
  ThreadFeatures thread = FeatureCounter(part, schedule, stage, target, cost).features;
  double warps = thread.warps * schedule.resident;
  double alone = plan.mapping.kind == Mapping::Kind::Team ? cost.tiledIssue : cost.flatIssue;
  // A multiprocessor has four schedulers.
  double issuing =
      thread.instructions(cost) * (std::max(std::ceil(warps / 4), alone) + cost.issueStall);
  double moving = thread.memoryPasses(cost) * warps;
  return std::max(issuing, moving) + cost.pipeExposure * std::min(issuing, moving) +
         thread.waiting(cost);
}

/// The most tiles' worth of registers in use at once. Between two sums across threads the CUDA
/// compiler interleaves elementwise stages, so their tiles hardly exist.
int64_t liveRegisters(const Part &part, const BlockSchedule &schedule) {
  std::vector<int> lastUse(part.stageCount());
  for (int i = 0; i < part.stageCount(); ++i) {
    lastUse[i] = i;
    for (size_t a = 0; a < part.subgraph.operands[i].size(); ++a)
      if (schedule.tensors[i].fromRegister[a])
        lastUse[part.subgraph.operands[i][a]] = i;
  }
  std::vector<int> sumsBefore(part.stageCount() + 1);
  for (int i = 0; i < part.stageCount(); ++i) {
    const Mapping &mapping = schedule.tensors[i].mapping;
    bool across = mapping.kind == Mapping::Kind::Team &&
                  llvm::any_of(llvm::drop_begin(mapping.axes, part[i].rank),
                               [](const AxisMapping &axis) { return axis.threads > 1; });
    sumsBefore[i + 1] = sumsBefore[i] + (across ? 1 : 0);
  }
  int64_t live = 0, peak = 0;
  std::vector<int64_t> freed(part.stageCount());
  for (int i = 0; i < part.stageCount(); ++i) {
    if (const Mapping &mapping = schedule.tensors[i].mapping; mapping.kind == Mapping::Kind::Team) {
      bool lasts = sumsBefore[lastUse[i]] > sumsBefore[i + 1];
      int64_t tile = tileSize(part[i], mapping);
      peak = std::max(peak, live + (part[i].contraction ? tile : 0));
      live += lasts ? tile : tile / 8;
      freed[lastUse[i]] += lasts ? tile : tile / 8;
    }
    live -= freed[i];
    peak = std::max(peak, live);
  }
  return peak;
}

} // namespace

double scheduleCycles(const Part &part, const BlockSchedule &schedule, const Target &target,
                      const Coefficients &cost) {
  int threads = schedule.threads * schedule.resident;
  double cycles = cost.blockStart + threads * cost.threadStart;
  for (int i = 0; i < part.stageCount(); ++i)
    cycles += stageCycles(part, schedule, i, target, cost);
  int64_t lacking = liveRegisters(part, schedule) + workingRegisters -
                    std::min(mostRegistersPerThread, registersPerProcessor / threads);
  cycles += static_cast<double>(std::max<int64_t>(lacking, 0) * threads) * cost.spill;
  auto waves = static_cast<double>(ceilDiv(schedule.partition.blocks(), target.processors));
  // A long stream of blocks needs many warps to keep the memory busy. Many small models are none.
  if (schedule.partition.blocks() > int64_t{4} * schedule.resident * target.allProcessors())
    cycles *= std::sqrt(std::max(1.0, 1024.0 / threads));
  return cycles * std::max(1.0, waves / schedule.resident);
}

} // namespace fusec::planning
