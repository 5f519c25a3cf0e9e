// Whole numbers, which start at to_int() or at a caller's int64 tensor, are exact at 64 bits. They
// are never stored: whoever needs one as a whole number computes it in place, and the others read
// the nearest float.
#include "ir/graph/Elementwise.h"
#include "ir/graph/Formula.h"
#include "ir/graph/Ops.h"
#include "ir/support/Limits.h"
#include "passes/step/Builder.h"
#include "passes/step/Passes.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace fusec::step {
namespace {

struct Number {
  Expr plain;
  Expr whole = {}; ///< As a Long, if it has no fraction.
  /// Whether its type is whole. A constant, an index or a mask is whole only beside such a number.
  bool isTyped = false;
  Expr divisor = {}; ///< If set, it is `whole` over this.

  [[nodiscard]] bool isWhole() const { return whole && !divisor; }
};

Number typed(const Expr &whole) { return {call("float", {whole}), whole, true}; }
Expr asLong(const Expr &e) { return call("i64", {e}); }

Expr compared(Prim prim, const Expr &a, const Expr &b) {
  return binary(prim, call("compare", {a, b}), integer(0));
}

/// A formula writes a % b as a - floor(a / b) * b if b is a power of two.
Expr difference(const Expr &a, const Expr &b) {
  const Expr &quotient = b->prim == Prim::Mul ? b->args[0] : b;
  bool isRemainder = b->prim == Prim::Mul && quotient->name == "floor_div" &&
                     sameExpr(quotient->args[0], a) && sameExpr(quotient->args[1], b->args[1]);
  return isRemainder ? call("floor_mod", quotient->args) : a - b;
}

/// The operation of `e` on two whole numbers, or on one that is both. Null if it has a fraction.
Expr onLongs(const Expr &e, const Expr &a, const Expr &b) {
  if (e->prim == Prim::Add || e->prim == Prim::Mul)
    return binary(e->prim, a, b);
  if (e->prim == Prim::Sub || e->prim == Prim::Neg)
    return e->prim == Prim::Sub ? difference(a, b) : -a;
  if (e->name == "min" || e->name == "max")
    return select(e->name == "min" ? compared(Prim::Less, a, b) : compared(Prim::Less, b, a), a, b);
  if (e->name == "remainder")
    return call("floor_mod", {a, b});
  if (e->name == "abs")
    return select(compared(Prim::Less, a, asLong(integer(0))), -a, a);
  return e->name == "floor" || e->name == "round" ? a : Expr();
}

class WholeNumbers {
public:
  Value visit(Builder &builder, Node node) {
    Formula formula = node.formula ? formulaOf(node) : Formula{elementOf(builder, node)};
    if (!formula.body)
      return builder.add(std::move(node));
    Number number = evaluate(builder.graph, formula.body);
    if (hasTooManyTerms(number.isTyped ? number.whole : number.plain))
      failAt(node.location, "the whole numbers that lead to this take more than {} terms",
             limits::formulaTerms);
    bool changes = !sameExpr(number.plain, formula.body);
    formula.body = asFloat(number.plain);
    Value value = builder.add(changes ? formulaNode(node.shape, formula) : std::move(node));
    if (formula.reduction.empty() && number.isTyped)
      known[value.id] = number;
    else if (formula.reduction.empty() && (number.plain->type == Type::Bool || number.isWhole()))
      known[value.id] = {{}, asLong(loadOf(value.id, ownIndices(value.shape())))};
    return value;
  }

private:
  static Expr elementOf(Builder &builder, const Node &node) {
    std::vector<Expr> operands;
    for (NodeId input : node.inputs) {
      std::optional<double> constant = builder[input].constant();
      operands.push_back(constant ? real(*constant)
                                  : loadOf(input, ownIndices(builder[input]->shape)));
    }
    if (node.op == Op::Broadcast)
      return operands[0];
    return opInfo(node.op).elementwise && node.op != Op::IfTraining
               ? applyToElements(node.op, operands)
               : Expr();
  }

  [[nodiscard]] Number read(const Graph &graph, const Expr &load) const {
    auto found = known.find(loadedNode(load));
    if (found == known.end())
      return {load};
    Bindings at = bindAxes(graph[found->first].shape, load->args);
    const Number &number = found->second;
    return {load, substitute(number.whole, at), number.isTyped,
            number.divisor ? substitute(number.divisor, at) : Expr()};
  }

  [[nodiscard]] Number evaluate(const Graph &graph, const Expr &e) const {
    if (e->prim == Prim::Float && std::abs(e->real) < 0x1p63 && e->real == std::floor(e->real))
      return {e, asLong(integer(static_cast<int64_t>(e->real)))};
    if (e->prim == Prim::Float && std::isnan(e->real)) // It marks a subscript that is out of range.
      return {e, asLong(e)};
    if (e->args.empty() && e->prim != Prim::Load)
      return {e};
    std::vector<Number> x;
    std::vector<Expr> plain;
    for (const Expr &arg : e->args)
      plain.push_back(x.emplace_back(evaluate(graph, arg)).plain);
    if (e->prim == Prim::Load)
      return read(graph, withArguments(e, plain));
    if (e->name == "to_float")
      return {plain[0]};
    if (e->name == "to_int" || e->name == "i64") {
      Expr whole = x[0].isWhole() ? x[0].whole : asLong(plain[0]);
      return e->name == "i64" ? Number{whole} : typed(whole);
    }
    if (e->name == "float")
      return {withArguments(e, plain), plain[0]->type == Type::Long ? plain[0] : asLong(plain[0]),
              plain[0]->name == "join_words"};
    if (e->name == "floor" && x[0].divisor)
      return typed(call("floor_div", {x[0].whole, x[0].divisor}));
    return combine(e, x, withArguments(e, plain));
  }

  static Number combine(const Expr &e, llvm::ArrayRef<Number> x, const Expr &plain) {
    const Number &a = x[e->prim == Prim::Select ? 1 : 0], &b = x.back();
    if (!a.isWhole() || !b.isWhole())
      return {plain};
    bool isTyped = a.isTyped || b.isTyped;
    if (e->type == Type::Bool) {
      // Floats decide as well beside a small constant.
      auto isSmall = [](const Number &n) {
        return n.plain->prim == Prim::Float && !(std::abs(n.plain->real) >= limits::wholeFloats);
      };
      return {!isTyped || isSmall(a) || isSmall(b) ? plain : compared(e->prim, a.whole, b.whole)};
    }
    if (e->prim == Prim::Div)
      return isTyped ? Number{plain, a.whole, true, b.whole} : Number{plain};
    Expr whole = e->prim == Prim::Select ? select(x[0].plain, a.whole, b.whole)
                                         : onLongs(e, a.whole, b.whole);
    return whole && isTyped ? typed(whole) : Number{plain, whole};
  }

  std::map<NodeId, Number> known; ///< By node of the new graph, at its own indices.
};

} // namespace

void computeWholeNumbers(Graph &graph, StepKind) {
  if (llvm::none_of(graph.nodes, hasWholeNumbers))
    return;
  WholeNumbers numbers;
  rebuild(graph, [&](Builder &builder, Node node, NodeId) {
    return numbers.visit(builder, std::move(node));
  });
}

} // namespace fusec::step
