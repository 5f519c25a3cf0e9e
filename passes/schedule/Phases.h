// What the phases of a persistent kernel gain from running in the same blocks, step after step.
#pragma once

#include "passes/schedule/BlockSchedule.h"

namespace fusec::planning {

struct ScheduledPart {
  std::unique_ptr<Part> part;
  BlockSchedule schedule;
};

/// The parts of a kernel, in the order of their blocks.
using ScheduledKernel = std::vector<ScheduledPart>;

/// The partition of `part` that gives each block the same shares as `leader` does, if it is legal.
std::optional<Partition> partitionLike(const ScheduledPart &leader, const Part &part,
                                       const Target &target);

/// Leaves a stored value in shared memory if the block that reads it next is the one that wrote it:
/// activations from phase to phase, and parameters and optimizer state from step to step. Returns
/// how many floats at the start of shared memory this takes.
int64_t keepOnChip(std::vector<ScheduledKernel> &phases, const Target &target);

} // namespace fusec::planning
