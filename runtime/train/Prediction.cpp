#include "runtime/train/Prediction.h"

#include "ir/graph/Axes.h"
#include "ir/graph/Task.h"
#include "runtime/train/Weights.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace fusec {

void checkPredictable(const Graph &model, const Samples &samples) {
  for (const Node &node : predictionsOf(model).nodes)
    if (node.op == Op::Target &&
        (isInRecord(node) ? llvm::is_contained(samples.missing, fieldName(node))
                          : samples.labels.empty()))
      failAt(node.location, "the outputs depend on this target, but the samples do not have it");
}

Predictions predictOutputs(Device &device, const Graph &model, const PlanOptions &options,
                           const SavedTensors &weights, const std::string &path,
                           const Samples &samples) {
  constexpr int64_t mostSteps = 64; // Whose outputs the device holds at a time.
  checkPredictable(model, samples);
  bool readsLabels = dataRequest(model).classes > 0;
  bool hasTargets = samples.missing.empty() && !(readsLabels && samples.labels.empty());
  const Recipe &recipe = model.recipe;
  CompiledStep compiled =
      compileStep(device, hasTargets && recipe.views == 1 ? model : predictionsOf(model),
                  StepKind::Evaluate, options);
  auto batch = static_cast<int>(recipe.batch);
  auto steps = static_cast<int>(std::min((samples.count + batch - 1) / batch, mostSteps));
  LoadedStep step(device, compiled.plan.module, {steps, nullptr, std::move(compiled.executable)});
  Predictions result{.unused = writeTensors(step, Contents::Weights, weights, path)};
  Feeder feeder(device, samples, batch, Feeder::defaultBudget(device));
  Logs logs = runForward(step, feeder, batch, recipe.views);
  if (hasTargets)
    result.figures = evaluateLogs(logs, readsLabels ? samples.labels : std::vector<int32_t>());
  for (const Graph::Output &output : model.outputs) {
    if (!isPrediction(output.name))
      continue;
    SavedTensor tensor{{samples.count},
                       std::move(logs.at(isClassifier(model) ? "logits" : output.name))};
    for (const Axis &axis : sampleOf(model[output.value].shape))
      tensor.shape.push_back(axis.size);
    result.outputs.emplace_back(output.name.substr(output.name.find('.') + 1), std::move(tensor));
  }
  return result;
}

} // namespace fusec
