// Names kernels, and says what they hold in the model's own words.
#pragma once

#include "passes/schedule/BlockSchedule.h"

#include <set>

namespace fusec::planning {

class Reporter {
public:
  Reporter(const StageProgram &program, const Dataflow &dataflow)
      : program(program), dataflow(dataflow) {}

  /// Sets the kernel's name, operators and direction. Kernels must come in their order.
  KernelReport introduce(const KernelGroups &groups, Kernel &kernel);

  void describePart(const Group &group, const Part &part, const BlockSchedule &schedule, bool onGpu,
                    KernelReport &report) const;

private:
  std::string uniqueName(const std::vector<int> &operators, const std::set<Direction> &directions);

  const StageProgram &program;
  const Dataflow &dataflow;
  std::set<std::string> kernelNames;
  std::set<int> introduced; ///< Stages of earlier kernels: later ones only recompute them.
};

} // namespace fusec::planning
