// The search: first the choices for the whole plan, then the schedule of each kernel.
#include "codegen/Printers.h"
#include "runtime/device/Parallel.h"
#include "runtime/device/Timing.h"
#include "runtime/tune/Checker.h"
#include "runtime/tune/Tuner.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <set>

namespace fusec {
namespace {

/// How much of the budget may be gone when each part of the search ends. Its first wave needs only
/// some of the whole budget left, or a short search would compile and then time nothing.
constexpr double choicesShare = 0.35, screeningShare = 0.7, finalsShare = 0.97;
constexpr double secondsPerMeasurement = 0.004;
constexpr int rounds = 7;
/// A smaller gain could be an accident of where the buffers lie.
constexpr double leastSpeedUp = 1.003;
constexpr size_t finalistsPerKernel = 4;
constexpr const char *outOfTime = "out of time";
constexpr const char *noSuchKernel = "the other kernels' ranks leave no such kernel";

struct Change {
  std::string name;
  int value;
};

struct Trial {
  Tuning tuning;
  std::vector<Change> changes; ///< That make it of the best plan so far.
  Plan plan;
  std::string skipped;
  std::unique_ptr<Executable> executable;
  std::unique_ptr<StepTimer> timer;
};

/// A kernel's measured schedules.
struct Ranking {
  std::string name;
  std::vector<std::pair<double, int>> times; ///< Microseconds and rank, the fastest first.
};

/// More images than a GPU's cache holds, as in training.
Samples timingSamples(const Device &device, const Graph &model) {
  DataRequest request = dataRequest(model);
  int64_t bytes = int64_t{device.isDiscrete() ? 48 : 1} << 20;
  return syntheticSamples(request, std::clamp<int64_t>(bytes / request.shape.size(), 1, 65536), 0);
}

class Search {
public:
  Search(Device &device, const Graph &model, const PlanOptions &options, double seconds,
         const std::function<void(double)> &progress)
      : device(device), model(model), options(options), seconds(seconds), progress(progress),
        program(buildStep(model, StepKind::Train, {}, options.target.precision)),
        untuned(planKernels(program, options)), checker(device, model, program, untuned.module),
        samples(timingSamples(device, model)), stream(device, samples) {}

  TuningResult run();

private:
  [[nodiscard]] Plan planWith(const Tuning &tuning) const;
  [[nodiscard]] Trial trialOf(std::vector<Change> changes) const;
  std::unique_ptr<StepTimer> timerOf(const Plan &plan, std::unique_ptr<Executable> executable);
  void prepare(std::span<Trial> wave);
  void inWaves(std::vector<Trial> &trials, double share,
               llvm::function_ref<void(std::span<Trial>)> measure);
  std::vector<double> race(std::vector<Trial> &trials, double share);
  void improve(std::vector<Trial> trials, double share);
  std::vector<Ranking> screenKernels();
  void chooseSchedules(const std::vector<Ranking> &rankings);
  [[nodiscard]] std::future<std::unique_ptr<StepCheck>> startInterpreter() const;
  void checkWithInterpreter(StepCheck &check);

  Stopwatch watch;
  Device &device;
  const Graph &model;
  const PlanOptions &options;
  double seconds, secondsPerWave = 0, shareOfLastWave = 0;
  const std::function<void(double)> &progress;

  StageProgram program;
  Plan untuned;
  Checker checker;
  Samples samples;
  SampleStream stream;

