// The tokens of every text that fusec reads: models, rules and each level of the IR.
#pragma once

#include "ir/support/Error.h"

namespace fusec {

struct Token {
  /// Only the IR tells an Int from a Float; in a model, both are a Number.
  enum class Kind { Name, Number, String, Symbol, LineEnd, End, Int, Float = Number };
  Kind kind = Kind::End;
  std::string text; ///< A String's is without its quotes.
  double number = 0;
  size_t offset = 0;
};

/// '#' starts a comment. Every method throws an Error with a caret.
class Lexer {
public:
  enum class Dialect {
    Model, ///< A line end is a token, except inside ( ) and [ ].
    Ir,    ///< Line ends are white space, and names may hold dots.
  };
  Lexer(std::shared_ptr<const SourceFile> source, Dialect dialect);

  [[nodiscard]] const Token &peek() const { return token; }
  [[nodiscard]] Location location() const { return {source, token.offset}; }
  [[nodiscard]] bool atEnd() const { return token.kind == Token::Kind::End; }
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
  std::string string();
  /// Both take a sign. A real may be an integer, `inf` or `nan`.
  int64_t integer();
  double real();
  /// The raw text from the next token to the end of its line.
  std::string restOfLine();

  /// Skips empty lines, and says whether anything follows them.
  bool skipLineEnds();
  void expectLineEnd();

protected:
  /// Whether `symbol` comes right after the next token.
  [[nodiscard]] bool followedBy(char symbol) const;

private:
  void scan();
  void scanName(bool withDots);
  void scanNumber();
  void scanString();
  void scanSymbol();

  std::shared_ptr<const SourceFile> source;
  Dialect dialect;
  size_t position = 0; ///< Just after `token`.
  Token token;
  std::vector<size_t> openBrackets;
};

} // namespace fusec
