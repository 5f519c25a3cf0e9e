#include "runtime/train/Trainer.h"

#include "runtime/device/Timing.h"
#include "runtime/train/Provenance.h"

#include <algorithm>
#include <cmath>
#include <future>

namespace fusec {

bool supports(const Target &target, Precision precision) {
  return precision == Precision::F32 || (target.cuda && target.arch >= 80);
}

/// The kernels trust these, and a caller may have filled the samples itself.
static void checkSamples(const Samples &samples, const DataRequest &request, const char *split) {
  const ImageShape &have = samples.shape, &want = request.shape;
  if (samples.count < 1 || samples.count > maxTensorElements / 2)
    fail("cannot use {} {} samples", samples.count, split);
  if (have != want)
    fail("the {} samples are {}x{}x{}, but the model takes {}x{}x{}", split, have.channels,
         have.height, have.width, want.channels, want.height, want.width);
  if (std::ssize(samples.pixels) + std::ssize(samples.reals) != samples.count * have.size() ||
      std::ssize(samples.labels) != samples.count)
    fail("each of the {} {} samples needs one image and one label", samples.count, split);
  for (int32_t label : samples.labels)
    if (label < 0 || label >= request.classes)
      fail("a {} sample has label {}, but the model has {} classes", split, label, request.classes);
}

Trainer::Trainer(Device &device, const Graph &model, const Dataset &data, TrainOptions chosen)
    : device(device), data(data), options(std::move(chosen)),
      request(dataRequest(model)), schedule{model.recipe,
                                            options.subset.empty() ? data.train.count
                                                                   : std::ssize(options.subset),
                                            0, options.seed, options.shuffle},
      modelText(describeComputation(model)), networkText(describeNetwork(model)) {
  if (!supports(device.target, options.precision))
    fail("{} computes only in f32", device.name);
  checkSamples(data.train, request, "training");
  for (int sample : options.subset)
    if (sample < 0 || sample >= data.train.count)
      fail("the subset has sample {}, but there are {}", sample, data.train.count);
  if (options.evaluates)
    checkSamples(data.test, request, "test");
  int64_t recipeSteps = model.recipe.epochs * stepsPerEpoch();
  lastStep = options.steps.value_or(recipeSteps);
  schedule.totalSteps = std::max(lastStep, recipeSteps);

  Stopwatch watch;
  compile(model);
  compileTime = watch.seconds();
  if (evaluation)
    initializeTensors(*evaluation, options.seed);
  initializeTensors(*training, options.seed);
  placeData();
  device.wait();
}

void Trainer::compile(const Graph &model) {
  PlanOptions planOptions{device.target, options.fuse};
  planOptions.target.precision = options.precision;
  auto compileOne = [&](StepKind kind, const PlanOptions &chosen, const SourceFile *edited) {
    return options.compile ? options.compile(model, kind, chosen)
                           : compileStep(device, model, kind, chosen, edited);
  };
  std::future<CompiledStep> forward;
  if (options.evaluates)
    forward = std::async(std::launch::async, compileOne, StepKind::Evaluate, planOptions, nullptr);
  planOptions.tuning = options.tuning;
  planOptions.stageClocks = options.stageClocks;
  CompiledStep train = compileOne(StepKind::Train, planOptions, options.source.get());
  CompiledStep evaluate = options.evaluates ? forward.get() : CompiledStep();

  auto batch = static_cast<int>(model.recipe.batch);
  auto load = [&](CompiledStep &compiled, int64_t samples) {
    auto steps = static_cast<int>((samples + batch - 1) / batch);
    auto step = std::make_unique<LoadedStep>(
        device, compiled.plan.module,
        LoadedStep::Options{steps, &persistent, std::move(compiled.executable)});
    step->reserveBatch(batch);
    return step;
  };
  training = load(train, schedule.samples);
  if (options.evaluates)
    evaluation = load(evaluate, data.test.count);
  trainingPlan = {std::move(train.plan), std::move(train.operators)};
}

void Trainer::placeData() {
  auto batch = static_cast<int>(schedule.recipe.batch);
  int64_t budget = options.dataBytes > 0 ? options.dataBytes : Feeder::defaultBudget(device);
  if (evaluation) {
    int64_t share = std::min(Feeder::bytesOf(data.test),
                             std::max(budget - Feeder::bytesOf(data.train), budget / 8));
    testFeeder = std::make_unique<Feeder>(device, data.test, batch, share);
    budget -= share;
  }
  trainFeeder = std::make_unique<Feeder>(device, data.train, batch, budget);
}

const DataPass &Trainer::passOf(int64_t epoch) {
  if (epoch == preparedEpoch)
    return prepared;
  prepared = schedule.epoch(epoch);
  if (!options.subset.empty())
    for (int &sample : prepared.order)
      sample = options.subset[sample];
  preparedEpoch = epoch;
  return prepared;
}

[[noreturn]] static void failDiverged(const std::string &when) {
  throw Diverged(
      formatted("training diverged: {}; try a smaller --lr, or add a normalization", when));
}

void Trainer::addLosses(int first, int count) {
  int64_t batch = schedule.recipe.batch, start = first * batch;
  std::vector<float> losses(std::min(count * batch, schedule.samples - start));
  training->read("loss", start, losses);
  for (int64_t i = 0; i < std::ssize(losses); ++i) {
    if (!std::isfinite(losses[i]))
      failDiverged(formatted("the loss is not finite at step {} (epoch {})",
                             doneSteps + i / batch + 1, doneSteps / stepsPerEpoch() + 1));
    epochLoss += losses[i];
  }
}

EpochResult Trainer::trainEpoch(const Progress &progress) {
  // Streaming makes the host wait anyway, but each report costs it a window's overlap.
  bool reports = !device.isDiscrete() || streams();
  double secondsPerReport = streams() ? 1 : 0.1;
  int64_t epoch = doneSteps / stepsPerEpoch(), epochStart = epoch * stepsPerEpoch();
  int64_t end = std::min(epochStart + stepsPerEpoch(), lastStep);
  if (doneSteps == epochStart)
    epochLoss = 0;

  EpochResult result{.epoch = epoch + 1};
  for (int64_t chunk = reports ? 1 : stepsPerEpoch(); doneSteps < end;) {
    auto first = static_cast<int>(doneSteps - epochStart);
    auto count = static_cast<int>(std::min(chunk, end - doneSteps));
    Stopwatch watch;
    trainFeeder->run(*training, passOf(epoch), first, count);
    if (doneSteps + count == end && end < lastStep)
      passOf(epoch + 1); // While the device works.
    device.wait();
    result.seconds += watch.seconds();

    addLosses(first, count);
    doneSteps += count;
    result.steps += count;
    result.complete = first + count == stepsPerEpoch();
    result.loss = epochLoss / static_cast<double>(std::min((first + count) * schedule.recipe.batch,
                                                           schedule.samples));
    if (progress && !progress(result))
      break;
    double perStep = result.seconds / static_cast<double>(result.steps);
    chunk = static_cast<int64_t>(std::clamp(secondsPerReport / perStep, 1.0, 1e6));
  }
  return result;
}

Scores Trainer::scores(bool ofTraining) {
  if (!evaluation)
    fail("this trainer was made without an evaluation step");
  return classify(*evaluation, ofTraining ? *trainFeeder : *testFeeder,
                  static_cast<int>(schedule.recipe.batch), request.classes);
}

Evaluation Trainer::evaluate() {
  Evaluation result = evaluateScores(scores(), data.test.labels);
  if (!std::isfinite(result.loss))
    failDiverged(formatted("the test loss is not finite after step {}", doneSteps));
  return result;
}

SavedTensors Trainer::readForSaving(Contents contents) const {
  SavedTensors saved = readTensors(*training, contents);
  // The losses do not show what the last step did, nor what an activation hides.
  for (const auto &[name, tensor] : saved.tensors)
    if (!std::ranges::all_of(tensor.values, [](float value) { return std::isfinite(value); }))
      failDiverged(formatted("'{}' is not finite after step {}", name, doneSteps));
  saveClassNames(saved, data.classNames);
  saveNetwork(saved, networkText, options.modelOptions);
  saveDataOptions(saved, data.options);
  return saved;
}

SavedTensors Trainer::weights() const { return readForSaving(Contents::Weights); }

std::vector<std::string> Trainer::load(const SavedTensors &saved, const std::string &path) {
  std::vector<std::string> notes;
  for (const std::string &name : writeTensors(*training, Contents::Weights, saved, path))
    notes.push_back(formatted("{} holds '{}', which this model does not have", path, name));
  if (std::optional<std::string> difference = compareNetworks(networkText, saved, path))
    notes.push_back(*difference);
  return notes;
}

/// Leaves the first batch in the Feed and the run as it was. Returns the seconds of that step.
double Trainer::rehearse() {
  SavedTensors before = readTensors(*training, Contents::Everything);
  const DataPass &pass = passOf(0);
  Stopwatch watch;
  trainFeeder->run(*training, pass, 0, 1);
  device.wait();
  double seconds = watch.seconds();
  for (const auto &[name, tensor] : before.tensors)
    training->write(name, tensor.values);
  return seconds;
}

KernelTimes Trainer::timeKernels() {
  constexpr double budgetSeconds = 0.05;
  return training->timeKernels(
      static_cast<int>(std::clamp(budgetSeconds / rehearse(), 3.0, 100.0)));
}

std::vector<double> Trainer::stageClocks() {
  rehearse();
  std::vector<std::vector<double>> samples(training->read("clocks").size());
  for (int round = 0; round < 7; ++round) {
    training->timeKernels(3);
    std::vector<float> clocks = training->read("clocks");
    for (size_t i = 0; i < clocks.size(); ++i)
      samples[i].push_back(clocks[i]);
  }
  std::vector<double> medians(samples.size());
  std::transform(samples.begin(), samples.end(), medians.begin(), median);
  return medians;
}

} // namespace fusec
