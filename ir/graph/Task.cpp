#include "ir/graph/Task.h"

#include "ir/graph/Axes.h"
#include "ir/graph/GraphBuilder.h"

#include <algorithm>

namespace fusec {

bool isPrediction(const std::string &output) {
  return output == "output" || output.starts_with("output.");
}

bool isClassifier(const Graph &model) {
  if (model.outputs.empty() || model.outputs[0].name != "output")
    return false;
  const Node &result = model[model.outputs[0].value];
  return result.callee == "softmax" && axesOf(result.shape) == "nc" && result.attributes.empty();
}

bool statesLoss(const Graph &model) {
  return std::ranges::count(model.outputs, lossName, &Graph::Output::name) > 0;
}

Graph predictionsOf(Graph model) {
  std::erase_if(model.outputs, [](const Graph::Output &output) {
    return output.name == lossName || output.name.starts_with(metricPrefix);
  });
  removeDeadNodes(model);
  return model;
}

Graph testedPartOf(Graph model) {
  if (model.recipe.views > 1) // The test loss is that of the mean of the scores.
    return predictionsOf(std::move(model));
  if (!isClassifier(model))
    std::erase_if(model.outputs,
                  [](const Graph::Output &output) { return isPrediction(output.name); });
  removeDeadNodes(model);
  return model;
}

std::string fieldName(const Node &node) { return node.name.substr(0, node.name.find('.')); }

std::vector<int64_t> storedSizes(const Node &node) {
  bool isOneHot = node.op == Op::Target && node.integer("classes") > 0;
  std::vector<int64_t> sizes;
  for (const Axis &axis : sampleOf(node.shape))
    if (!isOneHot || axis.name != "c")
      sizes.push_back(axis.size);
  return sizes;
}

} // namespace fusec
