// An operator's two halves on a caller's buffers. test/python checks their values against PyTorch.
#include "runtime/train/OperatorKernels.h"

#include "ir/language/Function.h"
#include "ir/language/Model.h"
#include "runtime/train/Random.h"
#include "runtime/train/Recomputation.h"
#include "test/host/HostDevice.h"

#include <gmock/gmock.h>

#include <cmath>

namespace fusec::operatortest {
namespace {

using Values = std::map<std::string, std::vector<float>>;

Graph evonorm(int64_t n, int64_t c, int64_t side) {
  return parseOperatorModel("evonorm_b0(x)", {{"n", n}, {"c", c}, {"h", side}, {"w", side}});
}

/// Forward, then backward twice, each with scratch space of its own. Returns the results.
Values runApart(Device &device, bool training) {
  constexpr int64_t n = 6, c = 5, side = 10;
  OperatorKernels kernels(device, evonorm(n, c, side), training);
  std::vector<Memory> memory;
  std::map<std::string, std::span<float>> buffers;
  auto add = [&](const std::string &name, int64_t elements, bool isInput) {
    Random random(0, name);
    std::vector<float> values(elements, NAN);
    if (isInput)
      std::ranges::generate(values, [&] { return 1 + random.symmetric(); });
    buffers[name] = {memory.emplace_back(device, 4 * elements, name).as<float>(), values.size()};
    device.upload(buffers[name].data(), values.data(), 4 * elements);
  };
  std::vector<std::string> results{"y", "x.grad", "y.weight.grad", "y.bias.grad", "y.v.grad"};
  if (training)
    results.emplace_back("y.running_var.next");
  auto size = [&](const std::string &name) {
    return name[0] == 'x' || name == "y" || name == "y.grad" ? n * c * side * side : c;
  };
  for (const char *name : {"x", "y.grad", "y.weight", "y.bias", "y.v", "y.running_var"})
    add(name, size(name), true);
  for (const std::string &name : results)
    add(name, size(name), false);
  add("saved", kernels.savedElements, false);
  for (const auto *half : {&kernels.forward, &kernels.backward, &kernels.backward}) {
    add("scratch", half->scratchElements, false);
    kernels.run(*half, buffers, nullptr);
  }

  Values values;
  for (const std::string &name : results) {
    values[name].resize(size(name));
    device.download(values[name].data(), buffers[name].data(), 4 * size(name));
  }
  return values;
}

TEST(OperatorKernels, CudaAgreesWithTheCpu) {
  for (bool training : {true, false}) {
    Values expected = runApart(*openCpuDevice(1), training);
    for (const auto &[name, found] : runApart(*openHostDevice(Target::typicalCuda(90)), training))
      EXPECT_THAT(found, testing::Pointwise(testing::FloatNear(2e-3F), expected[name])) << name;
  }
}

struct PlansOnly : Device {
  using Device::Device;
  std::unique_ptr<Executable> compile(const Module &, const std::string &) override { return {}; }
  std::unique_ptr<Executable> build(const Module &module) override {
    for (const Kernel &kernel : module.kernels)
      names.push_back(kernel.name);
    return {};
  }
  std::vector<std::string> names;
};

/// Both halves on random inputs, with all else NaN. Returns what they write.
Values runFunction(Device &device, const Graph &graph, Precision precision) {
  OperatorKernels kernels(device, graph, true, precision, OperatorKernels::Use::Network);
  auto isWritten = [](const std::string &name) {
    return name.starts_with("result") != name.ends_with(".grad") || name.ends_with(".next");
  };
  std::vector<Memory> memory;
  std::map<std::string, std::span<float>> buffers;
  auto add = [&](const std::string &name, int64_t elements, bool isInput) {
    Random random(0, name);
    std::vector<float> values(elements, NAN);
    if (isInput)
      std::ranges::generate(values, [&] { return random.symmetric(); });
    buffers[name] = {memory.emplace_back(device, 4 * elements, name).as<float>(), values.size()};
    device.upload(buffers[name].data(), values.data(), 4 * elements);
  };
  for (const auto &[name, elements] : kernels.sizes)
    add(name, elements, !isWritten(name));
  add("saved", kernels.savedElements, false);
  for (const auto *half : {&kernels.forward, &kernels.backward, &kernels.ending}) {
    add("scratch", half->scratchElements, false);
    kernels.run(*half, buffers, nullptr);
  }
  Values values;
  for (const auto &[name, elements] : kernels.sizes)
    if (isWritten(name)) {
      values[name].resize(elements);
      device.download(values[name].data(), buffers[name].data(), 4 * elements);
    }
  return values;
}

TEST(OperatorKernels, ANetworkRunsApartOnTiles) {
  FunctionArgument x{"x", {{"n", 8}, {"c", 3}, {"h", 8}, {"w", 8}}};
  Graph graph = parseFunction(
      makeSource("f.cnn", "a = conv2d(x, channels=48, kernel=3, padding=1, bias=false)\n"
                          "b = batchnorm(a)\n"
                          "c = conv2d(tanh(b), channels=32, kernel=3, padding=1)\n"
                          "d = linear(mean(c, over=[h, w]), 3)\n"),
      {&x, 1}, {{"result.0", "d"}, {"result.1", "c"}});
  Target target = Target::typicalCuda(90);
  target.processors = 1; // So that tiles pay at this size.
  PlansOnly planner(target, "");
  OperatorKernels planned(planner, graph, true, Precision::Bf16);
  EXPECT_THAT(planner.names, testing::Contains(testing::StartsWith("tiled_forward")));
  EXPECT_THAT(planner.names, testing::Contains(testing::StartsWith("tiled_backward")));
  EXPECT_TRUE(planned.forward.buffers.contains("b.running_var.next"));

  Values expected = runFunction(*openCpuDevice(1), graph, Precision::F32);
  Values found = runFunction(*openHostDevice(target, {.checked = false}), graph, Precision::Bf16);
  EXPECT_EQ(expected.size(), 12);
  for (const auto &[name, right] : expected) {
    double gap = 0, size = 0;
    for (size_t i = 0; i < right.size(); ++i) {
      gap = std::hypot(gap, found.at(name).at(i) - right[i]);
      size = std::hypot(size, right[i]);
    }
    EXPECT_LT(gap, 0.02 * size) << name;
  }
}

TEST(OperatorKernels, TheBackwardPassTakesTheRoomOfWhatWasSaved) {
  std::string text;
  for (int k = 1; k <= 12; ++k)
    text += formatted("x{} = tanh(conv2d(x{}, channels=16, kernel=3, padding=1))\n", k, k - 1);
  FunctionArgument x{"x0", {{"n", 8}, {"c", 16}, {"h", 32}, {"w", 32}}};
  Graph graph = parseFunction(makeSource("f.cnn", text), {&x, 1}, {{"result.0", "x12"}});
  PlansOnly device(Target::typicalCuda(90), "");
  auto peak = [&](OperatorKernels::Use use) {
    OperatorKernels kernels(device, graph, true, Precision::F32, use);
    EXPECT_LT(kernels.forward.scratchElements, kernels.savedElements / 2);
    return kernels.savedElements + kernels.backward.scratchElements;
  };
  EXPECT_LT(peak(OperatorKernels::Use::Network), peak(OperatorKernels::Use::Layer));
}

TEST(OperatorKernels, TheGradientsOfWeightsDoNotWaitForAllLayers) {
  std::string text;
  for (int k = 1; k <= 48; ++k)
    text += formatted("x{0} = relu(batchnorm(y{1}))\ny{0} = conv2d(x{0}, channels=64, kernel=1)\n",
                      k, k - 1);
  FunctionArgument x{"y0", {{"n", 32}, {"c", 64}, {"h", 32}, {"w", 32}}};
  Graph graph = parseFunction(makeSource("f.cnn", text), {&x, 1}, {{"result.0", "y48"}});
  PlansOnly device(Target::typicalCuda(90), "");
  OperatorKernels kernels(device, graph, true, Precision::Bf16, OperatorKernels::Use::Network);
  // Each layer saves two maps of half a word an element. A third for each would wait to the end.
  int64_t map = elementCount(x.shape) / 2;
  EXPECT_LT(kernels.savedElements + kernels.sizes["saved.early"] + kernels.backward.scratchElements,
            48 * map * 21 / 10);
}

TEST(OperatorKernels, TheLastGradientsTakeTheRoomOfWhatWasSaved) {
  constexpr int64_t mega = 1 << 20;
  Lifetimes lifetimes{{"input", {Role::Temporary, mega, 0, 3}},
                      {"map", {Role::Temporary, 8 * mega, 1, 2}},
                      {"head.grad", {Role::Result, mega, 2, 2}},
                      {"stem.grad", {Role::Result, 4 * mega, 3, 3}}};
  OperatorMemory memory = placeTemporaries(lifetimes, /*forward=*/2, /*reuses=*/true);
  EXPECT_EQ(std::tuple(memory.saved, memory.savedEarly, memory.endingStart),
            std::tuple(mega, 8 * mega, 3));
  EXPECT_EQ(memory.places.at("map").first, "saved.early");
  EXPECT_EQ(placeTemporaries(lifetimes, 2, /*reuses=*/false).saved, 9 * mega);
}

Graph normalizedLayers(int64_t batch, int64_t width) {
  std::string text;
  for (int k = 1; k <= 4; ++k)
    text += formatted("n{0} = token_layernorm(x{1})\nx{0} = tanh(linear(n{0}, {2}))\n", k, k - 1,
                      width);
  FunctionArgument x{"x0", {{"n", batch}, {"t", 10}, {"c", width}}};
  return parseFunction(makeSource("f.cnn", text), {&x, 1}, {{"result.0", "x4"}});
}

TEST(OperatorKernels, LargeWeightsInFloatsArePackedAgainAndNotSaved) {
  constexpr int64_t width = 2048;
  PlansOnly device(Target::typicalCuda(90), "");
  OperatorKernels kernels(device, normalizedLayers(32, width), true, Precision::F32);
  EXPECT_THAT(device.names, testing::Contains("pack_weights_2"));
  // Each layer's packed weights take one and a half times this, in either direction.
  EXPECT_LT(kernels.savedElements, 2 * width * width);
}

TEST(OperatorKernels, APassRunsAgainToMakeUpForPadding) {
  constexpr int64_t mega = 1 << 20;
  Plan plan{{Target::typicalCuda(90)}};
  plan.module.buffers = {{.name = "padded", .elements = 12 * mega, .surplus = 4 * mega},
                         {.name = "cheap", .elements = 8 * mega},
                         {.name = "costly", .elements = 8 * mega},
                         {.name = "last", .elements = 8 * mega}};
  plan.reports.resize(7, {.estimatedMicroseconds = 20});
  plan.reports[2].estimatedMicroseconds = 30;
  std::vector<Launch> launches{
      {0, {"padded"}}, {1, {"padded", "cheap"}}, {2, {"cheap", "costly"}}, {3, {"costly", "last"}},
      {4, {"last"}},   {5, {"costly"}},          {6, {"cheap", "padded"}}};
  plan.reports[0].estimatedMicroseconds = 1000;
  recomputeForSurplus(plan, launches, /*forward=*/4);
  ASSERT_EQ(launches.size(), 8);
  const std::string &again = plan.module.buffers.back().name;
  EXPECT_EQ(launches[6].kernel, 1);
  EXPECT_THAT(launches[6].arguments, testing::ElementsAre("padded", again));
  EXPECT_THAT(launches[7].arguments, testing::ElementsAre(again, "padded"));
  EXPECT_EQ(findLifetimes(plan.module, launches).at("cheap").last, 2);
}

TEST(OperatorKernels, ALargeNormalizationSavesOnlyStatistics) {
  PlansOnly device(Target::typicalCuda(90), "");
  OperatorKernels kernels(device, evonorm(128, 256, 28), true);
  EXPECT_LT(kernels.savedElements, 8 * 128 * 256);
  EXPECT_FALSE(kernels.forward.buffers.contains("y.grad"));
  EXPECT_THAT([&] { kernels.run(kernels.forward, {}, nullptr); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("needs the buffer")));
}

} // namespace
} // namespace fusec::operatortest
