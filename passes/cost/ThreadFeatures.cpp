#include "passes/cost/ThreadFeatures.h"

#include "ir/support/Index.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>
#include <numeric>

namespace fusec::planning {
namespace {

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
      if (subscript.irregular &&
          &*std::ranges::find(subscript.terms, term.axis, &Subscript::Term::axis) != &term)
        continue; // A long subscript may name an axis many times.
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

Sizes globalStrides(const TensorInfo &tensor) { return tensor.layout().strides(tensor.shape()); }

class FeatureCounter {
public:
  FeatureCounter(const Part &part, const BlockSchedule &schedule, int stage, const Target &target,
                 const Coefficients &cost)
      : part(part), schedule(schedule), stage(stage), tensor(part[stage]),
        plan(schedule.tensors[stage]), mapping(plan.mapping), target(target), cost(cost) {
    inTeam() ? countInTeam() : mapping.kind == Mapping::Kind::Flat ? countFlat() : countMatrix();
  }

  ThreadFeatures features;

private:
  [[nodiscard]] bool inTeam() const { return mapping.kind == Mapping::Kind::Team; }
  [[nodiscard]] llvm::ArrayRef<int64_t> shareOf(int other) const {
    return outputExtents(part, schedule, other);
  }
  [[nodiscard]] LaneAddresses lanesOf(const Access &access, llvm::ArrayRef<int64_t> strides) const {
    return laneAddresses(part, schedule, stage, access, strides);
  }
  [[nodiscard]] int widthOf(const Access &access, int other) const {
    if (mapping.kind == Mapping::Kind::Matrix)
      return other == stage && storesPairs(tensor, plan) ? 2 : 1;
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

  void countArithmetic(double points, double outputs) {
    (tensor.contraction ? features.multiplyAdds : features.operations) += points * tensor.bodyCost;
    features.operations += outputs * tensor.finishCost;
  }

  void countMatrix() {
    MatrixWork work(tensor, plan.extents, mapping.matrix, target);
    int64_t warps = std::min<int64_t>(work.tasks, schedule.threads / warpSize);
    auto turns = static_cast<double>(ceilDiv(work.tasks, warps));
    features.warps = static_cast<double>(warps);
    for (int a : {0, 1}) {
      int operand = part.subgraph.operands[stage][a];
      double count = turns * static_cast<double>(work.steps * work.loads[a]);
      if (schedule.tensors[operand].place == Place::Global)
        countLoads(a, count);
      else
        features.sharedPasses +=
            count * cost.fragmentConflict *
            (bankConflicts(lanesOf(tensor.accesses[a], denseStrides(shareOf(operand)))) - 1);
    }
    features.matrixCode = static_cast<double>(
        work.unrolledSteps * (work.loads[0] + work.loads[1] + work.products) + 16 * work.products);
    countStores(turns * static_cast<double>(4 * work.products));
  }

  /// Whether each subscript is the stage's own axis, so that addresses need no decoding.
  [[nodiscard]] bool isPointwise() const {
    return !tensor.reduces() && contiguousRun(tensor, plan.extents) == volume(plan.extents) &&
           llvm::all_of(tensor.accesses, [&](const Access &access) {
             return access.load && std::ranges::equal(access.load->args, tensor.axes,
                                                      [](const Expr &index, const Axis &axis) {
                                                        return sameExpr(index, variable(axis.name));
                                                      });
           });
  }

  void countFlat() {
    int64_t outputs = volume(shareOf(stage));
    auto rounds = static_cast<double>(ceilDiv(outputs, schedule.threads));
    double terms =
        rounds * static_cast<double>(volume(plan.extents)) / static_cast<double>(outputs);
    countArithmetic(terms, rounds);
    features.flatTerms = terms;
    features.flatOutputs = rounds;
    features.flatAxes = isPointwise() ? 0 : rounds * tensor.rank;
    features.trips = (rounds > 8 ? rounds : 1) * std::max(terms / rounds / 32, 1.0);
    features.warps =
        static_cast<double>(ceilDiv(std::min<int64_t>(outputs, schedule.threads), warpSize));
    for (size_t a = 0; a < tensor.accesses.size(); ++a)
      countLoads(a, tensor.accesses[a].inFinish ? rounds : terms);
    countStores(rounds);
    if (plan.crossesCluster) { // One pass sends, and one after a barrier collects.
      features.addressings += 2;
      features.clusterSends += rounds * schedule.partition.cluster();
      features.mailedFloats = static_cast<double>(outputs * schedule.partition.cluster());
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
    countArithmetic(points, outputs);
    (tensor.contraction ? features.factorGuards : features.guards) = points * overhangs;
    features.trips = trips;
    features.loopTrips = trips - 1;
    features.addressings = 1;
    features.warps = schedule.teams[mapping.team].warps();
    for (size_t a = 0; a < tensor.accesses.size(); ++a)
      if (const Access &access = tensor.accesses[a]; !plan.fromRegister[a])
        countLoads(a, distinctLoads(access, mapping) *
                          (access.inFinish ? serialTrips(tensor, mapping, tensor.rank) : trips));
    if (part.isStored(stage) || plan.place == Place::Shared)
      features.operations += outputs + 3;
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
    if (plan.crossesCluster)
      features.mailedFloats = partials * static_cast<double>(volume(shareOf(stage)));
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

} // namespace

void Sectors::add(LaneAddresses addresses, int64_t width, double times) {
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

ThreadFeatures featuresOfStage(const Part &part, const BlockSchedule &schedule, int stage,
                               const Target &target, const Coefficients &cost) {
  return FeatureCounter(part, schedule, stage, target, cost).features;
}

ThreadFeatures featuresOfCopies(const Part &part, const BlockSchedule &schedule) {
  ThreadFeatures features;
  features.warps = static_cast<double>(schedule.threads) / warpSize;
  for (int i = part.stageCount(); i < part.size(); ++i) {
    const TensorSchedule &plan = schedule.tensors[i];
    if (plan.place != Place::Shared)
      continue;
    int64_t floats = volume(plan.extents), run = contiguousRun(part[i], plan.extents);
    int64_t width = std::gcd(run, 4),
            runs = floats / (part[i].layout().isBlocked() ? vectorLength : run);
    features.copies += static_cast<double>(ceilDiv(floats / width, schedule.threads));
    features.copied.sectors += static_cast<double>(floats) / 8 / features.warps;
    features.copied.pieces += static_cast<double>(runs) / features.warps;
    features.copyRounds = 1;
  }
  return features;
}

} // namespace fusec::planning
