// A draw that moves an image moves its masks and the other inputs too.
#include "ir/language/Model.h"
#include "ir/stage/Interpreter.h"
#include "passes/Pipeline.h"

#include <gmock/gmock.h>

#include <numeric>

namespace fusec {
namespace {

using testing::HasSubstr;

class Moved : public testing::Test {
protected:
  static constexpr int batch = 12, pixels = 6 * 8;

  static Graph parse(const std::string &lines) {
    return parseModel(makeSource("test.cnn", lines + formatted("\ntrain batch={}", batch)));
  }

  static std::string refusal(const std::string &lines) try {
    parse(lines);
    return "no error";
  } catch (const Error &error) {
    return error.what();
  }

  /// Each pixel of the image, and of the one other field, is its own number from 1.
  static Values run(const std::string &lines, StepKind kind) {
    Graph model = parse(lines);
    model.outputs.resize(2);
    for (const Pass<Graph> &pass : graphPasses())
      pass.run(model, pass.name == "choose-mode" ? kind : StepKind::Evaluate);
    std::vector<float> stored;
    for (int i = 0; i < batch * pixels; ++i)
      stored.push_back(static_cast<float>(i % pixels + 1));
    std::vector<int> order(batch);
    std::iota(order.begin(), order.end(), 0);
    Values values;
    interpret(lowerToStages(model), values,
              {.reals = stored.data(),
               .order = order.data(),
               .samples = batch,
               .batch = batch,
               .fields = stored.data()});
    return values;
  }

  /// The outputs a and b are equal, and training moves them.
  static void expectAlike(const std::string &lines) {
    SCOPED_TRACE(lines);
    Values trained = run(lines, StepKind::Train), tested = run(lines, StepKind::Evaluate);
    EXPECT_EQ(trained.at("output.a"), trained.at("output.b"));
    EXPECT_EQ(tested.at("output.a"), tested.at("output.b"));
    EXPECT_NE(trained.at("output.a"), tested.at("output.a"));
  }

  const std::string image = "x = input(shape=[1, 6, 8])\n", mask = "y = target(shape=[1, 6, 8])\n",
                    ending = "\noutput a = seen\noutput b = y * 1\nloss seen";
};

TEST_F(Moved, EveryKindOfFieldFollowsEveryKindOfDraw) {
  const std::pair<std::string, std::string> fields[] = {
      {"target(shape=[1, 6, 8])", "shown = y * 1"},
      {"target(shape=[6, 8])", "shown = y * 1"},
      {"input(shape=[1, 6, 8])", "shown = y * 1"},
      {"target(shape=[6, 8], classes=49)", "shown[n, h, w] = sum[c] y * c"}};
  const std::pair<std::string, std::string> draws[] = {
      {", flip=true", "x * 1"},        {", shift=2, flip=true", "x * 1"},
      {"", "random_flip(x)"},          {"", "shift_reflected(alternate_flip(x), 2)"},
      {", shift=1", "random_flip(x)"}, {"", "mirror(x, random_choice(x))"}};
  for (const auto &[field, shown] : fields)
    for (const auto &[flags, seen] : draws)
      expectAlike(formatted("x = input(shape=[1, 6, 8]{})\ny = {}\nseen = {}\n{}\n"
                            "output a = seen\noutput b = shown\nloss seen",
                            flags, field, seen, shown));
}

TEST_F(Moved, TargetsTakeTheNearestPixel) {
  for (std::string draw :
       {"random_resized_crop(x, [4, 5]", "random_affine(x, 30, 0.2, [0.7, 1.3]"}) {
    expectAlike(image + mask + "seen = " + draw + ", nearest=true)" + ending);
    EXPECT_EQ(run(image + mask + "seen = " + draw + ")" + ending, StepKind::Train).at("output.b"),
              run(image + mask + "seen = " + draw + ", nearest=true)" + ending, StepKind::Train)
                  .at("output.a"));
  }
}

TEST_F(Moved, InWhateverOrderTheLinesAre) {
  expectAlike(image + "seen = random_flip(x)\n" + mask + ending);
  expectAlike(image + "stored = target(shape=[1, 6, 8])\ny = abs(stored)\nseen = random_flip(x)" +
              ending);
  expectAlike(image + mask + "seen = random_flip(y)\noutput a = seen\noutput b = x * 1\nloss seen");
}

TEST_F(Moved, TheModelsOwnCallsShareTheirDraws) {
  std::string both = image + "stored = target(shape=[1, 6, 8])\n";
  expectAlike(both + "seen = random_flip(x)\ny = random_flip(stored)" + ending);
  expectAlike(both + "seen = shift_reflected(random_flip(x), 1)\ny = shift_reflected(stored, 1)" +
              ending);
  expectAlike(both + "c = random_choice(x)\nseen = mirror(x, c)\ny = mirror(stored, c)" + ending);
  expectAlike("def upend(x): geometric {\n  draw[n] = random()\n"
              "  y[...x] = x[h=where(draw < 0.5, 5 - h, h)]\n  return if_training(y, x)\n}\n" +
              image + mask + "seen = upend(x)" + ending);
}

TEST_F(Moved, AnImageThatIsItsOwnTargetFollows) {
  std::string net = "def net(x) {\n  param gain = 1\n  return x * 1 + 0 * gain\n}\n";
  Graph model = parse(net + image + "out = net(random_flip(x))\noutput out\nloss mse(out, x)");
  EXPECT_EQ(std::ranges::count(model.nodes, Op::Uniform, &Node::op), 1);
  EXPECT_EQ(std::ranges::count(model.nodes, "random_flip", &Node::callee), 0);
}

TEST_F(Moved, TwoViewsOfOneImageStayApart) {
  Values views = run(image + "a = random_flip(x)\nb = random_flip(x)\noutput a\noutput b\nloss a",
                     StepKind::Train);
  EXPECT_NE(views.at("output.a"), views.at("output.b"));
}

TEST_F(Moved, WhatCannotFollowIsRefused) {
  const std::pair<std::string, std::string> cases[] = {
      {"x = input(shape=[1, 6, 8], shift=1)\ny = target(shape=[1, 12, 16])\nseen = x * 1",
       "shift moves 'x'"},
      {image + "y = target(shape=[6, 8, 2])\nseen = random_flip(x)", "cannot move 'y' with it"},
      {image + "stored = target(shape=[1, 6, 8])\ny = flatten(stored)\nseen = random_flip(x)",
       "would leave 'y' behind"},
      {image + mask + "seen = random_flip(x) - y", "give it a line of its own"},
      {image + "stored = target(shape=[1, 6, 8])\nseen = random_flip(x)\ny = random_flip(stored, "
               "p=0.1)",
       "differs from random_flip on line 3"},
      {"def both(x) {\n  return cutout(random_flip(x), 2)\n}\n" + image + mask + "seen = both(x)",
       "'both' would leave 'y' behind"},
      {image + mask + "seen = mixup(x, mixup_share(x))", "but not their targets"}};
  for (const auto &[lines, cause] : cases)
    EXPECT_THAT(refusal(lines + ending), HasSubstr(cause));
  EXPECT_EQ(refusal(image + "y = target(shape=[1, 12, 16])\nseen = random_flip(x)" + ending),
            "no error");
}

} // namespace
} // namespace fusec
