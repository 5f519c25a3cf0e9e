#include "passes/cost/StageCost.h"

#include "ir/support/Index.h"
#include "passes/cost/ThreadFeatures.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace fusec::planning {
namespace {

/// For addresses and the values in flight within a stage.
constexpr int workingRegisters = 44;
constexpr int mostRegistersPerThread = 255;

/// Of a multiprocessor, for all its resident blocks. `alone` is the cycles per instruction of a
/// warp that has a scheduler to itself.
StageCycles cyclesOf(const ThreadFeatures &thread, int resident, double alone,
                     const Coefficients &cost) {
  double warps = thread.warps * resident, instructions = thread.instructions(cost);
  // A multiprocessor has four schedulers.
  double issuing = instructions * (std::max(std::ceil(warps / 4), alone) + cost.issueStall);
  double moving = thread.memoryPasses(cost) * warps;
  return {thread.fetching(cost), std::max(issuing, moving) +
                                     cost.pipeExposure * std::min(issuing, moving) +
                                     thread.waiting(cost)};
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

StageCycles stageCycles(const Part &part, const BlockSchedule &schedule, int stage,
                        const Target &target, const Coefficients &cost) {
  const TensorSchedule &plan = schedule.tensors[stage];
  StageCycles cycles =
      cyclesOf(featuresOfStage(part, schedule, stage, target, cost), schedule.resident,
               plan.mapping.kind == Mapping::Kind::Flat ? cost.flatIssue : cost.tiledIssue, cost);
  if (plan.mapping.kind == Mapping::Kind::Matrix)
    cycles.perWave +=
        matrixCycles(part[stage], schedule, plan.extents, plan.mapping.matrix, target, cost);
  return cycles;
}

double scheduleCycles(const Part &part, const BlockSchedule &schedule, const Target &target,
                      const Coefficients &cost) {
  int threads = schedule.threads * schedule.resident;
  auto [once, cycles] =
      cyclesOf(featuresOfCopies(part, schedule), schedule.resident, cost.flatIssue, cost);
  cycles += cost.blockStart + threads * cost.threadStart;
  for (int i = 0; i < part.stageCount(); ++i) {
    StageCycles stage = stageCycles(part, schedule, i, target, cost);
    once += stage.once;
    cycles += stage.perWave;
  }
  int64_t lacking = liveRegisters(part, schedule) + workingRegisters -
                    std::min(mostRegistersPerThread, registersPerProcessor / threads);
  cycles += static_cast<double>(std::max<int64_t>(lacking, 0) * threads) * cost.spill;
  int cluster = schedule.partition.cluster();
  cycles += cluster > 1 ? cluster * cost.clusterStart : 0;
  double waves = std::ceil(static_cast<double>(schedule.partition.blocks()) /
                           processorsFor(cluster, target, cost));
  // A long stream of blocks needs many warps to keep the memory busy. Many small models are none.
  if (schedule.partition.blocks() > int64_t{4} * schedule.resident * target.allProcessors())
    cycles *= std::sqrt(std::max(1.0, 1024.0 / threads));
  return cost.kernelStart + once + cycles * std::max(1.0, waves / schedule.resident);
}

} // namespace fusec::planning
