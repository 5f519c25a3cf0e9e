#include "test/random/Trials.h"

#include "codegen/Printers.h"
#include "ir/language/Model.h"
#include "ir/support/SettingsText.h"
#include "test/host/HostDevice.h"

namespace fusec {
namespace {

constexpr FuseLevel levels[] = {FuseLevel::None, FuseLevel::Rules, FuseLevel::All};
constexpr int archs[] = {75, 80, 90};

void addCudaTrials(std::vector<Trial> &trials, const std::string &device, uint64_t seed,
                   bool every) {
  Dice dice(seed, "trials");
  auto add = [&](Trial trial) {
    trial.reverse = dice.oneIn(2) && device == "host";
    trials.push_back(trial);
  };
  for (size_t level = 0; level < 3; ++level)
    for (size_t arch = 0; arch < 3; ++arch)
      if (every || arch == (seed + level) % 3 ||
          (archs[arch] == 90 && levels[level] == FuseLevel::All))
        add({device, archs[arch], levels[level]});
  for (Precision precision : {Precision::Tf32, Precision::Bf16, Precision::F16})
    if (every || static_cast<uint64_t>(precision) == seed % 3 + 1)
      add({device, dice.pick({precision == Precision::F16 ? 75 : 80, 90}),
           dice.pick({FuseLevel::None, FuseLevel::All, FuseLevel::All}), precision});
  for (size_t kind = 0; kind < 4; ++kind) // wgmma, mma.sync in each precision, and plain f32.
    if (every || kind == seed % 4)
      add({.device = device,
           .arch = kind == 0   ? 90
                   : kind == 1 ? 80
                               : dice.pick({80, 90}),
           .fuse = dice.pick(
               {FuseLevel::None, FuseLevel::Rules, FuseLevel::All, FuseLevel::All, FuseLevel::All}),
           .precision = kind == 3   ? Precision::F32
                        : kind == 2 ? Precision::Tf32
                                    : dice.pick({Precision::Bf16, Precision::Bf16, Precision::F16}),
           .step = dice.oneIn(6) ? StepKind::Evaluate : StepKind::Train,
           .retuned = dice.oneIn(2),
           .tiled = true,
           .slabs = dice.oneIn(2)});
  add({.device = device, .arch = dice.pick({75, 80, 90, 90}), .retuned = true});
  add({.device = device, .arch = dice.pick({75, 80, 90, 90}), .step = StepKind::Evaluate});
}

/// What `fuse` rules would do: joins some operators to one of their inputs.
void joinSomeOperators(Graph &graph, uint64_t seed) {
  Dice dice(seed, "rules");
  for (const Node &node : graph.nodes) {
    if (node.inputs.empty() || dice.oneIn(3))
      continue;
    int user = node.origin.op, producer = graph[node.inputs[0]].origin.op;
    if (user < 0 || producer < 0)
      continue;
    graph.operators[user].group = graph.operators[producer].group;
    graph.operators[user].rule = graph.operators[producer].rule = "random";
  }
}

std::unique_ptr<Device> openDevice(const Trial &trial) {
  if (trial.device == "cpu")
    return openGuardedCpuDevice();
  if (trial.device == "host")
    return openHostDevice(Target::typicalCuda(trial.arch), {.reverse = trial.reverse});
  // Never closed, because the driver takes long to make a context.
  static const Device *gpu = openCudaDevice().release();
  return openCudaDevice(trial.arch < gpu->target.arch ? trial.arch : 0);
}

Mismatch runTrial(StepCheck &check, const Trial &trial, uint64_t seed) {
  std::unique_ptr<Device> device = openDevice(trial);
  PlanOptions options{device->target, trial.fuse};
  options.target.precision = trial.precision;
  if (trial.tiled)
    options.tuning.choices = {{"tiles", 1},
                              {"slabs", trial.slabs ? 1 : 0},
                              {"sparse", 1},
                              {"prologues", 1},
                              {"folds", 1}};
  if (!trial.retuned) // These models are too small to gain from one.
    options.tuning.choices["index"] = 1;
  ScheduledProgram schedule = parseSchedule(
      makeSource("printed.schedule", printSchedule(scheduleStages(check.program(), options))));
  verifySchedule(schedule);
  Plan plan = lowerSchedule(schedule);
  if (trial.retuned) {
    Dice dice(seed, "ranks");
    for (const TuningChoice &choice : tuningChoices())
      options.tuning.choices.try_emplace(choice.name, dice.between(0, 1));
    for (const KernelReport &report : planKernels(check.program(), options).reports)
      options.tuning.ranks[report.name] = 0;
    for (const KernelReport &report : planKernels(check.program(), options).reports)
      options.tuning.ranks[report.name] = dice.between(0, report.candidates - 1);
    plan = planKernels(check.program(), options);
  }
  verifyModule(plan.module);
  // A plan from the cache has been through this text.
  if (printSource(parseModule(makeSource("printed.kernels", printModule(plan.module)))) !=
      printSource(plan.module))
    fail("the kernels read back as other code");
  return check.compare(*device, std::move(plan.module));
}

} // namespace

std::string Trial::description() const {
  constexpr const char *levelNames[] = {"none", "rules", "all"};
  return formatted("--device {}{}{} --fuse {} --precision {}{}{}{}", device,
                   reverse ? "-reverse" : "", arch == 0 ? "" : formatted(" --arch sm_{}", arch),
                   levelNames[static_cast<int>(fuse)], wordFor(precisionWords, precision),
                   tiled ? formatted(" --schedule tiles=1,sparse=1,prologues=1,slabs={:d}", slabs)
                         : "",
                   step == StepKind::Evaluate ? ", in evaluation" : "",
                   retuned ? ", with random schedules" : "");
}

std::vector<Trial> trialsFor(uint64_t seed, const std::vector<std::string> &devices, bool every) {
  std::vector<Trial> trials;
  for (const std::string &device : devices) {
    if (device != "cpu") {
      addCudaTrials(trials, device, seed, every);
      continue;
    }
    for (FuseLevel level : levels)
      trials.push_back({device, 0, level});
    trials.push_back({.device = device, .fuse = levels[seed % std::size(levels)], .tiled = true});
    if (every || seed % 2 == 0)
      trials.push_back({.device = device, .step = StepKind::Evaluate});
    if (every || seed % 2 == 1)
      trials.push_back({.device = device, .retuned = true});
  }
  return trials;
}

Mismatch runTrials(const RandomModel &model, uint64_t seed, std::span<const Trial> trials,
                   size_t &current) {
  current = 0;
  try {
    Graph graph = parseModel(makeSource("random.cnn", model.text()));
    joinSomeOperators(graph, seed);
    std::map<std::pair<StepKind, Precision>, StepCheck> checks;
    for (; current < trials.size(); ++current) {
      const Trial &trial = trials[current];
      auto check = checks.try_emplace({trial.step, trial.precision}, graph, trial.step,
                                      trial.precision, CheckOptions{seed, model.samples});
      if (Mismatch mismatch = runTrial(check.first->second, trial, seed))
        return mismatch;
    }
  } catch (const std::exception &error) {
    return error.what();
  }
  return {};
}

} // namespace fusec
