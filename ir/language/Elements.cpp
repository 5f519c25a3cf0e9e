#include "ir/language/Elements.h"

#include "ir/graph/Elementwise.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <cmath>

namespace fusec {

Expr elementOf(double number) {
  bool isWhole = std::abs(number) <= maxTensorElements && number == std::floor(number);
  return isWhole ? integer(static_cast<int64_t>(number)) : real(number);
}

Expr truthOf(const Expr &e) {
  if (e->type == Type::Bool)
    return e;
  return negation(equal(e, e->type == Type::Int ? integer(0) : real(0)));
}

Expr asIndex(const Expr &e) {
  if (e->prim == Prim::Call && e->name == "float")
    return e->args[0];
  if (e->type == Type::Bool && isOnIndices(e))
    return select(e, integer(1), integer(0));
  return e->type == Type::Int ? e : Expr();
}

double ElementContext::magnitudeOf(const Expr &index) const {
  switch (index->prim) {
  case Prim::Int:
    return std::abs(static_cast<double>(index->integer));
  case Prim::Var:
    return static_cast<double>(extents.at(index->name));
  case Prim::Add:
  case Prim::Sub:
    return magnitudeOf(index->args[0]) + magnitudeOf(index->args[1]);
  case Prim::Mul:
    return magnitudeOf(index->args[0]) * magnitudeOf(index->args[1]);
  case Prim::Div:
    return magnitudeOf(index->args[0]) / magnitudeOf(index->args[1]);
  case Prim::Mod:
    return magnitudeOf(index->args[1]);
  case Prim::Select:
    return std::max(magnitudeOf(index->args[1]), magnitudeOf(index->args[2]));
  default:
    return std::max(magnitudeOf(index->args.front()), magnitudeOf(index->args.back()));
  }
}

Expr ElementContext::decided(const Expr &comparison) const {
  Expr simpler = simplify(comparison, extents);
  return simpler->prim == Prim::Int ? simpler : comparison;
}

/// The IR's division is only for what is not negative, so a multiple of the divisor is added.
Expr ElementContext::divide(Prim prim, const Expr &dividend, int64_t divisor) const {
  int64_t shift = 0;
  if (!followsDirectly(lessEqual(integer(0), dividend), guards, extents)) {
    double least = std::max(rangeOf(dividend, extents).low, -magnitudeOf(dividend));
    shift = ceilDiv(static_cast<int64_t>(-least), divisor);
  }
  Expr shifted = dividend + shift * divisor;
  if (magnitudeOf(shifted) > maxTensorElements)
    return {};
  return prim == Prim::Mod ? shifted % divisor : shifted / divisor - shift;
}

Expr ElementContext::applyToIndices(Op op, llvm::ArrayRef<Expr> x) const {
  switch (op) {
  case Op::Add:
    return x[0] + x[1];
  case Op::Sub:
    return x[0] - x[1];
  case Op::Mul:
    return x[0] * x[1];
  case Op::Neg:
    return -x[0];
  case Op::Min:
    return call("imin", {x[0], x[1]});
  case Op::Max:
    return -call("imin", {-x[0], -x[1]});
  case Op::Abs:
    return -call("imin", {-x[0], x[0]});
  case Op::Less:
    return decided(less(x[0], x[1]));
  case Op::LessEqual:
    return decided(lessEqual(x[0], x[1]));
  case Op::Floor:
  case Op::Round:
    return x[0];
  default:
    return {};
  }
}

Expr ElementContext::apply(Op op, llvm::ArrayRef<Expr> operands) const {
  std::vector<Expr> indices;
  for (const Expr &operand : operands.drop_front(op == Op::Where ? 1 : 0))
    if (Expr index = asIndex(operand))
      indices.push_back(index);
  if (op == Op::Where && indices.size() == 2 && isOnIndices(operands[0]))
    return select(truthOf(operands[0]), indices[0], indices[1]);
  if (op == Op::Where)
    return select(truthOf(operands[0]), asFloat(operands[1]), asFloat(operands[2]));

  Expr exact = indices.size() == operands.size() ? applyToIndices(op, indices) : Expr();
  if (const Expr &quotient = operands[0];
      op == Op::Floor && quotient->prim == Prim::Div && quotient->args[1]->prim == Prim::Float) {
    Expr dividend = asIndex(quotient->args[0]), divisor = elementOf(quotient->args[1]->real);
    if (dividend && divisor->integer > 0)
      exact = divide(Prim::Div, dividend, divisor->integer);
  }
  // Indices have 32 bits.
  if (exact && (exact->type == Type::Bool || magnitudeOf(exact) <= maxTensorElements))
    return exact;
  if (op == Op::Pow && isInteger(operands[1], 2))
    return apply(Op::Mul, {operands[0], operands[0]});
  return applyToElements(op, operands);
}

Expr ElementContext::isEqual(const Expr &a, const Expr &b) const {
  Expr left = asIndex(a), right = asIndex(b);
  return left && right ? decided(equal(left, right)) : equal(asFloat(a), asFloat(b));
}

Expr ElementContext::remainder(const Expr &a, const Expr &b) const {
  if (Expr index = asIndex(a); index && b->prim == Prim::Int && b->integer > 0)
    if (Expr exact = divide(Prim::Mod, index, b->integer))
      return exact;
  return asFloat(a) - call("floor", {asFloat(a) / asFloat(b)}) * asFloat(b);
}

Expr itemAt(llvm::ArrayRef<double> items, const Expr &index, int64_t first) {
  if (llvm::all_of(items, [&](double item) { return item == items[0]; }))
    return real(items[0]);
  int64_t half = std::ssize(items) / 2;
  return select(less(index, integer(first + half)), itemAt(items.take_front(half), index, first),
                itemAt(items.drop_front(half), index, first + half));
}

} // namespace fusec
