// Scalar expressions, shared by stages and kernels. They are immutable trees.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace fusec {

/// An Int is an index, of 32 bits. A Long is a whole number of 64: i64() makes one, and int(),
/// float() and compare() take one.
enum class Type { Int, Float, Bool, Long };

enum class Prim {
  Int,
  Float,
  Var,
  Load, ///< name[args...], always a Float.
  Add,
  Sub,
  Mul,
  Div,
  Mod, ///< On integers, only meaningful for a dividend that is not negative.
  Neg,
  Less,
  LessEqual,
  Equal,
  And,
  Or,
  Select, ///< Evaluates only the arm it takes, so a condition on indices can guard a load.
  Call,   ///< name(args...): one of functions().
};

struct ExprNode;

class Expr {
public:
  Expr() = default;
  explicit Expr(ExprNode node);
  const ExprNode *operator->() const { return node.get(); }
  const ExprNode &operator*() const { return *node; }
  explicit operator bool() const { return node != nullptr; }

private:
  std::shared_ptr<const ExprNode> node;
};

struct ExprNode {
  Prim prim = Prim::Int;
  Type type = Type::Int;
  int64_t integer = 0; ///< Of an Int, which is also how `true` and `false` are held.
  double real = 0;
  std::string name;
  std::vector<Expr> args;
};

struct Function {
  std::string_view name;
  Type result;
  int arity;
  int cost;       ///< In instructions, roughly.
  bool readsStep; ///< Defined in ir/support/Feed.h.
  /// Its value in float64, if it depends on the arguments alone. One of arity 1 ignores `b`.
  double (*evaluate)(double a, double b) = nullptr;
};

/// Null for an unknown name.
const Function *findFunction(std::string_view name);

/// The value of floor_div(), floor_mod() or compare().
int64_t evaluateOnLongs(std::string_view function, int64_t a, int64_t b);

// The builders fold constants and identities such as x * 1.
Expr integer(int64_t value);
Expr real(double value);
Expr boolean(bool value);
Expr variable(std::string name, Type type = Type::Int);
Expr load(std::string tensor, std::vector<Expr> indices);
Expr call(std::string function, std::vector<Expr> args);
Expr binary(Prim prim, const Expr &a, const Expr &b);
Expr select(const Expr &condition, const Expr &ifTrue, const Expr &ifFalse);
Expr operator-(const Expr &a);

inline Expr operator+(const Expr &a, const Expr &b) { return binary(Prim::Add, a, b); }
inline Expr operator-(const Expr &a, const Expr &b) { return binary(Prim::Sub, a, b); }
inline Expr operator*(const Expr &a, const Expr &b) { return binary(Prim::Mul, a, b); }
inline Expr operator/(const Expr &a, const Expr &b) { return binary(Prim::Div, a, b); }
inline Expr operator+(const Expr &a, int64_t b) { return a + integer(b); }
inline Expr operator-(const Expr &a, int64_t b) { return a - integer(b); }
inline Expr operator*(const Expr &a, int64_t b) { return a * integer(b); }
inline Expr operator/(const Expr &a, int64_t b) { return a / integer(b); }
inline Expr operator%(const Expr &a, int64_t b) { return binary(Prim::Mod, a, integer(b)); }
inline Expr less(const Expr &a, const Expr &b) { return binary(Prim::Less, a, b); }
inline Expr lessEqual(const Expr &a, const Expr &b) { return binary(Prim::LessEqual, a, b); }
inline Expr equal(const Expr &a, const Expr &b) { return binary(Prim::Equal, a, b); }
inline Expr both(const Expr &a, const Expr &b) { return binary(Prim::And, a, b); }
inline Expr either(const Expr &a, const Expr &b) { return binary(Prim::Or, a, b); }

inline bool isInteger(const Expr &e, int64_t value) {
  return e->prim == Prim::Int && e->integer == value;
}

/// The same operation as `e`, on other operands.
Expr withArguments(const Expr &e, std::vector<Expr> args);

bool sameExpr(const Expr &a, const Expr &b);

/// Calls `visitor` on every node, parents first.
void visit(const Expr &e, llvm::function_ref<void(const Expr &)> visitor);

/// Rebuilds `e` from the leaves up. `rewriter` returns a node's replacement, or the node.
Expr rewrite(const Expr &e, llvm::function_ref<Expr(const Expr &)> rewriter);

using Bindings = std::map<std::string, Expr>;
Expr substitute(const Expr &e, const Bindings &bindings);

/// The IR's syntax, which is C's. Floats always hold a '.' or an exponent and round-trip exactly.
std::string printExpr(const Expr &e);

/// The same with another spelling for some nodes: `special` returns it, or "" for the usual one.
std::string printExpr(const Expr &e, llvm::function_ref<std::string(const Expr &)> special);

} // namespace fusec
