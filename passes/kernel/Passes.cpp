#include "passes/kernel/Passes.h"

namespace fusec::planning {

std::span<const KernelPass> kernelPasses() {
  static constexpr KernelPass passes[] = {
      {"share-kernels", "Let kernels that are equal but for names run one function", shareKernels},
      {"synchronize-phases", "Make each phase wait for the one before, and close its mailboxes",
       synchronizePhases},
      {"predicate-loads", "Keep a GPU's named, guarded loads out of branches", predicateLoads},
      {"merge-nests", "Make one loop or condition of a nest that reads as well so", mergeNests},
      {"block-sums", "Add a long sum block by block, so that its error does not grow", blockSums},
      {"name-subexpressions", "Name what a loop's addresses and a stage's formulas repeat",
       nameSubexpressions},
      {"allocate-workspace", "Give temporaries offsets; those that never meet share memory",
       allocateWorkspace},
  };
  return passes;
}

} // namespace fusec::planning
