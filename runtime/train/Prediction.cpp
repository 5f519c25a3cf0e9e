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

bool hasTargets(const Graph &model, const Samples &samples) {
  return samples.missing.empty() && !(dataRequest(model).classes > 0 && samples.labels.empty());
}

Predictor::Predictor(Device &device, const Graph &model, const PlanOptions &options, bool judges)
    : device(device), model(model), judges(judges) {
  constexpr int64_t mostSteps = 64;
  const Recipe &recipe = model.recipe;
  CompiledStep compiled = compileStep(
      device, judges && recipe.views == 1 ? withMetricWeights(model) : predictionsOf(model),
      StepKind::Evaluate, options);
  int steps = stepsPerPass(compiled.plan.module, mostSteps * recipe.batch, recipe.batch);
  step = std::make_unique<LoadedStep>(
      device, std::move(compiled.plan.module),
      LoadedStep::Options{steps, nullptr, std::move(compiled.executable)});
}

std::vector<std::string> Predictor::load(const SavedTensors &weights, const std::string &path) {
  return writeTensors(*step, Contents::Weights, weights, path);
}

void Predictor::run(const Samples &samples, const LogReader &read) {
  checkPredictable(model, samples);
  auto batch = static_cast<int>(model.recipe.batch);
  Feeder feeder(device, samples, batch, Feeder::defaultBudget(device));
  runForward(*step, feeder, batch, model.recipe.views, {}, read);
}

Predictions Predictor::predict(const Samples &samples) {
  bool readsLabels = judges && dataRequest(model).classes > 0;
  Tally tally;
  Logs logs;
  run(samples, [&](int64_t first, int64_t count, const Logs &part) {
    tally.add(part, readsLabels ? std::span(samples.labels).subspan(first, count)
                                : std::span<const int32_t>());
    for (const auto &[name, values] : part) {
      logs[name].reserve(values.size() / count * samples.count);
      llvm::append_range(logs[name], values);
    }
  });
  Predictions result;
  if (judges)
    result.figures = tally.result();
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
