// How kernels whose tensors exceed the last cache leave in it what the next ones read.
#pragma once

#include "ir/schedule/Schedule.h"
#include "passes/fuse/Dataflow.h"

#include <set>

namespace fusec::tiling {

struct CacheUse {
  bool inOrder = false; ///< All blocks go through the samples together, also for a sum over them.
  /// It starts with the last samples, because the kernel before ended with them.
  bool backwards = false;
  /// The inputs that would leave the cache before they are read again. They make room first.
  std::set<std::string> spent;
};

/// Per kernel.
std::vector<CacheUse> planCacheUse(const ScheduledProgram &program,
                                   const planning::Dataflow &dataflow);

} // namespace fusec::tiling
