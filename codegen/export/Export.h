// A model as source code for other tools. Each function takes a parsed model, after its rules.
#pragma once

#include "ir/graph/Graph.h"
#include "ir/language/UpdateRules.h"
#include "passes/Planner.h"

namespace fusec::exports {

/// Operators that run as one torch.autograd.Function.
struct FusedCall {
  std::vector<NodeId> nodes;          ///< In order. Only the last one's value is used outside.
  std::vector<NodeId> inputs;         ///< The function's first arguments.
  std::vector<std::string> tensors;   ///< The saved names of the rest.
  std::string function, evalFunction; ///< The same where evaluation does not differ.
};

struct TritonKernels {
  std::string source;
  std::vector<FusedCall> calls;
  std::vector<std::string> refusals; ///< For each operator that is left to PyTorch, the reason.
};

/// Kernels for the normalizations, the activations next to them, and the user's own operators.
TritonKernels printTriton(const Graph &model, FuseLevel fuse);

/// An nn.Module and a script that trains it. `weights` is a file beside it, or "".
std::string printTorch(const Graph &model, const std::string &weights,
                       const TritonKernels &triton = {});

/// Statements that fill `float *row` from the doubles `step`, `steps` and `steps_per_epoch`.
std::string printCppSettings(const SettingsTable &table);

/// By file name, the sources of a library with a C interface around the two steps.
std::map<std::string, std::string> printCudaLibrary(const Graph &model, Module train,
                                                    Module predict);

} // namespace fusec::exports
