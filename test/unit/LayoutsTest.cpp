// Layouts: which the planner chooses, and that kernels read and write each of them rightly.
#include "codegen/Printers.h"
#include "test/unit/TiledModels.h"

#include <gmock/gmock.h>

namespace fusec::tiles_test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

std::string scheduleOf(const Graph &model, const PlanOptions &options) {
  return printSchedule(scheduleStages(buildStep(model, StepKind::Train), options));
}

Mismatch hostRunOf(const Graph &model, const PlanOptions &options) {
  return compareStep(*openHostDevice(options.target, {}), model, StepKind::Train, options, {});
}

constexpr const char *block = "a = conv2d(x, channels=16, kernel=3, padding=1)\n"
                              "b = maxpool2d(relu(batchnorm(a)), kernel=3, stride=2, padding=1)\n"
                              "c = conv2d(b, channels=8, kernel=3, stride=2, padding=1)\n"
                              "d = groupnorm(c, 2)\n"
                              "y = conv2d(d, 8, kernel=3, padding=2, dilation=2)";

std::string scheduleOfBlock(int batch) {
  return scheduleOf(network("3, 256, 256", block, batch), onTiles(90, Precision::Bf16));
}

TEST(Layouts, ASmallBatchFillsItsLanesWithSlabs) {
  auto layoutAt = [](int batch) {
    std::string text = scheduleOfBlock(batch);
    size_t start = text.find("layout=", text.find("\nstage a["));
    return text.substr(start, text.find(']', start) + 1 - start);
  };
  EXPECT_EQ(layoutAt(1),
            "layout=[vector=n, channel=c, cut=h, slabs=8, pitch=32, before=1, after=0]");
  EXPECT_THAT(layoutAt(3), HasSubstr("slabs=8, pitch=32"));
  EXPECT_THAT(layoutAt(12), HasSubstr("slabs=2, pitch=128"));
  EXPECT_EQ(layoutAt(16), "layout=[vector=n, channel=c]");
}

TEST(Layouts, SlabsAgreeWithTheInterpreter) {
  // With 19 rows, the last slabs are short or empty, and the dilation reaches past a neighbour.
  for (auto [batch, precision] : {std::pair{1, Precision::Bf16}, {2, Precision::Tf32}}) {
    PlanOptions options = onTiles(90, precision);
    options.tuning.choices["slabs"] = 1;
    Graph model = network("2, 19, 5", block, batch);
    EXPECT_THAT(scheduleOf(model, options), AllOf(HasSubstr("slabs="), Not(HasSubstr("a.floats"))));
    EXPECT_EQ(hostRunOf(model, options), std::nullopt);
  }
}

TEST(Layouts, AVolumeIsCutAlongItsDepth) {
  Graph model = network("2, 8, 3, 4",
                        "v = conv3d(x, 8, kernel=3, padding=1)\n"
                        "a = tanh(groupnorm(v, 4))\n"
                        "b = conv3d(a, 8, kernel=3, stride=2, padding=1)\n"
                        "y = conv_transpose3d(b, 8, kernel=2, stride=2)",
                        2);
  PlanOptions options = onTiles(80, Precision::Bf16);
  EXPECT_THAT(scheduleOf(model, options),
              AllOf(HasSubstr("cut=d, slabs=4"), HasSubstr("multiply b.weight.grad")));
  EXPECT_EQ(hostRunOf(model, options), std::nullopt);
}

TEST(Layouts, AHaloThatIsTooThinIsRefused) {
  std::string text = scheduleOfBlock(1);
  text.replace(text.find("before=1, after=1"), 8, "before=0");
  EXPECT_THAT(
      [&] { lowerSchedule(parseSchedule(makeSource("s", text))); },
      testing::ThrowsMessage<Error>(HasSubstr("needs a halo of 1 rows before and 1 after")));
}

