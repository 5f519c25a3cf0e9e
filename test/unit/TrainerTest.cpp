// Whole runs, on the CPU and, where there is one, on the GPU.
#include "runtime/train/Trainer.h"

#include "ir/language/Model.h"
#include "ir/language/Recipe.h"
#include "runtime/train/Random.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

namespace fusec {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

/// It has every kind of state: statistics, Adam's moments, a schedule and dropout.
constexpr const char *statefulModel = R"(
image = input(shape=[1, 4, 4])
conv = conv2d(image, channels=3, kernel=3, padding=1)
norm = batchnorm(conv)
fc = linear(dropout(flatten(relu(norm)), p=0.1), features=3)
output softmax(fc)
train optimizer=adam(lr=0.02), schedule=onecycle(), batch=10, epochs=4
)";

constexpr const char *linearModel = R"(
image = input(shape=[1, 4, 4])
fc = linear(flatten(image), features=3)
output softmax(fc)
train optimizer=adam(lr=0.1), batch=10, epochs=1
)";

Graph modelOf(const std::string &text) { return parseModel(makeSource("model.cnn", text)); }

/// Noise, with a bright row at the label.
Samples samplesOf(int64_t count) {
  Samples samples{{1, 4, 4}, count};
  Random random(count, "samples");
  for (int64_t sample = 0; sample < count; ++sample) {
    samples.labels.push_back(static_cast<int>(random.below(3)));
    for (int i = 0; i < 16; ++i)
      samples.pixels.push_back(random.below(120) + (i / 4 == samples.labels.back() ? 120 : 0));
  }
  return samples;
}

SavedTensors linearWeights(const std::vector<float> &bias) {
  return {{{"fc.weight", {{3, 16}, std::vector<float>(48)}}, {"fc.bias", {{3}, bias}}}};
}

std::map<std::string, SavedTensor> trainToEnd(Trainer &trainer) {
  while (!trainer.finished())
    trainer.trainEpoch();
  return trainer.checkpoint().tensors;
}

class Training : public testing::TestWithParam<std::string> {
protected:
  void SetUp() override {
    try {
      device = GetParam() == "cuda" ? openCudaDevice() : openCpuDevice();
    } catch (const Error &error) {
      GTEST_SKIP() << error.what();
    }
  }

  std::map<std::string, SavedTensor> train(const TrainOptions &options = {}) {
    Trainer trainer(*device, model, data, options);
    return trainToEnd(trainer);
  }

  std::unique_ptr<Device> device;
  Graph model = modelOf(statefulModel);
  Dataset data{samplesOf(101), samplesOf(33)};
};

INSTANTIATE_TEST_SUITE_P(On, Training, testing::Values("cpu", "cuda"),
                         [](const auto &info) { return info.param; });

TEST_P(Training, Learns) {
  Trainer trainer(*device, model, data);
  EXPECT_LT(trainer.evaluate().accuracy, 0.7);
  trainToEnd(trainer);
  EXPECT_EQ(trainer.stepsDone(), 44);
  EXPECT_GT(trainer.evaluate().accuracy, 0.9);
  EXPECT_GT(device->peakBytes, 0);
}

TEST_P(Training, TheSeedDecidesEverything) {
  EXPECT_EQ(train({.seed = 1}), train({.seed = 1}));
  EXPECT_NE(train({.seed = 1}), train({.seed = 2}));
  EXPECT_NE(train(), train({.shuffle = false}));
}

TEST_P(Training, ReplayEqualsDirectLaunches) {
  data.train = samplesOf(6001);
  model.recipe.epochs = 1;
  auto replayed = train({.seed = 3});

  LoadedStep step(*device, planStep(model, StepKind::Train, {device->target}).plan.module, {601});
  initializeTensors(step, 3);
  ResidentSamples resident(*device, data.train);
  step.beginPass(resident, RunSchedule{model.recipe, 6001, 601, 3}.epoch(0));
  for (int index = 0; index < 601; ++index)
    for (size_t kernel = 0; kernel < step.module().kernels.size(); ++kernel)
      step.launch(kernel, index);
  EXPECT_EQ(readTensors(step, Contents::Everything).tensors, replayed);
}

TEST_P(Training, TimingAndEvaluatingChangeNothing) {
  Trainer trainer(*device, model, data);
  for (int round = 0; round < 2; ++round) {
    KernelTimes times = trainer.timeKernels();
    EXPECT_EQ(times.microseconds.size(), trainer.step().module().kernels.size());
    EXPECT_THAT(times.microseconds, testing::Each(testing::Gt(0)));
    trainer.evaluate();
    trainer.trainEpoch();
  }
  EXPECT_EQ(trainToEnd(trainer), train());
}

