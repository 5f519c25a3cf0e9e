// The tokens, expressions and statements of model and rule files.
#pragma once

#include "ir/graph/Graph.h"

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

struct Token {
  enum class Kind { Name, Number, String, Symbol, LineEnd, End };
  Kind kind = Kind::End;
  std::string text; ///< A String's is without its quotes.
  double number = 0;
  size_t offset = 0;
};

/// Line ends inside ( ) and [ ] are white space. Every method throws an Error with a caret.
class Parser {
public:
  explicit Parser(std::shared_ptr<const SourceFile> source);

  [[nodiscard]] const Token &peek() const { return token; }
  [[nodiscard]] Location location() const { return {source, token.offset}; }
  /// Whether the next token is this name or symbol.
  [[nodiscard]] bool at(std::string_view text) const;
  Token next();
  bool accept(std::string_view text);
  /// Keywords are not reserved: this leaves `output = ...` alone.
  bool acceptKeyword(std::string_view word);
  void expect(std::string_view text);
  [[noreturn]] void failExpecting(std::string_view what) const;
  std::string name(std::string_view what = "a name");
  /// A name that may hold dots, as in the text of a graph.
  std::string dottedName();

  /// Skips empty lines, and says whether anything follows them.
  bool skipLineEnds();
  void expectLineEnd();

  Syntax expression() { return operation(0); }
  /// An expression, or `keyword=expression`.
  Syntax argument();
  ModelStatement statement();

private:
  void scan();
  void scanNumber();
  void scanString();
  void scanSymbol();
  /// Whether `symbol` comes right after the next token.
  [[nodiscard]] bool followedBy(char symbol) const;

  Syntax operation(int lowestPrecedence);
  Syntax operand();
  Syntax nameOrCall();
  void readArguments(Syntax &parent, std::string_view close);
  ModelStatement declaration(ModelStatement::Kind kind);

  std::shared_ptr<const SourceFile> source;
  size_t position = 0; ///< Just after `token`.
  Token token;
  std::vector<size_t> openBrackets;
  int depth = 0;
};

} // namespace fusec
