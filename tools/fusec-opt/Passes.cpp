#include "tools/fusec-opt/Passes.h"

#include "codegen/Printers.h"

namespace fusec {

std::span<const Pass<Graph>> graphPasses() {
  static const std::vector<Pass<Graph>> passes = {};
  return passes;
}

std::span<const Pass<StageProgram>> stagePasses() {
  static const std::vector<Pass<StageProgram>> passes = {
      {"plan", "Fuse and schedule stages into kernels",
       [](StageProgram program, const PassOptions &options) -> Program {
         return planKernels(std::move(program), options.plan).module;
       }},
  };
  return passes;
}

std::span<const Pass<Module>> kernelPasses() {
  static const std::vector<Pass<Module>> passes = {
      {"emit", "Print CUDA or C++, as the module's target says",
       [](Module module, const PassOptions &) -> Program { return printSource(module); }},
  };
  return passes;
}

} // namespace fusec
