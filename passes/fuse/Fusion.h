// Decides which stages share a kernel.
#pragma once

#include "passes/Planner.h"
#include "passes/fuse/Partition.h"

namespace fusec::planning {

/// Stages that one partition covers.
struct Group {
  std::vector<int> stages; ///< Ascending. A recomputed stage may be in several groups.
  std::vector<Ownership> ownership;
  Partition partition;
  bool isUpdate = false;         ///< It updates parameters or statistics.
  bool repeatsQuotients = false; ///< See PartSchedule. The scheduler sets it.
  std::string cut;               ///< Why it did not join the group before it.
};

/// With no partition yet.
Group groupOf(const std::map<int, Ownership> &stages);

/// The groups of one kernel do not depend on each other, and run side by side.
using KernelGroups = std::vector<Group>;

struct Fusion {
  std::vector<KernelGroups> kernels;
  std::vector<std::string> refusedRules;
};

/// Inlines the values inside an operator that are read in one place.
void inlineWithinOperators(StageProgram &program);

/// With `recomputeProducts`, no kernel stores what isCheapProduct().
Fusion fuseStages(const StageProgram &program, const Dataflow &dataflow, FuseLevel level,
                  const Target &target, bool recomputeProducts);

} // namespace fusec::planning
