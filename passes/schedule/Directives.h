// Between a part's schedule as the IR states it, by names, and as the planner works with it.
#pragma once

#include "passes/schedule/BlockSchedule.h"

namespace fusec::planning {

/// The decisions in `schedule`, whose values need not be placed yet.
PartSchedule stateSchedule(const Part &part, const Group &group, const BlockSchedule &schedule);

/// Without a partition.
Group resolveGroup(const Dataflow &dataflow, const PartSchedule &stated);

/// The inverse of stateSchedule(), with the values placed. Throws an Error at the first directive
/// that is not legal for its stages.
BlockSchedule resolveSchedule(const Part &part, const PartSchedule &stated, const Target &target);

/// From each tensor of a subgraph to its counterpart in another with the same signature.
using Renaming = std::map<std::string, std::string>;

PartSchedule renamed(PartSchedule part, const Renaming &names);

} // namespace fusec::planning
