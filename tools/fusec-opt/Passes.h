// The passes that fusec-opt can run by name.
#pragma once

#include "passes/Pipeline.h"
#include "passes/Planner.h"

#include <optional>
#include <variant>

namespace fusec {

/// The IR at one of its levels, or text that no pass can take any further.
using Program = std::variant<Graph, StageProgram, ScheduledProgram, Module, std::string>;

/// What the command line says.
struct PassOptions {
  PlanOptions plan;
  StepKind step = StepKind::Train;
  std::optional<int> mode;
  std::vector<std::shared_ptr<const SourceFile>> rules;
  std::map<std::string, double> costs;
};

template <typename Input> struct NamedPass {
  std::string_view name;
  std::string_view summary;
  std::function<Program(Input, const PassOptions &)> run;
};

template <typename Input> using PassTable = std::vector<NamedPass<Input>>;

/// JSON, with `overrides` in place of the coefficients of those names.
std::string printEstimates(const ScheduledProgram &program,
                           const std::map<std::string, double> &overrides);

PassTable<Graph> passesOnGraphs();
PassTable<StageProgram> passesOnStages();
PassTable<ScheduledProgram> passesOnSchedules();
PassTable<Module> passesOnKernels();

} // namespace fusec
