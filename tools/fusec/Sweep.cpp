// fusec sweep MODEL: trains many variants with many seeds, and says which is better.
#include "runtime/files/Python.h"
#include "runtime/sweep/answer/Answer.h"
#include "runtime/train/Compile.h"
#include "tools/fusec/DataFlags.h"
#include "tools/fusec/Outputs.h"
#include "tools/fusec/Signals.h"
#include "tools/fusec/Terminal.h"
#include "tools/fusec/Tune.h"

#include <llvm/ADT/STLExtras.h>

namespace cl = llvm::cl;

namespace fusec {
namespace {

struct SweepFlags {
  cl::opt<std::string> path{cl::Positional, cl::desc("MODEL"), cl::Required};
  ModelFlags model;
  DataFlags reading;
  DeviceFlags device;
  Option<long long> seeds{"seeds", "n", "Train each variant with so many seeds (default: 1)"};
  Option<unsigned long long> seed{"seed", "n", "The first seed (default: 0)"};
  cl::list<std::string> vary{
      "vary", cl::value_desc("name=v1,v2,..."), cl::cat(commandCategory),
      cl::desc("Vary lr, mode, rules, batch, an optimizer's setting or a constant, over values or "
               "a range (0..1, log:1e-4..1, int:8..64); may be repeated")};
  Option<long long> draws{"draws", "n", "How many random draws to take from the ranges"};
  Option<long long> halve{"halve", "n",
                          "Keep one variant in n after each round, by a validation split"};
  cl::list<std::string> baseline{"baseline", cl::value_desc("name=value"), cl::cat(commandCategory),
                                 cl::desc("What to compare with (default: the first values); may "
                                          "be repeated")};
  Option<std::string> metric{
      "metric", "name", "What to compare (default: test_accuracy); max:NAME if more is better"};

  Option<std::string> data{"data", "path|name", "The data set (default: the model's)"};
  Option<long long> epochs{"epochs", "n", "Override the model's number of epochs"};
  Option<long long> steps{"steps", "n", "End each run after this many steps"};
  Option<double> lr{"lr", "rate", "Override the model's learning rate"};
  Option<double> validation{"validation", "share", "Hold out this share of the training samples"};
  Option<long long> patience{"patience", "epochs",
                             "Stop a run when validation has not improved for so long"};
  Option<bool> noShuffle{"no-shuffle", "", "Visit the samples in their stored order"};
  Option<std::string> load{"load", "file", "Start every run from the weights in a file"};
  Option<bool> partial{"partial", "", "With --load: take what fits, and list the rest"};
  cl::list<std::string> loadOnly{"load-only", cl::value_desc("pattern,..."), cl::CommaSeparated,
                                 cl::desc("With --load: take only these tensors"),
                                 cl::cat(commandCategory)};
  Option<double> subset{"subset", "share", "Train each seed on its own share of the samples"};
  Option<long long> dataMemory{"data-memory", "MiB",
                               "Stream samples that take more than this on the device"};
  cl::list<std::string> schedule{"schedule", cl::value_desc("name=number,..."), cl::CommaSeparated,
                                 cl::desc("Set a kernel's rank or a plan's choice by hand"),
                                 cl::cat(commandCategory)};
  Option<long long> atOnce{"at-once", "n", "The most models in a launch (default: by their size)"};
  Option<std::string> ray{"ray", "address|local", "Train on a Ray cluster"};