TEST(Layouts, AttentionTakesTheTokensAsItsVector) {
  Graph model = network("3, 7, 13",
                        "a = linear(tokens(x), 16)\n"
                        "b = token_layernorm(a)\n"
                        "y = a + attention(b, 2, causal=true)",
                        2);
  for (PlanOptions options : {onTiles(90, Precision::Bf16), onTiles(80, Precision::Tf32)}) {
    options.tuning.choices["chains"] = 2;
    EXPECT_THAT(
        scheduleOf(model, options),
        AllOf(HasSubstr(" softmax[s=91] = "),
              ContainsRegex(R"(\.scores\[[^{]*\{[^}]*vector=t, channel=s)"),
              ContainsRegex(R"(multiply [a-z_.]*key\.grad )"),
              ContainsRegex(R"(multiply [a-z_.]*mixed )"), HasSubstr("interleaved"),
              ContainsRegex(R"(back\.sum\[n=2, head=2, t=91\] sum\[d=8\])"),
              Not(ContainsRegex(R"(t=91, s=91\] = [a-z_.0-9]*\[n, head, t, s\] \{[a-z]*ward)"))));
    EXPECT_EQ(hostRunOf(model, options), std::nullopt);
  }
}

TEST(Layouts, ALongSumWithASmallResultIsSplit) {
  Graph model =
      network("8, 32, 16", "y[n, i=8, j=8] = sum[h, w] x[n, i, h, w] * tanh(x[n, j, h, w])", 1);
  PlanOptions options = onTiles(90, Precision::F32);
  EXPECT_THAT(scheduleOf(model, options), ContainsRegex(R"(multiply y\.terms [^;]*splits=2)"));
  EXPECT_EQ(hostRunOf(model, options), std::nullopt);
}

TEST(Layouts, TheNamesAndTheOrderOfAxesDecideNothing) {
  auto tilesWith = [](const char *axes) {
    Graph model = network("64, 16, 16",
                          formatted("def dense(x) {{\n  param weight[o=128, i=64] = uniform(0.1)\n"
                                    "  p[n, {0}] = x[n, k, u, v]\n"
                                    "  q[n, {1}] = sum[i] p[k=i] * weight[k, i]\n"
                                    "  r[n, c=128, h=16, w=16] = q[k=c, u=h, v=w]\n  return r\n}}\n"
                                    "y = dense(x)",
                                    fmt::format(fmt::runtime(axes), 64),
                                    fmt::format(fmt::runtime(axes), 128)),
                          64);
    std::string text = untunedInBf16(model);
    size_t start = text.find(" warpgroups", text.find("multiply y.q"));
    return text.substr(start, text.find(';', start) - start);
  };
  EXPECT_EQ(tilesWith("u=16, k={}, v=16"), tilesWith("k={}, u=16, v=16"));
  EXPECT_EQ(tilesWith("u=16, v=16, k={}"), tilesWith("k={}, u=16, v=16"));
}

TEST(Layouts, PaddingStaysZeroBeforeAViewThatStartsWithinItsSlabs) {
  // The strided gradient is a view whose row -1 would be row 0 of its phases.
  Graph model = network("1, 9, 2",
                        "a = conv2d(x, 8, 1)\n"
                        "s[n, c, w=18] = a[n, c, floor(w / 2), w % 2]\n"
                        "b = conv1d(s, 24, kernel=5, padding=2)\n"
                        "d[n, c, h=9, w=2] = b[n, c, h * 2 + w]\n"
                        "y = conv2d(d, 24, kernel=2, stride=2, padding=1, groups=12)",
                        1);
  EXPECT_EQ(hostRunOf(model, onTiles(90, Precision::F32)), std::nullopt);
}

constexpr const char *asMap = "map[n, c, h=6, w=8] = {}[n, h * 8 + w, c]\n";

TEST(Layouts, AWideLayerThatAFilterReadsHasVectorsOfSamples) {
  Graph model = network("3, 6, 8",
                        "a = linear(tokens(x), 16)\n"
                        "b = attention(a, 1)\n"
                        "wide = linear(b, 128)\n" +
                            formatted(fmt::runtime(asMap), "wide") +
                            "filtered = conv2d(map, 128, kernel=3, padding=1, groups=128)\n"
                            "active = gelu(tokens(filtered))\n"
                            "y = mean(linear(active, 16), over=[t])",
                        8);
  PlanOptions options = onTiles(90, Precision::Bf16);
  EXPECT_THAT(
      scheduleOf(model, options),
      AllOf(ContainsRegex("stage wide.n=8, t_row=6, t_column=8, c=128[^{]*.bf16, layout=.vector=n"),
            Not(HasSubstr("store filtered;"))));
  EXPECT_EQ(hostRunOf(model, options), std::nullopt);
}

