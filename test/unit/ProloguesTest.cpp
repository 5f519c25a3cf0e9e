// What the warps that copy do to a slot before it is multiplied, and runs of tiles.
#include "codegen/Printers.h"
#include "test/unit/TiledModels.h"

#include <gmock/gmock.h>

namespace fusec::tiles_test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr const char *bottleneck = "first = conv2d(x, channels=40, kernel=1)\n"
                                   "s = relu(batchnorm(first))\n"
                                   "a = conv2d(s, channels=16, kernel=1)\n"
                                   "an = relu(batchnorm(a))\n"
                                   "b = conv2d(an, 24, 3, padding=1, bias=false)\n"
                                   "bn = relu(batchnorm(b))\n"
                                   "c = conv2d(bn, 40, 1, bias=false)\n"
                                   "o = relu(batchnorm(c) + s)\n"
                                   "y = conv2d(o, channels=72, kernel=1)";

PlanOptions withPrologues(int arch, Precision precision) {
  PlanOptions options = onTiles(arch, precision);
  options.tuning.choices["prologues"] = 1;
  options.tuning.choices["slabs"] = 2;
  return options;
}

/// Runs the schedule after `edit`, as it reads back from its text, and returns that.
std::string checked(const Graph &model, const PlanOptions &options, StepKind kind = StepKind::Train,
                    const std::function<void(ProductSchedule &)> &edit = {}) {
  StepCheck check(model, kind, options.target.precision,
                  {.samples = std::min<int>(9, model.recipe.batch)});
  ScheduledProgram schedule = scheduleStages(check.program(), options);
  for (KernelSchedule &kernel : schedule.kernels)
    for (PartSchedule &part : kernel.parts)
      if (edit && part.multiplies() && !part.tiles->product.prologue.empty())
        edit(part.tiles->product);
  std::string text = printSchedule(schedule);
  schedule = parseSchedule(makeSource("s", text));
  verifySchedule(schedule);
  EXPECT_EQ(check.compare(*openHostDevice(options.target, {}), lowerSchedule(schedule).module),
            std::nullopt);
  return text;
}

TEST(Prologues, NormalizeTheOperandsOfBothPasses) {
  Graph model = network("3, 6, 5", bottleneck, 11);
  for (auto [arch, precision] :
       {std::pair{90, Precision::Bf16}, {80, Precision::F16}, {90, Precision::F32}})
    EXPECT_THAT(checked(model, withPrologues(arch, precision)),
                AllOf(HasSubstr("prologue=an.relu;"), HasSubstr("prologue=o.relu;"),
                      HasSubstr("prologue=b.grad;"), HasSubstr("prologue=c.grad;")));
}

TEST(Prologues, TheyAndPassesLeaveSignsForARectifiersGradient) {
  Graph model = network("3, 12, 10", bottleneck, 11);
  for (Precision precision : {Precision::Bf16, Precision::Tf32})
    for (int prologues : {1, 2}) {
      PlanOptions options = withPrologues(90, precision);
      options.tuning.choices["prologues"] = prologues;
      EXPECT_THAT(checked(model, options), ContainsRegex("stage o.relu[^\n]*, signs\\]"));
    }
}

TEST(Prologues, TheCheckCatchesTheSignsOfOtherLanes) {
  PlanOptions options = withPrologues(90, Precision::Bf16);
  StepCheck check(network("3, 12, 10", bottleneck, 11), StepKind::Train, Precision::Bf16, {});
  Module module = planKernels(check.program(), options).module;
  std::string source = printSource(module), bit = "1 << (lane + lane / 4 * 4)";
  source.replace(source.find(bit), bit.size(), "1 << lane");
  std::unique_ptr<Device> device = openHostDevice(options.target, {});
  EXPECT_NE(check.compare(*device, module, device->compile(module, source)), std::nullopt);
}

TEST(Prologues, ComeBeforeTheTranspositionThatTf32Needs) {
  PlanOptions options = withPrologues(90, Precision::Tf32);
  options.target.processors = 1;
  EXPECT_THAT(checked(network("3, 6, 8",
                              "a = conv2d(x, channels=64, kernel=1)\n"
                              "b = relu(batchnorm(a))\n"
                              "y = conv2d(b, channels=64, kernel=3, padding=1)",
                              16),
                      options),
              AllOf(ContainsRegex("multiply y warpgroups[^;]*prologue=b"),
                    HasSubstr("multiply y.weight.grad.terms warpgroups")));
}

