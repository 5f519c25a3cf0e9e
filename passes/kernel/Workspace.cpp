#include "passes/kernel/Passes.h"
#include "passes/schedule/Allocation.h"

namespace fusec::planning {

void allocateWorkspace(Module &module) {
  constexpr int64_t alignment = 64;
  std::map<std::string, std::pair<int, int>> lifetimes;
  int index = 0;
  for (const Kernel &kernel : module.kernels) {
    for (const std::string &argument : kernel.arguments)
      lifetimes.try_emplace(argument, index, index).first->second.second = index;
    ++index;
  }
  std::vector<LiveRange> ranges;
  for (Buffer &buffer : module.buffers)
    if (buffer.role == Role::Temporary)
      ranges.push_back({buffer.elements, lifetimes[buffer.name].first,
                        lifetimes[buffer.name].second, &buffer.offset});
  module.workspaceElements = allocateRanges(ranges, alignment);
}

} // namespace fusec::planning
