#include "passes/kernel/Passes.h"

namespace fusec::planning {

std::span<const KernelPass> kernelPasses() {
  static constexpr KernelPass passes[] = {
      {"share-kernels", "Let kernels that are equal but for names run one function", shareKernels},
      {"allocate-workspace", "Give temporaries offsets; those that never meet share memory",
       allocateWorkspace},
  };
  return passes;
}

} // namespace fusec::planning
