// What lit cannot write down: encodings, generated inputs at the limits, and the C++ interfaces.
#include "ir/language/Model.h"

#include "ir/support/Limits.h"
#include "passes/Rules.h"

#include <gmock/gmock.h>

#include <set>

namespace fusec {
namespace {

using testing::HasSubstr;

template <typename Action> std::string errorOf(const Action &action) {
  try {
    action();
  } catch (const Error &error) {
    return error.what();
  }
  return "no error";
}

Graph parse(const std::string &text) { return parseModel(makeSource("m.cnn", text)); }
std::string refusalOf(const std::string &text) {
  return errorOf([&] { parse(text); });
}

std::string repeated(const std::string &text, int times) {
  std::string all;
  while (times-- > 0)
    all += text;
  return all;
}

/// f0 to f<count>, each of which has `body` with F standing for the one before it.
std::string chain(int count, const std::string &body) {
  std::string text = "def f0(x) { return exp(x) }\n";
  for (int i = 1; i <= count; ++i) {
    text += formatted("def f{}(x) {{ return ", i);
    for (char c : body)
      text += c == 'F' ? formatted("f{}", i - 1) : std::string{c};
    text += " }\n";
  }
  return text + formatted("output softmax(f{}(input([2])))", count);
}

TEST(Source, EveryEncodingGivesTheSameText) {
  std::string text = "x = 1\n# größe\n", little, big;
  for (char16_t unit : std::u16string(u"x = 1\r\n# größe\r\n")) {
    little += {static_cast<char>(unit), '\0'};
    big += {'\0', static_cast<char>(unit)};
  }
  for (const std::string &bytes : {"\xEF\xBB\xBF" + text, std::string("x = 1\r# größe\r\n"), little,
                                   big, "\xFF\xFE" + little, "\xFE\xFF" + big})
    EXPECT_EQ(makeSource("m.cnn", bytes)->text, text);
  EXPECT_EQ(parse("# gr\xF6\xDF"
                  "e in Latin-1\noutput softmax(input([2]))")
                .nodes.size(),
            2U);
}

TEST(Source, RefusesWhatIsNotText) {
  EXPECT_THAT(refusalOf({"\x89PNG\0\0", 6}), HasSubstr("'m.cnn' is not a text file"));
  EXPECT_THAT(refusalOf({"\xFF\xFEx\0y", 5}), HasSubstr("damaged UTF-16"));
  EXPECT_THAT(refusalOf("x = \xF6"), HasSubstr("1:5: error: this is not UTF-8"));
  EXPECT_THAT(refusalOf("x = \a"), HasSubstr("unexpected control character 7"));
  EXPECT_THAT(errorOf([] { readSource("models"); }), HasSubstr("'models': Is a directory"));
  EXPECT_THAT(errorOf([] { readSource("none.cnn"); }), HasSubstr("'none.cnn': No such file"));
  EXPECT_THAT(refusalOf(std::string(limits::sourceBytes + 1, '#')), HasSubstr("too large"));
}

TEST(Limits, Nesting) {
  for (const char *opening : {"(", "-", "relu(", "1 + ", "["})
    EXPECT_THAT(refusalOf("x = " + repeated(opening, 100'000)), HasSubstr("200 levels deep"));
  EXPECT_EQ(
      refusalOf("output softmax(" + repeated("exp(", 190) + "input([2])" + repeated(")", 191)),
      "no error");
  EXPECT_EQ(refusalOf(chain(limits::definitionDepth - 1, "F(x)")), "no error");
  for (int count : {limits::definitionDepth, 5000})
    EXPECT_THAT(refusalOf(chain(count, "F(x)")), HasSubstr("nested at most 32 deep"));
  EXPECT_THAT(refusalOf(chain(10, repeated("-", 100) + "F(x)")), HasSubstr("600 levels deep"));
}

TEST(Limits, Size) {
  EXPECT_THAT(refusalOf(chain(30, "F(F(x))")), HasSubstr("the model is too large"));
  EXPECT_THAT(refusalOf(repeated("x", 101) + " = 1"), HasSubstr("at most 100 characters"));
}

TEST(OperatorModel, NamesItsParameters) {
  Shape shape = {{"n", 2}, {"c", 4}, {"h", 3}, {"w", 3}};
  auto storedIn = [&](const std::string &expression) {
    std::vector<std::string> names;
    Graph graph = parseOperatorModel(expression, shape, readSource("models/rmsnorm.cnn"));
    for (const Node &node : expandDefinitions(graph).nodes)
      if (node.op == Op::Stored)
        names.push_back(node.name);
    return names;
  };
  EXPECT_THAT(storedIn("gelu(layernorm(x))"), testing::ElementsAre("x", "y.weight", "y.bias"));
  EXPECT_THAT(storedIn("rmsnorm"), testing::ElementsAre("x", "y.weight"));
  EXPECT_THAT(storedIn("rmsnorm(conv2d(x, 2, 1, bias=false))"),
              testing::ElementsAre("x", "y.conv2d.weight", "y.rmsnorm.weight"));
  EXPECT_THAT(errorOf([&] { storedIn("2 + 3"); }), HasSubstr("expected an operator applied to x"));
}

std::vector<RuleCase> casesOf(const std::string &rule) {
  RuleSet rules = parseRules({}, {makeSource("r.rules", rule)});
  return ruleCases(rules.rules[0], rules);
}

TEST(RuleCases, CoverKindsAndAttributes) {
  std::set<std::string> callees;
  std::set<double> kernels, paddings;
  for (const RuleCase &example :
       casesOf("rewrite r: maxpool2d(activation(x)) => activation(maxpool2d(x))")) {
    verifyGraph(example.after);
    const Node &pool = example.before.nodes.back();
    EXPECT_EQ(pool.attributes, example.after.nodes[1].attributes);
    callees.insert(example.after.operators.back().callee);
    kernels.insert(pool.number("kernel"));
    paddings.insert(pool.number("padding"));
  }
  EXPECT_THAT(callees, testing::ElementsAre("elu", "exact_gelu", "gelu", "hardsigmoid", "hardswish",
                                            "hardtanh", "leaky_relu", "log_sigmoid", "mish", "relu",
                                            "sigmoid", "softplus", "softsign", "swish", "tanh"));
  EXPECT_GE(kernels.size(), 3U);
  EXPECT_GE(paddings.size(), 2U);
}

TEST(RuleCases, MeetTheCondition) {
  for (const RuleCase &example : casesOf("rewrite r: avgpool2d(x, kernel=k) => maxpool2d(x, "
                                         "kernel=k) if k == 7 and size(x, c) > 20")) {
    EXPECT_EQ(example.before.nodes.back().number("kernel"), 7);
    EXPECT_GT(example.before.nodes[0].shape[1].size, 20);
  }
  EXPECT_THAT(errorOf([] { casesOf("rewrite r: relu(x) => x if size(x, c) < 0"); }),
              HasSubstr("cannot check 'r'"));
}

} // namespace
} // namespace fusec
