// Products on tiles: their values in the host run, what they fuse, and what the host run catches.
#include "codegen/Printers.h"
#include "passes/tile/TiledSchedule.h"
#include "test/unit/TiledModels.h"

#include <gmock/gmock.h>
#include <llvm/ADT/StringRef.h>

namespace fusec::tiles_test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;
using testing::Optional;

TEST(Tiles, AgreeWithTheInterpreter) {
  Graph model = network("3, 7, 6",
                        "a = conv2d(x, channels=20, kernel=3, padding=1)\n"
                        "b = relu(batchnorm(a))\n"
                        "c = conv2d(b, channels=16, kernel=3, stride=2, padding=1, groups=2)\n"
                        "d = conv2d(gelu(c), channels=16, kernel=3, padding=1, groups=16)\n"
                        "y = maxpool2d(relu(d), kernel=2)",
                        9);
  for (const PlanOptions &options :
       {onTiles(80, Precision::Bf16), onTiles(90, Precision::Tf32), onTiles(90, Precision::F32)})
    EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options,
                          {.samples = 5}),
              std::nullopt);
}

TEST(Tiles, NarrowGroupsAndAFlattenedImageFillTheTensorCores) {
  Graph model =
      network("3, 5, 4",
              "a = conv2d(x, channels=24, kernel=1)\n"
              "b = conv2d(tanh(a), channels=32, kernel=3, stride=2, padding=1, groups=8)\n"
              "y = concat(flatten(tanh(b)), linear(flatten(x), features=9))",
              9);
  PlanOptions options = onTiles(80, Precision::Bf16);
  std::string text = printSchedule(scheduleStages(buildStep(model, StepKind::Train), options));
  EXPECT_THAT(text, HasSubstr("stage b.joined[c=32, i=12, p=3, q=3]"));
  EXPECT_THAT(text, HasSubstr("multiply b "));
  EXPECT_THAT(text, HasSubstr("multiply b.weight.grad.joined.terms "));
  EXPECT_THAT(text, HasSubstr("multiply y gather_taps"));
  EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options, {}),
            std::nullopt);
}

TEST(Tiles, AnOrdinaryProductHasItsMapsWithTheChannelLast) {
  Graph model =
      network("8, 10, 12", "a = conv2d(x, channels=24, kernel=3)\ny = maxpool2d(a, kernel=2)", 9);
  PlanOptions options = onTiles(90, Precision::Bf16);
  options.target.processors = 8; // For which the linear layer is too small for tiles.
  options.tuning = {};
  StepCheck check(model, StepKind::Train, Precision::Bf16, {});
  ScheduledProgram schedule = *tiling::scheduleTiles(check.program(), options);
  EXPECT_THAT(printSchedule(schedule),
              AllOf(HasSubstr("stage y.by_pixel[n=9, h=4, w=5, c=24]"),
                    HasSubstr("stage y.grad.by_pixel[n=9, h=4, w=5, c=24]")));
  EXPECT_EQ(check.compare(*openHostDevice(options.target, {}), lowerSchedule(schedule).module),
            std::nullopt);
}

TEST(Tiles, ASumIsStoredForAnOrdinaryPartThatReadsItThroughACheapStage) {
  const std::pair<const char *, StepKind> cases[] = {
      {"a = conv2d(x, channels=32, kernel=1, stride=2)\n"
       "y = mean(a * tanh(0.5 + 0.1 * mean(a, over=[c, h])), over=[h, w])",
       StepKind::Evaluate},
      {"a = conv2d(x, channels=1, kernel=1)\n"
       "b = linear(tokens(a), 32)\n"
       "y = b + token_layernorm(b)",
       StepKind::Train}};
  PlanOptions options = onTiles(80, Precision::Bf16);
  for (auto [layers, kind] : cases)
    EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), network("1, 1, 12", layers, 3), kind,
                          options, {}),
              std::nullopt)
        << layers;
}

