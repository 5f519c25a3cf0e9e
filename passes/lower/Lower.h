// From a schedule to kernels and the buffers that they need.
#pragma once

#include "passes/Planner.h"

namespace fusec::planning {

/// lowerSchedule() without the passes on kernels.
Plan emitKernels(const ScheduledProgram &program, bool stageClocks);

} // namespace fusec::planning
