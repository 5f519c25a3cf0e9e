#include "tools/fusec/Inspect.h"

#include "runtime/tune/Tuner.h"
#include "tools/fusec/Report.h"
#include "tools/fusec/Terminal.h"

namespace fusec {

InspectFlags::InspectFlags()
    : cuda("dump-cuda", "", "Print the step as one CUDA file", inspectCategory),
      cpp("dump-cpp", "", "Print the step as one C++ file, for the CPU", inspectCategory),
      dot("dump-dot", "", "Print a Graphviz graph with a box for each kernel", inspectCategory),
      explain("explain", "", "Say which rules fired, what each kernel holds, and why",
              inspectCategory),
      ir("dump-ir", "level",
         "Print the IR: graph, stages, schedule, kernels, a pass's name, or all for every pass "
         "(default: the four levels)",
         inspectCategory),
      step("step", "train|evaluate", "The step to print (default: train)", inspectCategory) {
  ir.setValueExpectedFlag(llvm::cl::ValueOptional);
}

bool InspectFlags::any() const { return *cuda || *cpp || *dot || *explain || ir.given(); }

static std::vector<std::string> irLevels() {
  std::vector<std::string> levels{"graph"};
  for (const auto &pass : graphPasses())
    levels.emplace_back(pass.name);
  levels.emplace_back("lower");
  for (const auto &pass : stagePasses())
    levels.emplace_back(pass.name);
  levels.insert(levels.end(), {"stages", "schedule", "kernels", "all"});
  return levels;
}

/// One level is printed bare, so that fusec-opt can read it. Several get a heading each.
static void printIr(const std::string &level, const Graph &model, StepKind kind,
                    const PlanOptions &options) {
  auto show = [&](std::string_view name, bool isLevel, const std::function<std::string()> &text) {
    if (level == name)
      printText(text());
    else if (level == "all" ? name != "stages" : level.empty() && isLevel)
      printText(formatted("# ----- {}{} -----\n{}\n", isLevel ? "" : "after ", name, text()));
  };
  show("graph", true, [&] { return printGraph(model); });
  if (level == "graph")
    return;
  PassObserver observer{[&](std::string_view pass, const Graph &graph) {
                          show(pass, false, [&] { return printGraph(graph); });
                        },
                        [&](std::string_view pass, const StageProgram &stages) {
                          show(pass, false, [&] { return printStages(stages); });
                        }};
  StageProgram program = buildStep(model, kind, observer, options.target.precision);
  show("stages", true, [&] { return printStages(program); });
  show("schedule", true, [&] { return printSchedule(scheduleStages(program, options)); });
  show("kernels", true, [&] { return printModule(planKernels(program, options).module); });
}

void InspectFlags::run(const Invocation &invocation, const DeviceFlags &device,
                       const LoadedModel &model, PlanOptions options,
                       const std::string &jsonPath) const {
  if (*cuda && *cpp)
    throw UsageError("--dump-cuda and --dump-cpp are for different devices; give one of them");
  StepKind kind = choice(step, {"train", "evaluate"}) == 1 ? StepKind::Evaluate : StepKind::Train;
  options.target =
      device.target(invocation, *cuda || *cpp ? std::optional(*cuda) : std::optional<bool>());
  if (options.tuning != Tuning() && kind != StepKind::Train)
    throw UsageError("--schedule is for the training step");
  if (options.tuning != Tuning())
    checkTuning(model.graph, options);
  if (ir.given()) {
    if (!ir.empty())
      choice(ir, irLevels());
    printIr(*ir, model.graph, kind, options);
  }
  if (!*cuda && !*cpp && !*dot && !*explain && jsonPath.empty())
    return;

  PlannedStep planned = planStep(model.graph, kind, options);
  if (*explain)
    printExplanation(model, planned);
  else
    warnOfRefusedRules(planned.plan);
  if (*dot)
    printText(drawKernels(model.graph, planned));
  if (*cuda || *cpp)
    printText(editableSource(planned.plan.module));
  if (!jsonPath.empty())
    writeJson(jsonPath,
              llvm::json::Object{{"launches_per_step", std::ssize(planned.plan.module.kernels)},
                                 {"persistent", planned.plan.module.persistent},
                                 {"explain", explanationJson(model, planned)}});
}

} // namespace fusec
