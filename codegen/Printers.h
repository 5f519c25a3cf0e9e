// Source text for a module. The printers decide nothing.
#pragma once

#include "ir/kernel/Kernel.h"

namespace fusec {

/// One self-contained file: CUDA or C++, as the module's target says.
std::string printSource(const Module &module);

/// One kernel's pieces of that file, from which smaller files can be made.
struct PrintedKernel {
  std::string phase; ///< In a persistent module: the function that its launches call.
  std::string entry; ///< Empty if it runs another's code.
};

/// How many there are: the module's kernels, and then the persistent one if there is one.
inline size_t printedKernels(const Module &module) {
  return module.kernels.size() + (module.persistent ? 1 : 0);
}
PrintedKernel printKernel(const Module &module, size_t index);

/// A self-contained file: `code`, after the helpers that it uses.
std::string withHelpers(const std::string &code, const Module &module);

/// What the source is meant to be compiled with, other than the architecture and the file names.
std::vector<std::string> compilerFlags(const Target &target);

} // namespace fusec
