// Training in f16 scales its loss, and skips the steps that overflow.
#include "ir/language/Model.h"
#include "runtime/verify/Oracle.h"
#include "test/host/HostDevice.h"

#include <gmock/gmock.h>

namespace fusec::lossscaletest {
namespace {

const std::string goodSteps = lossScaleName + ".good_steps";

Graph modelOf(const std::string &layer) {
  return parseModel(makeSource(
      "model.cnn",
      "x = input(shape=[16, 6, 6])\nconv = conv2d(x, 16, 3, padding=1)\nfc = linear(flatten(" +
          layer +
          "), 3)\noutput softmax(fc)\n"
          "train optimizer=sgd(momentum=0.9), batch=8, clip_value=1"));
}

/// The persistent tensors after one step in the interpreter, from this state of the scale.
Values stepped(const Graph &model, Precision precision, double scale, double good) {
  StageProgram program = buildStep(model, StepKind::Train, {}, precision);
  StepInputs inputs(model, program, {});
  Values values = inputs.sources;
  values["before"] = values.at("conv.weight");
  values[lossScaleName] = {scale};
  values[goodSteps] = {good};
  interpret(program, values, inputs.feed());
  applyUpdates(program, values);
  return values;
}

TEST(LossScale, ReachesTheGradientsButNotTheWeights) {
  Graph model = modelOf("relu(conv)");
  Values plain = stepped(model, Precision::F32, 1, 0),
         scaled = stepped(model, Precision::F16, 512, 1998);
  EXPECT_THAT(scaled["conv.weight"],
              testing::Pointwise(testing::DoubleNear(1e-12), plain["conv.weight"]));
  EXPECT_NEAR(scaled["fc.grad"].at(0), 512 * plain["fc.grad"].at(0), 1e-9);
  EXPECT_EQ(scaled[lossScaleName][0], 512);
  Values later = stepped(model, Precision::F16, 512, scaled[goodSteps][0]);
  EXPECT_EQ(later[lossScaleName][0], 1024);
  EXPECT_EQ(later[goodSteps][0], 0);
}

TEST(LossScale, AStepThatIsNotFiniteIsSkippedWhileASmallerScaleMayHelp) {
  Graph model = modelOf("sqrt(conv - detach(conv))");
  Values values = stepped(model, Precision::F16, 512, 7);
  EXPECT_EQ(values["conv.weight"], values["before"]);
  EXPECT_EQ(values[lossScaleName][0], 256);
  EXPECT_EQ(values[goodSteps][0], 0);
  EXPECT_NE(stepped(model, Precision::F16, 1e-9, 0)["conv.weight"], values["before"]);
}

TEST(LossScale, KernelsAgreeWithTheInterpreter) {
  for (int tiles : {1, 2}) {
    PlanOptions options{Target::typicalCuda(90)};
    options.target.precision = Precision::F16;
    setTuning(options.tuning, "tiles", tiles);
    EXPECT_EQ(compareStep(*openHostDevice(options.target), modelOf("relu(conv)"), StepKind::Train,
                          options),
              std::nullopt);
  }
}

} // namespace
} // namespace fusec::lossscaletest