TEST(Tiles, PlanningDoesNotFollowEachPathThroughALayer) {
  std::string layers = "a0 = conv2d(x, 16, 3)\n";
  for (int i = 0; i < 50; ++i) // Each doubles the paths.
    layers += formatted("a{} = tanh(a{}) * sigmoid(a{})\n", i + 1, i, i);
  StageProgram step =
      buildStep(network("3, 8, 8", layers + "y = conv2d(a50, 16, 3)", 8), StepKind::Train);
  EXPECT_THAT(printSchedule(scheduleStages(step, onTiles(90, Precision::Bf16))),
              HasSubstr("multiply y "));
}

TEST(Tiles, AReadThatAnotherSlabsValueDecidesHasAHalo) {
  Graph model = network("1, 5, 5",
                        "v[n, c, d=5, h=1, w] = x[n, c, d + h, w]\n"
                        "a = conv3d(v, 8, kernel=3, padding=1)\n"
                        "b = maxpool3d(a, 3, stride=1, padding=1)\n"
                        "flat[n, c, h=5, w] = b[n, c, h, 0, w]\n"
                        "y = mean(flat, over=[h, w])",
                        1);
  PlanOptions options = onTiles(80, Precision::F32);
  options.fuse = FuseLevel::None;
  EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options, {}),
            std::nullopt);
}

TEST(Tiles, AnEpilogueKeepsTheColumnThatItSumsInOneThread) {
  Graph model = network("1, 4, 17",
                        "a = conv2d(x, channels=6, kernel=1)\n"
                        "b = erf(a - 0.8 * mean(a, over=[h]))\n"
                        "c = conv2d(b - 0.8 * mean(b, over=[h]), channels=16, kernel=3)\n"
                        "y = mean(c, over=[h, w])",
                        9);
  PlanOptions options = onTiles(80, Precision::F32);
  EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options, {}),
            std::nullopt);
}

TEST(Tiles, AnOrdinaryPartReadsABlockedTensorWhereItLies) {
  // The sum is too long for a thread on tiles, and its terms are also a product's operand.
  for (int batch : {9, 2}) {
    Graph model = network("3, 12, 10",
                          "a = relu(conv2d(x, 16, 1))\n"
                          "b[n, c, h=2, w=2] = sum[p=10, q=9] tanh(a[n, c, h + p, w + q])\n"
                          "y = b + avgpool2d(conv2d(a, 16, 1), kernel=5)",
                          batch);
    PlanOptions options = onTiles(90, Precision::Bf16);
    options.tuning.choices["slabs"] = 1;
    StepCheck check(model, StepKind::Train, Precision::Bf16, {});
    Module module = planKernels(check.program(), options).module;
    EXPECT_THAT(printSource(module),
                ContainsRegex(R"(void (forward|train)_[^)]*bf16 \*a[a-z_]*[,)])"));
    EXPECT_EQ(check.compare(*openHostDevice(options.target, {}), module), std::nullopt);
  }
}

TEST(Tiles, LoadsMayComeEarlyAndWeightsStayInTheirSlots) {
  Graph model = network("2, 6, 6",
                        "first = conv2d(x, channels=32, kernel=1)\n"
                        "a = relu(layernorm(first))\n"
                        "b = tanh(conv2d(a, channels=32, kernel=3, padding=1))\n"
                        "y = b + conv2d(b, channels=32, kernel=1)",
                        17);
  for (int arch : {80, 90}) {
    PlanOptions options = onTiles(arch, Precision::Bf16);
    StepCheck check(model, StepKind::Train, Precision::Bf16, {});
    ScheduledProgram schedule = scheduleStages(check.program(), options);
    // One block takes all the tiles. Of two steps, two slots keep their weights and three do not.
    for (int slots : {2, 3}) {
      for (KernelSchedule &kernel : schedule.kernels)
        for (PartSchedule &part : kernel.parts)
          if (part.multiplies() && !part.tiles->product.stage.ends_with("terms")) {
            part.tiles->product.slots = slots;
            part.tiles->product.blocks = 1;
            part.tiles->product.perUnit[channelAxis] = 16;
            part.tiles->threads.unroll = part.tiles->threads.chunk;
            part.tiles->threads.earlyLookups = part.tiles->threads.earlyFetches = slots == 2;
          }
      Module module = lowerSchedule(parseSchedule(makeSource("s", printSchedule(schedule)))).module;
      for (const char *early : {"b_bias_early", R"(load_constant_if<2>\(\w+_early\.at)"})
        EXPECT_EQ(testing::Value(printSource(module), ContainsRegex(early)), slots == 2);
      EXPECT_EQ(check.compare(*openHostDevice(options.target, {}), module), std::nullopt);
    }
  }
}

