#include "codegen/Persistent.h"

#include "ir/support/Feed.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec {

Kernel persistentKernel(const Module &module) {
  Kernel whole{persistentKernelName};
  for (const Kernel &phase : module.kernels) {
    whole.blocks = std::max(whole.blocks, phase.blocks);
    whole.threads = phase.threads;
    whole.cluster = std::max(whole.cluster, phase.cluster);
    whole.sharedBytes = std::max(whole.sharedBytes, phase.sharedBytes);
    for (const std::string &argument : phase.arguments)
      if (!llvm::is_contained(whole.arguments, argument))
        whole.arguments.push_back(argument);
  }
  whole.blocks += (whole.cluster - whole.blocks % whole.cluster) % whole.cluster;
  whole.sharedBytes = (whole.sharedBytes + 15) / 16 * 16 + int64_t{sizeof(Feed)};
  return whole;
}

} // namespace fusec
