// The passes that complete the forward computation: its mode and its loss.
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
  rebuild(graph, [&](Builder &builder, Node node, NodeId) {
    if (node.op == Op::IfTraining)
      return broadcastTo(builder[node.inputs[training ? 0 : 1]], node.shape);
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

} // namespace fusec::step
