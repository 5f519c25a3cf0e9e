// Passes on the kernel level.
#pragma once

#include "ir/kernel/Kernel.h"
#include "ir/stage/Stage.h"

#include <span>

namespace fusec::planning {

struct KernelPass {
  std::string_view name;
  std::string_view summary;
  void (*run)(Module &);
};

/// In the order in which they run.
std::span<const KernelPass> kernelPasses();

void shareKernels(Module &module);
void synchronizePhases(Module &module);
void predicateLoads(Module &module);
void mergeNests(Module &module);
void blockSums(Module &module);
void nameSubexpressions(Module &module);
void allocateWorkspace(Module &module);

/// Gives `kernel` the code and the launch of `original`. It keeps its name and its arguments.
void runAs(Kernel &kernel, const Kernel &original);

/// Adds blocks to `kernel` that bring the next step's images into the cache while this step ends.
void prefetchBatch(const StageProgram &program, Kernel &kernel);

} // namespace fusec::planning