  Option<std::string> json{"json", "file", "Write the results as JSON"};
  Option<std::string> csv{"csv", "file", "Write a row for each run"};
  Option<std::string> html{"html", "file", "Write a page with the table and the curves"};
  Option<std::string> save{"save", "folder", "Write every run's weights"};
  Option<std::string> logits{"logits", "folder", "Write every run's logits of every sample"};
  Option<bool> ensemble{"ensemble", "", "Give the accuracy of each variant's seeds together"};
  Option<std::string> checkpoint{"checkpoint", "folder",
                                 "Where finished runs are saved and found (default: the cache)"};
  Option<bool> fresh{"fresh", "", "Train the runs that are saved already, too"};
};

struct Interrupted {};

sweep::Request requestOf(const SweepFlags &flags) {
  sweep::Request request{.precision = flags.device.chosenPrecision(),
                         .draws = bounded(flags.draws, 1).value_or(0),
                         .seeds = bounded(flags.seeds, 1).value_or(1),
                         .firstSeed = *flags.seed,
                         .options = {.shuffle = !*flags.noShuffle,
                                     .steps = bounded(flags.steps, 1),
                                     .subset = flags.subset.given() ? *flags.subset : 1,
                                     .dataBytes = bounded(flags.dataMemory, 1).value_or(0) << 20},
                         .halve = bounded(flags.halve, 2).value_or(0),
                         .atOnce = bounded(flags.atOnce, 1).value_or(0),
                         .metric = *flags.metric,
                         .ensemble = *flags.ensemble,
                         .folders = {*flags.checkpoint, *flags.save, *flags.logits},
                         .fresh = *flags.fresh};
  request.options.tuning = parseTuning(std::vector(flags.schedule.begin(), flags.schedule.end()));
  for (const Option<std::string> *word :
       {&flags.checkpoint, &flags.save, &flags.logits, &flags.ray})
    if (word->given() && word->empty())
      throw UsageError(formatted("--{} needs a value", word->ArgStr.str()));
  try {
    for (const std::string &text : flags.vary)
      request.vary.push_back(sweep::parseDimension(text));
  } catch (const Error &error) {
    throw UsageError(causeOf(error));
  }
  for (llvm::StringRef text : flags.baseline)
    request.baseline.push_back({text.split('=').first.str(), text.split('=').second.str()});

  request.model = flags.model.request(flags.path);
  if (std::optional<int64_t> epochs = bounded(flags.epochs, 1))
    request.model.settings["epochs"] = std::to_string(*epochs);
  if (std::optional<int64_t> patience = bounded(flags.patience, 0))
    request.model.settings["patience"] = std::to_string(*patience);
  for (const Option<double> *setting : {&flags.lr, &flags.validation})
    if (setting->given())
      request.model.settings[setting->ArgStr.str()] = formatted("{}", **setting);
  if (*flags.partial || !flags.loadOnly.empty())
    request.options.loadedPart.emplace(flags.loadOnly.begin(), flags.loadOnly.end());
  if (request.options.loadedPart && !flags.load.given())
    throw UsageError("--partial and --load-only need --load FILE");
  if (flags.load.given())
    request.start = {std::make_shared<SavedTensors>(readSafetensors(*flags.load))};
  return request;
}

std::unique_ptr<sweep::WorkerPool> openPool(const Invocation &invocation, const SweepFlags &flags,
                                            int64_t runs, const Dataset &data) {
  if (flags.ray.given())
    return sweep::rayPool(findPython("--ray needs Python with the package fusec[ray]"), *flags.ray,
                          flags.device.device.given() ? *flags.device.device : "auto", data);
  OpenedDevice opened = flags.device.open(invocation);
  if (opened.kind == "cpu" && *flags.device.device != "cpu")
    printNote("using the CPU: " + opened.reason);
  std::vector<std::unique_ptr<Device>> devices;
  if (opened.kind == "cpu")
    devices = sweep::openCpuDevices(runs);
  else if (opened.kind == "cuda")
    devices = sweep::withLikeGpus(std::move(opened.device));
  else
    devices.push_back(std::move(opened.device));
  return sweep::localPool(opened.kind, std::move(devices), data);
}

void printAnswer(const sweep::Answer &answer) {
  const sweep::Results &results = answer.results;
  llvm::for_each(results.notes, printNote);
  if (results.reused > 0)
    printNote(formatted("{} of the {} were saved already, in {}; --fresh trains them again",
                        results.reused, counted(std::ssize(results.runs), "run"),
                        answer.sweep.store.folders.runs));
  printLine("trained   {} in {}, at {:.2f} us per model and step",
            counted(std::ssize(results.runs) - results.reused - results.failedRuns(), "run"),
            formatSeconds(results.totalSeconds), answer.summary.stepMicroseconds);
  if (answer.sweep.request.options.subset < 1 && answer.sweep.store.folders.logits.empty())
    printLine("masks     in {}; --json names each run's file", answer.sweep.store.folders.runs);
  printLine("\n{}", answer.text());
}

} // namespace

int sweepCommand(const Invocation &invocation) {
  SweepFlags flags;
  invocation.parse();
  flags.device.validate(invocation);
  if (flags.ray.given() && flags.device.arch.given())
    throw UsageError("--arch cannot go with --ray: each worker plans for its own GPU");
  Outputs outputs({&flags.json, &flags.csv, &flags.html});
  sweep::Sweep sweep(requestOf(flags));
  llvm::for_each(sweep.variants.warnings, printDiagnostic);
  outputs.spare("the model or its rules", sweep.variants.files);
  outputs.spare("the weights", *flags.load);

  const Graph &model = sweep.variants.firstGraph();
  std::string name = flags.data.given() ? *flags.data : dataSetName(model);
  if (name.empty())
    throw UsageError("the model names no data set; give --data PATH or --data NAME");
  Dataset data = loadDataset(name, flags.reading.applyTo(dataRequest(model, *flags.seed)));
  outputs.spare("the data", data.files);
  printLine("data      {}", data.description);
  llvm::for_each(data.notes, printNote);

  std::unique_ptr<sweep::WorkerPool> pool = openPool(invocation, flags, sweep.runCount(), data);
  printLine("device    {}, {}", pool->kind, pool->description);
  catchStopSignals();
  sweep::Results results;
  try {
    results = sweep.run(data, *pool, [](const std::string &stage, double done) {
      if (caughtSignal() != 0)
        throw Interrupted();
      showProgress(stage, done, "");
    });
  } catch (const Interrupted &) {
    printNote(formatted("stopped, and saved the runs in {}; the same command{} resumes the sweep",
                        sweep.store.folders.runs, *flags.fresh ? " without --fresh" : ""));
    return 128 + caughtSignal();
  }
  sweep::Answer answer(sweep, results);
  printAnswer(answer);
  if (flags.json.given())
    writeFile(*flags.json, answer.json());
  if (flags.csv.given())
    writeFile(*flags.csv, answer.csv());
  if (flags.html.given())
    writeFile(*flags.html, answer.html());
  if (int64_t failed = results.failedRuns())
    fail("{} of {} failed", failed, counted(sweep.runCount(), "run"));
  return 0;
}

} // namespace fusec
