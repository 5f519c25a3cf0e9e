// fusec verify: checks rules, gradients, passes and compiled kernels numerically.
#include "runtime/verify/Verify.h"

#include "tools/fusec/Options.h"
#include "tools/fusec/Terminal.h"

namespace cl = llvm::cl;

namespace fusec {
namespace {

/// Returns whether every rewrite is sound.
bool verifyRules(const RuleSet &rules) {
  bool sound = true;
  for (const Rule &rule : rules.rules) {
    if (rule.fromMode)
      continue;
    if (rule.kind != Rule::Kind::Rewrite) {
      printLine("skipped  {} {}: only a rewrite claims to keep the function",
                rule.kind == Rule::Kind::Fuse ? "fuse" : "replace", rule.name);
      continue;
    }
    RuleVerdict verdict = checkRewrite(rule, rules);
    if (verdict.counterexample) {
      printLine("FAILED   rewrite {}", rule.name);
      printDiagnostic(unsoundRewrite(rule, verdict).what());
      sound = false;
      continue;
    }
    printLine("ok       rewrite {}: values and gradients agree on {} in {}", rule.name,
              counted(verdict.trials, "input"), counted(verdict.cases, "case"));
    if (verdict.tieBreak)
      printNote(
          formatted("where inputs tie, the sides of '{}' choose different gradients, as for {}",
                    rule.name, *verdict.tieBreak));
  }
  return sound;
}

bool report(const std::string &what, const Mismatch &mismatch) {
  printLine("{:<8} {}", mismatch ? "FAILED" : "ok", what);
  if (mismatch)
    printDiagnostic("error: " + *mismatch);
  return !mismatch;
}

/// The loop iterations that one check is worth: a few seconds of the interpreter.
constexpr int64_t affordableIterations = 2'000'000'000;

Graph loadWithBatch(const std::string &path, const ModelFlags &flags, int64_t batch) {
  ModelOptions options = flags.modelOptions();
  options.batch = batch;
  Graph model = parseModel(readSource(path), options);
  applyRules(model, parseRules(flags.chosenMode(), flags.ruleFiles(), model.library));
  return model;
}

/// The checks that need no device cost many runs of the interpreter, so they take a small batch.
bool verifyDerivation(const std::string &path, const ModelFlags &flags, uint64_t seed) {
  constexpr int64_t fewestGroups = 4;
  Graph model = loadWithBatch(path, flags, 4);
  StageProgram program = buildStep(model, StepKind::Gradients);
  int64_t parameters = std::ranges::count(program.sources, Role::Parameter, &Source::role);
  int64_t groups =
      std::min(parameters, std::max(affordableIterations / loopIterations(program), fewestGroups));
  CheckOptions check{.seed = seed, .samples = 3, .groups = static_cast<int>(groups)};
  bool passed =
      report("the optimizing passes keep the results", checkPasses(model, StepKind::Train, check));
  return report(formatted("the gradients agree with finite differences ({}, {}, on {} samples)",
                          counted(parameters, "parameter"),
                          groups < parameters ? formatted("in {} groups", groups) : "one by one",
                          check.samples),
                checkGradients(model, StepKind::Gradients, check)) &&
         passed;
}

/// Halves a batch that would keep the interpreter busy for minutes.
void shrinkBatch(Graph &model, const std::string &path, const ModelFlags &flags) {
  int64_t own = model.recipe.batch, batch = own;
  int64_t perSample = loopIterations(buildStep(model, StepKind::Train)) / own;
  while (batch >= 8 && batch * perSample > affordableIterations)
    batch /= 2;
  if (batch == own)
    return;
  printNote(formatted("to save time, the kernels are those for a batch of {}; --batch {} checks "
                      "the ones that train",
                      batch, own));
  model = loadWithBatch(path, flags, batch);
}

bool verifyKernels(const LoadedModel &model, const OpenedDevice &opened, uint64_t seed) {
  PlanOptions plan{opened.target(), model.fuse};
  auto batch = static_cast<int>(model.graph.recipe.batch);
  bool passed = true;
  auto check = [&](const char *name, StepKind kind, int samples) {
    StepCheck step(model.graph, kind, plan.target.precision, {seed, samples});
    Module module = planKernels(step.program(), plan).module;
    std::string what =
        formatted("the {} step agrees with the interpreter ({}, {} of {})", name,
                  counted(std::ssize(module.kernels), "kernel"), samples, counted(batch, "sample"));
    passed &= report(what, step.compare(*opened.device, std::move(module)));
  };
  check("training", StepKind::Train, batch);
  if (batch > 1)
    check("training", StepKind::Train, batch / 3 + 1);
  check("evaluation", StepKind::Evaluate, batch);
  return passed;
}

} // namespace

int verifyCommand(const Invocation &invocation) {
  cl::opt<std::string> path(cl::Positional, cl::desc("[MODEL]"));
  ModelFlags modelFlags;
  DeviceFlags deviceFlags;
  Option<long long> seedOption("seed", "n", "Of the random weights and images (default: 0)");
  invocation.parse();
  if (path.empty() && modelFlags.rules.empty())
    throw UsageError("verify needs a MODEL, or --rules FILE, or both");
  deviceFlags.validate(invocation);
  uint64_t seed = bounded(seedOption, 0, INT64_MAX).value_or(0);

  // The rules may use the model's definitions.
  std::shared_ptr<const Library> library;
  if (!path.empty())
    library = parseModel(readSource(path), modelFlags.modelOptions()).library;
  if (!verifyRules(parseRules(modelFlags.chosenMode(), modelFlags.ruleFiles(), library)))
    return 1;
  if (path.empty())
    return 0;

  LoadedModel model = modelFlags.load(path);
  OpenedDevice device = deviceFlags.open(invocation);
  printDiagnostic("device: " + device.description());
  bool derived = verifyDerivation(path, modelFlags, seed);
  if (!modelFlags.batch.given())
    shrinkBatch(model.graph, path, modelFlags);
  return verifyKernels(model, device, seed) && derived ? 0 : 1;
}

} // namespace fusec
