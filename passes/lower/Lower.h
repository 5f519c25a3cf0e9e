// Schedules and emits the kernels of a fusion, and lays out the buffers that they need.
#pragma once

#include "passes/schedule/BlockSchedule.h"

#include <optional>

namespace fusec::planning {

/// With `persistent`, all the kernels agree on it, so that they can be the phases of one.
Plan lowerFusion(const StageProgram &program, const Dataflow &dataflow, const Fusion &fusion,
                 const PlanOptions &options, std::optional<Constraints> persistent = {});

} // namespace fusec::planning
