// Identities that leave less work on large tensors. A tensor is "small" beside another when it has
// fewer axes, so no decision here depends on sizes. Sums of the forward pass are never reordered
// and products are never multiplied out: (x - mean) * scale has to stay as it is written.
#include "passes/step/Builder.h"
#include "passes/step/Passes.h"

#include <llvm/ADT/DenseSet.h>

#include <algorithm>

namespace fusec::step {
namespace {

Value simplifyPower(Value x, double exponent) {
  if (exponent == 0.5 || exponent == -0.5)
    return apply(exponent > 0 ? Op::Sqrt : Op::Rsqrt, x);
  if (exponent == -1 || exponent == 1)
    return exponent > 0 ? x : 1 / x;
  if (exponent == 2 || exponent == 3)
    return exponent == 2 ? x * x : x * x * x;
  return apply(Op::Pow, x, exponent);
}

/// The x of (x - mean(x))^2, if that is what `square` is. Var's gradient needs one sum less.
Value findSquaredDeviation(Value square, const Reduction &reduction) {
  if (square->op != Op::Mul || square.input(0) != square.input(1) || square.input(0)->op != Op::Sub)
    return {};
  Value x = square.input(0).input(0), mean = square.input(0).input(1);
  bool isMean = mean->op == Op::Mean && mean.input(0) == x &&
                Reduction::of(x.builder->graph, mean.id) == reduction;
  return isMean ? x : Value();
}

size_t jointRank(Value a, Value b) { return broadcast(a->shape, b->shape).size(); }

/// Keeps every product in the form core * scale, with all small factors in the scale.
class Factorizer {
public:
  explicit Factorizer(const Graph &old) : old(old), uses(old.nodes.size()), needed(uses.size()) {
    for (NodeId id = 0; id < std::ssize(uses); ++id)
      for (NodeId input : old[id].inputs) {
        ++uses[input];
        needed[input] = needed[input] || !takesProductsApart(id);
      }
  }

  Value visit(Builder &builder, Node node, NodeId id) {
    Value value = takesProductsApart(id) ? factor(builder, node, id) : builder.add(std::move(node));
    if (needed[id])
      whole.insert(value.id);
    moved.push_back(value);
    return value;
  }

private:
  struct Scaled {
    Value core, scale; ///< The scale is null if there is none.
  };

  [[nodiscard]] bool takesProductsApart(NodeId id) const {
    Op op = old[id].op;
    if (op == Op::Sum || op == Op::Mean)
      return Reduction::of(old, id).groups == 0;
    if (op == Op::Add)
      return old[id].origin.direction == Direction::Backward;
    return op == Op::Mul || op == Op::Div || op == Op::Neg;
  }

  Value factor(Builder &builder, const Node &node, NodeId id) {
    Value a = builder[node.inputs.front()], b = builder[node.inputs.back()];
    switch (node.op) {
    case Op::Neg:
      return multiply(a, builder.constant(-1));
    case Op::Mul:
      return multiply(a, b);
    case Op::Div: // The gradient has the same reciprocal.
      return multiply(a, b->op == Op::Sqrt ? apply(Op::Rsqrt, b.input(0)) : 1 / b);
    case Op::Add:
      return addTerms(id);
    default:
      return sum(node.op, a, Reduction::of(old, id));
    }
  }

  [[nodiscard]] Scaled split(Value value) const {
    if (value->op == Op::Mul && !whole.contains(value.id))
      for (int i : {0, 1})
        if (value.input(i).rank() == value.rank() && value.input(1 - i).rank() < value.rank())
          return {value.input(i), value.input(1 - i)};
    return {value, {}};
  }

  Value multiply(Value a, Value b) {
    if (a.rank() < b.rank())
      std::swap(a, b);
    size_t rank = jointRank(a, b);
    if (a.rank() < rank)
      return a * b;
    auto [core, scale] = split(a);
    if (b.rank() < rank) {
      if (scale && jointRank(scale, b) < rank)
        return multiply(core, multiply(scale, b));
      if (scale && split(core).scale) // Scales that do not merge must not pile up without end.
        whole.insert(core.id);
      return a * b;
    }
    if (scale)
      return multiply(multiply(core, b), scale);
    Scaled other = split(b);
    return other.scale ? multiply(multiply(a, other.core), other.scale) : a * b;
  }