TEST(Prologues, WorkWithAnyNumberOfSlotsAndWithOneTapAStep) {
  Graph model = network("3, 6, 5", bottleneck, 11);
  for (int slots : {1, 2, 5})
    checked(model, withPrologues(90, Precision::Bf16), StepKind::Train,
            [&](ProductSchedule &product) {
              product.slots = slots;
              product.perUnit[channelAxis] = 16;
              product.perUnit[yAxis] = 1;
              product.perUnit[xAxis] = slots == 2 ? product.perUnit[xAxis] : 1;
            });
}

TEST(Prologues, TakeAUsersLayerBeforeGroupsAndADilation) {
  Graph model = network("2, 7, 6",
                        "a = conv2d(x, channels=32, kernel=1)\n"
                        "b = a * sigmoid(a) / sqrt(mean(a * a, over=[h, w]) + 0.1)\n"
                        "y = conv2d(b, channels=32, kernel=3, padding=2, dilation=2, groups=2)",
                        10);
  PlanOptions options = withPrologues(90, Precision::Bf16);
  EXPECT_THAT(checked(model, options), AllOf(HasSubstr("prologue=b;"), HasSubstr("store b;")));
  // With no gradient to read it, the operand never reaches memory.
  EXPECT_THAT(checked(model, options, StepKind::Evaluate),
              AllOf(HasSubstr("prologue=b;"), HasSubstr("own b;")));
}

TEST(Prologues, LookNothingUpForLanesBeyondTheBatch) {
  Graph model = network("2, 7, 6",
                        "a = conv2d(x, channels=32, kernel=1)\n"
                        "b = relu(groupnorm(a, 4))\n"
                        "y = conv2d(b, channels=32, kernel=1)",
                        5);
  EXPECT_THAT(checked(model, withPrologues(90, Precision::Bf16)), HasSubstr("prologue=b"));
}

TEST(Prologues, AreRefusedWhereTheOperandWouldNotBeInMemoryInTime) {
  auto schedule = [](const std::string &last) {
    return checked(
        network("2, 6, 6", "a = conv2d(x, channels=16, kernel=1)\nb = batchnorm(a)\n" + last, 10),
        withPrologues(90, Precision::Bf16));
  };
  for (const char *unread : {"kernel=1, stride=2", "kernel=3"})
    EXPECT_THAT(schedule(formatted("y = conv2d(b, channels=16, {})", unread)),
                HasSubstr("b is a pass of its own: a prologue stores only an operand that"));
  EXPECT_THAT(schedule("y = tanh(b + conv2d(b, channels=16, kernel=1))"),
              HasSubstr("b is a pass of its own: the epilogue reads"));
}

TEST(Prologues, AWrittenOneMustBeTheRightOperand) {
  Graph model = network("3, 6, 5", bottleneck, 11);
  std::string text = printSchedule(
      scheduleStages(buildStep(model, StepKind::Train), withPrologues(90, Precision::Bf16)));
  for (const char *other : {"prologue=y;", "prologue=nothing;", "prologue=o.add;"}) {
    std::string edited = text;
    edited.replace(text.find("prologue=o.relu;"), std::strlen("prologue=o.relu;"), other);
    EXPECT_THROW(lowerSchedule(parseSchedule(makeSource("s", edited))), Error) << other;
  }
}

TEST(Prologues, TheHostRunCatchesWorkOnASlotBeforeItsCopiesArrive) {
  Graph model = network("3, 6, 5", bottleneck, 11);
  PlanOptions options = withPrologues(90, Precision::Bf16);
  StepCheck check(model, StepKind::Train, Precision::Bf16, {});
  Module module = planKernels(check.program(), options).module;
  std::string source = printSource(module), wait = "await_barrier(&copied[";
  source.replace(source.find(wait), wait.size(), "(void)(&copied[");
  std::unique_ptr<Device> device = openHostDevice(options.target, {});
  EXPECT_THAT([&] { check.compare(*device, module, device->compile(module, source)); },
              ThrowsMessage<Error>(HasSubstr("before its copy is awaited")));
}

TEST(RunsOfTiles, CarryTheirSumsOn) {
  // The last tiles overhang the map, whose values lie far from zero.
  Graph model = network("2, 46, 15",
                        "a = conv2d(x, channels=20, kernel=1) + 30\n"
                        "b = relu(batchnorm(a))\n"
                        "c = conv2d(b, channels=16, kernel=1)\n"
                        "y = maxpool2d(groupnorm(c, 4), kernel=3)",
                        20);
  for (Precision precision : {Precision::Bf16, Precision::F32}) {
    PlanOptions options = withPrologues(90, precision);
    options.tuning.choices["folds"] = 2;
    EXPECT_THAT(checked(model, options),
                AllOf(ContainsRegex("multiply a[^;]* run="), ContainsRegex(R"(\.grad[^;]* run=)")));
  }
}

} // namespace
} // namespace fusec::tiles_test
