// fusec MODEL: compiles, trains, evaluates and reports.
#include "passes/cost/Coefficients.h"
#include "passes/tile/TiledSchedule.h"
#include "runtime/device/Timing.h"
#include "runtime/device/cuda/Cuda.h"
#include "runtime/files/Files.h"
#include "runtime/report/Curves.h"
#include "runtime/train/Trainer.h"
#include "tools/fusec/DataFlags.h"
#include "tools/fusec/Inspect.h"
#include "tools/fusec/Outputs.h"
#include "tools/fusec/Report.h"
#include "tools/fusec/Terminal.h"
#include "tools/fusec/Tune.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>
#include <csignal>
#include <filesystem>

namespace cl = llvm::cl;
namespace json = llvm::json;

namespace fusec {
namespace {

struct TrainFlags {
  cl::opt<std::string> path{cl::Positional, cl::desc("MODEL"), cl::Required};
  ModelFlags model;
  DataFlags reading;
  DeviceFlags device;
  InspectFlags inspect;
  Option<std::string> data{"data", "path|name", "The data set (default: the model's)"};
  Option<long long> epochs{"epochs", "n", "Override the model's number of epochs"};
  Option<long long> steps{"steps", "n", "End the run after this many steps in all"};
  Option<double> lr{"lr", "rate", "Override the model's learning rate"};
  Option<unsigned long long> seed{"seed", "n", "Of the weights, order and dropout (default: 0)"};
  Option<bool> noShuffle{"no-shuffle", "", "Visit the samples in their stored order"};
  Option<std::string> load{"load", "file", "Start from the weights in a safetensors file"};
  Option<bool> partial{"partial", "", "Take only what fits of --load, and list the rest"};
  cl::list<std::string> loadOnly{"load-only", cl::value_desc("pattern,..."), cl::CommaSeparated,
                                 cl::desc("Like --partial, for the tensors that these name"),
                                 cl::cat(commandCategory)};
  Option<double> validation{"validation", "share", "Hold out this share of the training samples"};
  Option<long long> patience{"patience", "epochs",
                             "Stop when validation has not improved for so long; keep the best"};
  Option<std::string> save{"save", "file", "Write the final weights as safetensors"};
  Option<std::string> checkpoint{"checkpoint", "file",
                                 "Save the run after each epoch, and resume it if the file exists"};
  Option<std::string> json{"json", "file", "Write the results as JSON"};
  Option<std::string> csv{"csv", "file", "Write each step's loss and each epoch's metrics"};
  Option<std::string> html{"html", "file", "Draw them on a page"};
  Option<std::string> source{"source", "file", "Run an edited copy of --dump-cuda or --dump-cpp"};
  Option<bool> stageTimes{"stage-times", "", "Also time the stages within each kernel"};
  SearchFlags search;
  Option<bool> untuned{"untuned", "", "Do not use a stored tuning"};
  cl::list<std::string> schedule{"schedule", cl::value_desc("name=number,..."), cl::CommaSeparated,
                                 cl::desc("Set a kernel's rank or a plan's choice by hand"),
                                 cl::cat(commandCategory)};
  Option<long long> dataMemory{"data-memory", "MiB",
                               "Stream samples that take more than this on the device"};
};

volatile std::sig_atomic_t caughtSignal = 0;

/// The first SIGINT, SIGTERM or SIGHUP asks the run to stop, and a second one of that kind ends the
/// process.
void catchStopSignals() {
  struct sigaction action = {};
  action.sa_handler = [](int signal) { caughtSignal = signal; };
  action.sa_flags = SA_RESTART | SA_RESETHAND;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  if (struct sigaction now = {}; sigaction(SIGHUP, nullptr, &now) == 0 && now.sa_handler != SIG_IGN)
    sigaction(SIGHUP, &action, nullptr); // Unless it runs under nohup.
}

/// Everything that can be found wrong before any work is done.
Outputs checkOutputs(const TrainFlags &flags, const LoadedModel &model) {
  Outputs outputs({&flags.checkpoint, &flags.save, &flags.json, &flags.csv, &flags.html});
  outputs.spare(model);
  outputs.spare("the source", *flags.source);
  Outputs({&flags.json, &flags.csv, &flags.html}).spare("the weights", *flags.load);
  return outputs;
}

LoadedModel loadModel(const TrainFlags &flags) {
  std::optional<int64_t> epochs = bounded(flags.epochs, 0);
  if (flags.lr.given() && !(std::isfinite(*flags.lr) && *flags.lr >= 0))
    throw UsageError(formatted("--lr must be 0 or more, not {}", *flags.lr));
  if (flags.validation.given() && !(*flags.validation >= 0 && *flags.validation < 1))
    throw UsageError(
        formatted("--validation must be from 0 to below 1, not {}", *flags.validation));
  if ((*flags.partial || !flags.loadOnly.empty()) && !flags.load.given())
    throw UsageError("--partial and --load-only need --load FILE");
  LoadedModel model = flags.model.load(flags.path);
  Recipe &recipe = model.graph.recipe;
  recipe.epochs = epochs.value_or(recipe.epochs);
  recipe.lr = flags.lr.given() ? *flags.lr : recipe.lr;
  recipe.validation = flags.validation.given() ? *flags.validation : recipe.validation;
  bool dropsValidation = flags.validation.given() && recipe.validation == 0;
  recipe.patience = bounded(flags.patience, 0).value_or(dropsValidation ? 0 : recipe.patience);
  return model;
}

Dataset loadData(const TrainFlags &flags, const Graph &model) {
  std::string name = flags.data.given() ? *flags.data : dataSetName(model);
  if (name.empty())
    throw UsageError("the model names no data set; give --data PATH or --data NAME");
  Dataset data = loadDataset(name, flags.reading.applyTo(dataRequest(model, *flags.seed)));
  printLine("data      {}", data.description);
  for (const std::string &note : data.notes)
    printNote(note);
  return data;
}

/// What --schedule says, after a check of the options that it cannot go with.
Tuning scheduleByHand(const TrainFlags &flags) {
  if (flags.search.wanted() &&
      (*flags.untuned || !flags.schedule.empty() || flags.source.given() || flags.inspect.any()))
    throw UsageError(
        "--tune cannot go with --untuned, --schedule, --source, --explain or --dump-*; "
        "a tuned run prints the --schedule that gives its plan");
  return parseTuning(std::vector(flags.schedule.begin(), flags.schedule.end()));
}

TuningRequest tuningRequest(const TrainFlags &flags) {
  TuningRequest request = flags.search.request();
  if (!flags.schedule.empty())
    request.byHand = scheduleByHand(flags);
  // An edited source comes from --dump-cuda, which knows no device and so no stored tuning.
  request.usesStored &= !*flags.untuned && !flags.source.given();
  return request;
}

/// Each after `separator`: "test loss 0.0412", "test accuracy 98.70%".
std::string describeFigures(const Figures &figures, const char *separator) {
  std::string text;
  for (auto [name, value] : figures) {
    name[name.find('_')] = ' ';
    text += name.ends_with("accuracy") ? formatted("{}{} {:.2f}%", separator, name, 100 * value)
            : std::abs(value) < 0.01   ? formatted("{}{} {:.3g}", separator, name, value)
                                       : formatted("{}{} {:.4f}", separator, name, value);
  }
  return text;
}

/// JSON has no NaN.
void addFigures(json::Object &object, const Figures &figures) {
  for (const auto &[name, value] : figures)
    object[name] = std::isfinite(value) ? json::Value(value) : nullptr;
}

class Run {
public:
  Run(const TrainFlags &flags, const LoadedModel &model, const OpenedDevice &device,
      Trainer &trainer)
      : flags(flags), model(model), device(device), trainer(trainer) {}

