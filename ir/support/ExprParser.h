// Reading the text of stages and kernels: their tokens, and the expressions that they share.
#pragma once

#include "ir/support/Error.h"
#include "ir/support/Expr.h"

namespace fusec {

struct IrToken {
  enum class Kind { Name, Int, Float, String, Symbol, End };
  Kind kind = Kind::End;
  std::string text; ///< A String's is without its quotes.
  size_t offset = 0;
};

/// Names are [A-Za-z_][A-Za-z0-9_.]*. Symbols are one character, or one of <= == && || += ->.
/// Line ends are white space, and '#' starts a comment. Every method throws an Error with a caret.
class IrReader {
public:
  explicit IrReader(std::shared_ptr<const SourceFile> source);

  [[nodiscard]] const IrToken &peek() const { return token; }
  [[nodiscard]] Location location() const { return {source, token.offset}; }
  [[nodiscard]] bool atEnd() const { return token.kind == IrToken::Kind::End; }
  /// Whether the next token is this name or symbol.
  [[nodiscard]] bool at(std::string_view text) const;

  IrToken next();
  bool accept(std::string_view text);
  void expect(std::string_view text);
  [[noreturn]] void failExpecting(std::string_view what) const;

  std::string name();
  std::string string();
  /// Both take a sign. A real may be an integer, `inf` or `nan`.
  int64_t integer();
  double real();
  /// The raw text from the next token to the end of its line.
  std::string restOfLine();

  /// What printExpr prints, with its types checked. A variable is an Int unless `variables` says
  /// otherwise; whether it is in scope is for the verifier to say.
  Expr expression(const std::map<std::string, Type> &variables = {});

  /// Of an expression's tree. It bounds the stack that any walk over the tree needs.
  static constexpr int maxDepth = 500;

private:
  void scan();

  std::shared_ptr<const SourceFile> source;
  size_t position = 0; ///< Just after `token`.
  IrToken token;
};

/// How the IR's text spells a Role and a Direction.
inline constexpr std::string_view roleNames[] = {"temporary", "parameter", "statistic", "optimizer",
                                                 "argument",  "result",    "log"};
inline constexpr std::string_view directionNames[] = {"forward", "backward", "update"};

/// Why the operands of this node have the wrong types, or "".
std::string typeProblem(const ExprNode &node);

} // namespace fusec
