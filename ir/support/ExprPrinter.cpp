#include "ir/support/Expr.h"
#include "ir/support/Format.h"

namespace fusec {
namespace {

using Special = llvm::function_ref<std::string(const Expr &)>;

struct Spelling {
  const char *symbol;
  int precedence;
};

constexpr int unaryPrecedence = 7;

Spelling spellingOf(Prim prim) {
  switch (prim) {
  case Prim::Select:
    return {"?", 1};
  case Prim::Or:
    return {"||", 2};
  case Prim::And:
    return {"&&", 3};
  case Prim::Less:
    return {"<", 4};
  case Prim::LessEqual:
    return {"<=", 4};
  case Prim::Equal:
    return {"==", 4};
  case Prim::Add:
    return {"+", 5};
  case Prim::Sub:
    return {"-", 5};
  case Prim::Mul:
    return {"*", 6};
  case Prim::Div:
    return {"/", 6};
  case Prim::Mod:
    return {"%", 6};
  default:
    return {"", unaryPrecedence};
  }
}

std::string printReal(double value) {
  std::string text = formatted("{}", value);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string print(const Expr &e, int context, Special special) {
  if (std::string text = special(e); !text.empty())
    return text;
  auto list = [&] {
    std::string text;
    for (const Expr &arg : e->args)
      text += (text.empty() ? "" : ", ") + print(arg, 0, special);
    return text;
  };
  auto [symbol, precedence] = spellingOf(e->prim);
  std::string text;
  switch (e->prim) {
  case Prim::Int:
    if (e->type == Type::Long)
      return formatted("i64({})", e->integer);
    return e->type == Type::Bool ? formatted("{}", e->integer != 0) : std::to_string(e->integer);
  case Prim::Float:
    return printReal(e->real);
  case Prim::Var:
    return e->name;
  case Prim::Load:
    return e->name + "[" + list() + "]";
  case Prim::Call:
    return e->name + "(" + list() + ")";
  case Prim::Neg:
    return "-" + print(e->args[0], unaryPrecedence, special);
  case Prim::Select:
    text = print(e->args[0], 2, special) + " ? " + print(e->args[1], 2, special) + " : " +
           print(e->args[2], 1, special);
    break;
  default:
    text = print(e->args[0], precedence, special) + " " + symbol + " " +
           print(e->args[1], precedence + 1, special);
  }
  return precedence < context ? "(" + text + ")" : text;
}

} // namespace

std::string printExpr(const Expr &e, Special special) { return print(e, 0, special); }

std::string printExpr(const Expr &e) {
  return printExpr(e, [](const Expr &) { return std::string(); });
}

} // namespace fusec
