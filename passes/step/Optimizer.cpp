// The optimizers, as ordinary elementwise operators in each parameter's own shape.
#include "ir/support/Feed.h"
#include "passes/step/Builder.h"
#include "passes/step/Passes.h"

#include <algorithm>

namespace fusec::step {
namespace {

Value stepSetting(Builder &builder, Setting which) {
  return builder.add(Op::Setting, {}, {{"which", static_cast<double>(which)}});
}

Value update(Value target, Value next) {
  target.builder->graph.updates.push_back({target.id, next.id});
  return target.builder->named(next, target->name + ".next");
}

/// A state that starts at zero and becomes `state * decay + term`, which is returned.
Value accumulate(Value parameter, const std::string &suffix, double decay, Value term) {
  Builder &builder = *parameter.builder;
  Node node = builder.graph[parameter.id];
  node.name += suffix;
  node.role = Role::Optimizer;
  node.storage.fill = node.storage.bound = 0;
  Value state = builder.add(std::move(node));
  return update(state, state * decay + term);
}

Value sgd(Value parameter, Value g, Value lr, const Recipe &recipe) {
  if (recipe.momentum != 0) {
    Value velocity = accumulate(parameter, ".momentum", recipe.momentum, g);
    g = recipe.nesterov ? g + velocity * recipe.momentum : velocity;
  }
  return g * lr;
}

Value adam(Value parameter, Value g, Value lr, const Recipe &recipe) {
  Builder &builder = *parameter.builder;
  Value first = accumulate(parameter, ".exp_avg", recipe.beta1, g * (1 - recipe.beta1));
  Value second = accumulate(parameter, ".exp_avg_sq", recipe.beta2, g * g * (1 - recipe.beta2));
  Value spread = apply(Op::Sqrt, second * stepSetting(builder, secondCorrection)) + recipe.eps;
  return first * (lr * stepSetting(builder, firstCorrection)) / spread;
}

void optimize(Value parameter, Value g, const Recipe &recipe) {
  Value lr = stepSetting(*parameter.builder, learningRate), decayed = parameter;
  if (recipe.weightDecay != 0 && recipe.optimizer == Recipe::Optimizer::AdamW)
    decayed = parameter * (1 - lr * recipe.weightDecay);
  else if (recipe.weightDecay != 0)
    g = g + parameter * recipe.weightDecay;
  auto *method = recipe.optimizer == Recipe::Optimizer::Sgd ? sgd : adam;
  update(parameter, decayed - method(parameter, g, lr, recipe));
}

} // namespace

void addOptimizer(Graph &graph, StepKind kind) {
  if (kind != StepKind::Train)
    return;
  Builder builder(graph);
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    if (graph[id].role != Role::Parameter)
      continue;
    auto output = std::ranges::find(graph.outputs, graph[id].name + ".grad", &Graph::Output::name);
    if (output == graph.outputs.end())
      fail("'{}' has no gradient yet: run the pass 'gradients' first", graph[id].name);
    builder.workFor(id, Direction::Update);
    optimize(builder[id], builder[output->value], graph.recipe);
    graph.outputs.erase(output);
  }
  builder.finish();
}

} // namespace fusec::step