TEST_P(Training, ResumesBitForBitWithinAnEpoch) {
  Trainer whole(*device, model, data), before(*device, model, data, {.steps = 15});
  whole.trainEpoch();
  double loss = whole.trainEpoch().loss;
  trainToEnd(before);

  Trainer after(*device, model, data);
  EXPECT_THAT(after.resume(parseSafetensors(serializeSafetensors(before.checkpoint()), "f"), "f"),
              testing::IsEmpty());
  EpochResult rest = after.trainEpoch();
  EXPECT_EQ(rest.steps, 7);
  EXPECT_EQ(rest.loss, loss);
  EXPECT_EQ(trainToEnd(after), trainToEnd(whole));
}

TEST_P(Training, StreamingChangesNothing) {
  Trainer resident(*device, model, data), streamed(*device, model, data, {.dataBytes = 800});
  EXPECT_FALSE(resident.streams());
  EXPECT_TRUE(streamed.streams());
  EXPECT_EQ(trainToEnd(streamed), trainToEnd(resident));
  EXPECT_EQ(streamed.evaluate().loss, resident.evaluate().loss);
}

TEST_P(Training, StreamingKeepsTargetsAndTheNumbersOfSamples) {
  model = modelOf("image = alternate_flip(input(shape=[1, 4, 4]))\nsize = target(shape=[2])\n"
                  "fc = linear(flatten(image), 2)\noutput fc\nloss mse(fc, size)\n"
                  "train optimizer=sgd(lr=0.1), batch=10, epochs=3, validation=0.2");
  for (Samples *samples : {&data.train, &data.test})
    for (int64_t i = 0; i < 2 * samples->count; ++i)
      samples->fields.push_back(static_cast<float>(i % 7));
  Trainer resident(*device, model, data), streamed(*device, model, data, {.dataBytes = 800});
  EXPECT_TRUE(streamed.streams());
  EXPECT_EQ(trainToEnd(streamed), trainToEnd(resident));
  EXPECT_EQ(streamed.validate().metrics, resident.validate().metrics);
}

TEST_P(Training, VariedSettingsAreData) {
  Graph other = model;
  setOptimizerSetting(other.recipe, "beta1", 0.5);
  setOptimizerSetting(other.recipe, "weight_decay", 0.25);
  Trainer compiledIn(*device, other, data);
  model.recipe.varied = other.recipe.varied = {"beta1", "weight_decay"};
  EXPECT_EQ(printStages(buildStep(model, StepKind::Train)),
            printStages(buildStep(other, StepKind::Train)));
  Trainer fed(*device, other, data);
  EXPECT_THAT(
      trainToEnd(fed).at("fc.weight").values,
      testing::Pointwise(testing::FloatNear(1e-4F), trainToEnd(compiledIn).at("fc.weight").values));
}

TEST_P(Training, TheStepCounterAdvances) {
  // The last class takes all the probability and is never right, so its bias has a gradient of 1.
  data.train.labels.assign(101, 0);
  data.train.pixels.assign(data.train.pixels.size(), 0);
  Trainer trainer(*device, modelOf(linearModel), data, {.steps = 3});
  trainer.load(linearWeights({-40, -40, 0}), "f");
  EXPECT_NEAR(trainToEnd(trainer).at("fc.bias").values[2], -0.3, 1e-5);
}

TEST_P(Training, TheLastBatchCountsByItsTrueSize) {
  // With nothing learnt, only the one sample of the last batch is unlikely.
  data.train.labels.assign(101, 0);
  data.train.labels.back() = 1;
  data.test = data.train;
  model = modelOf(linearModel);
  model.recipe.lr = 0;
  Trainer trainer(*device, model, data, {.shuffle = false});
  trainer.load(linearWeights({50, 0, 0}), "f");
  EXPECT_NEAR(trainer.trainEpoch().loss, 50.0 / 101, 1e-5);
  EXPECT_NEAR(trainer.evaluate().loss, 50.0 / 101, 1e-5);
  EXPECT_DOUBLE_EQ(trainer.evaluate().accuracy, 100.0 / 101);
}

