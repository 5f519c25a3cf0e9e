// Rule files, applied to a model with many kinds of operator.
#include "passes/Rules.h"
#include "test/fuzz/TextFuzzing.h"

using namespace fusec;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  return fuzzText(bytes, size, [](const auto &source) {
    static const Graph model = parseModel(makeSource("model", R"(
      image = input(shape=[2, 8, 8])
      conv = conv2d(image, channels=4, kernel=3, padding=1)
      norm = layernorm(relu(conv))
      gate = sigmoid(linear(mean(norm, over=[h, w]), features=4))
      both = gelu(batchnorm(conv + 2 * norm * gate))
      pool = avgpool2d(maxpool2d(relu(both), kernel=2), kernel=2, stride=1)
      output softmax(linear(dropout(flatten(pool), 0.5), features=3)))"));
    Graph graph = model;
    RuleSet rules = parseRules({}, {source});
    applyRules(graph, rules);
    requireRoundTrip(printGraph(graph), parseGraph, printGraph);
    if (!rules.rules.empty() && rules.rules[0].kind == Rule::Kind::Rewrite)
      for (const RuleCase &example : ruleCases(rules.rules[0], rules, 4))
        requireRoundTrip(printGraph(example.after), parseGraph, printGraph);
  });
}
