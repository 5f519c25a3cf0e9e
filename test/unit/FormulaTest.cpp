// Index formulas: the values of the classic kernels, first values, and the forms that get speed.
#include "ir/graph/Formula.h"
#include "ir/language/Model.h"
#include "runtime/train/Weights.h"
#include "runtime/verify/Oracle.h"
#include "test/host/HostDevice.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numbers>
#include <numeric>

namespace fusec::formulatest {
namespace {

using Numbers = std::vector<double>;

/// The interpreter's result for x[i] = sin(i * i). The generated CUDA has to agree with it.
struct Classic {
  Classic(const std::string &call, const std::vector<int64_t> &sizes) {
    Graph graph =
        parseOperatorModel(call, usualShape(sizes), readSource("models/kernels/classics.cnn"));
    StageProgram program = buildStep(graph, StepKind::Operator);
    Values values;
    for (const Source &source : program.sources)
      for (int64_t i = 0; i < elementCount(source.shape); ++i)
        values[source.name].push_back(std::sin(static_cast<double>(i * i)));
    interpret(program, values);
    x = values["x"];
    y = values["y"];
    std::unique_ptr<Device> host = openHostDevice(Target::typicalCuda(90));
    EXPECT_EQ(compareStep(*host, graph, StepKind::Operator, {host->target}), std::nullopt) << call;
  }

  void expect(const Numbers &expected) const {
    EXPECT_THAT(y, testing::Pointwise(testing::DoubleNear(1e-9), expected));
  }

