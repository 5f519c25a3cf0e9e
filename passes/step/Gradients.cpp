// Reverse-mode differentiation. A gradient may lack axes of its value: it is then the same all
// along them. The gradients of the padding samples of a last, smaller batch are always zero.
#include "ir/graph/Ops.h"
#include "passes/step/Formulas.h"
#include "passes/step/LossScale.h"
#include "passes/step/Passes.h"
#include "passes/step/Singular.h"
#include "passes/step/Slopes.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <set>

namespace fusec::step {
namespace {

/// `g` times the derivative of the elementwise `y` by its input `i`.
Value elementwiseGradient(Value y, size_t i, Value g, bool selects) {
  return timesSlope(y->op, i, g, y.input(0), y.input(y->inputs.size() - 1), y, selects);
}

/// Sums `g`, a gradient for `from`, over the axes that `to` lacks.
Value sumTo(Value g, const Shape &from, const Shape &to) {
  Reduction extra = Reduction{axesOf(from)}.without(axesOf(to));
  std::string present = axesOf(g->shape);
  Value total = reduce(Op::Sum, g, extra.only(present));
  return total * g.builder->count(from, extra.without(present));
}

Value reductionGradient(Value y, Value g) {
  Builder &builder = *y.builder;
  Value x = y.input(0);
  Reduction reduction = Reduction::of(builder.graph, y.id);
  if (reduction.groups > 0)
    g = reduce(Op::Sum, broadcastTo(g, y.shape()), reduction.only("c"));
  if (y->op != Op::Sum)
    g = g * (1 / builder.count(x.shape(), reduction));
  if (reduction.has("n"))
    g = builder.onlyRealSamples(g);
  if (y->op != Op::Var)
    return g;
  Value deviation = x - reduce(Op::Mean, x, reduction);
  return deviation * (g * 2);
}

/// What `g`, the gradient of `y`, adds to the gradient of y's input `i`.
Value gradient(Value y, size_t i, Value g, bool selects) {
  if (y->op == Op::Sum || y->op == Op::Mean || y->op == Op::Var)
    return reductionGradient(y, g);
  if (y->op != Op::Broadcast)
    g = elementwiseGradient(y, i, g, selects);
  return sumTo(g, y.shape(), y.input(i).shape());
}

bool passesGradient(const Node &node, size_t input) {
  return node.op != Op::Count && node.op != Op::Shift && hasSlope(node.op, input);
}

/// Coefficients, from that of x^0 up; empty for "not a polynomial".
using Polynomial = std::vector<double>;

Polynomial combine(Op op, const Polynomial &a, const Polynomial &b) {
  constexpr size_t mostTerms = 8;
  if (a.empty() || b.empty() || a.size() + b.size() > mostTerms)
    return {};
  if (op == Op::Add || op == Op::Sub) {
    Polynomial sum = a;
    sum.resize(std::max(a.size(), b.size()));
    for (size_t i = 0; i < b.size(); ++i)
      sum[i] += op == Op::Add ? b[i] : -b[i];
    return sum;
  }
  // Multiplying out (x - 1000) * (x - 1000) would lose digits.
  auto isMonomial = [](const Polynomial &p) { return std::ranges::count(p, 0.0) + 1 >= ssize(p); };
  if (op != Op::Mul || !(isMonomial(a) || isMonomial(b)))
    return {};
  Polynomial product(a.size() + b.size() - 1);
  for (size_t i = 0; i < a.size(); ++i)
    for (size_t j = 0; j < b.size(); ++j)
      product[i + j] += a[i] * b[j];
  return product;
}

Value derivative(const Polynomial &polynomial, Value x) {
  Value sum = x.builder->constant(0), power = x.builder->constant(1);
  for (size_t k = 1; k < polynomial.size(); ++k, power = power * x)
    if (polynomial[k] != 0)
      sum = sum + power * (static_cast<double>(k) * polynomial[k]);
  return sum;
}

class Differentiator {
public:
  Differentiator(Builder &builder, bool ofArguments)
      : builder(builder), gradients(builder.graph.nodes.size()), active(gradients.size()),
        singular(findSingularNodes(builder.graph)), unbounded(gradients.size()) {
    for (NodeId id = 0; id < std::ssize(active); ++id) {
      const Node &node = builder.graph[id];
      active[id] = node.role == Role::Parameter || (ofArguments && node.role == Role::Argument);
      for (size_t i = 0; i < node.inputs.size(); ++i)
        active[id] = active[id] || flowsTo(id, i);
      if (active[id])
        noteActive(id);
    }
  }

  void seed(NodeId result, Value g) { accumulate(builder[result], g); }

  void run() {
    for (auto id = static_cast<NodeId>(active.size()) - 1; id >= 0; --id)
      if (active[id] && gradients[id])
        propagate(builder[id]);
    for (NodeId id = 0; id < std::ssize(active); ++id) {
      if (!active[id] || builder[id]->op != Op::Stored)
        continue;
      builder.workFor(id, Direction::Backward);
      Value g = gradients[id] ? gradients[id] : builder.constant(0);
      std::string name = builder[id]->name + ".grad";
      g = builder.named(broadcastTo(g, builder[id].shape()), name);
      builder.graph.outputs.push_back({name, g.id});
    }
  }

private:
  /// The active nodes of an operator, which is an activation if they are all elementwise and read
  /// only numbers and one tensor from outside.
  struct Body {
    std::set<NodeId> nodes, tensors;
    bool elementwise = true, singular = false;
  };

  [[nodiscard]] bool flowsTo(NodeId id, size_t input) const {
    return active[builder.graph[id].inputs[input]] && passesGradient(builder.graph[id], input);
  }

