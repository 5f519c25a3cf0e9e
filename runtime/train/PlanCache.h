// Plans, kept between runs beside the code that is compiled from them.
#pragma once

#include "passes/Planner.h"
#include "runtime/device/Cache.h"

namespace fusec {

/// What planKernels() returns, from `cache` if it holds that.
Plan planThroughCache(StageProgram program, const PlanOptions &options, Cache &cache);

} // namespace fusec
