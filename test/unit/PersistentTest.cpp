// One kernel for many steps: it compiles, and it equals its phases launched one by one.
#include "codegen/Persistent.h"
#include "codegen/Printers.h"
#include "ir/language/Model.h"
#include "runtime/device/cuda/Cuda.h"
#include "runtime/train/Compile.h"
#include "runtime/train/Schedule.h"
#include "runtime/train/StepTimer.h"
#include "runtime/train/Weights.h"
#include "test/host/HostDevice.h"

#include <gtest/gtest.h>

namespace fusec {
namespace {

class Persistent : public testing::TestWithParam<std::string> {
protected:
  static Graph modelOf(int side, int batch) {
    return parseModel(makeSource("model.cnn", formatted(R"(
image = input(shape=[1, {0}, {0}])
conv = conv2d(image, channels=16, kernel=3, padding=1)
norm = {1}(gelu(conv))
fc = linear(flatten(maxpool2d(norm, kernel=2)), features=10)
output softmax(fc)
train optimizer=sgd(lr=0.01, momentum=0.9), batch={2}, epochs=1
)",
                                                        side, GetParam(), batch)));
  }

  Module planFor(const Target &target) {
    PlanOptions options{target, FuseLevel::All};
    options.tuning.choices["persistent"] = 1;
    return planStep(model, StepKind::Train, options).plan.module;
  }

  /// Runs the steps in three launches, and with a launch for each phase. The last batch is short.
  void expectSameBits(LoadedStep &looped, LoadedStep &direct, Device &device, int steps) {
    int batch = static_cast<int>(model.recipe.batch), count = steps * batch - 3;
    Samples samples = syntheticSamples(dataRequest(model), count, 0);
    ResidentSamples resident(device, samples);
    for (LoadedStep *step : {&looped, &direct}) {
      initializeTensors(*step, 3);
      step->beginPass(resident, RunSchedule{model.recipe, count, steps, 3}.epoch(0));
    }
    looped.run(0, 1);
    looped.run(1, steps / 2);
    looped.run(1 + steps / 2, steps - 1 - steps / 2);
    for (int index = 0; index < steps; ++index)
      for (size_t kernel = 0; kernel < direct.module().kernels.size(); ++kernel)
        direct.launch(kernel, index);
    std::vector<float> losses = looped.read("loss"), expected = direct.read("loss");
    for (int sample = 0; sample < count; ++sample)
      ASSERT_EQ(losses[sample], expected[sample]) << "in step " << sample / batch;
    EXPECT_EQ(readTensors(looped, Contents::Everything).tensors,
              readTensors(direct, Contents::Everything).tensors);
  }

  Graph model = modelOf(28, 64);
};

INSTANTIATE_TEST_SUITE_P(With, Persistent, testing::Values("layernorm", "batchnorm"),
                         [](const auto &info) { return info.param; });

TEST_P(Persistent, CompilesWithNvrtc) {
  try {
    describeNvrtc();
  } catch (const Error &error) {
    GTEST_SKIP() << error.what();
  }
  Module module = planFor(Target::typicalCuda(90));
  ASSERT_TRUE(module.persistent);
  verifyModule(module);
  std::vector<std::string> images = compileCuda(printSource(module), module.target).images;
  ASSERT_EQ(images.size(), 2U);
  EXPECT_NE(images[0].find(persistentKernelName), std::string::npos);
  EXPECT_EQ(images[1].find(persistentKernelName), std::string::npos);
}

TEST_P(Persistent, EqualsDirectLaunchesOnAGpu) {
  std::unique_ptr<Device> device;
  try {
    device = openCudaDevice();
  } catch (const Error &error) {
    GTEST_SKIP() << error.what();
  }
  Module module = planFor(device->target);
  if (!module.persistent)
    GTEST_SKIP() << "there is no persistent plan for " << device->name;
  constexpr int steps = 301;
  LoadedStep looped(*device, module, {steps}), direct(*device, module, {steps});
  Persistence persistence = persistenceOf(looped.code());
  ASSERT_TRUE(persistence.used) << persistence.whyNot;
  expectSameBits(looped, direct, *device, steps);
}

TEST_P(Persistent, IsPlannedOrDeclinedOnASliceOfAGpu) {
  model = modelOf(20, 24);
  Target target = Target::typicalCuda(90);
  for (int processors : {8, 16, 24}) {
    target.processors = processors;
    EXPECT_NO_THROW(verifyModule(planFor(target))) << processors;
  }
}

TEST_P(Persistent, WhatItKeepsOnChipEqualsWhatItWouldRead) {
  model = modelOf(20, 16);
  Target target = Target::typicalCuda(90);
  target.processors = 32;
  target.maxCluster = 2;
  Module module = planFor(target);
  ASSERT_TRUE(module.persistent);
  std::string text = printModule(module);
  ASSERT_NE(text.find("fc.weight.kept"), std::string::npos);
  ASSERT_EQ(text.find("starts_cold(0)") != std::string::npos, GetParam() == "batchnorm");
  std::unique_ptr<Device> device = openHostDevice(target);
  constexpr int steps = 4;
  LoadedStep looped(*device, module, {steps}), direct(*device, module, {steps});
  expectSameBits(looped, direct, *device, steps);
}

} // namespace
} // namespace fusec
