// Source text for a module. The printers decide nothing.
#pragma once

#include "ir/kernel/Kernel.h"

namespace fusec {

/// One self-contained file: CUDA or C++, as the module's target says.
std::string printSource(const Module &module);

/// What the source is meant to be compiled with, other than the architecture and the file names.
std::vector<std::string> compilerFlags(const Target &target);

} // namespace fusec