  /// Each factor multiplies the sum over the axes that it lacks.
  Value sum(Op op, Value x, const Reduction &reduction) {
    if (reduction.over.empty())
      return x;
    if (auto [core, scale] = split(x); scale) {
      std::string axes = axesOf(scale->shape);
      if (Reduction first = reduction.without(axes); !first.over.empty())
        return sum(op, multiply(sum(op, core, first), scale), reduction.only(axes));
      if (auto [inner, factor] = split(core);
          factor && reduction.only(axesOf(factor->shape)).over.empty())
        return multiply(sum(op, multiply(inner, scale), reduction), factor);
    }
    // A sample's own part of a sum over the batch is a value that others may need too.
    Reduction plane = reduction.only(reduction.has("h") ? "dhw" : "w");
    if (reduction.has("n") && !plane.over.empty())
      return reduce(op, reduce(op, x, plane), reduction.without(plane.over));
    return reduce(op, x, reduction);
  }

  void collectTerms(NodeId id, std::vector<Value> &terms, int depth = 0) const {
    constexpr int deepest = 16; // Bounds the work on a very long chain.
    for (NodeId input : old[id].inputs) {
      if (old[input].op == Op::Add && uses[input] == 1 && old[input].origin == old[id].origin &&
          depth < deepest)
        collectTerms(input, terms, depth + 1);
      else
        terms.push_back(moved[input]);
    }
  }

  /// a * s + a * t as a * (s + t), or null.
  Value mergeTerms(Value a, Value b) {
    Scaled left = split(a), right = split(b);
    if (left.core != right.core)
      return {};
    Value one = a.builder->constant(1);
    Value scale = (left.scale ? left.scale : one) + (right.scale ? right.scale : one);
    return scale.rank() < left.core.rank() ? multiply(left.core, scale) : Value();
  }

  /// The parts of one gradient: like terms are merged, and the small ones are added first.
  Value addTerms(NodeId id) {
    std::vector<Value> terms, merged;
    collectTerms(id, terms);
    for (Value term : terms) {
      Value joined;
      for (auto other = merged.begin(); other != merged.end() && !joined; ++other)
        if ((joined = mergeTerms(*other, term)))
          *other = joined;
      if (!joined)
        merged.push_back(term);
    }
    std::ranges::stable_sort(merged, {}, &Value::rank);
    Value total = merged.front();
    for (size_t i = 1; i < merged.size(); ++i)
      total = merged[i] + total;
    return total;
  }

  const Graph &old;
  std::vector<int> uses;
  /// Old nodes, and the new ones for them, that have to be computed as they are in any case.
  /// Taking them apart for another user would do the work twice.
  std::vector<bool> needed;
  llvm::DenseSet<NodeId> whole;
  std::vector<Value> moved;
};

} // namespace

void simplify(Graph &graph, StepKind) {
  rebuild(graph, [&](Builder &builder, Node node, NodeId old) {
    if (node.op == Op::Pow)
      if (std::optional<double> exponent = builder[node.inputs[1]].constant())
        return simplifyPower(builder[node.inputs[0]], *exponent);
    if (node.op != Op::Sum && node.op != Op::Mean && node.op != Op::Var)
      return builder.add(std::move(node));
    Value input = builder[node.inputs[0]];
    Reduction reduction = Reduction::of(graph, old);
    Value x = node.op == Op::Var ? Value() : findSquaredDeviation(input, reduction);
    if (!x)
      return reduce(node.op, input, reduction);
    Value variance = reduce(Op::Var, x, reduction);
    return node.op == Op::Sum ? variance * builder.count(x.shape(), reduction) : variance;
  });
}

void factorProducts(Graph &graph, StepKind) {
  Factorizer factorizer(graph);
  rebuild(graph, [&](Builder &builder, Node node, NodeId old) {
    return factorizer.visit(builder, std::move(node), old);
  });
}

} // namespace fusec::step