TEST_P(Training, ABatchMayHaveMoreRowsThanAGridHasInY) {
  data.train = data.test = samplesOf(70001);
  model = parseModel(makeSource("model.cnn", linearModel), {.batch = 70001});
  Trainer trainer(*device, model, data, {.fuse = FuseLevel::None});
  // With no weights, each row's scores are the biases, and its loss depends on its label alone.
  trainer.load(linearWeights({50, 0, 0}), "f");
  double loss = 50 * (1 - static_cast<double>(std::ranges::count(data.test.labels, 0)) / 70001);
  EXPECT_NEAR(trainer.evaluate().loss, loss, 1e-4);
  EXPECT_NEAR(trainer.trainEpoch().loss, loss, 1e-4);
}

TEST_P(Training, ALossThatIsNotFiniteNamesItsStep) {
  data.train.reals.assign(data.train.pixels.size(), 0.5F);
  data.train.pixels.clear();
  data.train.reals[size_t{47} * 16] = NAN;
  Trainer trainer(*device, modelOf(linearModel), data, {.shuffle = false});
  EXPECT_THAT([&] { trainer.trainEpoch(); },
              ThrowsMessage<Error>(HasSubstr("not finite at step 5 (epoch 1)")));
}

TEST(Trainer, TheNumberOfThreadsChangesNothing) {
  Dataset data{samplesOf(101), samplesOf(33)};
  auto one = openCpuDevice(1), three = openCpuDevice(3);
  Trainer first(*one, modelOf(statefulModel), data), second(*three, modelOf(statefulModel), data);
  EXPECT_EQ(trainToEnd(first), trainToEnd(second));
}

TEST(Trainer, ResumesACheckpointOfVersion1) {
  Dataset data{samplesOf(101), samplesOf(33)};
  auto device = openCpuDevice();
  Trainer resumed(*device, modelOf(linearModel), data), whole(*device, modelOf(linearModel), data);
  SavedTensors saved = readSafetensors("test/data/saved/version1.checkpoint");
  resumed.resume(saved, "f");
  EXPECT_EQ(resumed.stepsDone(), 4);
  EXPECT_THAT(
      trainToEnd(resumed).at("fc.weight").values,
      testing::Pointwise(testing::FloatNear(1e-3F), trainToEnd(whole).at("fc.weight").values));

  auto refuses = [&](const std::string &key, const std::string &value, const char *message) {
    SavedTensors changed = saved;
    changed.metadata[key] = value;
    EXPECT_THAT([&] { resumed.resume(changed, "f"); }, ThrowsMessage<Error>(HasSubstr(message)));
  };
  refuses("fusec_checkpoint", "3", "version 3");
  refuses("step", "-1", "damaged");
  refuses("epoch_loss", "", "damaged");
}

TEST(Trainer, RefusesSamplesThatDoNotFitTheModel) {
  auto device = openCpuDevice();
  auto refuses = [&](const Samples &train, const char *message) {
    EXPECT_THAT(
        [&] {
          Trainer(*device, modelOf(linearModel), {train, samplesOf(3)});
        },
        ThrowsMessage<Error>(HasSubstr(message)));
  };
  refuses({{1, 2, 8}, 1, std::vector<uint8_t>(16), {}, {0}},
          "are 1x2x8, but the model takes 1x4x4");
  refuses({{1, 4, 4}, 1, std::vector<uint8_t>(16), {}, {3}}, "label 3");
  refuses({{1, 4, 4}, 2, std::vector<uint8_t>(16), {}, {0, 0}}, "one image and one label");
  refuses({}, "0 training samples");
}

TEST(Schedule, RatesArePyTorchs) {
  auto rates = [](const char *schedule) {
    return UpdateRules({.lr = 0.1, .schedule = schedule}).table.rows({0, 7, 7}, 7);
  };
  auto near = [](const std::vector<double> &values) {
    return testing::Pointwise(testing::DoubleNear(1e-9), values);
  };
  EXPECT_THAT(rates("cosine()"), near({0.1, 0.0950484434, 0.08117449009, 0.0611260467, 0.0388739533,
                                       0.01882550991, 0.004951556605}));
  EXPECT_THAT(rates("onecycle()"), near({0.004, 0.09805566273, 0.09190443763, 0.06726838365,
                                         0.03577387757, 0.009929679189, 4e-07}));
}

TEST(Schedule, EachEpochIsANewPermutation) {
  RunSchedule schedule{{}, 1000, 32, 7};
  std::vector<int> first = schedule.epoch(0).order, stored(1000);
  std::iota(stored.begin(), stored.end(), 0);
  EXPECT_TRUE(std::is_permutation(first.begin(), first.end(), stored.begin()));
  EXPECT_NE(first, stored);
  EXPECT_NE(first, schedule.epoch(1).order);
  EXPECT_EQ(schedule.epoch(1).stepsBefore, 16U);
}

} // namespace
} // namespace fusec