  void noteActive(NodeId id) {
    const Node &node = builder.graph[id];
    Body &body = bodies[node.origin.op];
    body.nodes.insert(id);
    body.elementwise &= opInfo(node.op).elementwise;
    body.singular |= singular[id];
    for (NodeId input : node.inputs) {
      const Node &read = builder.graph[input];
      bool isOwn = read.origin == node.origin && opInfo(read.op).elementwise;
      if (active[input] ? !body.nodes.contains(input) : !isOwn && !read.shape.empty())
        body.tensors.insert(input);
    }
  }

  /// dy/dx in forward mode, so that it depends on x alone and can be computed beside y.
  Value slope(const Body &body, Value x, Value y) {
    std::map<NodeId, Value> slopes = {{x.id, builder.constant(1)}};
    std::map<NodeId, Polynomial> polynomials = {{x.id, {0, 1}}};
    auto polynomial = [&](Value v) {
      return v.constant() ? Polynomial{*v.constant()} : polynomials[v.id];
    };
    for (NodeId id : body.nodes) {
      Value node = builder[id], sum = builder.constant(0);
      if (node->inputs.size() == 2)
        polynomials[id] = combine(node->op, polynomial(node.input(0)), polynomial(node.input(1)));
      if (!polynomials[id].empty())
        sum = derivative(polynomials[id], x);
      else
        for (size_t i = 0; i < node->inputs.size(); ++i)
          if (flowsTo(id, i))
            sum = sum + elementwiseGradient(node, i, slopes[node->inputs[i]], /*selects=*/false);
      slopes[id] = sum;
    }
    return builder.named(slopes[y.id], y->name + ".slope");
  }

  void propagate(Value y) {
    if (y->op == Op::Stored)
      return;
    Value g = builder.named(gradients[y.id], y->name + ".grad");
    // Values may share a gradient. It is named after the first that belongs to another operator.
    if (g->origin.op != y->origin.op && g->origin.direction == Direction::Backward &&
        g->op != Op::Stored && passedOn.insert(g.id).second)
      builder.graph[g.id].name = y->name + ".grad";
    builder.workFor(y.id, Direction::Backward);
    // A weight's gradient is lost anyway if that of its product is not finite.
    bool meetsWeight = y->formula && isProduct(*y->formula);
    mayBeInfinite = (unbounded[y.id] && !meetsWeight) || singular[y.id];
    if (const Body &body = bodies[y->origin.op];
        body.elementwise && !body.singular && body.tensors.size() == 1) {
      Value x = builder[*body.tensors.begin()], factor = slope(body, x, y);
      accumulate(x, mayBeInfinite ? where(factor, g * factor, builder.constant(0)) : g * factor);
      return;
    }
    for (size_t i = y->inputs.size(); i-- > 0;) {
      if (!flowsTo(y.id, i))
        continue;
      if (y->op != Op::Formula)
        accumulate(y.input(i), gradient(y, i, g, unbounded[y.id]));
      else if (llvm::find(y->inputs, y->inputs[i]) == &y->inputs[i])
        for (auto [x, term] : formulaGradients(y, y.input(i), g))
          accumulate(x, term);
    }
  }

  void accumulate(Value x, Value g) {
    gradients[x.id] = gradients[x.id] ? gradients[x.id] + g : g;
    unbounded[x.id] = unbounded[x.id] || mayBeInfinite;
  }

  Builder &builder;
  std::vector<Value> gradients;
  std::vector<bool> active; ///< Whether a node depends on something that needs a gradient.
  /// Whether a node's slope may be infinite, and whether its gradient may. A slope of 0 then has to
  /// select. Elsewhere it multiplies, which leaves more to the algebra.
  std::vector<bool> singular, unbounded;
  bool mayBeInfinite = false; ///< What the node that is being propagated passes on.
  std::map<int, Body> bodies; ///< By operator.
  std::set<NodeId> passedOn;
};

void removeDetachments(Graph &graph) {
  if (std::ranges::count(graph.nodes, Op::Detach, &Node::op) > 0)
    rebuild(graph, [](Builder &builder, Node node, NodeId) {
      return node.op == Op::Detach ? builder[node.inputs[0]] : builder.add(std::move(node));
    });
}

} // namespace

void addGradients(Graph &graph, StepKind kind) {
  if (kind == StepKind::Evaluate)
    return removeDetachments(graph);
  if (graph.outputs.size() != 1 && kind != StepKind::Operator)
    fail("gradients need a graph with one output, not {}", graph.outputs.size());
  Builder builder(graph);
  Differentiator differentiator(builder, kind == StepKind::Operator);
  for (const Graph::Output &output : graph.outputs) {
    if (const auto &formula = graph[output.value].formula;
        formula && formula->body->name == "word_of")
      continue;
    Shape shape = graph[output.value].shape;
    builder.workFor(output.value, Direction::Backward);
    Value seed;
    if (kind == StepKind::Operator) {
      Node argument{.op = Op::Stored, .shape = shape, .name = output.name + ".grad"};
      argument.role = Role::Argument;
      argument.origin = builder.origin;
      seed = builder.add(std::move(argument));
    } else {
      Value scale = scalesLoss(graph, kind) ? lossScale(builder) : builder.constant(1);
      seed = builder.onlyRealSamples(scale / builder.count(shape, {axesOf(shape)}));
    }
    differentiator.seed(output.value, seed);
  }
  differentiator.run();
  builder.finish();
  removeDetachments(graph);
}

} // namespace fusec::step
