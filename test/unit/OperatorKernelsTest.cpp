// An operator's two halves on a caller's buffers. test/python checks their values against PyTorch.
#include "runtime/train/OperatorKernels.h"

#include "ir/language/Model.h"
#include "runtime/train/Random.h"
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

TEST(OperatorKernels, ALargeNormalizationSavesOnlyStatistics) {
  struct PlansOnly : Device {
    using Device::Device;
    std::unique_ptr<Executable> compile(const Module &, const std::string &) override { return {}; }
  } device(Target::typicalCuda(90), "");
  OperatorKernels kernels(device, evonorm(128, 256, 28), true);
  EXPECT_LT(kernels.savedElements, 8 * 128 * 256);
  EXPECT_FALSE(kernels.forward.buffers.contains("y.grad"));
  EXPECT_THAT([&] { kernels.run(kernels.forward, {}, nullptr); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("needs the buffer")));
}

} // namespace
} // namespace fusec::operatortest
