#include "passes/schedule/Scheduler.h"

#include <numeric>

namespace fusec::planning {
namespace {

int64_t workOf(const Dataflow &dataflow, const Group &group) {
  int64_t iterations = 0;
  for (int stage : group.stages)
    iterations += dataflow[stage].iterations;
  return iterations;
}

Constraints constraintsOf(const Dataflow &dataflow, const KernelGroups &groups, const Group &group,
                          const std::optional<Constraints> &persistent) {
  if (groups.size() == 1)
    return persistent.value_or(Constraints{});
  if (!persistent)
    return {threadsSideBySide, 1};
  // The parts of a phase share out the blocks by their work.
  int64_t total = 0;
  for (const Group &other : groups)
    total += workOf(dataflow, other);
  int64_t spare = persistent->mostBlocks - 2 * static_cast<int64_t>(groups.size() + 1);
  return {persistent->threads, 1,
          2 + std::max<int64_t>(spare, 0) * workOf(dataflow, group) / total};
}

BlockSchedule schedulePart(const Part &part, const PlanOptions &options,
                           const Constraints &constraints, KernelReport &report) {
  if (!options.target.cuda)
    return scheduleForCpu(part, options.target);
  auto rank = options.tuning.ranks.find(report.name);
  size_t chosen = rank == options.tuning.ranks.end() ? 0 : rank->second;
  bool counts = rank != options.tuning.ranks.end() && chosen == 0;
  std::vector<BlockSchedule> candidates =
      scheduleForGpu(part, options.target, constraints, counts ? SIZE_MAX : chosen + 1);
  report.candidates = std::max(report.candidates, static_cast<int>(candidates.size()));
  BlockSchedule &schedule = candidates[std::min(chosen, candidates.size() - 1)];
  placeValues(part, options.target, schedule);
  return std::move(schedule);
}

} // namespace

std::vector<ScheduledKernel> scheduleKernels(const Dataflow &dataflow, const Fusion &fusion,
                                             const PlanOptions &options,
                                             const std::optional<Constraints> &persistent,
                                             std::vector<KernelReport> &reports) {
  // The longest phase goes first, so that the others can share out their work as it does.
  std::vector<size_t> order(fusion.kernels.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t k) { return fusion.kernels[k][0].partition.cycles; });
  std::vector<ScheduledKernel> kernels(order.size());
  for (size_t k : order) {
    const KernelGroups &groups = fusion.kernels[k];
    for (const Group &group : groups) {
      auto part = std::make_unique<Part>(dataflow, group, options.target);
      Constraints constraints = constraintsOf(dataflow, groups, group, persistent);
      if (persistent && k != order[0] && groups.size() == 1 && !group.isUpdate)
        constraints.preferred = partitionLike(kernels[order[0]][0], *part, options.target);
      BlockSchedule schedule = schedulePart(*part, options, constraints, reports[k]);
      kernels[k].push_back({&group, std::move(part), std::move(schedule)});
    }
  }
  return kernels;
}

} // namespace fusec::planning
