// The checks of `fusec verify` have to fail for what is wrong, and to say where.
#include "runtime/verify/Verify.h"

#include "ir/language/Model.h"

#include <gmock/gmock.h>

#include <algorithm>

namespace fusec {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Optional;

Graph smallModel(const std::string &activation = "relu(conv)") {
  return parseModel(makeSource("model.cnn", formatted(R"(
x = input(shape=[1, 6, 6])
conv = conv2d(x, channels=3, kernel=3, padding=1)
act = {}
norm = batchnorm(act)
fc = linear(flatten(maxpool2d(norm, kernel=2)), features=4)
output softmax(fc)
train optimizer=sgd(lr=0.1, momentum=0.9), batch=5, epochs=1
)",
                                                      activation)));
}

/// Compares a plan in which one stage's body is scaled with the interpreter's untouched step.
Mismatch compareScaled(StepCheck &check, const std::string &name, double factor, FuseLevel fuse) {
  StageProgram program = check.program();
  Stage &stage = *std::ranges::find(program.stages, name, &Stage::name);
  Expr &formula = stage.finish ? stage.finish : stage.body;
  formula = formula * real(factor);
  std::unique_ptr<Device> device = openCpuDevice(1);
  return check.compare(*device, planKernels(program, {device->target, fuse}).module);
}

TEST(CompareStep, NamesTheFirstWrongKernel) {
  StepCheck check(smallModel(), StepKind::Train, Precision::F32, {.samples = 4});
  EXPECT_EQ(compareScaled(check, "act.grad", 1, FuseLevel::None), std::nullopt);
  EXPECT_THAT(compareScaled(check, "act.grad", 1.001, FuseLevel::None),
              Optional(AllOf(HasSubstr("(norm backward), is the first that differs: act.grad[n="),
                             HasSubstr("after the step, conv."))));
}

TEST(CompareStep, AllowsWhatThePrecisionExplains) {
  for (auto [precision, passes] : {std::pair{Precision::F32, false}, {Precision::Bf16, true}}) {
    StepCheck check(smallModel(), StepKind::Train, precision);
    EXPECT_EQ(!compareScaled(check, "fc", 1.001, FuseLevel::All), passes);
  }
}

TEST(CompareStep, AllowsRoundingToTipANearTie) {
  // In float32 the two sides are equal; in float64 they are not. Either way the slope differs.
  Graph model = smallModel("max(conv, conv + 1e-9 * sigmoid(conv)) + relu(conv - (conv - 1e-9))");
  std::unique_ptr<Device> device = openCpuDevice(1);
  EXPECT_EQ(compareStep(*device, model, StepKind::Train, {device->target}), std::nullopt);
}

TEST(CheckGradients, NamesTheWrongOneOfAGroup) {
  Graph graph = smallModel("conv * sum(conv, over=[c])");
  EXPECT_EQ(checkGradients(graph, StepKind::Gradients, {.groups = 1}), std::nullopt);
  std::ranges::find(graph.nodes, Op::Sum, &Node::op)->op = Op::Shift;
  EXPECT_THAT(checkGradients(graph, StepKind::Gradients, {.groups = 1}),
              Optional(HasSubstr("the gradient of 'conv.")));
}

TEST(CheckGradients, NamesAWrongGradient) {
  // `shift` passes no gradient, which is only right where it cancels.
  Graph graph = parseOperatorModel("x * sum(x, over=[c])", {{"n", 2}, {"c", 3}});
  EXPECT_EQ(checkGradients(graph, StepKind::Operator), std::nullopt);
  std::ranges::find(graph.nodes, Op::Sum, &Node::op)->op = Op::Shift;
  EXPECT_THAT(checkGradients(graph, StepKind::Operator),
              Optional(HasSubstr("the gradient of 'x' is")));
}

TEST(CheckPasses, NamesTheFirstWrongPass) {
  std::vector<Pass<Graph>> passes(graphPasses().begin(), graphPasses().end());
  EXPECT_EQ(checkPasses(smallModel(), StepKind::Train, {}, passes), std::nullopt);
  auto changeLoss = [](Graph &graph, StepKind) { graph.recipe.labelSmoothing = 1e-6; };
  passes.insert(passes.begin(), {"faulty", "", changeLoss, true});
  EXPECT_THAT(checkPasses(smallModel(), StepKind::Train, {}, passes),
              Optional(HasSubstr("the pass 'faulty' is the first that differs: loss[n=")));
}

} // namespace
} // namespace fusec
