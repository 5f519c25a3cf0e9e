// The gradient of an index formula is the same formula, differentiated at each load, with its
// subscripts solved for the tensor that is loaded. So it gathers, and sums in a fixed order.
#include "ir/graph/Elementwise.h"
#include "ir/support/Limits.h"
#include "passes/step/Formulas.h"
#include "passes/step/Slopes.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace fusec::step {
namespace {

/// An Expr with the operations that the table of slopes needs.
struct Element {
  Expr e;
  [[nodiscard]] static size_t rank() { return 0; }
};

Element constantLike(const Element &, double value) { return {real(value)}; }
Element apply(Op op, const Element &a) { return {applyToElements(op, {a.e})}; }
Element apply(Op op, const Element &a, const Element &b) {
  return {applyToElements(op, {a.e, b.e})};
}
Element where(const Element &test, const Element &a, const Element &b) {
  return {applyToElements(Op::Where, {test.e, a.e, b.e})};
}
Element operator+(const Element &a, const Element &b) { return apply(Op::Add, a, b); }
Element operator-(const Element &a, const Element &b) { return apply(Op::Sub, a, b); }
Element operator*(const Element &a, const Element &b) { return apply(Op::Mul, a, b); }
Element operator/(const Element &a, const Element &b) { return apply(Op::Div, a, b); }
Element operator-(const Element &a) { return apply(Op::Neg, a); }

bool reads(const Expr &e, NodeId tensor) {
  return (e->prim == Prim::Load && loadedNode(e) == tensor) ||
         llvm::any_of(e->args, [&](const Expr &arg) { return reads(arg, tensor); });
}

Op operatorOf(const Expr &e) {
  switch (e->prim) {
  case Prim::Add:
    return Op::Add;
  case Prim::Sub:
    return Op::Sub;
  case Prim::Mul:
    return Op::Mul;
  case Prim::Div:
    return Op::Div;
  case Prim::Neg:
    return Op::Neg;
  default: // What is no operator, such as float(), takes only indices.
    return findOp(e->name) ? findOp(e->name)->op : Op::Detach;
  }
}

/// Reverse mode within one element, down to the loads of `tensor`.
void collect(const Expr &e, const Expr &g, const Guards &guards, NodeId tensor,
             std::vector<Contribution> &found) {
  if (!reads(e, tensor) || (e->prim == Prim::Load && loadedNode(e) != tensor))
    return;
  if (e->prim == Prim::Load) {
    auto same = llvm::find_if(found, [&](const Contribution &other) {
      return sameExpr(other.load, e) && std::ranges::equal(other.guards, guards, sameExpr);
    });
    if (same == found.end())
      found.push_back({e, g, guards});
    else
      same->term = same->term + g;
  } else if (e->prim == Prim::Select) {
    for (int arm : {1, 2}) {
      Guards inner = guards;
      addGuards(inner, arm == 1 ? e->args[0] : negation(e->args[0]));
      collect(e->args[arm], g, inner, tensor, found);
    }
  } else if (e->name == "remainder") {
    collect(e->args[0], g, guards, tensor, found);
    collect(e->args[1], -g * call("round", {(e->args[0] - e) / e->args[1]}), guards, tensor, found);
  } else {
    for (size_t i = 0; i < e->args.size(); ++i)
      if (Op op = operatorOf(e); hasSlope(op, i))
        collect(e->args[i],
                timesSlope<Element>(op, i, {g}, {e->args.front()}, {e->args.back()}, {e},
                                    /*selects=*/true)
                    .e,
                guards, tensor, found);
  }
}

/// Whether a node is another tensor with zeros around or between its elements.
bool isPadding(const Node &node) {
  if (node.op != Op::Formula || !node.formula->reduction.empty())
    return false;
  const Expr &body = node.formula->body;
  if (body->prim != Prim::Select || !isOnIndices(body->args[0]) ||
      body->args[1]->prim != Prim::Load || !sameExpr(body->args[2], real(0)))
    return false;
  for (size_t i = 0; i < body->args[1]->args.size(); ++i) {
    const Expr &subscript = body->args[1]->args[i];
    if (i >= node.shape.size() || !isOnIndices(subscript) ||
        llvm::any_of(variablesOf(subscript),
                     [&](auto &name) { return name != node.shape[i].name; }))
      return false;
  }
  return true;
}

/// The padding's own elements need no gradient, so the load becomes one of the tensor inside.
void lookThrough(const Node &padding, Contribution &contribution) {
  Expr body = formulaOf(padding).body;
  Bindings at = bindAxes(padding.shape, contribution.load->args);
  addGuards(contribution.guards, substitute(body->args[0], at));
  contribution.load = substitute(body->args[1], at);
}

/// The forward pass saves it: finding the maximum again could round differently.
Value positionOfMaximum(Value y, Formula formula) {
  Builder &builder = *y.builder;
  if (int64_t terms = elementCount(formula.reduction); terms > limits::wholeFloats)
    failAt(y->location,
           "a maximum that has a gradient takes at most {} elements, not {}; take it axis by axis",
           limits::wholeFloats, terms);
  formula.combiner = Combiner::Argmax;
  builder.origin.direction = Direction::Forward;
  Value position = builder.add(formulaNode(y.shape(), formula));
  builder.origin.direction = Direction::Backward;
  return builder.named(position, y->name + ".position");
}

/// A constant subscript reaches one slice of the tensor, so only that slice is summed.
Value gradientOf(Value tensor, const Shape &outputs, const Formula &formula,
                 Contribution contribution) {
  Shape whole = tensor.shape(), slice = whole;
  std::vector<Expr> subscripts = contribution.load->args, at = ownIndices(whole);
  Guards inSlice;
  for (size_t i = 0; i < whole.size(); ++i)
    if (subscripts[i]->prim == Prim::Int && whole[i].size > 1) {
      inSlice.push_back(equal(at[i], subscripts[i]));
      subscripts[i] = at[i] = integer(0);
      slice[i].size = 1;
    }
  contribution.load = loadOf(tensor.id, std::move(subscripts));
  Value g = addFormula(
      *tensor.builder, slice,
      solveForLoad(slice, outputs, formula.reduction, std::move(contribution), isProduct(formula)));
  return inSlice.empty() ? g
                         : addFormula(*tensor.builder, whole, {guarded(inSlice, loadOf(g.id, at))});
}

} // namespace

std::vector<std::pair<Value, Value>> formulaGradients(Value y, Value x, Value g) {
  Builder &builder = *y.builder;
  Formula formula = formulaOf(builder.graph[y.id]);
  Shape shape = y.shape();
  g = broadcastTo(g, shape);
  std::vector<Contribution> found;
  collect(formula.body, loadOf(g.id, ownIndices(shape)) * real(formula.scale), {}, x.id, found);

  std::vector<std::pair<Value, Value>> gradients;
  for (Contribution &contribution : found) {
    if (formula.combiner == Combiner::Max) {
      Expr position = loadOf(positionOfMaximum(y, formula).id, ownIndices(shape));
      contribution.guards.insert(contribution.guards.begin(),
                                 equal(position, asFloat(flatIndex(formula.reduction))));
    }
    if (isProduct(formula) && x->origin == y->origin && isPadding(builder.graph[x.id]))
      lookThrough(builder.graph[x.id], contribution);
    Value tensor = builder[loadedNode(contribution.load)];
    gradients.emplace_back(tensor, gradientOf(tensor, shape, formula, std::move(contribution)));
  }
  return gradients;
}

} // namespace fusec::step
