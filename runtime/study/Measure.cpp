#include "runtime/study/Measure.h"

#include "ir/language/Library.h"
#include "runtime/device/Parallel.h"
#include "runtime/device/Timing.h"
#include "runtime/report/Text.h"
#include "runtime/train/Trainer.h"

#include <llvm/ADT/STLExtras.h>

#include <mutex>

namespace fusec::bench {
namespace {

/// A run, and what it takes to measure it.
struct Subject {
  Run &run;
  const Graph &model;
  PlanOptions options;
  CompiledStep train, forward;
};

KernelResult describeKernel(const Subject &subject, size_t index, double microseconds) {
  const Kernel &kernel = subject.train.plan.module.kernels[index];
  constexpr const char *phases[] = {"forward", "backward", "update"};
  KernelResult result{kernel.name, kernel.operators, phases[static_cast<int>(kernel.direction)],
                      false,       microseconds,     kernel.bytes,
                      kernel.flops};
  for (const std::string &held : kernel.operators)
    if (kernel.direction == Direction::Forward && held.ends_with(" backward"))
      result.phase = "forward and backward";
  for (int op : subject.train.plan.reports[index].operators)
    if (const Definition *callee = subject.model.library->find(subject.train.operators[op].callee))
      result.holdsNormalization |= callee->is("normalization");
  return result;
}

class Bench {
public:
  Bench(Study &study, std::span<const Graph> models, Device &device, Precision precision,
        const Dataset &data, const Observer &observer)
      : study(study), device(device), precision(precision), data(data), observer(observer),
        stream(device, data.train) {
    Target target = device.target;
    target.precision = precision;
    subjects.reserve(models.size());
    for (size_t i = 0; i < models.size(); ++i) {
      Run &run = study.runs[i];
      std::string level = run.system == "tuned" ? study.mostFused() : run.system;
      FuseLevel fuse = level == "all"     ? FuseLevel::All
                       : level == "rules" ? FuseLevel::Rules
                                          : FuseLevel::None;
      subjects.push_back({run, models[i], {target, fuse}});
    }
  }

  void tune(const TuningRequest &request);
  void compile();
  void timeSteps(int repeats);
  void train(int64_t epochs);
  void timeKernels();

private:
  void timeGroup(std::span<Subject> group, int repeats);
  /// Runs `work` unless the subject has failed already.
  void attempt(Subject &subject, llvm::function_ref<void()> work);
  void progress(const char *label, const Subject &subject) const {
    observer.progress(label,
                      static_cast<double>(&subject - subjects.data()) /
                          static_cast<double>(subjects.size()),
                      describeSize(study, subject.run.batch, subject.run.channels));
  }

