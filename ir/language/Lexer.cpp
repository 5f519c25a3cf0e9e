// The half of Parser that makes tokens.
#include "ir/language/Syntax.h"
#include "ir/support/Limits.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/ConvertUTF.h>

#include <charconv>

namespace fusec {

static bool isNameCharacter(char c) { return llvm::isAlnum(c) || c == '_'; }

Parser::Parser(std::shared_ptr<const SourceFile> source) : source(std::move(source)) { scan(); }

void Parser::scan() {
  const std::string &text = source->text;
  for (; position < text.size(); ++position) {
    if (text[position] == '#')
      position = std::min(text.find('\n', position), text.size()) - 1;
    else if (!llvm::isSpace(text[position]) || (text[position] == '\n' && openBrackets.empty()))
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
    while (isNameCharacter(text[position]))
      token.text += text[position++];
    if (token.text.size() > limits::nameLength)
      failAt(location(), "a name may have at most {} characters", limits::nameLength);
  } else if (first == '"' || first == '\'') {
    scanString();
  } else {
    scanSymbol();
  }
}

void Parser::scanNumber() {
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
}

void Parser::scanString() {
  const std::string &text = source->text;
  size_t end = text.find_first_of(std::string{text[position], '"', '\n'}, position + 1);
  if (end == std::string::npos || text[end] != text[position])
    failAt(location(), "this string has no closing quote");
  token.kind = Token::Kind::String;
  token.text = text.substr(position + 1, end - position - 1);
  position = end + 1;
}

void Parser::scanSymbol() {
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
  for (std::string_view pair : {"=>", "==", "!=", "<=", ">=", "**", "//", "->"})
    if (rest.starts_with(pair))
      token.text = pair;
  if (at("(") || at("["))
    openBrackets.push_back(position);
  else if ((at(")") || at("]")) && !openBrackets.empty())
    openBrackets.pop_back();
  position += token.text.size();
}

bool Parser::at(std::string_view text) const {
  return token.kind != Token::Kind::String && token.text == text;
}

bool Parser::followedBy(char symbol) const {
  const std::string &text = source->text;
  size_t after = text.find_first_not_of(" \t", position);
  return after != std::string::npos && text[after] == symbol && text[after + 1] != '=' &&
         text[after + 1] != '>';
}

Token Parser::next() {
  Token taken = std::move(token);
  scan();
  return taken;
}

bool Parser::accept(std::string_view text) {
  if (!at(text))
    return false;
  next();
  return true;
}

bool Parser::acceptKeyword(std::string_view word) { return !followedBy('=') && accept(word); }

void Parser::expect(std::string_view text) {
  if (!accept(text))
    failExpecting(formatted("'{}'", text));
}

void Parser::failExpecting(std::string_view what) const {
  // An unclosed bracket swallows the line end, so the fault shows only on a later line.
  if (!openBrackets.empty() && openBrackets.back() != token.offset) {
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

std::string Parser::name(std::string_view what) {
  if (token.kind != Token::Kind::Name)
    failExpecting(what);
  return next().text;
}

std::string Parser::dottedName() {
  const std::string &text = source->text;
  while (token.kind == Token::Kind::Name &&
         (isNameCharacter(text[position]) || text[position] == '.'))
    token.text += text[position++];
  return name();
}

bool Parser::skipLineEnds() {
  while (token.kind == Token::Kind::LineEnd)
    next();
  return token.kind != Token::Kind::End;
}

void Parser::expectLineEnd() {
  if (token.kind != Token::Kind::LineEnd && token.kind != Token::Kind::End)
    failExpecting("the end of the line");
}

} // namespace fusec
