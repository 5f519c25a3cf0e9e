// Passes on the kernel level.
#pragma once

#include "ir/kernel/Kernel.h"
#include "ir/stage/Stage.h"

namespace fusec::planning {

/// Adds blocks to `kernel` that bring the next step's images into the cache while this step ends.
void prefetchBatch(const StageProgram &program, Kernel &kernel);

/// Gives each Temporary its offset in the workspace. Those that are never live together share it.
void allocateWorkspace(Module &module);

} // namespace fusec::planning
