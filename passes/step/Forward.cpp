// The passes that complete the forward computation: its mode and its loss.
#include "ir/graph/Task.h"
#include "passes/step/Builder.h"
#include "passes/step/Passes.h"

#include <algorithm>

namespace fusec::step {
namespace {

/// log(sum(exp(z))) - sum(target * z). Any shift of z leaves it unchanged, so the one that keeps
/// exp from overflowing needs no gradient.
Value crossEntropy(Value logits, double smoothing) {
  Builder &builder = *logits.builder;
  Shape shape = logits.shape();
  Value z = logits - builder.add(Op::Shift, {logits}, {}, {shape[0]});
  Value isLabel = builder.add(Op::OneHot, {}, {}, shape);
  // Selecting leaves out a class that is masked with a score of minus infinity.
  Value wanted =
      smoothing == 0
          ? where(isLabel, z, builder.constant(0))
          : (isLabel * (1 - smoothing) + smoothing / static_cast<double>(shape[1].size)) * z;
  Value normalizer = apply(Op::Log, reduce(Op::Sum, apply(Op::Exp, z), {"c"}));
  return normalizer - reduce(Op::Sum, wanted, {"c"});
}

/// A loss or a metric as one number for each sample.
Value perSample(Value value) {
  Value mean = reduce(Op::Mean, value, Reduction{axesOf(value->shape)}.without(batchAxis));
  return broadcastTo(mean, {*value.builder->fedBatch});
}

} // namespace

void chooseMode(Graph &graph, StepKind kind) {
  bool training = kind != StepKind::Evaluate;
  if (!training)
    graph.updates.clear();
  rebuild(graph, [&](Builder &builder, Node node, NodeId) {
    if (node.op == Op::IfTraining)
      return broadcastTo(builder[node.inputs[training ? 0 : 1]], node.shape);
    if (node.op == Op::StartFrom)
      return builder[node.inputs[0]];
    if (node.op == Op::Target && !isInRecord(node))
      return builder.add(Op::OneHot, {}, {}, node.shape);
    if (node.op == Op::Input && !training)
      node.attributes["shift"] = node.attributes["flip"] = 0.0;
    return builder.add(std::move(node));
  });
}

void addLoss(Graph &graph, StepKind kind) {
  Builder builder(graph);
  if (!builder.fedBatch || kind == StepKind::Operator)
    return builder.finish();
  bool evaluates = kind == StepKind::Evaluate, hasLoss = statesLoss(graph);
  if (hasLoss && graph.recipe.labelSmoothing != 0)
    fail("'label_smoothing' does not reach a loss of the model's own");
  std::vector<Graph::Output> logs;
  for (const Graph::Output &output : graph.outputs) {
    builder.workFor(output.value, Direction::Forward);
    Value value = builder[output.value];
    if (value->callee == "softmax" && evaluates)
      logs.push_back({"logits", value.input(0).id, Role::Log});
    else if (value->callee == "softmax" && !hasLoss)
      logs.push_back(
          {lossName,
           builder.named(crossEntropy(value.input(0), graph.recipe.labelSmoothing), lossName).id,
           Role::Log});
    else if (output.name == lossName || (evaluates && output.name.starts_with(metricPrefix)))
      logs.push_back({output.name, perSample(value).id, Role::Log});
    else if (evaluates)
      logs.push_back({output.name, value.id, isPrediction(output.name) ? Role::Log : output.role});
  }
  graph.outputs = std::move(logs);
  builder.finish();
}

} // namespace fusec::step
