// The expressions and statements of model and rule files.
#pragma once

#include "ir/graph/Graph.h"
#include "ir/support/Lexer.h"

namespace fusec {

/// An expression. An operator is a Call of its symbol: "+", "<=", "and", and "neg-" for -x.
struct Syntax {
  enum class Kind { Literal, Name, List, Call };
  Kind kind = Kind::Literal;
  Location location;
  std::string name;
  Attribute literal;
  std::vector<Syntax> args;
  std::string keyword; ///< Of an argument written `keyword=value`.
  size_t keywordOffset = 0;
  std::string label; ///< Of a call written `label@callee(...)` in a rule.
  int depth = 1;

  [[nodiscard]] Location keywordLocation() const { return {location.file, keywordOffset}; }
};

struct ModelStatement {
  enum class Kind { Let, Param, State, Update, Require, Return, Output, Train };
  Kind kind = Kind::Let;
  Location location;
  std::string name;
  std::string axes; ///< Of a Param or State, as letters.
  Syntax value;     ///< Of a Train, a Call that holds the settings.
};

/// Calls `visitor` on every part of an expression, arguments first.
template <typename Tree, typename Visitor> void visitSyntax(Tree &syntax, const Visitor &visitor) {
  for (auto &arg : syntax.args)
    visitSyntax(arg, visitor);
  visitor(syntax);
}

bool isOperatorSymbol(const std::string &name);

// What these print reads back as the same.
std::string printAttribute(const Attribute &value);
std::string printSyntax(const Syntax &syntax);
std::string printStatement(const ModelStatement &statement);

/// A list of axis names as letters, in the order n, c, h, w.
std::string axisLetters(const Syntax &list);

class Parser : public Lexer {
public:
  explicit Parser(std::shared_ptr<const SourceFile> source)
      : Lexer(std::move(source), Dialect::Model) {}

  Syntax expression() { return operation(0); }
  /// An expression, or `keyword=expression`.
  Syntax argument();
  ModelStatement statement();

private:
  Syntax operation(int lowestPrecedence);
  Syntax operand();
  Syntax nameOrCall();
  void readArguments(Syntax &parent, std::string_view close);
  ModelStatement declaration(ModelStatement::Kind kind);

  int depth = 0;
};

} // namespace fusec