TEST(Tiles, APassLoadsItsMapsWhileTheStatisticsAreComputed) {
  Graph model = network("2, 4, 4", "a = conv2d(x, channels=16, kernel=1)\ny = batchnorm(a)", 9);
  PlanOptions options = onTiles(90, Precision::Bf16);
  StepCheck check(model, StepKind::Train, Precision::Bf16, {});
  ScheduledProgram schedule = scheduleStages(check.program(), options);
  for (KernelSchedule &kernel : schedule.kernels)
    for (PartSchedule &part : kernel.parts)
      if (part.tiles)
        part.tiles->threads.unroll = part.tiles->threads.chunk;
  Module module = lowerSchedule(schedule).module;
  std::string source = printSource(module);
  auto [before, after] = llvm::StringRef(source)
                             .split("void tiled_forward_y(")
                             .second.split("\n}")
                             .first.split("await_previous_kernel");
  EXPECT_THAT(before.str(),
              AllOf(HasSubstr("&a["), HasSubstr("y_bias["), Not(HasSubstr("y_scale["))));
  EXPECT_THAT(after.str(), AllOf(HasSubstr("y_scale["), Not(HasSubstr("load_words"))));
  EXPECT_EQ(check.compare(*openHostDevice(options.target, {}), module), std::nullopt);
}

TEST(Tiles, TheSumsOfANormalizationsGradientShareALaunch) {
  // Alone, each of them would be summed by clusters.
  Graph model = network("3, 32, 32",
                        "a = conv2d(x, channels=16, kernel=3, padding=1)\n"
                        "b = relu(batchnorm(a))\n"
                        "y = conv2d(b, channels=16, kernel=3, padding=1)",
                        128);
  EXPECT_THAT(untunedInBf16(model),
              AllOf(HasSubstr("kernel backward_b\n"), Not(HasSubstr("kernel backward_b_2"))));
}

TEST(Tiles, TheToleranceAllowsForTf32CuttingEveryProductShort) {
  Graph model = network("8, 2, 2",
                        "a = conv2d(x, channels=3, kernel=4, stride=2, padding=2, bias=false)\n"
                        "y = batchnorm(a * (a - 0.8 * mean(a, over=[n, h])))",
                        600);
  PlanOptions options = onTiles(90, Precision::Tf32);
  for (uint64_t seed = 0; seed < 3; ++seed)
    EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options,
                          {.seed = seed}),
              std::nullopt);
}

TEST(Tiles, ABiasAddsUpItsPartialSumsInOneStage) {
  // The first map has several chunks, and the last has one.
  Graph model = network("2, 20, 20",
                        "a = maxpool2d(tanh(conv2d(x, channels=8, kernel=1)), kernel=4)\n"
                        "y = maxpool2d(tanh(conv2d(a, channels=8, kernel=4)), kernel=2)",
                        8);
  PlanOptions options = onTiles(90, Precision::Tf32);
  std::string text = printSchedule(scheduleStages(buildStep(model, StepKind::Train), options));
  EXPECT_THAT(text, ContainsRegex(R"(bias.grad\[c=8\] sum\[chunk_[^]]*n=8\] = [a-z0-9_.]*sums)"));
  EXPECT_THAT(text, HasSubstr("y.bias.grad[c=8] sum[n=8] = y.back.sum.terms.sums[c, 0, 0, n]"));
  EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options, {}),
            std::nullopt);
}

TEST(Tiles, WhatAPoolingLeavesOverHasAGradientBehindALinearLayer) {
  for (const char *pooling : {"avgpool2d", "maxpool2d"}) {
    Graph model = network("2, 5, 7",
                          formatted("a = {}(sigmoid(conv2d(x, channels=16, kernel=1)), kernel=2)\n"
                                    "y = linear(flatten(a), features=16)",
                                    pooling),
                          8);
    PlanOptions options = onTiles(90, Precision::Tf32);
    EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options, {}),
              std::nullopt);
  }
}