  Study &study;
  Device &device;
  Precision precision;
  const Dataset &data;
  const Observer &observer;
  SampleStream stream;
  std::vector<Subject> subjects;
};

void Bench::attempt(Subject &subject, llvm::function_ref<void()> work) {
  try {
    if (subject.run.ok())
      work();
  } catch (const Error &error) {
    subject.run.error = causeOf(error);
  }
}

void Bench::tune(const TuningRequest &request) {
  for (Subject &subject : subjects)
    if (Run &run = subject.run; run.system == "tuned")
      attempt(subject, [&] {
        ChosenTuning chosen =
            chooseTuning(device, subject.model, subject.options, request, observer);
        subject.options.tuning = chosen.tuning;
        run.schedule = describeTuning(chosen.tuning);
        observer.log(formatted(
            "{}, {}: {} ({})", describeMode(run.mode), describeSize(study, run.batch, run.channels),
            run.schedule.empty() ? "the untuned plan" : run.schedule, chosen.origin));
      });
}

void Bench::compile() {
  std::mutex terminal;
  double done = 0;
  inParallel(subjects.size(), [&](size_t i) {
    // The largest come last in the study, and should not be the last to start.
    Subject &subject = subjects[subjects.size() - 1 - i];
    attempt(subject, [&] {
      Stopwatch watch;
      subject.train = compileStep(device, subject.model, StepKind::Train, subject.options);
      subject.forward = compileStep(device, subject.model, StepKind::Evaluate,
                                    {subject.options.target, subject.options.fuse});
      subject.run.compileSeconds = watch.seconds();
    });
    std::lock_guard lock(terminal);
    observer.progress("compiling", ++done / static_cast<double>(subjects.size()), "");
  });
}

void Bench::timeGroup(std::span<Subject> group, int repeats) {
  // Long enough that starting and stopping the device take a fraction of a percent.
  double seconds = device.isDiscrete() ? 0.012 : 0.02;
  std::vector<std::unique_ptr<StepTimer>> owned;
  std::vector<StepTimer *> timers;
  std::map<std::string, size_t> timerOfSource;
  std::vector<std::pair<std::vector<double> *, size_t>> results;
  for (Subject &subject : group)
    for (bool trains : {true, false})
      attempt(subject, [&] {
        CompiledStep &step = trains ? subject.train : subject.forward;
        // Two levels may give the same code, and then no difference between them is real.
        std::string source = editableSource(step.plan.module);
        if (!timerOfSource.contains(source)) {
          owned.push_back(std::make_unique<StepTimer>(device, step.plan, std::move(step.executable),
                                                      stream, static_cast<int>(subject.run.batch),
                                                      trains ? seconds : seconds / 3));
          timerOfSource[source] = timers.size();
          timers.push_back(owned.back().get());
        }
        results.emplace_back(trains ? &subject.run.step : &subject.run.forward,
                             timerOfSource[source]);
      });
  try {
    std::vector<std::vector<double>> times = interleave(timers, repeats);
    for (auto [result, timer] : results)
      *result = times[timer];
  } catch (const Error &error) {
    for (Subject &subject : group)
      attempt(subject, [&] { throw error; });
  }
}

/// The runs that speed-ups compare have one batch size and number of channels, and take turns.
void Bench::timeSteps(int repeats) {
  for (auto first = subjects.begin(); first != subjects.end();) {
    auto last = std::find_if(first, subjects.end(), [&](const Subject &other) {
      return other.run.batch != first->run.batch || other.run.channels != first->run.channels;
    });
    progress("timing steps", *first);
    timeGroup({first, last}, repeats);
    first = last;
  }
}

void Bench::train(int64_t epochs) {
  for (Subject &subject : subjects)
    if (epochs > 0 && study.isFeatured(subject.run))
      attempt(subject, [&] {
        Graph model = subject.model;
        model.recipe.epochs = epochs;
        Trainer trainer(device, model, data,
                        {subject.options.fuse, precision, subject.options.tuning});
        std::string name = describeMode(subject.run.mode) + ", " + subject.run.system;
        while (!trainer.finished())
          trainer.trainEpoch([&](const EpochResult &) {
            observer.progress("training",
                              static_cast<double>(trainer.stepsDone()) /
                                  static_cast<double>(trainer.stepsInRun()),
                              name);
            return true;
          });
        subject.run.accuracy = trainer.evaluate().accuracy;
        subject.run.epochs = static_cast<double>(epochs);
      });
}

void Bench::timeKernels() {
  for (Subject &subject : subjects)
    attempt(subject, [&] {
      progress("timing kernels", subject);
      int64_t before = device.usedBytes;
      StepTimer timer(device, subject.train.plan, nullptr, stream,
                      static_cast<int>(subject.run.batch), 0);
      subject.run.peakBytes = device.usedBytes - before;
      KernelTimes times = timer.timeKernels(0.02, /*profiler=*/true);
      study.kernelTimer = times.method;
      for (size_t i = 0; i < times.microseconds.size(); ++i)
        subject.run.kernels.push_back(describeKernel(subject, i, times.microseconds[i]));
    });
}

} // namespace

void measure(Study &study, std::span<const Graph> models, Device &device, const Dataset &data,
             const MeasureOptions &options, const Observer &observer) {
  auto phase = [&](const std::string &done, llvm::function_ref<void()> work) {
    Stopwatch watch;
    work();
    observer.log(formatted("{} in {}", done, formatSeconds(watch.seconds())));
  };
  Bench bench(study, models, device, options.precision, data, observer);
  if (options.tuning.searches)
    phase("tuned", [&] { bench.tune(options.tuning); });
  phase(formatted("compiled {} on {}", counted(std::ssize(study.runs), "plan"),
                  counted(usableHostThreads(), "thread")),
        [&] { bench.compile(); });
  phase("timed the steps", [&] { bench.timeSteps(options.repeats); });
  if (options.epochs > 0)
    phase("trained", [&] { bench.train(options.epochs); });
  try {
    if (options.ceilings)
      phase("measured the ceilings",
            [&] { study.ceilings = measureCeilings(device, options.precision); });
  } catch (const Error &error) {
    observer.note("there is no roofline, because the ceilings were not measured: " +
                  causeOf(error));
  }
  // Last, because a GPU's profiler stays attached.
  phase("timed the kernels", [&] { bench.timeKernels(); });
}

} // namespace fusec::bench
