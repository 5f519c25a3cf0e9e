// One kernel for many steps: it compiles, and on a GPU it equals its phases launched one by one.
#include "codegen/Persistent.h"
#include "codegen/Printers.h"
#include "ir/Model.h"
#include "runtime/Compile.h"
#include "runtime/Schedule.h"
#include "runtime/StepTimer.h"
#include "runtime/Weights.h"
#include "runtime/cuda/Cuda.h"

#include <gtest/gtest.h>

namespace fusec {
namespace {

class Persistent : public testing::TestWithParam<std::string> {
protected:
  Module planFor(const Target &target) {
    PlanOptions options{target, FuseLevel::All};
    if (!planStep(model, StepKind::Train, options).plan.module.persistent)
      options.tuning.choices["persistent"] = 1; // The opposite of the planner's choice.
    return planStep(model, StepKind::Train, options).plan.module;
  }

  Graph model = parseModel(makeSource("model.cnn", formatted(R"(
image = input(shape=[1, 28, 28])
conv = conv2d(image, channels=16, kernel=3, padding=1)
norm = {}(gelu(conv))
fc = linear(flatten(maxpool2d(norm, kernel=2)), features=10)
output softmax(fc)
train optimizer=sgd(lr=0.01, momentum=0.9), batch=64, epochs=1
)",
                                                             GetParam())));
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
  constexpr int steps = 301, count = 300 * 64 + 5;
  Samples samples = syntheticSamples(dataRequest(model), count, 0);
  ResidentSamples resident(*device, samples);
  LoadedStep looped(*device, module, {steps}), direct(*device, module, {steps});
  Persistence persistence = persistenceOf(looped.code());
  ASSERT_TRUE(persistence.used) << persistence.whyNot;
  for (LoadedStep *step : {&looped, &direct}) {
    initializeTensors(*step, 3);
    step->beginPass(resident, RunSchedule{model.recipe, count, steps, 3}.epoch(0));
  }

  looped.run(0, 1);
  looped.run(1, 100);
  looped.run(101, steps - 101);
  for (int index = 0; index < steps; ++index)
    for (size_t kernel = 0; kernel < module.kernels.size(); ++kernel)
      direct.launch(kernel, index);
  std::vector<float> losses = looped.read("loss"), expected = direct.read("loss");
  for (int sample = 0; sample < count; ++sample)
    ASSERT_EQ(losses[sample], expected[sample]) << "in step " << sample / 64;
  EXPECT_EQ(readTensors(looped, Contents::Everything).tensors,
            readTensors(direct, Contents::Everything).tensors);
}

} // namespace
} // namespace fusec
