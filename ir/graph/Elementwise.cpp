#include "ir/graph/Elementwise.h"

#include "ir/graph/Ops.h"

namespace fusec {

Expr asFloat(const Expr &e) {
  if (e->type == Type::Bool)
    return select(e, real(1), real(0));
  return e->type == Type::Int ? call("float", {e}) : e;
}

Expr applyToElements(Op op, llvm::ArrayRef<Expr> operands) {
  std::vector<Expr> x;
  for (const Expr &operand : operands)
    x.push_back(asFloat(operand));
  switch (op) {
  case Op::Add:
    return x[0] + x[1];
  case Op::Sub:
    return x[0] - x[1];
  case Op::Mul:
    return sameExpr(x[1], real(-1)) ? -x[0] : x[0] * x[1];
  case Op::Div:
    return x[0] / x[1];
  case Op::Neg:
    return -x[0];
  case Op::Less:
    return less(x[0], x[1]);
  case Op::LessEqual:
    return lessEqual(x[0], x[1]);
  case Op::Where:
    if (operands[0]->type == Type::Bool)
      return select(operands[0], x[1], x[2]);
    return select(equal(x[0], real(0)), x[2], x[1]);
  case Op::Detach:
    return x[0];
  default:
    return call(std::string(opInfo(op).name), std::move(x));
  }
}

double foldElementwise(Op op, llvm::ArrayRef<double> x) {
  std::vector<Expr> operands;
  for (double number : x)
    operands.push_back(real(number));
  return asFloat(applyToElements(op, operands))->real;
}

} // namespace fusec
