#include "runtime/sweep/Worker.h"

#include "ir/support/Index.h"
#include "runtime/device/Timing.h"
#include "runtime/train/Random.h"
#include "runtime/train/Validation.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>
#include <limits>
#include <numeric>

namespace fusec::sweep {

Target shareOf(Target whole, int models) {
  whole.models = models;
  if (!whole.cuda)
    return whole;
  whole.processors = std::max(whole.processors / models, 1);
  // Clusters spread a model over more multiprocessors, at the price of waiting for one another.
  // With a few models there are blocks enough without them.
  if (models >= 4)
    whole.maxCluster = 1;
  return whole;
}

std::vector<int> drawSubset(int64_t samples, double share, uint64_t seed) {
  int64_t wanted = std::max<int64_t>(std::llround(share * static_cast<double>(samples)), 1);
  Random random(seed, "subset");
  std::vector<int> chosen;
  for (int sample = 0; sample < samples; ++sample)
    if (static_cast<int64_t>(random.below(samples - sample)) < wanted - std::ssize(chosen))
      chosen.push_back(sample);
  return chosen;
}

Worker::Worker(std::unique_ptr<Device> device, const Dataset &data)
    : device(std::move(device)), data(data) {}

Target Worker::targetOf(const Wave &wave) const {
  Target target = shareOf(device->target, wave.plannedModels);
  target.precision = supports(target, wave.precision) ? wave.precision : Precision::F32;
  return target;
}

const Worker::SharedStep &Worker::stepOf(const std::string &code, const Graph &model, StepKind kind,
                                         const PlanOptions &options) {
  auto build = [&] {
    // compileStep() would ask whether it fits now, when another wave may hold the memory.
    CompiledStep compiled{planStepOnce(model, kind, options), nullptr};
    compiled.executable = device->build(compiled.plan.module);
    for (Kernel &kernel : compiled.plan.module.kernels)
      kernel.body.clear();
    compiled.plan.reports.clear();
    std::scoped_lock lock(mutex);
    llvm::append_range(pending.notes, compiled.plan.refusedRules);
    return SharedStep{{std::move(compiled.plan), {}}, std::move(compiled.executable)};
  };
  std::unique_lock lock(mutex);
  std::shared_future<SharedStep> &entry = steps[{code, kind}];
  if (!entry.valid())
    entry = std::async(std::launch::deferred, build); // The first to wait for it builds it.
  std::shared_future<SharedStep> step = entry;
  lock.unlock();
  return step.get();
}

void Worker::compile(const Wave &wave) {
  Stopwatch watch;
  const Graph &model = *wave.jobs.at(0).model;
  Target target = targetOf(wave);
  std::future<void> evaluation = std::async(std::launch::async, [&] {
    if (data.test.count > 0 || model.recipe.validation > 0)
      stepOf(wave.code, model, StepKind::Evaluate, {target, wave.fuse});
  });
  stepOf(wave.code, model, StepKind::Train, {target, wave.fuse, wave.options.tuning});
  evaluation.get();
  std::scoped_lock lock(mutex);
  pending.compileSeconds += watch.seconds();
  if (target.precision != wave.precision)
    pending.notes.push_back(formatted("{} computes only in f32", device->name));
}

/// Data that is too large is streamed, through a window for each model.
void Worker::placeData(int64_t budget) {
  constexpr int64_t windowBytes = int64_t{16} << 20;
  if (dataBytes > 0)
    return;
  if (budget == 0)
    budget = Feeder::defaultBudget(*device);
  if (Feeder::bytesOf(data.train) + Feeder::bytesOf(data.test) > budget) {
    dataBytes = std::min(budget, windowBytes);
    return;
  }
  dataBytes = std::numeric_limits<int64_t>::max();
  auto place = [&](const auto &array) {
    if (array.empty() || !device->isDiscrete())
      return;
    Memory memory(*device, std::span(array).size_bytes(), "the data");
    device->upload(memory.as<void>(), array.data(), memory.bytes());
    copies[array.data()] = memory;
  };
  for (const Samples *samples : {&data.train, &data.test}) {
    place(samples->pixels);
    place(samples->reals);
    place(samples->fields);
  }
}

TrainOptions Worker::optionsOf(const Wave &wave, const Job &job, Slice &slice) {
  const RunOptions &common = wave.options;
  TrainOptions options{.fuse = wave.fuse,
                       .precision = slice.target.precision,
                       .tuning = common.tuning,
                       .seed = job.seed,
                       .shuffle = common.shuffle,
                       .steps = common.steps,
                       .dataBytes = dataBytes,
                       .evaluates = data.test.count > 0};
  options.modelOptions = job.modelOptions;
  if (common.subset < 1)
    options.subset = drawSubset(data.train.count, common.subset, job.seed);
  if (const Recipe &recipe = job.model->recipe; common.steps && common.epochsBoundSteps) {
    int64_t samples = common.subset < 1 ? std::ssize(options.subset) : data.train.count;
    samples -= validationCount(recipe, samples);
    options.steps = std::min(*common.steps, recipe.epochs * ceilDiv(samples, recipe.batch));
  }
  options.compile = [this, &wave, &job, &slice](const Graph &model, StepKind kind,
                                                const PlanOptions &plan) {
    const SharedStep &step = stepOf(
        &model == job.model.get() ? wave.code : wave.code + printStages(buildStep(model, kind)),
        model, kind, plan);
    return CompiledStep{step.planned, slice.adopt(step.code)};
  };
  return options;
}

/// What a model asks for when it is set up by itself.
int64_t Worker::bytesPerModel(const Wave &wave) {
  int64_t bytes = 0;
  ModelGroup(*device, targetOf(wave), copies, 1, 0).run([&](Slice &slice) {
    const Job &job = wave.jobs[0];
    Trainer trainer(slice, *job.model, data, optionsOf(wave, job, slice));
    bytes = slice.askedBytes;
  });
  return bytes;
}

void Worker::train(const Wave &wave, const Listener &listener) {
  placeData(wave.options.dataBytes);
  int64_t total = std::ssize(wave.jobs), modelBytes = total > 1 ? bytesPerModel(wave) : 0;
  // The driver needs some memory for itself at launches.
  int64_t fitting = total > 1 ? device->availableBytes() / 10 * 9 / modelBytes : 1;
  int64_t atOnce = ceilDiv(total, ceilDiv(total, std::clamp<int64_t>(fitting, 1, total)));
  for (int64_t first = 0; first < total; first += atOnce) {
    Stopwatch watch;
    auto models = static_cast<int>(std::min(atOnce, total - first));
    std::vector<Outcome> outcomes(models);
    ModelGroup(*device, targetOf(wave), copies, models, models > 1 ? modelBytes : 0)
        .run([&](Slice &slice) {
          outcomes[slice.index] = trainOne(wave, wave.jobs[first + slice.index], slice, listener);
        });
    std::unique_lock lock(mutex);
    Delivery delivery = std::exchange(pending, {});
    lock.unlock();
    delivery.outcomes = std::move(outcomes);
    delivery.busySeconds = watch.seconds();
    listener.deliver(std::move(delivery));
  }
}

static void addFigures(Figures &figures, const std::string &split, const Evaluation &evaluation) {
  figures[split + "_loss"] = evaluation.loss;
  for (const auto &[name, value] : evaluation.metrics)
    if (std::isfinite(value))
      figures[formatted("{}_{}", split, name)] = value;
}

static std::string fileOf(SavedTensors saved, const Job &job) {
  saved.metadata[runKeyEntry] = job.key;
  return serializeSafetensors(saved);
}

/// What a run says of each sample: its logits, and whether the run learned from it.
static SavedTensors describeSamples(Trainer &trainer, const Dataset &data,
                                    const RunOptions &options, const Job &job) {
  SavedTensors saved{.metadata = {{"fusec_samples", "1"}}};
  auto addLogits = [&](const char *name, Scores scores) {
    saved.tensors[name] = {{std::ssize(scores.logits) / scores.classes, scores.classes},
                           std::move(scores.logits)};
  };
  if (options.keepsTestLogits)
    addLogits("test_logits", trainer.scores());
  if (options.keepsTrainLogits)
    addLogits("train_logits", trainer.scores(/*ofTraining=*/true));
  if (options.subset < 1) {
    SavedTensor &mask =
        saved.tensors["mask"] = {{data.train.count}, std::vector<float>(data.train.count)};
    std::vector<int> learnt = drawSubset(data.train.count, options.subset, job.seed);
    if (int64_t count = validationCount(job.model->recipe, std::ssize(learnt)))
      drawValidation(learnt, count);
    for (int sample : learnt)
      mask.values[sample] = 1;
  }
  return saved;
}

Outcome Worker::trainOne(const Wave &wave, const Job &job, Slice &slice, const Listener &listener) {
  Outcome outcome{job.run, job.before};
  Record &record = outcome.record;
  record.device = device->name;
  Trainer trainer(slice, *job.model, data, optionsOf(wave, job, slice));
  if (!record.epochs.empty()) {
    trainer.resume(*job.start, "the run's checkpoint");
  } else if (job.start) {
    const auto &part = wave.options.loadedPart;
    std::vector<std::string> notes = part ? trainer.loadPart(*job.start, "the first weights", *part)
                                          : trainer.load(*job.start, "the first weights");
    std::scoped_lock lock(mutex);
    llvm::append_range(pending.notes, notes);
  }

  int64_t start = trainer.stepsDone(), told = start;
  int64_t end = job.lastEpoch > 0
                    ? std::min(job.lastEpoch * trainer.stepsPerEpoch(), trainer.stepsInRun())
                    : trainer.stepsInRun();
  auto tell = [&](int64_t done) {
    listener.advance(static_cast<double>(done - std::exchange(told, done)) /
                     static_cast<double>(end - start));
    return true;
  };
  try {
    while (!trainer.finished() && trainer.stepsDone() < end) {
      int models = slice.meet();
      EpochResult epoch =
          trainer.trainEpoch([&](const EpochResult &) { return tell(trainer.stepsDone()); });
      Figures figures{{"loss", epoch.loss}};
      if (epoch.validation)
        addFigures(figures, "validation", *epoch.validation);
      if (data.test.count > 0 && (job.model->recipe.evaluatesEachEpoch || trainer.finished()))
        addFigures(figures, "test", trainer.evaluate());
      record.epochs.push_back({epoch.steps, epoch.seconds / models, std::move(figures)});
    }
    record.ended = trainer.finished();
    if (!record.ended) {
      outcome.checkpoint = fileOf(trainer.checkpoint(), job);
    } else {
      record.figures = record.epochs.back().figures;
      if (int64_t best = trainer.restoreBest()) {
        record.figures = record.epochs.at(best - 1).figures;
        if (data.test.count > 0)
          addFigures(record.figures, "test", trainer.evaluate());
      }
      SavedTensors weights = trainer.weights(); // Finds what the last step did, kept or not.
      if (wave.options.keepsWeights)
        outcome.weights = fileOf(std::move(weights), job);
      if (wave.options.keepsSamples())
        outcome.samples = fileOf(describeSamples(trainer, data, wave.options, job), job);
    }
  } catch (const Diverged &error) {
    record.divergence = causeOf(error);
    record.figures.clear();
    record.ended = true;
  }
  tell(end);
  return outcome;
}

} // namespace fusec::sweep
