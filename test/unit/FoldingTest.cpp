// A normalization's gradient, folded into the products of the layer before it.
#include "codegen/Printers.h"
#include "test/unit/TiledModels.h"

#include <gmock/gmock.h>

namespace fusec::folding_test {
namespace {

using namespace tiles_test;
using testing::HasSubstr;
using testing::Not;

/// `a` has 16 channels, and `layers` widen it to `wide`.
Graph widening(const std::string &layers, int batch = 16) {
  return network("3, 6, 5", "a = tanh(conv2d(x, channels=16, kernel=3, padding=1)) + 1\n" + layers,
                 batch);
}

PlanOptions folding(int arch = 90, Precision precision = Precision::Bf16) {
  PlanOptions options = onTiles(arch, precision);
  options.tuning.choices["folds"] = 1;
  return options;
}

/// Runs the step on the host, and returns its schedule.
std::string checkedSchedule(const Graph &model, const PlanOptions &options = folding()) {
  // The last batch is smaller, and ends within a vector.
  StepCheck check(model, StepKind::Train, options.target.precision,
                  {.samples = static_cast<int>(model.recipe.batch * 3 / 4 - 1)});
  std::string text = printSchedule(scheduleStages(check.program(), options));
  ScheduledProgram parsed = parseSchedule(makeSource("s", text));
  verifySchedule(parsed);
  EXPECT_EQ(check.compare(*openHostDevice(options.target, {}), lowerSchedule(parsed).module),
            std::nullopt);
  return text;
}

const auto isFolded =
    testing::AllOf(HasSubstr("store wide.products.terms"), Not(HasSubstr("stage wide.grad[")),
                   Not(testing::ContainsRegex("store wide.(joined|counted|rest)")));

TEST(Folding, TheWideGradientIsNeverFormed) {
  Graph model = widening("wide = conv2d(a, channels=48, kernel=1)\ny = tanh(batchnorm(wide))");
  for (const PlanOptions &options :
       {folding(), folding(80), folding(90, Precision::Tf32), folding(90, Precision::F16)})
    EXPECT_THAT(checkedSchedule(model, options), isFolded);
}

TEST(Folding, TwoBranchesWithStridesShareTheirGradient) {
  std::string schedule =
      checkedSchedule(widening("wide = conv2d(a, channels=40, kernel=1, stride=2, bias=false)\n"
                               "other = conv2d(tanh(a), channels=40, kernel=1, stride=2)\n"
                               "norm = batchnorm(other)\ny = tanh(batchnorm(wide) + norm)"));
  EXPECT_THAT(schedule, testing::AllOf(isFolded, HasSubstr("store other.products.terms")));
}

TEST(Folding, ItFollowsFromAUsersFormulas) {
  EXPECT_THAT(checkedSchedule(widening("wide = conv2d(a, channels=32, kernel=1)\n"
                                       "centred = wide - mean(wide, over=[n, h, w])\n"
                                       "squares = mean(centred * centred, over=[n, h, w])\n"
                                       "y = tanh(centred / sqrt(squares + 0.01))")),
              isFolded);
}

TEST(Folding, AnInputMayHaveALargeMean) {
  EXPECT_THAT(
      checkedSchedule(widening(
          "far = a + 20\nwide = conv2d(far, channels=48, kernel=1)\ny = tanh(batchnorm(wide))")),
      isFolded);
}

TEST(Folding, InF16ItsWeightsStayInRange) {
  // The normalization's factor is far above f16's largest number.
  EXPECT_THAT(
      checkedSchedule(
          widening("wide = conv2d(a, channels=48, kernel=1)\nlarge = 2e6 * batchnorm(wide)\n"
                   "y = tanh(large * 5e-7)"),
          folding(90, Precision::F16)),
      isFolded);
}

TEST(Folding, AFirstLayerMayHaveWindowsAndAPooling) {
  Graph model = network("3, 13, 12",
                        "wide = conv2d(x, channels=24, kernel=5, stride=2, padding=2)\n"
                        "pool = maxpool2d(relu(batchnorm(wide)), kernel=3, stride=2, padding=1)\n"
                        "y = conv2d(pool, channels=8, kernel=1)",
                        16);
  for (Precision precision : {Precision::Bf16, Precision::F16})
    EXPECT_THAT(checkedSchedule(model, folding(90, precision)),
                testing::AllOf(isFolded, HasSubstr(".masked")));
}

TEST(Folding, AStrideMayLeaveOneColumn) {
  Graph model =
      network("16, 5, 2",
              "a = tanh(conv2d(x, channels=16, kernel=1))\n"
              "wide = conv2d(a, channels=28, kernel=1, stride=2)\ny = tanh(batchnorm(wide))",
              11);
  EXPECT_THAT(checkedSchedule(model), HasSubstr("wide.products.terms"));
}

TEST(Folding, SignalsAndVolumesAreAlike) {
  for (const char *layers : {"v[n, c, w=30] = a[n, c, floor(w / 5), w % 5]\nu = tanh(conv1d(v, 16, "
                             "kernel=3))\nwide = conv1d(u, 40, kernel=1)\n",
                             "v[n, c, d=2, h=3, w] = a[n, c, d * 3 + h, w]\nu = tanh(conv3d(v, 16, "
                             "kernel=3, padding=1))\nwide = conv3d(u, 40, kernel=1)\n"})
    EXPECT_THAT(checkedSchedule(widening(formatted("{}y = tanh(batchnorm(wide))", layers))),
                isFolded);
}

TEST(Folding, ASmallBatchIsRightInSlabs) {
  PlanOptions options = folding();
  options.tuning.choices["slabs"] = 1;
  checkedSchedule(widening("wide = conv2d(a, channels=48, kernel=1)\ny = tanh(batchnorm(wide))", 4),
                  options);
}

TEST(Folding, ItLeavesFactorsPerSampleAndWindows) {
  for (const char *layers :
       {"wide = conv2d(a, channels=48, kernel=1)\ny = tanh(groupnorm(wide, 4))",
        "wide = conv2d(a, channels=48, kernel=3)\ny = tanh(batchnorm(wide))"})
    EXPECT_THAT(checkedSchedule(widening(layers)), Not(HasSubstr("wide.products")));
}

TEST(Folding, TheCheckCatchesSamplesBeyondTheBatchAndAMissingTerm) {
  Graph model = widening("wide = conv2d(a, channels=48, kernel=1)\ny = tanh(batchnorm(wide))");
  PlanOptions options = folding();
  StepCheck check(model, StepKind::Train, Precision::Bf16, {.samples = 11});
  Module module = planKernels(check.program(), options).module;
  std::unique_ptr<Device> device = openHostDevice(options.target, {});
  for (auto [right, wrong] : {std::pair{"const int samples = ", "const int samples = 1 + "},
                              {"round_bf16(", "0 * round_bf16("}}) {
    std::string source = printSource(module);
    ASSERT_NE(source.rfind(right), std::string::npos) << right;
    source.replace(source.rfind(right), std::strlen(right), wrong);
    EXPECT_NE(check.compare(*device, module, device->compile(module, source)), std::nullopt)
        << right;
  }
}

} // namespace
} // namespace fusec::folding_test
