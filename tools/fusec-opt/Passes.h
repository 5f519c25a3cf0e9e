// The passes that fusec-opt can run by name.
#pragma once

#include "ir/Graph.h"
#include "ir/Kernel.h"
#include "ir/Stage.h"
#include "passes/Planner.h"

#include <optional>
#include <span>
#include <variant>

namespace fusec {

/// The IR at one of its levels, or text that no pass can take any further.
using Program = std::variant<Graph, StageProgram, Module, std::string>;

/// What the command line says.
struct PassOptions {
  PlanOptions plan;
  std::optional<int> mode;
  std::vector<std::shared_ptr<const SourceFile>> rules;
};

template <typename Input> struct Pass {
  const char *name;
  const char *description;
  Program (*run)(Input input, const PassOptions &options);
};

std::span<const Pass<Graph>> graphPasses();
std::span<const Pass<StageProgram>> stagePasses();
std::span<const Pass<Module>> kernelPasses();

} // namespace fusec
