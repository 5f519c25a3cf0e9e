#include "ir/support/Lexer.h"

#include "ir/support/Limits.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/ConvertUTF.h>

#include <charconv>
#include <cmath>

namespace fusec {

static bool isNameCharacter(char c) { return llvm::isAlnum(c) || c == '_'; }

Lexer::Lexer(std::shared_ptr<const SourceFile> source, Dialect dialect)
    : source(std::move(source)), dialect(dialect) {
  scan();
}

void Lexer::scan() {
  const std::string &text = source->text;
  bool linesEnd = dialect == Dialect::Model && openBrackets.empty();
  for (; position < text.size(); ++position) {
    if (text[position] == '#')
      position = std::min(text.find('\n', position), text.size()) - 1;
    else if (!llvm::isSpace(text[position]) || (text[position] == '\n' && linesEnd))
      break;
  }
  token = {.offset = position};
  if (position == text.size())
    return;
  char first = text[position];
  if (first == '\n') {
    token.kind = Token::Kind::LineEnd;
    ++position;
  } else if (llvm::isDigit(first) || (first == '.' && llvm::isDigit(text[position + 1]))) {
    scanNumber();
  } else if (isNameCharacter(first)) {
    token.kind = Token::Kind::Name;
    scanName(/*withDots=*/dialect == Dialect::Ir);
    if (dialect == Dialect::Model && token.text.size() > limits::nameLength)
      failAt(location(), "a name may have at most {} characters", limits::nameLength);
  } else if (first == '"' || first == '\'') {
    scanString();
  } else {
    scanSymbol();
  }
}

void Lexer::scanName(bool withDots) {
  const std::string &text = source->text;
  while (isNameCharacter(text[position]) || (withDots && text[position] == '.'))
    token.text += text[position++];
}

void Lexer::scanNumber() {
  const std::string &text = source->text;
  auto isExponentSign = [&] {
    return (text[position] == '-' || text[position] == '+') &&
           llvm::toLower(text[position - 1]) == 'e';
  };
  token.kind = Token::Kind::Number;
  while (isNameCharacter(text[position]) || text[position] == '.' || isExponentSign())
    token.text += text[position++];
  const char *last = token.text.data() + token.text.size();
  auto [end, problem] = std::from_chars(token.text.data(), last, token.number);
  if (end != last)
    failAt(location(), "'{}' is not a number", token.text);
  if (problem != std::errc())
    failAt(location(), "the number {} is out of range", token.text);
  if (dialect == Dialect::Ir && llvm::all_of(token.text, llvm::isDigit))
    token.kind = Token::Kind::Int;
}

void Lexer::scanString() {
  const std::string &text = source->text;
  size_t end = text.find_first_of(std::string{text[position], '"', '\n'}, position + 1);
  if (end == std::string::npos || text[end] != text[position])
    failAt(location(), "this string has no closing quote");
  token.kind = Token::Kind::String;
  token.text = text.substr(position + 1, end - position - 1);
  position = end + 1;
}

void Lexer::scanSymbol() {
  std::string_view rest = std::string_view(source->text).substr(position);
  if (static_cast<uint8_t>(rest[0]) >= 0x80) {
    const auto *bytes = reinterpret_cast<const llvm::UTF8 *>(rest.data());
    llvm::UTF32 code = 0;
    if (llvm::convertUTF8Sequence(&bytes, bytes + rest.size(), &code, llvm::strictConversion) !=
        llvm::conversionOK)
      failAt(location(), "this is not UTF-8; save the file in that encoding");
    failAt(location(),
           "unexpected character U+{:04X}; only comments and strings may go beyond ASCII", code);
  }
  if (!llvm::isPrint(rest[0]))
    failAt(location(), "unexpected control character {}", static_cast<int>(rest[0]));
  token.kind = Token::Kind::Symbol;
  token.text = rest.substr(0, 1);
  for (std::string_view symbol :
       {"=>", "==", "!=", "<=", ">=", "**", "//", "->", "&&", "||", "+=", "..."})
    if (rest.starts_with(symbol))
      token.text = symbol;
  if (at("(") || at("["))
    openBrackets.push_back(position);
  else if ((at(")") || at("]")) && !openBrackets.empty())
    openBrackets.pop_back();
  position += token.text.size();
}

bool Lexer::at(std::string_view text) const {
  return token.kind != Token::Kind::String && token.text == text;
}

bool Lexer::followedBy(char symbol) const {
  const std::string &text = source->text;
  size_t after = text.find_first_not_of(" \t", position);
  return after != std::string::npos && text[after] == symbol && text[after + 1] != '=' &&
         text[after + 1] != '>';
}

Token Lexer::next() {
  Token taken = std::move(token);
  scan();
  return taken;
}

bool Lexer::accept(std::string_view text) {
  if (!at(text))
    return false;
  next();
  return true;
}

bool Lexer::acceptKeyword(std::string_view word) { return !followedBy('=') && accept(word); }

void Lexer::expect(std::string_view text) {
  if (!accept(text))
    failExpecting(formatted("'{}'", text));
}

void Lexer::failExpecting(std::string_view what) const {
  // An unclosed bracket swallows the line end, so the fault shows only on a later line.
  if (dialect == Dialect::Model && !openBrackets.empty() && openBrackets.back() != token.offset) {
    Location open{source, openBrackets.back()};
    size_t lineStart = source->text.rfind('\n', token.offset) + 1;
    bool startsLine = source->text.find_first_not_of(" \t", lineStart) == token.offset;
    if (token.kind == Token::Kind::End || (startsLine && token.kind == Token::Kind::Name))
      failAt(open, "this '{}' is not closed: expected {} before line {}", source->text[open.offset],
             what, location().line());
  }
  std::string found = token.kind == Token::Kind::End       ? "the end of the file"
                      : token.kind == Token::Kind::LineEnd ? "the end of the line"
                      : token.kind == Token::Kind::String  ? "a string"
                                                           : "'" + token.text + "'";
  const char *hint = at("**") || at("^") ? "; a power is written pow(a, b)"
                     : at("//")          ? "; a comment starts with '#'"
                                         : "";
  failAt(location(), "expected {}, but found {}{}", what, found, hint);
}

std::string Lexer::name(std::string_view what) {
  if (token.kind != Token::Kind::Name)
    failExpecting(what);
  return next().text;
}

std::string Lexer::dottedName() {
  if (token.kind == Token::Kind::Name)
    scanName(/*withDots=*/true);
  return name();
}

std::string Lexer::string() {
  if (token.kind != Token::Kind::String)
    failExpecting("a string");
  return next().text;
}

int64_t Lexer::integer() {
  int64_t sign = accept("-") ? -1 : 1, value = 0;
  const std::string &digits = token.text;
  if (token.kind == Token::Kind::String || digits.empty() || !llvm::all_of(digits, llvm::isDigit))
    failExpecting("an integer");
  if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc())
    failAt(location(), "the number {} is out of range", digits);
  next();
  return sign * value;
}

double Lexer::real() {
  double sign = accept("-") ? -1 : 1;
  if (at("inf") || at("nan"))
    return sign * (next().text == "inf" ? HUGE_VAL : std::nan(""));
  if (token.kind != Token::Kind::Number && token.kind != Token::Kind::Int)
    failExpecting("a number");
  return sign * next().number;
}

std::string Lexer::restOfLine() {
  position = std::min(source->text.find('\n', token.offset), source->text.size());
  std::string line = source->text.substr(token.offset, position - token.offset);
  scan();
  return line;
}

bool Lexer::skipLineEnds() {
  while (token.kind == Token::Kind::LineEnd)
    next();
  return token.kind != Token::Kind::End;
}

void Lexer::expectLineEnd() {
  if (token.kind != Token::Kind::LineEnd && token.kind != Token::Kind::End)
    failExpecting("the end of the line");
}

} // namespace fusec