  TuningResult result;
  Plan best; ///< Of result.tuning.
};

Plan Search::planWith(const Tuning &tuning) const {
  PlanOptions tuned = options;
  tuned.tuning = tuning;
  return planKernels(program, tuned);
}

Trial Search::trialOf(std::vector<Change> changes) const {
  Trial trial{result.tuning, std::move(changes)};
  for (const auto &[name, value] : trial.changes)
    setTuning(trial.tuning, name, value);
  return trial;
}

std::unique_ptr<StepTimer> Search::timerOf(const Plan &plan,
                                           std::unique_ptr<Executable> executable) {
  return std::make_unique<StepTimer>(device, plan, std::move(executable), stream,
                                     static_cast<int>(model.recipe.batch), secondsPerMeasurement);
}

/// Gives each trial a timer, or a reason to be skipped.
void Search::prepare(std::span<Trial> wave) {
  auto firstLine = [](const Error &error) {
    return llvm::StringRef(causeOf(error)).split('\n').first.str();
  };
  inParallel(wave.size(), [&](size_t i) {
    try {
      wave[i].plan = planWith(wave[i].tuning);
      wave[i].executable = device.build(wave[i].plan.module);
    } catch (const Error &error) {
      wave[i].skipped = "does not compile: " + firstLine(error);
    }
  });
  for (Trial &trial : wave) {
    try {
      if (!trial.skipped.empty())
        continue;
      if (Mismatch mismatch = checker.compare(trial.plan.module, std::move(trial.executable)))
        trial.skipped = "wrong result: " + *mismatch;
      else
        trial.timer = timerOf(trial.plan, nullptr);
    } catch (const Error &error) {
      trial.skipped = "does not run: " + firstLine(error);
      try {
        device.wait();
      } catch (const Error &) {
        fail("tuning stopped, because the schedule {} left the device unusable: {}",
             describeTuning(trial.tuning), causeOf(error));
      }
    }
  }
}

/// Nothing compiles while something is timed. `measure` sees every trial, skipped or not.
void Search::inWaves(std::vector<Trial> &trials, double share,
                     llvm::function_ref<void(std::span<Trial>)> measure) {
  size_t width = usableHostThreads();
  for (size_t first = 0; first < trials.size(); first += width) {
    std::span wave = std::span(trials).subspan(first, std::min(width, trials.size() - first));
    double start = watch.seconds();
    bool opensPart = std::exchange(shareOfLastWave, share) != share;
    bool late = opensPart ? start > seconds : start + secondsPerWave > share * seconds;
    if (late)
      for (Trial &trial : wave)
        trial.skipped = outOfTime;
    else
      prepare(wave);
    measure(wave);
    for (Trial &trial : wave)
      trial.timer.reset();
    secondsPerWave = late ? secondsPerWave : watch.seconds() - start;
    if (progress)
      progress(watch.seconds() / seconds);
  }
}

/// Times whole steps against the best so far, and lists them. Returns the speed-up of each, or 0
/// if it has none beyond the noise.
std::vector<double> Search::race(std::vector<Trial> &trials, double share) {
  std::vector<double> gains;
  std::string bestSource = printSource(best.module);
  inWaves(trials, share, [&](std::span<Trial> wave) {
    std::vector<StepTimer *> timers;
    for (Trial &trial : wave) {
      if (trial.timer && printSource(trial.plan.module) == bestSource)
        trial.skipped = "the same code as the best so far";
      if (trial.skipped.empty())
        timers.push_back(trial.timer.get());
    }
    std::unique_ptr<StepTimer> holder = timers.empty() ? nullptr : timerOf(best, nullptr);
    if (holder)
      timers.push_back(holder.get());
    std::vector<std::vector<double>> times = interleave(timers, rounds);

    for (size_t timed = 0; Trial & trial : wave) {
      const Change &first = trial.changes[0];
      Candidate &listed = result.candidates.emplace_back(Candidate{.skipped = trial.skipped});
      listed.change = trial.changes.size() == 1
                          ? formatted("{}={}", first.name, first.value)
                          : formatted("{} changes together", trial.changes.size());
      for (const KernelReport &report : trial.plan.reports)
        if (trial.changes.size() == 1 && report.name == first.name)
          listed.schedule = report.schedule;
      Interval speedUp;
      if (trial.skipped.empty()) {
        speedUp = speedUpInterval(times.back(), times[timed]);
        listed.microseconds = median(times[timed++]);
        listed.speedUp = speedUp.median;
      }
      gains.push_back(speedUp.low > 1 && speedUp.median > leastSpeedUp ? speedUp.median : 0);
    }
  });
  return gains;
}

/// Adopts the fastest trial, and then tries the winners for the other names on top of it.
void Search::improve(std::vector<Trial> trials, double share) {
  size_t listedBefore = result.candidates.size();
  std::vector<double> gains = race(trials, share);
  std::vector<size_t> winners;
  for (size_t i = 0; i < trials.size(); ++i)
    if (gains[i] > 0)
      winners.push_back(i);
  if (winners.empty())
    return;
  llvm::sort(winners, [&](size_t a, size_t b) { return gains[a] > gains[b]; });
  Trial &fastest = trials[winners[0]];
  result.tuning = fastest.tuning;
  result.candidates[listedBefore + winners[0]].adopted = true;
  best = std::move(fastest.plan);

  std::set<std::string> settled;
  if (fastest.changes.size() == 1)
    settled.insert(fastest.changes[0].name);
  std::vector<Change> others;
  for (size_t i : winners)
    for (const Change &change : trials[i].changes)
      if (trialOf({change}).tuning != result.tuning && settled.insert(change.name).second)
        others.push_back(change);
  std::vector<Trial> next;
  if (others.size() > 1)
    next.push_back(trialOf(others));
  for (const Change &change : others)
    next.push_back(trialOf({change}));
  improve(std::move(next), share);
}

/// Module r has rank r of every kernel, so one compilation serves them all. Returns the kernels,
/// the slowest first.
std::vector<Ranking> Search::screenKernels() {
  Tuning exploring = result.tuning;
  for (const KernelReport &report : best.reports)
    exploring.ranks[report.name] = 0;
  const std::vector<KernelReport> kernels = planWith(exploring).reports;
  std::vector<Trial> trials;
  for (int rank = 0;; ++rank) {
    std::vector<Change> changes;
    for (const KernelReport &kernel : kernels)
      if (kernel.candidates > std::max(rank, 1))
        changes.push_back({kernel.name, rank});
    if (changes.empty())
      break;
    trials.push_back(trialOf(std::move(changes)));
  }

  std::vector<Ranking> rankings(kernels.size());
  std::vector<std::vector<Candidate>> listed(kernels.size());
  inWaves(trials, screeningShare, [&](std::span<Trial> wave) {
    for (Trial &trial : wave) {
      KernelTimes times;
      if (trial.timer)
        times = trial.timer->timeKernels(secondsPerMeasurement, /*profiler=*/false);
      int rank = trial.changes[0].value;
      for (size_t k = 0; k < kernels.size(); ++k) {
        if (kernels[k].candidates <= std::max(rank, 1))
          continue;
        Candidate &candidate = listed[k].emplace_back(
            Candidate{Candidate::Scope::Kernel, formatted("{}={}", kernels[k].name, rank)});
        // The rank of a tiled kernel can change how the stages after it are fused.
        const std::vector<KernelReport> &reports = trial.plan.reports;
        auto own = std::ranges::find(reports, kernels[k].name, &KernelReport::name);
        if (own != reports.end())
          candidate.schedule = own->schedule;
        candidate.skipped = trial.timer && own == reports.end() ? noSuchKernel : trial.skipped;
        if (!candidate.skipped.empty())
          continue;
        candidate.microseconds = times.microseconds.at(own - reports.begin());
        candidate.speedUp = listed[k][0].microseconds / candidate.microseconds;
        rankings[k].name = kernels[k].name;
        rankings[k].times.emplace_back(candidate.microseconds, rank);
      }
    }
  });
  for (const std::vector<Candidate> &ofKernel : listed)
    llvm::append_range(result.candidates, ofKernel);
  std::erase_if(rankings, [](const Ranking &ranking) { return ranking.times.empty(); });
  for (Ranking &ranking : rankings)
    llvm::sort(ranking.times);
  llvm::sort(rankings, [](auto &a, auto &b) { return a.times[0] > b.times[0]; });
  return rankings;
}

/// A kernel's time alone leaves out how it overlaps with its neighbours, so whole steps decide.
void Search::chooseSchedules(const std::vector<Ranking> &rankings) {
  std::vector<Change> fastest;
  for (const Ranking &ranking : rankings)
    if (ranking.times[0].second != 0)
      fastest.push_back({ranking.name, ranking.times[0].second});
  std::vector<Trial> trials;
  if (fastest.size() > 1)
    trials.push_back(trialOf(fastest));
  for (const Ranking &ranking : rankings)
    for (size_t i = 0; i < std::min(finalistsPerKernel, ranking.times.size()); ++i)
      if (ranking.times[i].second != 0)
        trials.push_back(trialOf({{ranking.name, ranking.times[i].second}}));
  improve(std::move(trials), finalsShare);
}

/// The interpreter takes seconds on one core, so it works while a GPU's schedules are searched.
std::future<std::unique_ptr<StepCheck>> Search::startInterpreter() const {
  constexpr int64_t quickIterations = 100'000'000;
  if (loopIterations(program) > quickIterations)
    return {};
  bool spareCore = options.target.cuda && usableHostThreads() > 2;
  return std::async(spareCore ? std::launch::async : std::launch::deferred, [this] {
    return std::make_unique<StepCheck>(model, StepKind::Train, options.target.precision);
  });
}

void Search::checkWithInterpreter(StepCheck &check) {
  if (Mismatch mismatch = check.compare(device, best.module))
    fail("the fastest schedule, {}, differs from the interpreter: {}",
         describeTuning(result.tuning), *mismatch);
  result.checkedAgainst += ", and the winner against the interpreter";
}

TuningResult Search::run() {
  watch = {}; // Loading the compiler and compiling the untuned plan are due without a search too.
  best = untuned;
  std::future<std::unique_ptr<StepCheck>> interpreter = startInterpreter();
  result.checkedAgainst = "the untuned plan";
  std::vector<Trial> trials;
  for (const TuningChoice &choice : tuningChoices())
    for (int value = 1; value < choice.values; ++value)
      trials.push_back(trialOf({{choice.name, value}}));
  improve(std::move(trials), choicesShare);
  chooseSchedules(screenKernels());

  std::unique_ptr<StepTimer> before = timerOf(untuned, nullptr), after = timerOf(best, nullptr);
  std::vector<std::vector<double>> times =
      interleave(std::array{before.get(), after.get()}, rounds);
  bool changed = result.tuning != Tuning();
  result.untunedMicroseconds = median(times[0]);
  result.tunedMicroseconds = median(times[changed ? 1 : 0]);
  if (changed && interpreter.valid())
    checkWithInterpreter(*interpreter.get());
  return std::move(result);
}

} // namespace

TuningResult tune(Device &device, const Graph &model, PlanOptions options, double seconds,
                  const std::function<void(double)> &progress) {
  options = {options.target, options.fuse};
  return Search(device, model, options, seconds, progress).run();
}

} // namespace fusec
