// The passes that take means and variances apart, before and after the gradients are derived.
#include "ir/graph/Ops.h"
#include "passes/step/Builder.h"
#include "passes/step/Passes.h"

namespace fusec::step {
namespace {

bool isStatistic(Op op) { return op == Op::Sum || op == Op::Mean || op == Op::Var; }

Value expand(Op op, Value x, const Reduction &reduction) {
  Builder &builder = *x.builder;
  if (op == Op::Var) {
    // Two passes: E[x^2] - mean^2 cancels badly.
    Value deviation = x - expand(Op::Mean, x, reduction);
    return expand(Op::Mean, deviation * deviation, reduction);
  }
  if (reduction.groups > 0 && reduction.over != "c")
    return reduce(op, expand(op, x, reduction.without("c")), reduction.only("c"));
  if (!builder.fedBatch || !reduction.has("n"))
    return reduce(op, x, reduction);
  // The gradients of padding samples are zero already.
  if (op == Op::Sum && builder.origin.direction == Direction::Backward)
    return reduce(op, x, reduction);
  Value total = reduce(Op::Sum, builder.onlyRealSamples(x), reduction);
  return op == Op::Mean ? total / builder.count(x.shape(), reduction) : total;
}

/// Whether the graph also takes the variance of each sample alone.
bool hasSampleVariance(const Graph &graph, NodeId variance) {
  Reduction sample = Reduction::of(graph, variance).without("n");
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id)
    if (graph[id].op == Op::Var && graph[id].inputs == graph[variance].inputs &&
        Reduction::of(graph, id) == sample)
      return true;
  return false;
}

void splitBySample(Graph &graph, llvm::function_ref<bool(NodeId)> isChosen) {
  rebuild(graph, [&](Builder &builder, Node node, NodeId old) {
    if (!isStatistic(node.op) || !isChosen(old))
      return builder.add(std::move(node));
    Value x = builder[node.inputs[0]];
    Reduction all = Reduction::of(graph, old), sample = all.without("n"), batch = all.only("n");
    if (sample.over.empty() || batch.over.empty())
      return reduce(node.op, x, all);
    auto ofEachSample = [&](Op op) {
      return builder.named(reduce(op, x, sample),
                           formatted("{}.sample_{}", builder.scope(), opInfo(op).name));
    };
    if (node.op != Op::Var)
      return reduce(node.op, ofEachSample(node.op), batch);
    // The law of total variance.
    Value means = ofEachSample(Op::Mean), variances = ofEachSample(Op::Var);
    Value within = reduce(Op::Mean, variances, batch);
    return within + reduce(Op::Var, means, batch);
  });
}

} // namespace

void splitBatchStatistics(Graph &graph, StepKind) {
  // The gradient of a split variance reads each sample's mean. That pays if another does too.
  splitBySample(graph,
                [&](NodeId id) { return graph[id].op != Op::Var || hasSampleVariance(graph, id); });
}

void splitBatchVariances(Graph &graph, StepKind) {
  // With the means that their gradients have brought.
  splitBySample(graph, [&](NodeId id) { return graph[id].op != Op::Sum; });
}

void expandStatistics(Graph &graph, StepKind) {
  rebuild(graph, [&](Builder &builder, Node node, NodeId old) {
    if (node.op == Op::Count)
      return builder.count(builder[node.inputs[0]].shape(), Reduction::of(graph, old));
    if (isStatistic(node.op))
      return expand(node.op, builder[node.inputs[0]], Reduction::of(graph, old));
    return builder.add(std::move(node));
  });
}

} // namespace fusec::step
