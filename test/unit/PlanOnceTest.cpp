// Equal parts are planned and compiled once, and a plan from the cache is the plan.
#include "codegen/Printers.h"
#include "ir/language/Model.h"
#include "passes/Pipeline.h"
#include "runtime/device/cuda/Cuda.h"
#include "runtime/files/Files.h"
#include "runtime/train/PlanCache.h"
#include "runtime/verify/Verify.h"

#include <gmock/gmock.h>

namespace fusec::planoncetest {
namespace {

Graph chainOf(int blocks, const std::string &activation = "relu") {
  std::string text = "def block(x) {\n  conv = conv2d(x, channels=4, kernel=3, padding=1)\n"
                     "  norm = batchnorm(conv)\n  return " +
                     activation + "(x + norm)\n}\nb0 = input(shape=[4, 6, 6])\n";
  for (int i = 1; i <= blocks; ++i)
    text += formatted("b{} = block(b{})\n", i, i - 1);
  text += formatted("fc = linear(flatten(b{}), features=3)\noutput softmax(fc)\n"
                    "train optimizer=sgd(lr=0.1), batch=4\n",
                    blocks);
  return parseModel(makeSource("chain.cnn", text));
}

int64_t functionsOf(const Module &module) {
  return std::ranges::count(module.kernels, "", &Kernel::sameAs);
}

TEST(PlanOnce, MoreEqualBlocksNeedNoMoreCode) {
  for (Target target : {Target::cpu(), Target::typicalCuda(90)}) {
    auto plan = [&](int blocks) {
      return planKernels(buildStep(chainOf(blocks), StepKind::Train), {target, FuseLevel::None});
    };
    Plan few = plan(4), many = plan(8);
    verifyModule(many.module);
    EXPECT_GT(many.module.kernels.size(), few.module.kernels.size() + 20);
    EXPECT_EQ(functionsOf(many.module), functionsOf(few.module));
    // A report speaks of its own kernel's values, and not of those of the first like it.
    auto last = std::ranges::find(many.reports, "forward_b7_conv", &KernelReport::name);
    ASSERT_NE(last, many.reports.end());
    EXPECT_FALSE(many.module.kernels[last - many.reports.begin()].sameAs.empty());
    EXPECT_THAT(last->values,
                testing::AllOf(testing::Not(testing::IsEmpty()),
                               testing::Each(testing::Field(&KernelReport::Value::name,
                                                            testing::StartsWith("b7.conv")))));
  }
}

TEST(PlanOnce, SharedKernelsComputeTheStep) {
  std::unique_ptr<Device> device = openCpuDevice(1);
  StepCheck check(chainOf(4), StepKind::Train);
  Module module = planKernels(check.program(), {device->target, FuseLevel::None}).module;
  EXPECT_LT(2 * functionsOf(module), std::ssize(module.kernels));
  EXPECT_EQ(check.compare(*device, std::move(module)), std::nullopt);
}

TEST(PlanOnce, ShardsHoldEachFunctionOnce) {
  Module module = planKernels(buildStep(chainOf(3), StepKind::Train),
                              {Target::typicalCuda(90), FuseLevel::None})
                      .module;
  std::vector<std::string> shards = shardModule(module);
  for (const Kernel &kernel : module.kernels)
    EXPECT_EQ(std::ranges::count_if(shards,
                                    [&](const std::string &shard) {
                                      return shard.find("void " + kernel.name + "(") !=
                                             std::string::npos;
                                    }),
              kernel.sameAs.empty() ? 1 : 0)
        << kernel.name;
}

TEST(PlanCache, GivesThePlanAndMissesOnAnyChange) {
  TemporaryFolder folder;
  Cache cache(folder / "cache", 1 << 30);
  StageProgram program = buildStep(chainOf(1), StepKind::Train);
  PlanOptions options{Target::typicalCuda(80)};
  auto isStored = [&](const StageProgram &stages, const PlanOptions &with) {
    uint64_t before = cache.usedBytes();
    planThroughCache(stages, with, cache);
    return cache.usedBytes() > before;
  };
  Plan made = planThroughCache(program, options, cache);
  EXPECT_GT(cache.usedBytes(), 0U);
  Plan found = planThroughCache(program, options, cache);
  EXPECT_EQ(printSource(found.module), printSource(made.module));
  EXPECT_EQ(printModule(found.module), printModule(made.module));
  ASSERT_EQ(found.reports.size(), made.reports.size());
  EXPECT_EQ(found.reports.back().cut, made.reports.back().cut);
  EXPECT_EQ(found.reports[0].values.back().name, made.reports[0].values.back().name);
  EXPECT_EQ(found.reports[0].estimatedMicroseconds, made.reports[0].estimatedMicroseconds);

  EXPECT_FALSE(isStored(program, options));
  EXPECT_TRUE(isStored(buildStep(chainOf(1, "tanh"), StepKind::Train), options));
  options.target.precision = Precision::Tf32;
  EXPECT_TRUE(isStored(program, options));
  options.fuse = FuseLevel::None;
  EXPECT_TRUE(isStored(program, options));
  options.tuning.ranks["forward_fc"] = 1;
  EXPECT_TRUE(isStored(program, options));
}

} // namespace
} // namespace fusec::planoncetest