TEST(Tiles, AWeightGradientOverFewSamplesIsLeftToTheUpdate) {
  auto schedule = [&](int batch) {
    Graph model = network("4096", "a = linear(x, features=4096)\ny = relu(a)", batch);
    return untunedInBf16(model);
  };
  EXPECT_THAT(schedule(32), AllOf(HasSubstr("multiply a "), Not(HasSubstr("multiply a.weight"))));
  EXPECT_THAT(schedule(512), HasSubstr("multiply a.weight.grad"));
}

TEST(Tiles, StatisticsAreThoseOfTheRoundedValues) {
  // Each channel is constant, so its normalization gives zeros however it is rounded.
  // With one pixel, an ordinary kernel takes the statistics.
  for (const char *shape : {"2, 1, 4", "2, 1, 1"}) {
    Graph model = network(shape,
                          "a = conv2d(x * 0 + 0.7, channels=8, kernel=1)\n"
                          "y = batchnorm(a)",
                          2);
    PlanOptions options = onTiles(90, Precision::Bf16);
    EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options, {}),
              std::nullopt);
  }
}

TEST(Tiles, AProductMayDivideItsPixelAxis) {
  Graph model = parseModel(makeSource("m.cnn", R"(
    def repeated(x) {
      param weight[o=8, i=8] = uniform(0.5)
      y[n, c=8, h, w] = sum[i] x[n, i, h, floor(w / 4) * 4] * weight[c, i]
      return y
    }
    x = input(shape=[8, 6, 16])
    a = repeated(x)
    output softmax(mean(a, over=[h, w]))
    train optimizer=sgd(lr=0.1), batch=16)"));
  PlanOptions options = onTiles(90, Precision::F32);
  EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options, {}),
            std::nullopt);
}

TEST(Tiles, AProductMayReadOnlyPadding) {
  Graph model = network("1, 1, 1",
                        "a = conv2d(x, 8, 1)\n"
                        "b = conv2d(a, 8, 1, padding=[1, 1, 0, 0])\n"
                        "y[n, c, h=1, w=1] = b[n, c, h, w]",
                        2);
  PlanOptions options = onTiles(80, Precision::Tf32);
  EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options, {}),
            std::nullopt);
}

TEST(Tiles, TheHostRunCatchesAWrongDescriptorAndAnEarlyRelease) {
  Graph model = network("1, 4, 4",
                        "a = conv2d(x, channels=48, kernel=1)\n"
                        "y = conv2d(relu(a), channels=64, kernel=1)",
                        16);
  PlanOptions options = onTiles(90, Precision::Bf16);
  StepCheck check(model, StepKind::Evaluate, Precision::Bf16, {});
  ScheduledProgram schedule = scheduleStages(check.program(), options);
  for (KernelSchedule &kernel : schedule.kernels)
    for (PartSchedule &part : kernel.parts)
      if (part.multiplies() && part.tiles->product.stage == "y") {
        part.tiles->product = {"y", true, false, {1, 64, 16, 2, 4, 1, 1}};
        part.tiles->threads.chunk = part.tiles->threads.unroll = {2, 4};
      }
  Module module = lowerSchedule(schedule).module;
  std::unique_ptr<Device> device = openHostDevice(options.target, {});
  auto run = [&](const std::string &from, const std::string &to) -> Mismatch {
    std::string source = printSource(module);
    size_t at = source.rfind(from);
    if (at == std::string::npos)
      throw std::logic_error("the source lacks " + from);
    try {
      return check.compare(*device, module,
                           device->compile(module, source.replace(at, from.size(), to)));
    } catch (const Error &error) {
      return error.what();
    }
  };
  EXPECT_EQ(run("(across / 8) << 32", "(across / 8) << 32"), std::nullopt);
  EXPECT_NE(run("(across / 8) << 32", "(across / 4) << 32"), std::nullopt);
  EXPECT_THAT(
      run("await_products<", "arrive_at_barrier(&emptied[ring_slot]); if (i == 2) await_products<"),
      Optional(HasSubstr("wgmma may still read it")));
}