TEST(Layouts, AReshapeAndATranspositionPartNoPass) {
  Graph model = network("3, 6, 8",
                        "a = conv2d(x, 32, 1)\n"
                        "flat = tokens(a)\n"
                        "b = linear(flat, 32)\n"
                        "joined = flat + b\n" +
                            formatted(fmt::runtime(asMap), "joined") +
                            "turned[n, c, h=8, w=6] = map[n, c, w, h]\n"
                            "norm = token_layernorm(turned)\n"
                            "d = conv2d(norm, 32, 1)\n"
                            "y[n, c, h=6, w=8] = map + d[n, c, w, h]",
                        8);
  PlanOptions options = onTiles(90, Precision::Bf16);
  std::string text = scheduleOf(model, options);
  EXPECT_THAT(text, AllOf(HasSubstr("stage joined[n=8, t_row=6, t_column=8, c=32]"),
                          HasSubstr("stage norm[n=8, c=32, w=6, h=8]")));
  EXPECT_EQ(hostRunOf(model, options), std::nullopt);
}

TEST(Layouts, ASumOverChannelsMayHaveAnOuterAxisOfOne) {
  Graph model = network("3, 6, 4",
                        "a = conv2d(x, 24, 1)\n"
                        "lifted[n, e=1, c, h, w] = tanh(a)\n"
                        "total = sum(lifted, over=[c])\n"
                        "y = lifted * total",
                        8);
  EXPECT_EQ(hostRunOf(model, onTiles(90, Precision::Bf16)), std::nullopt);
}

TEST(Layouts, EachProductHasThePrecisionThatItsLayerNames) {
  Graph model = network("3, 6, 6",
                        "a = relu(conv2d(x, 16, kernel=3, padding=1))\n"
                        "b = relu(conv2d(a, 16, kernel=3, padding=1, precision=\"f32\"))\n"
                        "c = relu(conv2d(b, 16, kernel=1, precision=\"f16\"))\n"
                        "y = conv2d(c, 16, kernel=3, precision=\"tf32\")",
                        9);
  PlanOptions options = onTiles(80, Precision::Bf16);
  std::string source = printSource(
      planKernels(buildStep(parseGraph(makeSource("g", printGraph(model))), StepKind::Train),
                  options)
          .module);
  EXPECT_THAT(source, AllOf(HasSubstr("bf16 *a_packed"), HasSubstr("float *b_packed"),
                            HasSubstr(" f16 *c_packed"), HasSubstr("multiply_f32<"),
                            HasSubstr("multiply_tf32<")));
  EXPECT_EQ(hostRunOf(model, options), std::nullopt);

  // Among blocks too, only that layer takes the tensor cores.
  options = {Target::typicalCuda(80)};
  options.tuning.choices["tiles"] = 2;
  model =
      network("16, 12, 12",
              "a = conv2d(x, 32, kernel=3, precision=\"bf16\")\ny = conv2d(a, 32, kernel=3)", 16);
  EXPECT_THAT(scheduleOf(model, options),
              AllOf(ContainsRegex(" a tensor_cores"), Not(ContainsRegex(" y tensor_cores"))));
  EXPECT_THAT([] { network("1, 2, 2", "y = conv2d(x, 2, 1, precision=\"f8\")", 1); },
              testing::ThrowsMessage<Error>(HasSubstr("'precision' must be")));
}

TEST(Layouts, F16ReachesTheTensorCoresOfEveryGpu) {
  Graph model = network("16, 12, 12", "y = relu(conv2d(x, 32, kernel=3))", 16);
  for (int arch : {75, 90}) {
    PlanOptions options = onTiles(arch, Precision::F16);
    StepCheck check(model, StepKind::Train, Precision::F16, {});
    Module module = planKernels(check.program(), options).module;
    EXPECT_THAT(printSource(module), AllOf(HasSubstr("f32.f16.f16.f32"), Not(HasSubstr("bf16"))));
    EXPECT_EQ(check.compare(*openHostDevice(options.target, {}), module), std::nullopt);
  }
}

} // namespace
} // namespace fusec::tiles_test