  Numbers x, y;
};

TEST(ClassicKernels, MonteCarloEstimatesPi) {
  constexpr int darts = 40'000;
  double spread = 4 * std::sqrt(std::numbers::pi / 4 * (1 - std::numbers::pi / 4) / darts);
  EXPECT_NEAR(Classic("monte_carlo_pi(x)", {4, darts / 4}).y.at(0), std::numbers::pi, 4 * spread);
}

TEST(ClassicKernels, ForcesActBetweenAllPairs) {
  constexpr int count = 9;
  Classic run("forces(x)", {1, 3, count, 1});
  Numbers expected(run.x.size());
  for (int i = 0; i < count; ++i)
    for (int j = 0; j < count; ++j) {
      auto apart = [&](int axis) { return run.x[axis * count + j] - run.x[axis * count + i]; };
      double square = std::pow(std::hypot(apart(0), apart(1), apart(2)), 2) + 0.01;
      for (int axis = 0; axis < 3; ++axis)
        expected[axis * count + i] += apart(axis) * std::pow(square, -1.5);
    }
  run.expect(expected);
}

TEST(ClassicKernels, StencilIsTheLaplacian) {
  Classic run("stencil(x)", {1, 1, 5, 7});
  Numbers expected;
  for (int row = 1; row < 4; ++row)
    for (int at = row * 7 + 1; at < row * 7 + 6; ++at)
      expected.push_back(run.x[at - 7] + run.x[at + 7] + run.x[at - 1] + run.x[at + 1] -
                         4 * run.x[at]);
  run.expect(expected);
}

TEST(ClassicKernels, Products) {
  Classic matrix("matrix_product(x, x * x)", {1, 1, 5, 5}), outer("outer_product(x, -x)", {1, 5}),
      tensor("contraction(x, 2 * x)", {1, 5, 5, 5});
  Numbers matrices(25), outers(25), tensors(25);
  for (int i = 0; i < 5; ++i)
    for (int j = 0; j < 5; ++j) {
      outers[i * 5 + j] = -outer.x[i] * outer.x[j];
      for (int k = 0; k < 5; ++k) {
        matrices[i * 5 + j] += matrix.x[i * 5 + k] * std::pow(matrix.x[k * 5 + j], 2);
        for (int l = 0; l < 5; ++l)
          tensors[i * 5 + j] += tensor.x[k * 25 + i * 5 + l] * 2 * tensor.x[l * 25 + k * 5 + j];
      }
    }
  matrix.expect(matrices);
  outer.expect(outers);
  tensor.expect(tensors);
}

Graph operatorWith(const std::string &body) {
  return parseOperatorModel("f(x)", {{"n", 2}, {"c", 4}, {"h", 8}, {"w", 8}},
                            makeSource("f.cnn", "def f(x) {\n" + body + "\n}"));
}

std::vector<float> firstValues(const std::string &declaration, uint64_t seed = 0) {
  Graph graph = operatorWith("param p" + declaration + "\nreturn x * sum(p, over=axes(p))");
  Source source = buildStep(graph, StepKind::Operator).sources.at(1);
  return initialValues({source.name, elementCount(source.shape), source.role, source.storage},
                       seed);
}

TEST(Initializers, MayBeAnyFormulaOfTheIndices) {
  EXPECT_THAT(firstValues("[o=2, i=3] = where(o == i, 1, i / 4)"),
              testing::ElementsAre(1, 0.25, 0.5, 0, 1, 0.5));
  EXPECT_THAT(firstValues("[o=2, i=2] = [[1, 2], [3, 4.5]]"), testing::ElementsAre(1, 2, 3, 4.5));
  EXPECT_THAT([] { firstValues("[i=2] = 1 / i"); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("not all finite")));
}

TEST(Initializers, DrawNormalNumbersFromTheSeed) {
  const std::string declaration = "[o=100, i=100] = 3 + normal(2)";
  std::vector<float> values = firstValues(declaration);
  auto moment = [&](int power) {
    return std::accumulate(
               values.begin(), values.end(), 0.0,
               [&](double sum, double value) { return sum + std::pow((value - 3) / 2, power); }) /
           1e4;
  };
  EXPECT_NEAR(moment(1), 0, 0.04);
  EXPECT_NEAR(moment(2), 1, 0.06);
  EXPECT_NEAR(moment(4), 3, 0.4);
  EXPECT_EQ(values, firstValues(declaration));
  EXPECT_NE(values, firstValues(declaration, 1));
}

/// The sizes of the stages, with a mark on each plain product.
std::vector<std::string> formsOf(const Graph &graph) {
  std::vector<std::string> forms;
  for (const Stage &stage : buildStep(graph, StepKind::Operator).stages)
    forms.push_back(formatted("{} x {} {}", elementCount(stage.shape),
                              elementCount(stage.reduction),
                              isProduct({stage.body, stage.reduction, stage.combiner})));
  return forms;
}

TEST(FormulaStages, AUsersConvolutionHasTheStagesOfTheLibrarys) {
  Graph own = operatorWith(R"(param weight[o=6, i=4, p=3, q=3] = uniform(0.1)
      y[n, c, h=8, w=8] = sum[i, p, q] where(h + p >= 1 and h + p <= 8 and w + q >= 1 and w + q <= 8,
                                             x[n, i, h + p - 1, w + q - 1] * weight[c, i, p, q], 0)
      return y)");
  std::vector<std::string> forms = formsOf(own);
  EXPECT_EQ(forms, formsOf(operatorWith("return conv2d(x, 6, 3, padding=1, bias=false)")));
  EXPECT_THAT(forms, testing::Contains(testing::EndsWith("true")).Times(3));
}

TEST(FormulaStages, GradientsOfMovesSumNothing) {
  for (const char *move :
       {"flatten(x)", "reshape(x, [2, 16, 8])", "channel_shuffle(x, 2)", "concat(x, x)",
        "slice(x, 1, 8, 3, along=[w])", "transpose(x, [c], [h])", "tokens(x)", "maxpool2d(x, 2)"})
    for (const Stage &stage :
         buildStep(operatorWith(formatted("return {}", move)), StepKind::Operator).stages)
      EXPECT_TRUE(stage.origin.direction == Direction::Forward || stage.reduction.empty())
          << printStage(stage);
}

TEST(FormulaStages, TheGradientOfARollIsARoll) {
  auto rolled = [](int rows) {
    return operatorWith(
        formatted("y[n, c, h={}, w] = x[n, c, (h + 11) % 8, w]\nreturn y * y", rows));
  };
  for (int rows : {5, 8})
    for (const Stage &stage : buildStep(rolled(rows), StepKind::Operator).stages)
      EXPECT_TRUE(stage.reduction.empty()) << printStage(stage);
  for (int rows : {5, 8, 19}) // The last comes round more than once.
    EXPECT_EQ(checkGradients(rolled(rows), StepKind::Operator), std::nullopt) << rows;
}

TEST(FormulaStages, DataOutsideATensorGivesNan) {
  StageProgram program =
      buildStep(parseOperatorModel("embedding(x, 2, 1)", {{"n", 1}, {"c", 4}}), StepKind::Operator);
  Values values = {{"x", {1, -1, 2, 1}}, {"y.weight", {5, 7}}, {"y.grad", {1, 1, 1, 2}}};
  interpret(program, values);
  EXPECT_THAT(values["y"],
              testing::Pointwise(testing::NanSensitiveDoubleEq(), Numbers{7, NAN, NAN, 7}));
  EXPECT_THAT(values["y.weight.grad"], testing::ElementsAre(0, 3));
}

} // namespace
} // namespace fusec::formulatest
