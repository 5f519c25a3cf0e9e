// Schedules and emits the kernels of a fusion, and lays out the buffers that they need.
#pragma once

#include "passes/schedule/Schedule.h"

#include <optional>

namespace fusec::planning {

/// The block size of a kernel whose parts run side by side.
constexpr int threadsOfSharedKernel = 256;

/// With `persistent`, all the kernels agree on it, so that they can be the phases of one.
Plan assemble(const StageProgram &program, const Digest &digest, const Fusion &fusion,
              const PlanOptions &options, std::optional<Constraints> persistent = {});

} // namespace fusec::planning
