// What each kernel holds in the model's own words, and the name that it gets from that.
#pragma once

#include "passes/fuse/Fusion.h"

#include <set>

namespace fusec::planning {

struct KernelContents {
  std::set<Direction> directions;
  /// In the order in which they run. A stage that an earlier kernel has computed does not count.
  std::vector<Origin> origins;

  /// Ascending indices into StageProgram::operators.
  [[nodiscard]] std::vector<int> operators() const;
  /// "conv", "norm backward", "fc update".
  [[nodiscard]] std::vector<std::string> labels(const StageProgram &program) const;
};

std::vector<KernelContents> findContents(const Dataflow &dataflow,
                                         const std::vector<KernelGroups> &kernels);

/// C identifiers that differ from each other.
std::vector<std::string> nameKernels(const StageProgram &program,
                                     const std::vector<KernelContents> &kernels);

} // namespace fusec::planning
