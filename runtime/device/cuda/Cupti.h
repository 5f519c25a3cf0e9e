// Kernel durations from CUPTI's activity records, which see inside graphs and add no gaps.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace fusec {

/// The microseconds of each run in their order, by the name of its function.
using KernelDurations = std::map<std::string, std::vector<double>>;

/// Records the kernels that `work` launches and waits for. Throws an Error if CUPTI is missing, or
/// taken by a profiler such as Nsight.
KernelDurations traceKernels(const std::function<void()> &work);

} // namespace fusec
