// The kernel that runs many steps of a persistent module, as its printer and its launch agree on
// it.
#pragma once

#include "ir/kernel/Kernel.h"

namespace fusec {

constexpr const char *persistentKernelName = "persistent_steps";

/// It has no body, and a copy of the Feed ends its shared memory. `arrivals` must start as 0.
///
/// extern "C" __global__ void name(const Feed *feed, int steps, unsigned *arrivals, float
/// *argument...)
Kernel persistentKernel(const Module &module);

} // namespace fusec