TEST(Tiles, TheHostRunCatchesABulkCopyOverLoadsWithoutAFence) {
  Graph model =
      network("1, 4, 4", "a = conv2d(x, 48, kernel=1)\ny = conv2d(relu(a), 16, kernel=1)", 16);
  PlanOptions options = onTiles(90, Precision::Tf32);
  StepCheck check(model, StepKind::Evaluate, Precision::Tf32, {});
  ScheduledProgram schedule = scheduleStages(check.program(), options);
  for (KernelSchedule &kernel : schedule.kernels)
    for (PartSchedule &part : kernel.parts)
      if (part.multiplies() && part.tiles->product.stage == "y") {
        part.tiles->product.perUnit[channelAxis] = 16;
        part.tiles->product.slots = 2;
      }
  Module module = lowerSchedule(schedule).module;
  std::unique_ptr<Device> device = openHostDevice(options.target, {});
  EXPECT_EQ(check.compare(*device, module), std::nullopt);
  std::string source = printSource(module);
  source.insert(source.find("\nFUSEC_KERNEL("), "\n#define finish_reading()\n");
  EXPECT_THAT([&] { check.compare(*device, module, device->compile(module, source)); },
              testing::ThrowsMessage<Error>(HasSubstr("no finish_reading() in between")));
}

TEST(Tiles, ATransposedConvolutionsFilterGradientMultipliesNoZeros) {
  Graph model = network(
      "4, 5, 6", "a = conv2d(x, 8, 1)\ny = conv_transpose2d(a, 8, 4, stride=2, padding=1)", 3);
  PlanOptions options = onTiles(80, Precision::Tf32);
  EXPECT_THAT(printSchedule(scheduleStages(buildStep(model, StepKind::Train), options)),
              HasSubstr("y.weight.grad.terms[i=8, o=8, y=4, x=4] sum[n=3, h=5, w=6]"));
  EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options, {}),
            std::nullopt);
}

TEST(Tiles, AProductStoresTheSlopeOfItsActivation) {
  Graph model =
      network("8, 4, 4", "a = conv2d(x, 16, 1)\nb = exact_gelu(4 * a)\ny = conv2d(b, 8, 1)", 8);
  PlanOptions options = onTiles(90, Precision::Bf16);
  EXPECT_THAT(printSchedule(scheduleStages(buildStep(model, StepKind::Train), options)),
              AllOf(ContainsRegex(R"(store b[a-z_.]*slope;)"), Not(HasSubstr("store a;"))));
  EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options, {}),
            std::nullopt);
}

TEST(Tiles, NoKernelOfADeepNetworkHasTooManyArguments) {
  std::string layers = "a0 = conv2d(x, 8, 1)\n";
  constexpr int depth = 140;
  for (int i = 1; i < depth; ++i)
    layers += formatted("a{} = conv2d(a{}, 8, 1, bias=false)\n", i, i - 1);
  Graph model = network("1, 2, 2", layers + formatted("y = relu(a{})", depth - 1), 8);
  Plan plan = planKernels(buildStep(model, StepKind::Train), onTiles(80, Precision::Bf16));
  for (const Kernel &kernel : plan.module.kernels)
    EXPECT_LT(kernel.arguments.size() * sizeof(float *), 4000) << kernel.name;
}

TEST(Tiles, ASubscriptThatNamesAnAxisManyTimesCostsNoMoreLoads) {
  std::string index = "0";
  for (int i = 0; i < 40; ++i)
    index += formatted(" + (e + {}) % {}", i, i + 2);
  Graph model = network(
      "7, 4, 4",
      formatted("a = tanh(x)\ny[n, h, w] = sum[e=4000] a[n, ({}) % 7, h, w] * sin(e)", index), 37);
  for (const KernelSchedule &kernel :
       scheduleStages(buildStep(model, StepKind::Train), {Target::typicalCuda(80)}).kernels)
    for (const PartSchedule &part : kernel.parts)
      EXPECT_THAT(part.cycles, AllOf(testing::Ge(0), testing::Lt(1'000'000))) << kernel.name;
}