  void resume();
  void train();
  void save();
  void report(double compileSeconds, const ChosenTuning &tuning);

private:
  void recordEpoch(const EpochResult &epoch);
  void writeCheckpoint();
  void writeCurves();
  [[nodiscard]] int64_t lastEpoch() const {
    return (trainer.stepsInRun() + trainer.stepsPerEpoch() - 1) / trainer.stepsPerEpoch();
  }

  const TrainFlags &flags;
  const LoadedModel &model;
  const OpenedDevice &device;
  Trainer &trainer;

  json::Array epochs;
  Curves curves;
  std::optional<Evaluation> test, validation; ///< Of the weights as they are.
  int64_t steps = 0, checkpointedStep = -1, bestEpoch = 0;
  double seconds = 0, totalSeconds = 0;
  Stopwatch sinceCurves;
};

void Run::resume() {
  if (!flags.checkpoint.given() || !std::filesystem::exists(*flags.checkpoint))
    return;
  const std::string &path = *flags.checkpoint;
  for (const std::string &note : trainer.resume(readSafetensors(path), path))
    printNote(note);
  checkpointedStep = trainer.stepsDone();
  if (flags.csv.given() && std::filesystem::is_regular_file(*flags.csv))
    curves.resume(*flags.csv, trainer.stepsDone());
  printLine("resumed   {} after step {} of {}{}", path, trainer.stepsDone(), trainer.stepsInRun(),
            flags.load.given() ? ", in place of --load" : "");
}

void Run::writeCheckpoint() {
  if (flags.checkpoint.given() && checkpointedStep != trainer.stepsDone())
    writeSafetensors(*flags.checkpoint, trainer.checkpoint());
  checkpointedStep = trainer.stepsDone();
}

void Run::writeCurves() {
  if (flags.csv.given())
    writeFile(*flags.csv, curves.csv());
  if (flags.html.given())
    writeFile(*flags.html, curves.page("Training " + flags.path, device.device->name));
  sinceCurves = Stopwatch();
}

void Run::recordEpoch(const EpochResult &epoch) {
  validation = epoch.validation;
  // Evaluating first keeps weights that have diverged out of the checkpoint.
  if (model.graph.recipe.evaluatesEachEpoch || trainer.finished()) {
    test = trainer.evaluate();
    totalSeconds = trainer.secondsRunning();
  }
  Figures figures = validation ? figuresOf("validation", *validation) : Figures();
  if (test)
    llvm::append_range(figures, figuresOf("test", *test));
  std::string described = describeFigures(figures, "  ");
  steps += epoch.steps;
  seconds += epoch.seconds;
  json::Object entry{{"epoch", epoch.epoch}, {"steps", epoch.steps},
                     {"loss", epoch.loss},   {"seconds", epoch.seconds},
                     {"test_loss", nullptr}, {"test_accuracy", nullptr}};
  addFigures(entry, figures);
  epochs.push_back(std::move(entry));
  figures.insert(figures.begin(), {"train_loss", epoch.loss});
  curves.add(epoch, trainer.stepsDone(), figures);
  // A file can be watched while it grows, and has to reach as far as a checkpoint. A pipe gets
  // the table once.
  auto canBeRewritten = [](const std::string &path) {
    return !std::filesystem::exists(path) || std::filesystem::is_regular_file(path);
  };
  if ((flags.checkpoint.given() || sinceCurves.seconds() > 1) && canBeRewritten(*flags.csv) &&
      canBeRewritten(*flags.html))
    writeCurves();
  writeCheckpoint();
  printLine("epoch {}/{}  loss {:.4f}{}  {}{}", epoch.epoch, lastEpoch(), epoch.loss, described,
            formatSeconds(epoch.seconds),
            epoch.steps == trainer.stepsPerEpoch() ? "" : " for " + counted(epoch.steps, "step"));
}

void Run::train() {
  int64_t perEpoch = trainer.stepsPerEpoch();
  auto progress = [&](const EpochResult &epoch) {
    int64_t done = trainer.stepsDone() - (epoch.epoch - 1) * perEpoch;
    showProgress(formatted("epoch {}/{}", epoch.epoch, lastEpoch()),
                 static_cast<double>(done) / static_cast<double>(perEpoch),
                 formatted("loss {:.4f}", epoch.loss));
    return caughtSignal == 0;
  };
  try {
    while (!trainer.finished() && caughtSignal == 0) {
      EpochResult epoch = trainer.trainEpoch(progress);
      if (caughtSignal == 0)
        recordEpoch(epoch);
      else
        curves.add(epoch, trainer.stepsDone(), {});
    }
  } catch (const Diverged &) {
    writeCurves(); // They show how it came to that.
    throw;
  }
}

void Run::save() {
  // Reading them fails a run that diverged, saved or not.
  SavedTensors weights = trainer.weights();
  std::optional<SavedTensors> state;
  if (flags.checkpoint.given() && checkpointedStep != trainer.stepsDone())
    state = trainer.checkpoint();
  if ((bestEpoch = trainer.restoreBest()) > 0) {
    weights = trainer.weights();
    test.reset();
    validation.reset();
    printLine("best      epoch {}, whose weights are kept{}", bestEpoch,
              trainer.stoppedEarly() ? "; the run stopped early" : "");
  }
  if (flags.save.given())
    writeSafetensors(*flags.save, weights);
  if (state)
    writeSafetensors(*flags.checkpoint, *state);
  writeCurves();
}

/// Tells a run in f32 that is bound by its products what tensor cores would gain.
void suggestPrecision(const LoadedModel &model, const Plan &plan) {
  constexpr double leastGain = 1.3;
  Target lower = plan.module.target;
  lower.precision = Precision::Bf16;
  if (plan.module.target.precision != Precision::F32 || !tiling::hasTiles(lower))
    return;
  auto estimate = [](const Plan &of) {
    double microseconds = 0;
    for (const KernelReport &report : of.reports)
      microseconds += report.estimatedMicroseconds;
    return microseconds;
  };
  StageProgram step = buildStep(model.graph, StepKind::Train);
  double products = tiling::untiledProductCycles(planning::Dataflow(step), lower) /
                    planning::cyclesPerMicrosecond;
  if (3 * products < estimate(plan))
    return;
  double gain = estimate(plan) /
                estimate(planStepOnce(model.graph, StepKind::Train, {lower, model.fuse}).plan);
  if (gain > leastGain)
    printNote(formatted("the step is bound by its products: with --precision bf16 it is estimated "
                        "to be {:.1f} times as fast",
                        gain));
}

void Run::report(double compileSeconds, const ChosenTuning &tuning) {
  Figures figures;
  if (model.graph.recipe.validation > 0)
    figures = figuresOf("validation", validation ? *validation : trainer.validate());
  if (!test) {
    test = trainer.evaluate();
    totalSeconds = trainer.secondsRunning();
  }
  llvm::append_range(figures, figuresOf("test", *test));
  double stepMicroseconds = steps > 0 ? seconds * 1e6 / static_cast<double>(steps) : 0;
  printLine("result    {}{}, peak device memory {}", describeFigures(figures, ", ").substr(2),
            steps > 0 ? formatted(", {:.1f} us per step", stepMicroseconds) : "",
            formatBytes(static_cast<double>(device.device->peakBytes)));
  const Plan &plan = trainer.planned().plan;
  KernelTimes times = trainer.timeKernels();
  printKernelTimes(plan.module, times);
  suggestPrecision(model, plan);

  json::Object result{{"device", device.kind},
                      {"device_name", device.device->name},
                      {"device_reason", device.reason},
                      {"precision", nameOf(device.precision)},
                      {"fuse", nameOf(model.fuse)},
                      {"batch", model.graph.recipe.batch},
                      {"compile_s", compileSeconds},
                      {"compile_cached", trainer.step().code().cached},
                      {"launches_per_step", std::ssize(plan.module.kernels)},
                      {"persistent", persistenceOf(trainer.step().code()).used},
                      {"steps", steps},
                      {"train_s", seconds},
                      {"step_us", stepMicroseconds},
                      {"total_s", totalSeconds},
                      {"test_accuracy", nullptr},
                      {"peak_device_bytes", device.device->peakBytes},
                      {"streamed", trainer.streams()},
                      {"epochs", std::move(epochs)},
                      {"tuning", tuningJson(tuning)},
                      {"kernel_timer", times.method},
                      {"kernels", kernelsJson(plan.module, times, trainer.step().code())},
                      {"explain", explanationJson(model, trainer.planned())}};
  addFigures(result, figures);
  if (bestEpoch > 0)
    result["best_epoch"] = bestEpoch;
  if (*flags.stageTimes && plan.module.target.cuda) {
    std::vector<double> clocks = trainer.stageClocks();
    printStageTimes(plan, clocks);
    result["stages"] = stageTimesJson(plan, clocks);
  }
  if (flags.json.given())
    writeJson(*flags.json, std::move(result));
}

int train(const TrainFlags &flags, const Outputs &outputs, const LoadedModel &model,
          const OpenedDevice &device, TrainOptions options, double parseSeconds) {
  printLine("device    {}", device.description());
  std::optional<SavedTensors> start;
  if (flags.load.given())
    start = readSafetensors(*flags.load);
  Dataset data = loadData(flags, model.graph);
  outputs.spare("the data", data.files);
  const Recipe &recipe = model.graph.recipe;
  int64_t learnt = data.train.count - validationCount(recipe, data.train.count);
  if (options.steps && flags.epochs.given())
    options.steps =
        std::min(*options.steps, recipe.epochs * RunSchedule{recipe, learnt}.stepsPerEpoch());

  ChosenTuning tuning = chooseTuning(*device.device, model.graph, {device.target(), model.fuse},
                                     tuningRequest(flags), terminalObserver());
  printTuning(tuning);
  options.tuning = tuning.tuning;
  device.device->peakBytes = device.device->usedBytes; // A search's memory is not the run's.

  Trainer trainer(*device.device, model.graph, data, std::move(options));
  double compileSeconds = parseSeconds + trainer.compileSeconds();
  warnOfRefusedRules(trainer.planned().plan);
  Persistence persistence = persistenceOf(trainer.step().code());
  printLine(
      "compiled  {} per step{} (--fuse {}, {}) in {}{}",
      counted(std::ssize(trainer.step().module().kernels), persistence.used ? "phase" : "kernel"),
      persistence.used ? " in one persistent kernel" : "", nameOf(model.fuse),
      nameOf(device.precision), formatSeconds(compileSeconds),
      trainer.step().code().cached ? ", from the cache" : "");
  if (!persistence.whyNot.empty())
    printNote("the persistent kernel is not used, so its phases are launched one by one: " +
              persistence.whyNot);
  if (trainer.streams())
    printNote("the samples do not fit in the device's memory, so they are streamed");
  if (start)
    for (const std::string &note :
         *flags.partial || !flags.loadOnly.empty()
             ? trainer.loadPart(*start, *flags.load, {flags.loadOnly.begin(), flags.loadOnly.end()})
             : trainer.load(*start, *flags.load))
      printNote(note);

  Run run(flags, model, device, trainer);
  run.resume();
  if (flags.checkpoint.given() || flags.save.given())
    catchStopSignals();
  run.train();
  run.save();
  if (caughtSignal != 0) {
    printNote(formatted("stopped and saved after step {} of {}{}", trainer.stepsDone(),
                        trainer.stepsInRun(),
                        flags.checkpoint.given() ? "; the same command resumes the run" : ""));
    return 128 + caughtSignal;
  }
  run.report(compileSeconds, tuning);
  return 0;
}

} // namespace

int trainCommand(const Invocation &invocation) {
  TrainFlags flags;
  invocation.parse();
  flags.device.validate(invocation);
  TrainOptions options{.tuning = scheduleByHand(flags),
                       .stageClocks = *flags.stageTimes,
                       .seed = *flags.seed,
                       .shuffle = !*flags.noShuffle,
                       .steps = bounded(flags.steps, 0),
                       .dataBytes = bounded(flags.dataMemory, 1).value_or(0) << 20};
  Stopwatch watch;
  LoadedModel model = loadModel(flags);
  double parseSeconds = watch.seconds();
  flags.device.follow(model.graph.recipe);
  Outputs outputs = checkOutputs(flags, model);
  if (flags.inspect.any()) {
    flags.inspect.run(
        invocation, flags.device, model,
        {.fuse = model.fuse, .tuning = options.tuning, .stageClocks = options.stageClocks},
        *flags.json);
    return 0;
  }
  if (flags.inspect.step.given())
    throw UsageError("--step chooses what --dump-* and --explain print; did you mean --steps?");

  if (flags.source.given())
    options.source = readSource(*flags.source);
  OpenedDevice device = flags.device.open(invocation);
  if (options.stageClocks && !device.device->target.cuda) {
    printNote("--stage-times needs a GPU; on the CPU, --fuse none times each operator");
    options.stageClocks = false;
  }
  options.fuse = model.fuse;
  options.precision = device.precision;
  options.modelOptions = model.options;
  return train(flags, outputs, model, device, std::move(options), parseSeconds);
}

} // namespace fusec
