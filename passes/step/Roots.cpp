// The root of a sum of squares, a norm or a standard deviation, has no slope where it is 0. As in
// PyTorch's norm() and std(), its gradient there is 0 and not 0 times infinity.
#include "ir/graph/Formula.h"
#include "passes/step/Builder.h"
#include "passes/step/Passes.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::step {
namespace {

bool isSquare(const Expr &e) {
  if (e->prim == Prim::Select) // A guard.
    return isSquare(e->args[1]) && sameExpr(e->args[2], real(0));
  return e->prim == Prim::Mul ? sameExpr(e->args[0], e->args[1])
                              : e->prim == Prim::Add && llvm::all_of(e->args, isSquare);
}

/// By node: whether it is a sum of squares, perhaps scaled.
std::vector<bool> findSquares(const Graph &graph) {
  std::vector<bool> squares;
  for (const Node &node : graph.nodes) {
    bool a = !node.inputs.empty() && squares[node.inputs.front()];
    bool b = !node.inputs.empty() && squares[node.inputs.back()];
    squares.push_back(node.op == Op::Var || (node.formula && isSquare(node.formula->body)) ||
                      (node.op == Op::Mul && (a || b || node.inputs[0] == node.inputs[1])) ||
                      (node.op == Op::Add && a && b) ||
                      ((node.op == Op::Sum || node.op == Op::Mean || node.op == Op::Div) && a));
  }
  return squares;
}

/// The first of the elements that a variance takes. Less that, a constant is exactly 0 and so is
/// its variance, where a rounded mean would leave a deviation whose root has a slope near 1.
Value firstElement(Value x, const Shape &shape, const Reduction &reduction) {
  std::vector<Expr> at;
  for (const Axis &axis : x->shape) {
    int64_t run = axis.name == "c" && reduction.groups > 0 ? axis.size / reduction.groups : 0;
    at.push_back(run > 0                    ? variable(axis.name) / run * run
                 : reduction.has(axis.name) ? integer(0)
                                            : variable(axis.name));
  }
  return x.builder->add(formulaNode(shape, {loadOf(apply(Op::Detach, x).id, at)}));
}

} // namespace

void guardRoots(Graph &graph, StepKind) {
  std::vector<bool> squares = findSquares(graph), isUnderRoot(squares.size());
  for (auto id = static_cast<NodeId>(squares.size()); id-- > 0;) {
    const Node &node = graph[id];
    if (node.op == Op::Sqrt || (isUnderRoot[id] && node.op != Op::Var))
      for (NodeId input : node.inputs)
        isUnderRoot[input] = isUnderRoot[input] || squares[input];
  }
  rebuild(graph, [&](Builder &builder, Node node, NodeId old) {
    if (node.op == Op::Var && isUnderRoot[old]) {
      Value x = builder[node.inputs[0]];
      Reduction reduction = Reduction::of(graph, old);
      return reduce(Op::Var, x - firstElement(x, node.shape, reduction), reduction);
    }
    if (node.op == Op::Sqrt && squares[graph[old].inputs[0]]) {
      Value sum = builder[node.inputs[0]];
      Value root = apply(Op::Sqrt, where(sum, sum, builder.constant(1)));
      return where(sum, root, builder.constant(0));
    }
    if (node.op != Op::Formula)
      return builder.add(std::move(node));
    Formula formula = *node.formula;
    formula.body = rewrite(formula.body, [&](const Expr &e) {
      if (e->name != "sqrt")
        return e;
      const Expr &sum = e->args[0];
      bool isNorm =
          sum->prim == Prim::Load ? squares[graph[old].inputs[loadedNode(sum)]] : isSquare(sum);
      return isNorm ? select(equal(sum, real(0)), real(0), e) : e;
    });
    node.formula = std::make_shared<const Formula>(std::move(formula));
    return builder.add(std::move(node));
  });
}

} // namespace fusec::step
