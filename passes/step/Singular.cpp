#include "passes/step/Singular.h"

#include "ir/graph/Formula.h"

#include <algorithm>

namespace fusec::step {
namespace {

enum class Sign { Any, NotNegative, Positive };

Sign signOf(const Node &node, const std::vector<Sign> &signs) {
  Sign a = node.inputs.empty() ? Sign::Any : signs[node.inputs.front()];
  Sign b = node.inputs.empty() ? Sign::Any : signs[node.inputs.back()];
  switch (node.op) {
  case Op::Constant:
    return node.number("value") > 0    ? Sign::Positive
           : node.number("value") == 0 ? Sign::NotNegative
                                       : Sign::Any;
  case Op::Exp:
  case Op::Sigmoid:
  case Op::Softplus:
  case Op::Count:
  case Op::BatchSize:
    return Sign::Positive;
  case Op::Abs:
  case Op::Var:
    return Sign::NotNegative;
  case Op::Sqrt:
  case Op::ExactSqrt:
  case Op::Rsqrt:
  case Op::Sum:
  case Op::Mean:
  case Op::Broadcast:
  case Op::Detach:
    return a;
  case Op::Add:
    return std::min(a, b) == Sign::Any ? Sign::Any : std::max(a, b);
  case Op::Mul:
  case Op::ExactMul:
    return std::max(std::min(a, b),
                    node.inputs[0] == node.inputs[1] ? Sign::NotNegative : Sign::Any);
  case Op::Div:
  case Op::ExactDiv:
  case Op::Min:
    return std::min(a, b);
  case Op::Max:
    return std::max(a, b);
  default:
    return Sign::Any;
  }
}

bool isSingular(const Graph &graph, const Node &node, const std::vector<Sign> &signs) {
  bool found = false;
  switch (node.op) {
  case Op::Log:
  case Op::Sqrt:
  case Op::ExactSqrt:
  case Op::Rsqrt:
    return signs[node.inputs[0]] != Sign::Positive;
  case Op::Div:
  case Op::ExactDiv:
    return signs[node.inputs[1]] != Sign::Positive && graph[node.inputs[1]].op != Op::Constant;
  case Op::Pow:
    return signs[node.inputs[0]] != Sign::Positive &&
           (graph[node.inputs[1]].op != Op::Constant || graph[node.inputs[1]].number("value") < 1);
  case Op::Formula:
    visit(node.formula->body, [&](const Expr &e) {
      bool divides = (e->prim == Prim::Div && e->type == Type::Float) || e->name == "exact_div" ||
                     e->name == "remainder";
      found |= e->name == "log" || e->name.ends_with("sqrt") || e->name == "pow" ||
               (divides && e->args[1]->prim != Prim::Float);
    });
    return found;
  default:
    return false;
  }
}

} // namespace

std::vector<bool> findSingularNodes(const Graph &graph) {
  std::vector<Sign> signs;
  std::vector<bool> singular;
  for (const Node &node : graph.nodes) {
    singular.push_back(isSingular(graph, node, signs));
    signs.push_back(signOf(node, signs));
  }
  return singular;
}

} // namespace fusec::step
