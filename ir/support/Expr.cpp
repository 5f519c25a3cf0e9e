#include "ir/support/Expr.h"

#include "ir/support/Error.h"

#include <algorithm>
#include <cmath>

namespace fusec {
namespace {

double withBits(double x, int bits, double (*toWhole)(double)) {
  int exponent = 0;
  double fraction = std::frexp(x, &exponent);
  return std::ldexp(toWhole(std::ldexp(fraction, bits)), exponent - bits);
}

constexpr Function functions[] = {
    {"exp", Type::Float, 1, 4, false, [](double a, double) { return std::exp(a); }},
    {"log", Type::Float, 1, 16, false, [](double a, double) { return std::log(a); }},
    {"sqrt", Type::Float, 1, 4, false, [](double a, double) { return std::sqrt(a); }},
    {"rsqrt", Type::Float, 1, 4, false, [](double a, double) { return 1 / std::sqrt(a); }},
    {"abs", Type::Float, 1, 0, false, [](double a, double) { return std::abs(a); }},
    {"erf", Type::Float, 1, 20, false, [](double a, double) { return std::erf(a); }},
    {"tanh", Type::Float, 1, 14, false, [](double a, double) { return std::tanh(a); }},
    {"sigmoid", Type::Float, 1, 8, false, [](double a, double) { return 1 / (1 + std::exp(-a)); }},
    {"softplus", Type::Float, 1, 24, false,
     [](double a, double) { return (a > 0 ? a : 0) + std::log1p(std::exp(-std::abs(a))); }},
    {"sin", Type::Float, 1, 24, false, [](double a, double) { return std::sin(a); }},
    {"cos", Type::Float, 1, 24, false, [](double a, double) { return std::cos(a); }},
    {"floor", Type::Float, 1, 1, false, [](double a, double) { return std::floor(a); }},
    // Halves go to the even neighbour.
    {"round", Type::Float, 1, 1, false, [](double a, double) { return std::nearbyint(a); }},
    {"pow", Type::Float, 2, 40, false, [](double a, double b) { return std::pow(a, b); }},
    // As PyTorch's: exact, and with the sign of the divisor.
    {"remainder", Type::Float, 2, 40, false,
     [](double a, double b) {
       double rest = std::fmod(a, b);
       return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
     }},
    {"max", Type::Float, 2, 1, false,
     [](double a, double b) { return a > b || std::isnan(a) ? a : b; }},
    {"min", Type::Float, 2, 1, false,
     [](double a, double b) { return a < b || std::isnan(a) ? a : b; }},
    // Rounded once and correctly, where the usual forms may be approximated or reordered.
    {"exact_mul", Type::Float, 2, 1, false, [](double a, double b) { return a * b; }},
    {"exact_div", Type::Float, 2, 10, false, [](double a, double b) { return a / b; }},
    {"exact_sqrt", Type::Float, 1, 10, false, [](double a, double) { return std::sqrt(a); }},
    // Only in formulas, until the pass whole-numbers.
    {"to_int", Type::Float, 1, 1, false, [](double a, double) { return std::trunc(a); }},
    {"to_float", Type::Float, 1, 0, false, [](double a, double) { return a; }},
    {"join_words", Type::Long, 2, 0, false}, // (low, high): elements of an ElementType::I64.
    {"word_of", Type::Float, 2, 1, false},   // (whole, 0 or 1): such an element.
    {"i64", Type::Long, 1, 1, false},
    // As Python's // and %, but 0 for a divisor of 0.
    {"floor_div", Type::Long, 2, 30, false},
    {"floor_mod", Type::Long, 2, 30, false},
    {"compare", Type::Int, 2, 2, false}, // -1, 0 or 1.
    {"float", Type::Float, 1, 1, false, [](double a, double) { return a; }},
    {"int", Type::Int, 1, 1, false, [](double a, double) { return std::trunc(a); }},
    {"imin", Type::Int, 2, 1, false, [](double a, double b) { return std::min(a, b); }},
    {"pixel", Type::Float, 3, 6, true},
    {"field", Type::Float, 3, 5, true},
    {"stretch", Type::Float, 1, 2, true},
    {"sample_number", Type::Int, 1, 1, true},
    {"pass_number", Type::Int, 0, 0, true},
    {"label", Type::Int, 1, 1, true},
    {"batch_size", Type::Int, 0, 0, true},
    {"step_index", Type::Int, 0, 0, true},
    {"setting", Type::Float, 1, 0, true},
    {"uniform", Type::Float, 2, 18, true},
    // What tensor cores make of an operand.
    {"round_bf16", Type::Float, 1, 2, false,
     [](double a, double) { return withBits(a, 8, std::nearbyint); }},
    {"round_f16", Type::Float, 1, 2, false,
     [](double a, double) { return withBits(a, 11, std::nearbyint); }},
    {"cut_tf32", Type::Float, 1, 1, false,
     [](double a, double) { return withBits(a, 11, std::trunc); }},
    // Only in kernels.
    {"lane_value", Type::Float, 2, 2, false}, // (value, lane): what that lane of the warp holds.
    {"lane_xor", Type::Float, 2, 2, false},   // The same for this lane's number, xor a mask.
    {"bits_of", Type::Int, 1, 0, false},      // The integer that a word of memory holds.
    {"warp_index", Type::Int, 0, 1, false},
    {"lane_sign", Type::Float, 2, 1, false}, // (signs, lane)
    {"coarse_erf", Type::Float, 1, 12, false},
    {"cycle_count", Type::Int, 0, 1, false},
    // (k): whether the block lacks what it left in Module::keptFloats, k steps before this one.
    {"starts_cold", Type::Bool, 1, 0, false},
};

Expr node(Prim prim, Type type, std::vector<Expr> args, std::string name = {}) {
  return Expr(ExprNode{prim, type, 0, 0, std::move(name), std::move(args)});
}

Expr constantOf(Type type, int64_t value) { return Expr(ExprNode{Prim::Int, type, value}); }

bool isNumber(const Expr &e, int value) {
  return isInteger(e, value) || (e->prim == Prim::Float && e->real == value);
}

Expr foldIntegers(Prim prim, Type type, int64_t a, int64_t b) {
  int64_t result = 0;
  switch (prim) {
  case Prim::Add:
    return __builtin_add_overflow(a, b, &result) ? Expr() : constantOf(type, result);
  case Prim::Sub:
    return __builtin_sub_overflow(a, b, &result) ? Expr() : constantOf(type, result);
  case Prim::Mul:
    return __builtin_mul_overflow(a, b, &result) ? Expr() : constantOf(type, result);
  case Prim::Div:
    return b > 0 ? integer(a / b) : Expr();
  case Prim::Mod:
    return b > 0 ? integer(a % b) : Expr();
  case Prim::Less:
    return boolean(a < b);
  case Prim::LessEqual:
    return boolean(a <= b);
  case Prim::Equal:
    return boolean(a == b);
  default:
    return {};
  }
}

Expr foldReals(Prim prim, double a, double b) {
  switch (prim) {
  case Prim::Add:
    return real(a + b);
  case Prim::Sub:
    return real(a - b);
  case Prim::Mul:
    return real(a * b);
  case Prim::Div:
    return real(a / b);
  case Prim::Less:
    return boolean(a < b);
  case Prim::LessEqual:
    return boolean(a <= b);
  case Prim::Equal:
    return boolean(a == b);
  default:
    return {};
  }
}

Expr foldIdentity(Prim prim, const Expr &a, const Expr &b) {
  switch (prim) {
  case Prim::Add:
    return isNumber(a, 0) ? b : isNumber(b, 0) ? a : Expr();
  case Prim::Sub:
    return isNumber(b, 0) ? a : Expr();
  case Prim::Mul: // A float times zero may be NaN, so only integers vanish.
    if (isNumber(a, 1) || isInteger(b, 0))
      return b;
    return isNumber(b, 1) || isInteger(a, 0) ? a : Expr();
  case Prim::Div:
    return isNumber(b, 1) ? a : Expr();
  case Prim::Mod:
    return isInteger(b, 1) ? integer(0) : Expr();
  case Prim::And:
  case Prim::Or: {
    int neutral = prim == Prim::And ? 1 : 0;
    if (isInteger(a, neutral) || isInteger(b, 1 - neutral))
      return b;
    return isInteger(b, neutral) || isInteger(a, 1 - neutral) ? a : Expr();
  }
  default:
    return {};
  }
}

} // namespace

Expr::Expr(ExprNode node) : node(std::make_shared<const ExprNode>(std::move(node))) {}

const Function *findFunction(std::string_view name) {
  const auto *found = std::ranges::find(functions, name, &Function::name);
  return found == std::end(functions) ? nullptr : found;
}

int64_t evaluateOnLongs(std::string_view function, int64_t a, int64_t b) {
  if (function == "compare")
    return (a > b) - (a < b);
  if (b == 0 || b == -1) // The least number over -1 would trap.
    return function == "floor_div" && b != 0 ? static_cast<int64_t>(-static_cast<uint64_t>(a)) : 0;
  bool roundsUp = a % b != 0 && (a < 0) != (b < 0);
  return function == "floor_div" ? a / b - roundsUp : a % b + (roundsUp ? b : 0);
}

Expr integer(int64_t value) { return Expr(ExprNode{Prim::Int, Type::Int, value}); }
Expr real(double value) { return Expr(ExprNode{Prim::Float, Type::Float, 0, value}); }
Expr boolean(bool value) { return Expr(ExprNode{Prim::Int, Type::Bool, value ? 1 : 0}); }
Expr variable(std::string name, Type type) { return node(Prim::Var, type, {}, std::move(name)); }

Expr load(std::string tensor, std::vector<Expr> indices) {
  return node(Prim::Load, Type::Float, std::move(indices), std::move(tensor));
}

Expr call(std::string function, std::vector<Expr> args) {
  const Function *known = findFunction(function);
  if (!known || static_cast<size_t>(known->arity) != args.size())
    fail("there is no function '{}' of {} arguments", function, args.size());
  auto isConstant = [](const Expr &e) { return e->prim == Prim::Int || e->prim == Prim::Float; };
  auto valueOf = [](const Expr &e) { return static_cast<double>(e->integer) + e->real; };
  if ((function == "i64" || function == "int") && args[0]->prim == Prim::Int)
    return constantOf(known->result, args[0]->integer);
  if (args.size() == 2 && args[1]->type == Type::Long && std::ranges::all_of(args, isConstant))
    return constantOf(known->result, evaluateOnLongs(function, args[0]->integer, args[1]->integer));
  if (known->evaluate && std::ranges::all_of(args, isConstant)) {
    double value = known->evaluate(valueOf(args.front()), valueOf(args.back()));
    if (known->result == Type::Float)
      return real(value);
    if (std::abs(value) < 0x1p53)
      return integer(static_cast<int64_t>(value));
  }
  return node(Prim::Call, known->result, std::move(args), std::move(function));
}

Expr binary(Prim prim, const Expr &a, const Expr &b) {
  Expr folded;
  if (a->prim == Prim::Int && b->prim == Prim::Int)
    folded = foldIntegers(prim, a->type, a->integer, b->integer);
  else if (a->prim == Prim::Float && b->prim == Prim::Float)
    folded = foldReals(prim, a->real, b->real);
  if (!folded)
    folded = foldIdentity(prim, a, b);
  if (folded)
    return folded;
  return node(prim, prim >= Prim::Less ? Type::Bool : a->type, {a, b});
}

Expr select(const Expr &condition, const Expr &ifTrue, const Expr &ifFalse) {
  if (condition->prim == Prim::Int)
    return condition->integer != 0 ? ifTrue : ifFalse;
  return node(Prim::Select, ifTrue->type, {condition, ifTrue, ifFalse});
}

Expr operator-(const Expr &a) {
  if (a->prim == Prim::Float)
    return real(-a->real);
  if (a->prim == Prim::Int)
    return constantOf(a->type, 0) - a;
  return a->prim == Prim::Neg ? a->args[0] : node(Prim::Neg, a->type, {a});
}

Expr withArguments(const Expr &e, std::vector<Expr> args) {
  switch (e->prim) {
  case Prim::Load:
    return load(e->name, std::move(args));
  case Prim::Call:
    return call(e->name, std::move(args));
  case Prim::Neg:
    return -args[0];
  case Prim::Select:
    return select(args[0], args[1], args[2]);
  default:
    return binary(e->prim, args[0], args[1]);
  }
}

bool sameExpr(const Expr &a, const Expr &b) {
  if (&*a == &*b)
    return true;
  return a->prim == b->prim && a->type == b->type && a->integer == b->integer &&
         (a->real == b->real || (std::isnan(a->real) && std::isnan(b->real))) &&
         a->name == b->name && std::ranges::equal(a->args, b->args, sameExpr);
}

void visit(const Expr &e, llvm::function_ref<void(const Expr &)> visitor) {
  visitor(e);
  for (const Expr &arg : e->args)
    visit(arg, visitor);
}

Expr rewrite(const Expr &e, llvm::function_ref<Expr(const Expr &)> rewriter) {
  std::vector<Expr> args;
  args.reserve(e->args.size());
  bool changed = false;
  for (const Expr &arg : e->args) {
    args.push_back(rewrite(arg, rewriter));
    changed |= &*args.back() != &*arg;
  }
  if (!changed)
    return rewriter(e);
  // Folding may leave just an operand, which must not be rewritten twice: with a = 0 and b = a, the
  // sum a + b would become 0.
  Expr rebuilt = withArguments(e, args);
  bool isOperand = std::ranges::any_of(args, [&](const Expr &arg) { return &*arg == &*rebuilt; }) ||
                   (e->prim == Prim::Neg && args[0]->prim == Prim::Neg);
  return isOperand ? rebuilt : rewriter(rebuilt);
}

Expr substitute(const Expr &e, const Bindings &bindings) {
  return rewrite(e, [&](const Expr &part) {
    auto bound = part->prim == Prim::Var ? bindings.find(part->name) : bindings.end();
    return bound == bindings.end() ? part : bound->second;
  });
}

} // namespace fusec
