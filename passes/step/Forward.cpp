// The passes that complete the forward computation: its mode, its loss and its linear layers.
#include "passes/step/Builder.h"
#include "passes/step/Passes.h"

#include <algorithm>

namespace fusec::step {
namespace {

Value dropout(Value x, double p, int stream) {
  Builder &builder = *x.builder;
  if (p == 0)
    return x;
  Value random = builder.add(Op::Uniform, {}, {{"stream", static_cast<double>(stream)}}, x.shape());
  return x * where(apply(Op::Less, random, p), builder.constant(0), builder.constant(1 / (1 - p)));
}

/// log(sum(exp(z))) - sum(target * z). Any shift of z leaves it unchanged, so the one that keeps
/// exp from overflowing needs no gradient.
Value crossEntropy(Value logits, double smoothing) {
  Builder &builder = *logits.builder;
  Shape shape = logits.shape();
  Value z = logits - builder.add(Op::Shift, {logits}, {}, {shape[0]});
  Value target = builder.add(Op::OneHot, {}, {}, shape) * (1 - smoothing) +
                 smoothing / static_cast<double>(shape[1].size);
  Value normalizer = apply(Op::Log, reduce(Op::Sum, apply(Op::Exp, z), {"c"}));
  return normalizer - reduce(Op::Sum, target * z, {"c"});
}

} // namespace

void chooseMode(Graph &graph, StepKind kind) {
  bool training = kind != StepKind::Evaluate;
  if (!training)
    graph.updates.clear();
  int stream = firstDropoutStream;
  rebuild(graph, [&](Builder &builder, Node node, NodeId) {
    if (node.op == Op::IfTraining)
      return broadcastTo(builder[node.inputs[training ? 0 : 1]], node.shape);
    if (node.op == Op::Dropout)
      return dropout(builder[node.inputs[0]], training ? node.number("p") : 0, stream++);
    if (node.op == Op::Input && !training)
      node.attributes["shift"] = node.attributes["flip"] = 0.0;
    return builder.add(std::move(node));
  });
}

void addLoss(Graph &graph, StepKind kind) {
  Builder builder(graph);
  for (Graph::Output &output : graph.outputs) {
    if (graph[output.value].op != Op::Softmax)
      continue;
    builder.workFor(output.value, Direction::Forward);
    Value logits = builder[output.value].input(0);
    if (kind == StepKind::Evaluate) {
      output = {"logits", logits.id, Role::Log};
      continue;
    }
    Value loss = crossEntropy(logits, graph.recipe.labelSmoothing);
    output = {"loss", builder.named(loss, "loss").id, Role::Log};
  }
  builder.finish();
}

void absorbFlatten(Graph &graph, StepKind) {
  rebuild(graph, [&](Builder &builder, Node node, NodeId) {
    if (node.op == Op::Flatten && builder[node.inputs[0]]->shape == node.shape)
      return builder[node.inputs[0]];
    if (node.op != Op::Linear)
      return builder.add(std::move(node));
    if (node.inputs.size() < 2 || builder[node.inputs[1]]->op != Op::Stored)
      failAt(node.location, "'{}' has no weight yet: run the pass 'expand' first", node.name);
    if (Value x = builder[node.inputs[0]]; x->op == Op::Flatten)
      node.inputs[0] = x.input(0).id;
    // The elements stay in the same order, so saved files are not affected.
    Shape &weight = builder.graph[node.inputs[1]].shape;
    weight = builder[node.inputs[0]].shape();
    weight[0] = {"o", node.shape[1].size};
    node.op = Op::Dense;
    node.attributes.clear();
    return builder.add(std::move(node));
  });
}

} // namespace fusec::step