TEST(Tiles, NoThreadFindsALongMaximumAlone) {
  Graph model =
      network("2, 40, 30", "y = conv2d(x / max(abs(x), over=[n, c, h, w]), 8, kernel=1)", 3);
  PlanOptions options = onTiles(90, Precision::F32);
  options.target.processors = 8;
  for (int tiles : {1, 2}) {
    options.tuning.choices["tiles"] = tiles;
    int maxima = 0;
    for (const Stage &stage :
         scheduleStages(buildStep(model, StepKind::Train), options).stages.stages)
      if (stage.combiner == Combiner::Max && ++maxima > 0) {
        EXPECT_LE(elementCount(stage.reduction), 256) << stage.name;
      }
    EXPECT_GT(maxima, 2);
    EXPECT_EQ(compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options, {}),
              std::nullopt);
  }
}

TEST(Tiles, TheRunsOfAVeryLongMaximumAreSplitAgain) {
  Graph model = network("1, 270, 270", "y = avgpool2d(x, 90) / max(x, over=[n, c, h, w])", 2);
  PlanOptions options{Target::typicalCuda(90)};
  StepCheck check(model, StepKind::Evaluate, Precision::F32, {});
  ScheduledProgram schedule = scheduleStages(check.program(), options);
  EXPECT_THAT(printSchedule(schedule), HasSubstr(".part1.part2[piece_="));
  verifySchedule(schedule);
  EXPECT_EQ(check.compare(*openHostDevice(options.target, {}), lowerSchedule(schedule).module),
            std::nullopt);
}

TEST(Tiles, AUsersNormalizationAndAPoolingJoinTheProduct) {
  Graph model =
      network("64, 16, 16",
              "def norm(x) {\n"
              "  return (x - mean(x, over=[n, h, w])) * rsqrt(var(x, over=[n, h, w]) + 1e-3)\n"
              "}\n"
              "a = conv2d(x, channels=128, kernel=3, padding=1)\n"
              "b = maxpool2d(a, kernel=2)\n"
              "y = conv2d(tanh(norm(b)), channels=128, kernel=3, padding=1)",
              128);
  std::string text = untunedInBf16(model);
  size_t start = text.find("multiply a warpgroups");
  ASSERT_NE(start, std::string::npos);
  std::string part = text.substr(start, text.find('}', start) - start);
  EXPECT_THAT(part, HasSubstr("store b;"));
  EXPECT_THAT(part, HasSubstr(".means, "));
  EXPECT_THAT(part, Not(HasSubstr("store a;")));

  auto lower = [&](const std::string &from, const std::string &to) -> std::string {
    std::string edited = text;
    try {
      ScheduledProgram schedule =
          parseSchedule(makeSource("s.schedule", edited.replace(text.find(from), from.size(), to)));
      verifySchedule(schedule);
      lowerSchedule(schedule);
      return "";
    } catch (const Error &error) {
      return error.what();
    }
  };
  EXPECT_EQ(lower("pack a;", "pack a;"), "");
  EXPECT_THAT(lower("pack a;", ""),
              HasSubstr("no kernel before this one packs the weights of 'a'"));
  EXPECT_THAT(lower("chunks lanes=8", "chunks early_lookups lanes=8"),
              HasSubstr("only the epilogue of a product can load early"));
  EXPECT_THAT(lower("row=64", "row=48"), HasSubstr("and a warpgroup's of 64"));
}

TEST(Tiles, AStridedInputGradientMultipliesNoZeros) {
  Graph model = network("8, 12, 12",
                        "a = conv2d(x, channels=8, kernel=1)\n"
                        "y = conv2d(a, channels=8, kernel=3, stride=2, padding=1)",
                        4);
  int64_t products = 0;
  for (const Stage &stage :
       scheduleStages(buildStep(model, StepKind::Train), {Target::cpu()}).stages.stages)
    if (stage.name.starts_with("a.grad"))
      products +=
          stage.reduction.empty() ? 0 : elementCount(stage.shape) * elementCount(stage.reduction);
  EXPECT_EQ(products, 4 * 8 * 8 * 6 * 6 * 9); // As many as the forward pass.
}

} // namespace
} // namespace fusec::tiles_test
