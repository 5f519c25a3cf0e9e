// Later passes turn a quotient into a product and reorder factors, and a GPU approximates quotients
// and roots. That moves the last bit, which is harmless until floor(41 / 41) is 0. This pass finds
// the operations whose last bit can show, and replaces them by ones that are rounded as written.
#include "ir/graph/Elementwise.h"
#include "ir/graph/Formula.h"
#include "ir/graph/Ops.h"
#include "ir/graph/Task.h"
#include "ir/language/Library.h"
#include "passes/step/Builder.h"
#include "passes/step/Passes.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace fusec::step {
namespace {

/// What has to be exact in the arithmetic that leads to a value.
enum class Need {
  Nothing,
  Quotients, ///< It is compared, or is a result: x / x is 1.
  Everything ///< It becomes a whole number.
};

bool isPowerOfTwo(double number) {
  int exponent = 0;
  return std::abs(std::frexp(number, &exponent)) == 0.5;
}

class Exactness {
public:
  explicit Exactness(const Graph &graph)
      : graph(graph), needs(graph.nodes.size()), bodies(needs.size()) {
    for (NodeId id = 0; id < std::ssize(needs); ++id) {
      bodies[id] = elementOf(graph[id]);
      // A maximum is one of its terms, and a product of tensors starts anew.
      bool startsAnew = graph[id].formula && !graph[id].formula->reduction.empty();
      approximate.push_back(graph[id].op == Op::Var || isInNormalization(graph[id]) ||
                            (!startsAnew && bodies[id] && isApproximate(bodies[id])));
    }
    for (const Graph::Output &output : graph.outputs)
      if (output.name != lossName)
        needs[output.value] = Need::Quotients;
    for (auto id = static_cast<NodeId>(needs.size()); id-- > 0;) {
      const Node &node = graph[id];
      if (needs[id] == Need::Quotients && isInNormalization(node))
        needs[id] = Need::Nothing;
      if (bodies[id])
        bodies[id] =
            exact(bodies[id], node.formula && isProduct(*node.formula) ? Need::Nothing : needs[id]);
    }
  }

  Value visit(Builder &builder, Node node, NodeId old) {
    Value value = replace(builder, std::move(node), old);
    moved.push_back(value.id);
    return value;
  }

private:
  Value replace(Builder &builder, Node node, NodeId old) const {
    const Expr &body = bodies[old];
    bool isNeeded = needs[old] != Need::Nothing;
    if (node.op == Op::Mean && isNeeded) {
      Value x = builder[node.inputs[0]];
      Reduction reduction = Reduction::of(graph, old);
      if (Value count = builder.count(x.shape(), reduction);
          !isPowerOfTwo(count.constant().value_or(0)))
        return apply(Op::ExactDiv, reduce(Op::Sum, x, reduction), count);
    } else if (node.op == Op::Formula) {
      Formula formula = *node.formula;
      formula.body = rewrite(body, [&](const Expr &e) {
        return e->prim == Prim::Load ? loadOf(moved[loadedNode(e)], e->args) : e;
      });
      double count = std::round(1 / formula.scale);
      if (!isNeeded || isProduct(formula) || 1 / count != formula.scale || isPowerOfTwo(count))
        return builder.add(formulaNode(node.shape, formula));
      formula.scale = 1;
      return apply(Op::ExactDiv, builder.add(formulaNode(node.shape, formula)), count);
    } else if (body && body->name.starts_with("exact_")) {
      node.op = findOp(body->name)->op;
    }
    return builder.add(std::move(node));
  }

  /// An element, or a term, of a node whose last bit depends on those of its inputs. Else null.
  [[nodiscard]] Expr elementOf(const Node &node) const {
    std::vector<Expr> operands;
    for (NodeId input : node.inputs)
      operands.push_back(graph[input].op == Op::Constant ? real(graph[input].number("value"))
                                                         : loadOf(input, {}));
    if (node.op == Op::Formula)
      return formulaOf(node).body;
    if (node.op == Op::Sum || node.op == Op::Mean || node.op == Op::Broadcast)
      return operands[0];
    return opInfo(node.op).elementwise && node.op != Op::IfTraining
               ? applyToElements(node.op, operands)
               : Expr();
  }

  [[nodiscard]] bool isInNormalization(const Node &node) const {
    const Library &library = graph.library ? *graph.library : *Library::builtIn();
    const Definition *callee =
        node.origin.op < 0 ? nullptr : library.find(graph.operators[node.origin.op].callee);
    return callee && callee->is("normalization");
  }

  /// Whether a function passes its argument on, or a whole number that it decides.
  static bool keepsDigits(const std::string &function) {
    return function == "abs" || function == "max" || function == "min" || function == "float" ||
           function == "remainder";
  }
  static bool makesWhole(const std::string &function) {
    return function == "floor" || function == "round" || function == "int" || function == "i64";
  }

  /// Whether it went through a function, such as exp or sqrt, whose result is rarely exact.
  [[nodiscard]] bool isApproximate(const Expr &e) const {
    if (e->prim == Prim::Load)
      return approximate[loadedNode(e)];
    if (e->type != Type::Float || makesWhole(e->name))
      return false;
    return (e->prim == Prim::Call && !keepsDigits(e->name)) ||
           llvm::any_of(e->args, [&](const Expr &arg) { return isApproximate(arg); });
  }

  /// What `e`, of which `need` is asked, needs of its operand `i`.
  [[nodiscard]] Need needOf(const Expr &e, size_t i, Need need) const {
    if (makesWhole(e->name) || e->name == "remainder")
      return Need::Everything;
    if (e->type == Type::Bool)
      return Need::Quotients;
    if (e->prim == Prim::Call)
      return keepsDigits(e->name) || (e->name == "sqrt" && need == Need::Everything)
                 ? need
                 : Need::Nothing;
    // Beside an approximate operand, the last bit of the other one tells nothing.
    return e->args.size() == 2 && isApproximate(e->args[1 - i]) ? Need::Nothing : need;
  }

  Expr exact(const Expr &e, Need need) {
    if (e->prim == Prim::Load)
      needs[loadedNode(e)] = std::max(needs[loadedNode(e)], need);
    if (e->args.empty())
      return e;
    std::vector<Expr> args;
    for (const Expr &arg : e->args)
      args.push_back(exact(arg, needOf(e, args.size(), need)));
    auto scales = [](const Expr &by) { return by->prim == Prim::Float && isPowerOfTwo(by->real); };
    bool always = e->type == Type::Float && need == Need::Everything;
    if (e->prim == Prim::Div && e->type == Type::Float && !scales(args[1]) &&
        (always || (need == Need::Quotients && !isApproximate(e->args[1]))))
      return call("exact_div", args);
    if (always && e->prim == Prim::Mul && llvm::none_of(args, scales))
      return call("exact_mul", args);
    return always && e->name == "sqrt" ? call("exact_sqrt", args) : withArguments(e, args);
  }

  const Graph &graph;
  std::vector<Need> needs;
  std::vector<Expr> bodies; ///< Their loads name the nodes of the old graph.
  std::vector<bool> approximate;
  std::vector<NodeId> moved;
};

} // namespace

void keepExact(Graph &graph, StepKind) {
  Exactness exactness(graph);
  rebuild(graph, [&](Builder &builder, Node node, NodeId old) {
    return exactness.visit(builder, std::move(node), old);
  });
}

} // namespace fusec::step
