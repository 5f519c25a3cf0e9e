// Reads the IR as text, runs named passes, verifies after each and prints the result.
#include "tools/fusec-opt/Passes.h"

#include "ir/language/Model.h"

#include <llvm/Support/CommandLine.h>
#include <llvm/Support/Path.h>
#include <llvm/Support/raw_ostream.h>

#include <cmath>

namespace fusec {
namespace {

namespace cl = llvm::cl;

enum class Level { ByExtension, Model, Graph, Stages, Schedule, Kernels };

cl::OptionCategory category("fusec-opt options");
cl::opt<std::string> inputPath(cl::Positional, cl::desc("<input>"), cl::init("-"),
                               cl::cat(category));
cl::opt<Level>
    inputLevel("from", cl::desc("What the input holds (default: by its extension)"),
               cl::values(clEnumValN(Level::Model, "model", "A model (.cnn)"),
                          clEnumValN(Level::Graph, "graph", "A graph (.graph)"),
                          clEnumValN(Level::Stages, "stages", "Stages (.stages)"),
                          clEnumValN(Level::Schedule, "schedule", "A schedule (.schedule)"),
                          clEnumValN(Level::Kernels, "kernels", "Kernels (.kernels)")),
               cl::init(Level::ByExtension), cl::cat(category));
cl::list<std::string> passNames("passes", cl::desc("The passes to run, in order"),
                                cl::value_desc("a,b,..."), cl::CommaSeparated, cl::cat(category));
cl::opt<bool> listPasses("list-passes", cl::desc("List the passes of each level"),
                         cl::cat(category));
cl::opt<std::string> arch("arch", cl::desc("Plan for a GPU such as sm_90, or for the cpu"),
                          cl::init("sm_90"), cl::cat(category));
cl::opt<FuseLevel> fuse("fuse", cl::desc("What may share a kernel"),
                        cl::values(clEnumValN(FuseLevel::None, "none", "Nothing"),
                                   clEnumValN(FuseLevel::Rules, "rules", "What the rules say"),
                                   clEnumValN(FuseLevel::All, "all", "All that pays (default)")),
                        cl::init(FuseLevel::All), cl::cat(category));
cl::opt<Precision> precision("precision", cl::desc("Of contractions"),
                             cl::values(clEnumValN(Precision::F32, "f32", "The default"),
                                        clEnumValN(Precision::Tf32, "tf32", "Tensor cores"),
                                        clEnumValN(Precision::Bf16, "bf16", "Tensor cores"),
                                        clEnumValN(Precision::F16, "f16", "Tensor cores")),
                             cl::init(Precision::F32), cl::cat(category));
cl::opt<StepKind> step(
    "step", cl::desc("The kind of step to build"),
    cl::values(clEnumValN(StepKind::Train, "train", "Forward, backward and update (default)"),
               clEnumValN(StepKind::Evaluate, "evaluate", "Forward only"),
               clEnumValN(StepKind::Gradients, "gradients", "Gradients in place of updates"),
               clEnumValN(StepKind::Operator, "operator", "Forward and backward on arguments")),
    cl::init(StepKind::Train), cl::cat(category));
cl::list<std::string> constants("set", cl::desc("Override a constant of the model"),
                                cl::value_desc("name=value"), cl::cat(category));
cl::opt<int> mode("mode", cl::desc("Add the rules of a mode"), cl::cat(category));
cl::list<std::string> rulePaths("rules", cl::desc("Add a rule file"), cl::value_desc("file"),
                                cl::cat(category));
cl::list<std::string> costs("cost", cl::desc("Override a coefficient, for the pass `estimate`"),
                            cl::value_desc("name=value"), cl::cat(category));
cl::list<std::string> tuning("schedule", cl::desc("Set a kernel's rank or a plan's choice"),
                             cl::value_desc("name=number,..."), cl::CommaSeparated,
                             cl::cat(category));

Target chosenTarget() {
  if (arch == "cpu")
    return Target::cpu();
  llvm::StringRef digits = arch;
  int number = 0;
  if (!digits.consume_front("sm_") || digits.getAsInteger(10, number) || number < 75)
    fail("--arch takes cpu, or sm_75 or newer, not '{}'", arch.getValue());
  return Target::typicalCuda(number);
}

PassOptions chosenOptions() {
  PassOptions options;
  options.plan.target = chosenTarget();
  options.plan.target.precision = precision;
  options.plan.fuse = fuse;
  options.step = step;
  if (mode.getNumOccurrences() > 0)
    options.mode = mode;
  for (const std::string &path : rulePaths)
    options.rules.push_back(readSource(path));
  for (llvm::StringRef setting : costs) {
    double &value = options.costs[setting.split('=').first.str()];
    if (setting.split('=').second.getAsDouble(value) || !std::isfinite(value) || value <= 0)
      fail("--cost takes NAME=NUMBER with a number above 0, not '{}'", setting.str());
  }
  for (llvm::StringRef setting : tuning) {
    auto [name, digits] = setting.split('=');
    int value = 0;
    if (digits.getAsInteger(10, value) || value < 0)
      fail("--schedule takes NAME=NUMBER with a whole number from 0, not '{}'", setting.str());
    setTuning(options.plan.tuning, name.str(), value);
  }
  return options;
}

Graph readModel() {
  std::vector<std::string> warnings;
  ModelOptions options{.warnings = &warnings};
  for (llvm::StringRef setting : constants)
    options.constants[setting.split('=').first.str()] = setting.split('=').second.str();
  Graph graph = parseModel(readSource(inputPath), options);
  for (const std::string &warning : warnings)
    llvm::errs() << warning << "\n";
  return graph;
}

Program readProgram() {
  auto holds = [](Level level, llvm::StringRef extension) {
    return inputLevel == Level::ByExtension
               ? llvm::sys::path::extension(inputPath).lower() == extension
               : inputLevel == level;
  };
  if (holds(Level::Model, ".cnn"))
    return readModel();
  if (holds(Level::Graph, ".graph"))
    return parseGraph(readSource(inputPath));
  if (holds(Level::Stages, ".stages"))
    return parseStages(readSource(inputPath));
  if (holds(Level::Schedule, ".schedule"))
    return parseSchedule(readSource(inputPath));
  if (holds(Level::Kernels, ".kernels"))
    return parseModule(readSource(inputPath));
  fail("say with --from what '{}' holds", inputPath.getValue());
}

void verify(const Program &program) {
  if (const auto *graph = std::get_if<Graph>(&program))
    verifyGraph(*graph);
  else if (const auto *stages = std::get_if<StageProgram>(&program))
    verifyStages(*stages);
  else if (const auto *schedule = std::get_if<ScheduledProgram>(&program))
    verifySchedule(*schedule);
  else if (const auto *module = std::get_if<Module>(&program))
    verifyModule(*module);
}

std::string print(const Program &program) {
  if (const auto *graph = std::get_if<Graph>(&program))
    return printGraph(*graph);
  if (const auto *stages = std::get_if<StageProgram>(&program))
    return printStages(*stages);
  if (const auto *schedule = std::get_if<ScheduledProgram>(&program))
    return printSchedule(*schedule);
  if (const auto *module = std::get_if<Module>(&program))
    return printModule(*module);
  return std::get<std::string>(program);
}

template <typename Input>
Program runFrom(const PassTable<Input> &passes, const char *level, const std::string &name,
                Input input, const PassOptions &options) {
  std::vector<std::string> known;
  for (const NamedPass<Input> &pass : passes) {
    if (pass.name == name)
      return pass.run(std::move(input), options);
    known.emplace_back(pass.name);
  }
  fail("there is no pass '{}' on {}{}", name, level, suggestion(name, known));
}

Program runPass(const std::string &name, Program program, const PassOptions &options) {
  if (auto *graph = std::get_if<Graph>(&program))
    return runFrom(passesOnGraphs(), "a graph", name, std::move(*graph), options);
  if (auto *stages = std::get_if<StageProgram>(&program))
    return runFrom(passesOnStages(), "stages", name, std::move(*stages), options);
  if (auto *schedule = std::get_if<ScheduledProgram>(&program))
    return runFrom(passesOnSchedules(), "a schedule", name, std::move(*schedule), options);
  if (auto *module = std::get_if<Module>(&program))
    return runFrom(passesOnKernels(), "kernels", name, std::move(*module), options);
  fail("'{}' follows a pass that ends the pipeline", name);
}

template <typename Input> void describe(const char *level, const PassTable<Input> &passes) {
  llvm::outs() << level << ":\n";
  for (const NamedPass<Input> &pass : passes)
    llvm::outs() << formatted("  {:<25}{}\n", pass.name, pass.summary);
}

void run() {
  if (listPasses) {
    describe("graph", passesOnGraphs());
    describe("stages", passesOnStages());
    describe("schedule", passesOnSchedules());
    describe("kernels", passesOnKernels());
    return;
  }
  PassOptions options = chosenOptions();
  Program program = readProgram();
  verify(program);
  for (const std::string &name : passNames) {
    program = runPass(name, std::move(program), options);
    verify(program);
  }
  llvm::outs() << print(program);
}

} // namespace
} // namespace fusec

int main(int argc, char **argv) {
  llvm::cl::HideUnrelatedOptions(fusec::category);
  if (!llvm::cl::ParseCommandLineOptions(argc, argv, "Runs fusec's passes on text\n",
                                         &llvm::errs()))
    return 2;
  try {
    fusec::run();
  } catch (const std::exception &error) {
    llvm::errs() << error.what() << "\n";
    return 1;
  }
  return 0;
}
