// The one table of derivatives. It serves tensors, and the elements of formulas.
#pragma once

#include "ir/graph/Ops.h"

#include <numbers>

namespace fusec::step {

/// Whether an elementwise operator's gradient reaches its input `i`.
inline bool hasSlope(Op op, size_t i) {
  return op != Op::Less && op != Op::LessEqual && op != Op::Floor && op != Op::Round &&
         op != Op::Detach && !(op == Op::Where && i == 0);
}

/// `g` times the derivative of y = op(a, b) by its input `i`; an operator of one input has it as
/// both `a` and `b`. If `selects`, a slope of 0 gives 0 even where `g` is not finite.
template <typename V>
V timesSlope(Op op, size_t i, const V &g, const V &a, const V &b, const V &y, bool selects) {
  auto number = [&](double value) { return constantLike(g, value); };
  auto gated = [&](const V &slope) {
    return selects ? where(slope, g * slope, number(0)) : g * slope;
  };
  auto zeroWhereZero = [&](const V &test, const V &value) {
    return where(apply(Op::LessEqual, apply(Op::Abs, test), number(0)), number(0), value);
  };
  switch (op) {
  case Op::Add:
    return g;
  case Op::Sub:
    return i == 0 ? g : -g;
  case Op::Neg:
    return -g;
  case Op::Mul:
  case Op::ExactMul:
    return g * (i == 0 ? b : a);
  case Op::Div:
  case Op::ExactDiv: {
    V reciprocal = number(1) / b, scaled = g * reciprocal;
    // With a small divisor, g * a is summed: a product that other gradients need too.
    return i == 0 ? scaled : -(b.rank() < a.rank() ? scaled * a * reciprocal : scaled * y);
  }
  case Op::Pow:
    return g * (i == 0 ? zeroWhereZero(b, apply(Op::Pow, a, b + number(-1)) * b)
                       : zeroWhereZero(a, apply(Op::Log, a) * y));
  case Op::Max:
  case Op::Min: { // A tie is shared, as in PyTorch.
    V wins = op == Op::Min ? apply(Op::Less, a, b) : apply(Op::Less, b, a);
    V loses = op == Op::Min ? apply(Op::Less, b, a) : apply(Op::Less, a, b);
    V otherwise = where(loses, number(0), number(0.5)), share = where(wins, number(1), otherwise);
    return gated(i == 0 ? share : number(1) - share);
  }
  case Op::Where:
    return i == 1 ? where(a, g, number(0)) : where(a, number(0), g);
  case Op::Exp:
    return g * y;
  case Op::Log:
    return g * (number(1) / a);
  case Op::Sqrt:
  case Op::ExactSqrt:
    return g * (number(1) / y * number(0.5));
  case Op::Rsqrt:
    return g * (y * y * y * number(-0.5));
  case Op::Abs: {
    V negative = apply(Op::Less, a, number(0));
    return gated(apply(Op::Less, number(0), a) - negative);
  }
  case Op::Erf:
    return g * (apply(Op::Exp, -(a * a)) * number(2 * std::numbers::inv_sqrtpi));
  case Op::Tanh:
    return g * (number(1) - y * y);
  case Op::Sigmoid:
    return g * (y - y * y);
  case Op::Softplus:
    return g * apply(Op::Sigmoid, a);
  case Op::Sin:
    return g * apply(Op::Cos, a);
  case Op::Cos:
    return -(g * apply(Op::Sin, a));
  default:
    fail("{} has no gradient: run the passes before 'gradients' first", opInfo(op).name);
  }
}

} // namespace fusec::step
