// The passes from a graph to stages, judged by what the interpreter makes of their output.
#include "ir/language/Model.h"
#include "runtime/verify/Oracle.h"

#include <gmock/gmock.h>

#include <cmath>
#include <set>

namespace fusec::steptest {
namespace {

using Numbers = std::vector<double>;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr double inf = INFINITY, nan = NAN;

auto near(const Numbers &expected, double tolerance = 1e-4) {
  return testing::Pointwise(testing::NanSensitiveDoubleNear(tolerance), expected);
}

Shape nchw(int64_t n, int64_t c, int64_t h, int64_t w) {
  return {{"n", n}, {"c", c}, {"h", h}, {"w", w}};
}

Graph operatorOf(const std::string &expression, const Shape &shape) {
  return parseOperatorModel(expression, shape, makeSource("definitions.cnn", R"(
def mish(x) {
  return x * tanh(softplus(x))
}
def scaled(x) {
  param alpha = 1.5
  param beta[c] = 2
  return pow(abs(x) + 0.5, alpha) / beta + min(x, beta - 2)
}
def rmsnorm(x) {
  param weight[c] = 1
  return x * weight / sqrt(mean(x * x, over=[c, h, w]) + 1e-5)
}
def divided_norm(x) {
  param g[c] = 1
  param b[c] = 0
  d = x - mean(x, over=[c, h, w])
  return g * d / sqrt(mean(pow(d, 2), over=[c, h, w]) + 1e-5) + b
}
def plain_norm(x) {
  param g[c] = 1
  param b[c] = 0
  return (x - mean(x, over=[c, h, w])) * rsqrt(var(x, over=[c, h, w]) + 1e-5) * g + b
}
def unbiased_norm(x) {
  param g[c] = 1
  param b[c] = 0
  d = x - mean(x, over=[n, h, w])
  return d / sqrt(sum(d * d, over=[n, h, w]) / (count(x, over=[n, h, w]) - 1) + 1e-5) * g + b
}
)"));
}

/// Forward and backward from the initial parameters, with a gradient of ones.
Values runOperator(const std::string &expression, const Shape &shape, const Numbers &x) {
  StageProgram program = buildStep(operatorOf(expression, shape), StepKind::Operator);
  Values values;
  for (const Source &source : program.sources)
    values[source.name].assign(elementCount(source.shape),
                               source.name == "y.grad" ? 1 : source.storage.fill);
  values["x"] = x;
  interpret(program, values);
  applyUpdates(program, values);
  return values;
}

Graph modelOf(const std::string &layers, const std::string &train, int64_t batch = 4,
              const std::string &input = "") {
  return parseModel(
      makeSource("model.cnn", formatted("x = input(shape=[2, 5, 6]{})\n{}\n"
                                        "fc = linear(flatten(y), features=3)\noutput softmax(fc)\n"
                                        "train {}, batch={}, epochs=1\n",
                                        input, layers, train, batch)));
}

class OperatorGradients : public testing::TestWithParam<const char *> {};

TEST_P(OperatorGradients, AgreeWithFiniteDifferences) {
  Graph graph = operatorOf(GetParam(), nchw(2, 4, 5, 7));
  EXPECT_EQ(checkGradients(graph, StepKind::Operator), std::nullopt) << GetParam();
  EXPECT_EQ(checkPasses(graph, StepKind::Operator), std::nullopt) << GetParam();
}

INSTANTIATE_TEST_SUITE_P(
    Elementwise, OperatorGradients,
    testing::Values("relu(x)", "gelu(x)", "swish(x)", "sigmoid(x)", "tanh(x)", "softplus(x)",
                    "exp(x)", "erf(x)", "abs(x)", "-x", "x + 1", "1 - x", "x * x * x - x", "x / 3",
                    "log(x + 3)", "sqrt(x + 3)", "rsqrt(x + 3)", "1 / (x + 3)", "x / exp(x)",
                    "pow(x, 2)", "pow(x, 3)", "pow(x, 4)", "pow(x + 3, -0.5)", "pow(x + 3, -1)",
                    "pow(x, 0)", "pow(2, x)", "pow(x + 3, x)", "max(x, 0.1 * x)", "min(1, x)",
                    "max(x, mean(x))", "where(x < mean(x), x * x, mean(x))", "mish(x)", "scaled(x)",
                    "swish(x) + sigmoid(x)", "dropout(x, p=0.4)"));

INSTANTIATE_TEST_SUITE_P(
    Reductions, OperatorGradients,
    testing::Values("sum(x, over=[n])", "mean(x, over=[c, w])", "var(x, over=[h])",
                    "var(x, over=[n, c, h, w])", "var(x, over=[n, c])", "sum(x + mean(x))",
                    "x * sum(x, over=[c], groups=2)", "var(x, over=[n, c, h], groups=2)",
                    "sum(mean(x, over=[c, h], groups=2), over=[c, w])", "mean(x) / (x + 3)",
                    "mean(x, over=[n, c]) * mean(x)", "layernorm(x)", "groupnorm(x, groups=2)",
                    "batchnorm(x)", "evonorm_b0(x)", "evonorm_s0(x, groups=2)", "rmsnorm(x)",
                    "divided_norm(x)", "plain_norm(x)", "unbiased_norm(x)",
                    "mean(layernorm(gelu(x)))", "groupnorm(flatten(x), groups=2)",
                    "layernorm(flatten(x))", "batchnorm(flatten(x))"));

INSTANTIATE_TEST_SUITE_P(
    Layers, OperatorGradients,
    testing::Values("conv2d(x, channels=3, kernel=3)", "conv2d(x, channels=3, kernel=1)",
                    "conv2d(x, channels=3, kernel=3, padding=1, bias=false)",
                    "conv2d(x, channels=6, kernel=4, stride=2, padding=1, groups=2)",
                    "conv2d(x, channels=4, kernel=2, stride=3, padding=3, groups=4)",
                    "conv2d(x, channels=2, kernel=1, stride=2)",
                    "mean(conv2d(x, channels=2, kernel=2))", "maxpool2d(x, kernel=2)",
                    "maxpool2d(x, kernel=3, stride=2, padding=1)",
                    "maxpool2d(x, kernel=3, stride=1)", "maxpool2d(x, kernel=2, stride=3)",
                    "avgpool2d(x, kernel=2)", "avgpool2d(x, kernel=3, stride=2, padding=1)",
                    "avgpool2d(x, kernel=2, stride=3, padding=1)", "sum(maxpool2d(x, kernel=2))",
                    "linear(flatten(x), features=3)", "linear(mean(x), features=3, bias=false)",
                    "linear(tanh(flatten(x)), features=3)",
                    "linear(flatten(mean(x, over=[c])), features=2)",
                    "linear(flatten(mean(x, over=[c, h, w])), features=2)"));

TEST(StepForms, NormalizationsNeedTwoLargeSumsBackward) {
  Shape shape = nchw(2, 4, 5, 7);
  for (const char *expression : {"layernorm(x)", "groupnorm(x, groups=2)", "batchnorm(x)",
                                 "divided_norm(x)", "plain_norm(x)", "unbiased_norm(x)"}) {
    int sums = 0, others = 0;
    for (const Stage &stage : buildStep(operatorOf(expression, shape), StepKind::Operator).stages)
      if (stage.origin.direction == Direction::Backward &&
          stage.shape.size() + stage.reduction.size() == shape.size())
        ++(stage.combiner == Combiner::Sum ? sums : others);
    EXPECT_EQ(sums, 2) << expression;
    // The product under one sum, and dy * a + (x - mean) * b + d.
    EXPECT_EQ(others, 5) << expression;
  }
}

TEST(StepNumbers, Normalizations) {
  EXPECT_THAT(runOperator("layernorm(x)", nchw(1, 1, 2, 2), {1e9, 1e9 + 1, 1e9 + 2, 1e9 + 3})["y"],
              near({-1.3416, -0.4472, 0.4472, 1.3416}));
  EXPECT_THAT(runOperator("batchnorm(x)", nchw(2, 1, 1, 2), {1e9, 1e9 + 1, 1e9 + 2, 1e9 + 3})["y"],
              near({-1.3416, -0.4472, 0.4472, 1.3416}));
  EXPECT_THAT(runOperator("layernorm(x)", nchw(1, 1, 1, 3), {1, 2, 3})["y"],
              near({-1.2247, 0, 1.2247}));
  EXPECT_THAT(runOperator("layernorm(x, eps=1e-8)", nchw(1, 1, 1, 2), {3, 3})["y"], near({0, 0}));
  Values plane = runOperator("evonorm_b0(x)", nchw(1, 1, 2, 2), {1, 2, 3, 4});
  EXPECT_THAT(plane["y"], near({0.4721, 0.6414, 0.7285, 0.7815}));
  EXPECT_THAT(plane["y.running_var"], near({1.0667}));
  EXPECT_THAT(runOperator("evonorm_b0(x)", nchw(2, 1, 1, 1), {-1, 3})["y"], near({-0.5, 0.9989}));
}

TEST(StepNumbers, Pooling) {
  Values values = runOperator("maxpool2d(x, kernel=2)", nchw(3, 1, 2, 2),
                              {1, 2, 2, 2, -inf, -inf, -inf, -inf, 1, nan, 3, 2});
  EXPECT_THAT(values["y"], near({2, -inf, nan}));
  EXPECT_THAT(values["x.grad"], near({0, 1, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0}));

  // Padding never wins a maximum, and counts as zero in an average.
  Numbers negative = {-1, -2, -3, -4};
  EXPECT_THAT(runOperator("maxpool2d(x, kernel=2, padding=1)", nchw(1, 1, 2, 2), negative)["y"],
              near(negative));
  EXPECT_THAT(runOperator("avgpool2d(x, kernel=2, padding=1)", nchw(1, 1, 2, 2), negative)["y"],
              near({-0.25, -0.5, -0.75, -1}));
}

TEST(StepNumbers, Activations) {
  Values relu = runOperator("relu(x)", nchw(1, 1, 1, 3), {nan, 0, 2});
  EXPECT_THAT(relu["y"], near({nan, 0, 2}));
  EXPECT_EQ(relu["x.grad"][1], 0);
  EXPECT_THAT(runOperator("max(x, 1)", nchw(1, 1, 1, 3), {0, 1, 2})["x.grad"], near({0, 0.5, 1}));
  for (const char *activation : {"gelu(x)", "swish(x)", "softplus(x)", "mish(x)"}) {
    Values values = runOperator(activation, nchw(1, 1, 1, 3), {-1e4, -14, 1e4});
    EXPECT_THAT(values["y"], near({0, 0, 1e4})) << activation;
    EXPECT_THAT(values["x.grad"], near({0, 0, 1})) << activation;
  }
}

TEST(StepNumbers, GroupsOfAnySizeShareTheirMean) {
  for (int64_t size : {3, 40}) {
    Numbers x, means;
    for (int64_t c = 0; c < 2 * size; ++c) {
      x.push_back(static_cast<double>(c));
      means.push_back(static_cast<double>(c < size ? size - 1 : 3 * size - 1) / 2);
    }
    EXPECT_THAT(runOperator("mean(x, over=[c], groups=2)", {{"n", 1}, {"c", 2 * size}}, x)["y"],
                near(means));
  }
}

TEST(StepNumbers, FlattenKeepsTheOrderOfElements) {
  Numbers x = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  EXPECT_EQ(runOperator("flatten(x)", nchw(1, 2, 3, 2), x)["y"], x);
}

TEST(StepNumbers, DropoutKeepsTheMeanAndOnlyActsInTraining) {
  Numbers ones(4000, 1);
  Shape shape = nchw(4, 10, 10, 10);
  Values values = runOperator("dropout(x, p=0.2)", shape, ones);
  auto kept = std::ranges::count(values["y"], 1.25);
  EXPECT_NEAR(kept, 3200, 100);
  EXPECT_EQ(kept + std::ranges::count(values["y"], 0.0), 4000);
  EXPECT_EQ(values["x.grad"], values["y"]);
  EXPECT_NE(runOperator("dropout(x, p=0.2) - dropout(x, p=0.2)", shape, ones)["y"], Numbers(4000));

  interpret(buildStep(operatorOf("dropout(x, p=0.2)", shape), StepKind::Evaluate), values);
  EXPECT_EQ(values["y"], ones);
}

TEST(LastBatch, EqualsAFullBatchOfItsSize) {
  for (const char *layer : {"batchnorm(a)", "evonorm_b0(a)", "a * sum(a, over=[n, c])",
                            "a - mean(a, over=[n])", "a / (1 + var(a, over=[n, w]))"}) {
    SCOPED_TRACE(layer);
    auto run = [&](int batch, int samples) {
      Graph model = modelOf(formatted("a = conv2d(x, channels=3, kernel=3)\ny = {}", layer),
                            "optimizer=sgd(lr=0.1), label_smoothing=0.1", batch);
      EXPECT_EQ(checkGradients(model, StepKind::Gradients, {.samples = samples}), std::nullopt);
      StageProgram program = buildStep(model, StepKind::Train);
      StepInputs inputs(model, program, {.samples = samples});
      Values values = inputs.sources;
      interpret(program, values, inputs.feed());
      applyUpdates(program, values);
      std::erase_if(values, [&](const auto &entry) { return !inputs.sources.count(entry.first); });
      return values;
    };
    for (int samples : {1, 3}) {
      Values padded = run(5, samples);
      for (const auto &[name, expected] : run(samples, samples))
        EXPECT_THAT(padded[name], near(expected, 1e-9)) << name;
    }
  }
}

TEST(Loss, IsSmoothedCrossEntropyAndDoesNotOverflow) {
  Graph model = modelOf("y = x * 0", "optimizer=sgd(lr=1), label_smoothing=0.3", 1);
  StageProgram program = buildStep(model, StepKind::Gradients);
  StepInputs inputs(model, program, {});
  inputs.samples.labels = {1};
  Values values = inputs.sources;
  values["fc.bias"] = {1000, 1000 + std::log(2), 1000};
  interpret(program, values, inputs.feed());
  EXPECT_THAT(values["loss"], near({-0.8 * std::log(0.5) - 0.2 * std::log(0.25)}, 1e-9));
  EXPECT_THAT(values["fc.bias.grad"], near({0.15, -0.3, 0.15}, 1e-9));
}

/// A weight that starts at 1 after three steps with a gradient of 1 and a learning rate of 0.1.
double weightAfterThreeSteps(const std::string &optimizer) {
  Graph model = modelOf("y = relu(x)", "optimizer=" + optimizer);
  StageProgram program = buildStep(model, StepKind::Train);
  std::ranges::find(program.stages, "fc.bias.grad", &Stage::name)->finish = real(1);
  StepInputs inputs(model, program, {});
  Values values = inputs.sources;
  for (const Source &source : program.sources)
    std::ranges::fill(values[source.name], source.role == Role::Parameter ? 1 : 0);
  for (int step = 1; step <= 3; ++step) {
    auto correction = [&](double beta) { return static_cast<float>(1 / (1 - pow(beta, step))); };
    inputs.pass.settings = {0.1F, correction(0.9), correction(0.999)};
    interpret(program, values, inputs.feed());
    applyUpdates(program, values);
  }
  return values["fc.bias"][0];
}

TEST(Optimizers, FollowPyTorchsFormulas) {
  std::pair<const char *, double> cases[] = {
      {"sgd(lr=0.1)", 0.7},
      {"sgd(lr=0.1, momentum=0.5)", 1 - 0.1 * (1 + 1.5 + 1.75)},
      {"sgd(lr=0.1, momentum=0.5, nesterov=true)", 1 - 0.1 * (1.5 + 1.75 + 1.875)},
      {"sgd(lr=0.1, weight_decay=1)", ((1 * 0.9 - 0.1) * 0.9 - 0.1) * 0.9 - 0.1},
      {"sgd(lr=0.1, momentum=0.5, weight_decay=1)", 1 - 0.1 * (2 + 2.8 + 2.92)},
      {"adam(lr=0.1)", 0.7},
      {"adam(lr=0.1, eps=1)", 0.85},
      {"adam(lr=0.1, weight_decay=1)", 0.700624},
      {"adamw(lr=0.1, weight_decay=2)", ((1 * 0.8 - 0.1) * 0.8 - 0.1) * 0.8 - 0.1}};
  for (auto [optimizer, expected] : cases)
    EXPECT_NEAR(weightAfterThreeSteps(optimizer), expected, 2e-6) << optimizer;
}

TEST(Augmentation, ShiftsAndFlipsWholeImagesOnlyInTraining) {
  constexpr int batch = 200, height = 5, width = 6, size = 2 * height * width;
  Graph model = modelOf("y = relu(x)", "optimizer=sgd(lr=0.1)", batch, ", shift=1, flip=true");
  StageProgram training = buildStep(model, StepKind::Train);
  StepInputs inputs(model, training, {});
  Values moved = inputs.sources, plain = inputs.sources;
  interpret(training, moved, inputs.feed());
  Feed unlabelled = inputs.feed();
  unlabelled.labels = nullptr;
  interpret(buildStep(model, StepKind::Evaluate), plain, unlabelled);

  std::set<int> seen;
  for (int n = 0; n < batch; ++n) {
    int matches = 0;
    for (int move = 0; move < 18; ++move) {
      bool same = true;
      for (int i = 0; i < size; ++i) {
        int h = i / width % height + move % 3 - 1;
        int w = (move < 9 ? i % width : width - 1 - i % width) + move / 3 % 3 - 1;
        bool inside = h >= 0 && h < height && w >= 0 && w < width;
        int from = n * size + (i / (height * width) * height + h) * width + w;
        same &= moved["x"][n * size + i] == (inside ? plain["x"][from] : 0);
      }
      if (same)
        seen.insert(move);
      matches += same;
    }
    EXPECT_EQ(matches, 1) << "sample " << n;
  }
  EXPECT_EQ(seen.size(), 18U);
}

TEST(Interpreter, RefusesALoadOutsideItsTensor) {
  for (const char *stage :
       {"stage y[i=3] = x[i + 1]", "stage y[i=3] sum[k=2] = x[i + k] * x[k]",
        "stage y[i=3] sum[k=2] = x[k] * x[i - k]", "stage y[i=3] max[k=2] = x[i * 2 * k]"}) {
    StageProgram program = parseStages(makeSource("test", formatted("argument x[i=3] {}", stage)));
    Values values = {{"x", {1, 2, 3}}};
    EXPECT_THAT([&] { interpret(program, values); },
                ThrowsMessage<Error>(HasSubstr("but that axis has 3 elements")))
        << stage;
  }
}

TEST(Interpreter, LoadsSeeTheValueBeforeAnUpdate) {
  StageProgram program = parseStages(makeSource("test", R"(
    statistic s[i=2]
    stage next[i=2] = s[1 - i] * 10.0 {updates=s}
    result y[i=3] = i < 2 ? s[i] : -1.0)"));
  Values values = {{"s", {1, 2}}};
  interpret(program, values);
  applyUpdates(program, values);
  EXPECT_EQ(values["y"], Numbers({1, 2, -1}));
  EXPECT_EQ(values["s"], Numbers({20, 10}));
}

} // namespace
} // namespace fusec::steptest
