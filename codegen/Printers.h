// Source text for a module. The printers decide nothing.
#pragma once

#include "ir/kernel/Kernel.h"

namespace fusec {

/// One self-contained file: CUDA or C++, as the module's target says.
std::string printSource(const Module &module);

/// The pieces of that file, from which smaller ones can be made.
struct PrintedModule {
  std::string phases; ///< Of a persistent module: the functions that its kernels call.
  std::vector<std::string> kernels; ///< Those with code of their own. The persistent one is last.
};

PrintedModule printKernels(const Module &module);

/// A self-contained file: `code`, after the helpers that it uses.
std::string withHelpers(const std::string &code, const Module &module);

/// What the source is meant to be compiled with, other than the architecture and the file names.
std::vector<std::string> compilerFlags(const Target &target);

} // namespace fusec
