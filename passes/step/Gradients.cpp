// Reverse-mode differentiation. A gradient may lack axes of its value: it is then the same all
// along them. The gradients of the padding samples of a last, smaller batch are always zero.
#include "ir/graph/Ops.h"
#include "passes/step/Builder.h"
#include "passes/step/Passes.h"

#include <numbers>
#include <set>

namespace fusec::step {
namespace {

/// How much of the gradient of max(a, b) goes to a. A tie is shared, as in PyTorch.
Value shareOfMaximum(Value a, Value b, bool isMinimum) {
  Builder &builder = *a.builder;
  Value wins = isMinimum ? apply(Op::Less, a, b) : apply(Op::Less, b, a);
  Value loses = isMinimum ? apply(Op::Less, b, a) : apply(Op::Less, a, b);
  Value otherwise = where(loses, builder.constant(0), builder.constant(0.5));
  return where(wins, builder.constant(1), otherwise);
}

Value zeroWhereZero(Value test, Value value) {
  return where(apply(Op::LessEqual, apply(Op::Abs, test), 0), test.builder->constant(0), value);
}

/// `g` times the derivative of the elementwise `y` by its input `i`.
Value elementwiseGradient(Value y, size_t i, Value g) {
  Value a = y.input(0), b = y.input(y->inputs.size() - 1), zero = y.builder->constant(0);
  switch (y->op) {
  case Op::Add:
    return g;
  case Op::Sub:
    return i == 0 ? g : -g;
  case Op::Neg:
    return -g;
  case Op::Mul:
    return g * (i == 0 ? b : a);
  case Op::Div:
    g = g * (1 / b);
    // With a small divisor, g * a is summed: a product that other gradients need too.
    return i == 0 ? g : -(b.rank() < a.rank() ? g * a * (1 / b) : g * y);
  case Op::Pow:
    return g * (i == 0 ? zeroWhereZero(b, apply(Op::Pow, a, b + -1) * b)
                       : zeroWhereZero(a, apply(Op::Log, a) * y));
  case Op::Max:
  case Op::Min:
    a = shareOfMaximum(a, b, y->op == Op::Min);
    return g * (i == 0 ? a : 1 - a);
  case Op::Where:
    return i == 1 ? where(a, g, zero) : where(a, zero, g);
  case Op::Exp:
    return g * y;
  case Op::Log:
    return g * (1 / a);
  case Op::Sqrt:
    return g * (1 / y * 0.5);
  case Op::Rsqrt:
    return g * (y * y * y * -0.5);
  case Op::Abs:
    b = apply(Op::Less, a, zero);
    return g * (apply(Op::Less, zero, a) - b);
  case Op::Erf:
    return g * (apply(Op::Exp, -(a * a)) * (2 * std::numbers::inv_sqrtpi));
  case Op::Tanh:
    return g * (1 - y * y);
  case Op::Sigmoid:
    return g * (y - y * y);
  case Op::Softplus:
    return g * apply(Op::Sigmoid, a);
  case Op::Sin:
    return g * apply(Op::Cos, a);
  case Op::Cos:
    return -(g * apply(Op::Sin, a));
  default:
    failAt(y->location, "{} has no gradient: run the passes before 'gradients' first",
           opInfo(y->op).name);
  }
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
  if (reduction.has('n'))
    g = builder.onlyRealSamples(g);
  if (y->op != Op::Var)
    return g;
  Value deviation = x - reduce(Op::Mean, x, reduction);
  return deviation * (g * 2);
}

/// What `g`, the gradient of `y`, adds to the gradient of y's input `i`.
Value gradient(Value y, size_t i, Value g) {
  Value x = y.input(i);
  auto layer = [&](Op op, Value other = {}) {
    std::vector<Value> inputs = {broadcastTo(g, y.shape())};
    if (other)
      inputs.push_back(other);
    return y.builder->add(op, inputs, y->attributes, x.shape());
  };
  switch (y->op) {
  case Op::Sum:
  case Op::Mean:
  case Op::Var:
    return reductionGradient(y, g);
  case Op::Conv2d:
    if (i < 2)
      return layer(i == 0 ? Op::ConvInputGradient : Op::ConvWeightGradient, y.input(1 - i));
    return sumTo(g, y.shape(), x.shape());
  case Op::Dense:
    if (i < 2)
      return layer(i == 0 ? Op::DenseInputGradient : Op::DenseWeightGradient, y.input(1 - i));
    return sumTo(g, y.shape(), x.shape());
  case Op::MaxPool2d:
    return layer(Op::MaxPoolGradient, [&] {
      // The forward pass saves it: finding the maximum again could round differently.
      y.builder->origin.direction = Direction::Forward;
      Value position = y.builder->add(Op::MaxPosition, {x}, y->attributes, y.shape());
      y.builder->origin.direction = Direction::Backward;
      return y.builder->named(position, y->name + ".position");
    }());
  case Op::AvgPool2d:
    return layer(Op::AvgPoolGradient);
  case Op::Flatten:
    return layer(Op::Unflatten);
  case Op::Broadcast:
    return sumTo(g, y.shape(), x.shape());
  default:
    g = elementwiseGradient(y, i, g);
    return sumTo(g, y.shape(), x.shape());
  }
}

bool passesGradient(const Node &node, size_t input) {
  return node.op != Op::Less && node.op != Op::LessEqual && node.op != Op::Count &&
         node.op != Op::Shift && node.op != Op::Floor && node.op != Op::Round &&
         node.op != Op::Detach && !(node.op == Op::Where && input == 0);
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
      : builder(builder), gradients(builder.graph.nodes.size()), active(gradients.size()) {
    for (NodeId id = 0; id < std::ssize(active); ++id) {
      const Node &node = builder.graph[id];
      active[id] = node.role == Role::Parameter || (ofArguments && node.role == Role::Argument);
      for (size_t i = 0; i < node.inputs.size(); ++i)
        active[id] = active[id] || flowsTo(id, i);
      if (active[id])
        noteActive(id);
    }
  }

  void run(NodeId result, Value seed) {
    gradients[result] = seed;
    for (NodeId id = result; id >= 0; --id)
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
    bool elementwise = true;
  };

  [[nodiscard]] bool flowsTo(NodeId id, size_t input) const {
    return active[builder.graph[id].inputs[input]] && passesGradient(builder.graph[id], input);
  }

  void noteActive(NodeId id) {
    const Node &node = builder.graph[id];
    Body &body = bodies[node.origin.op];
    body.nodes.insert(id);
    body.elementwise &= opInfo(node.op).elementwise;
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
            sum = sum + elementwiseGradient(node, i, slopes[node->inputs[i]]);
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
    if (const Body &body = bodies[y->origin.op]; body.elementwise && body.tensors.size() == 1) {
      Value x = builder[*body.tensors.begin()];
      accumulate(x, g * slope(body, x, y));
      return;
    }
    for (size_t i = y->inputs.size(); i-- > 0;)
      if (flowsTo(y.id, i))
        accumulate(y.input(i), gradient(y, i, g));
  }

  void accumulate(Value x, Value g) { gradients[x.id] = gradients[x.id] ? gradients[x.id] + g : g; }

  Builder &builder;
  std::vector<Value> gradients;
  std::vector<bool> active;   ///< Whether a node depends on something that needs a gradient.
  std::map<int, Body> bodies; ///< By operator.
  std::set<NodeId> passedOn;
};

} // namespace

void addGradients(Graph &graph, StepKind kind) {
  if (kind == StepKind::Evaluate)
    return;
  if (graph.outputs.size() != 1)
    fail("gradients need a graph with one output, not {}", graph.outputs.size());
  Builder builder(graph);
  Differentiator differentiator(builder, kind == StepKind::Operator);
  Graph::Output output = graph.outputs.front();
  Shape shape = graph[output.value].shape;
  builder.workFor(output.value, Direction::Backward);
  Value seed;
  if (kind == StepKind::Operator) {
    Node argument{.op = Op::Stored, .shape = shape, .name = output.name + ".grad"};
    argument.role = Role::Argument;
    argument.origin = builder.origin;
    seed = builder.add(std::move(argument));
  } else {
    seed = builder.onlyRealSamples(1 / builder.count(shape, {axesOf(shape)}));
  }
  differentiator.run(output.value, seed);
  builder.finish();
}

} // namespace fusec::step
