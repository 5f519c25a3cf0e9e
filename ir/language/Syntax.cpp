#include "ir/language/Syntax.h"

#include "ir/support/Limits.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>

namespace fusec {
namespace {

constexpr int notPrecedence = 3, negationPrecedence = 7;

/// Of a binary operator; 0 for anything else.
int precedenceOf(std::string_view symbol) {
  static constexpr std::pair<std::string_view, int> table[] = {
      {"or", 1}, {"and", 2}, {"<", 4}, {"<=", 4}, {">", 4}, {">=", 4}, {"==", 4},
      {"!=", 4}, {"+", 5},   {"-", 5}, {"*", 6},  {"/", 6}, {"%", 6}};
  for (const auto &[known, precedence] : table)
    if (known == symbol)
      return precedence;
  return 0;
}

void checkDepth(int depth, const Location &location) {
  if (depth > limits::expressionDepth)
    failAt(location, "an expression may be at most {} levels deep; split it over several lines",
           limits::expressionDepth);
}

void append(Syntax &parent, Syntax arg) {
  parent.depth = std::max(parent.depth, arg.depth + 1);
  checkDepth(parent.depth, parent.location);
  parent.args.push_back(std::move(arg));
}

std::string printArguments(const Syntax &syntax) {
  std::vector<std::string> parts;
  for (const Syntax &arg : syntax.args)
    parts.push_back((arg.keyword.empty() ? "" : arg.keyword + "=") + printSyntax(arg));
  return llvm::join(parts, ", ");
}

std::string printOperand(const Syntax &syntax, int lowest) {
  int precedence = syntax.name == "not" ? notPrecedence : precedenceOf(syntax.name);
  bool bracket = syntax.kind == Syntax::Kind::Call && precedence > 0 && precedence < lowest;
  return bracket ? "(" + printSyntax(syntax) + ")" : printSyntax(syntax);
}

} // namespace

bool isOperatorSymbol(const std::string &name) {
  return precedenceOf(name) > 0 || name == "neg-" || name == "not";
}

Syntax Parser::operation(int lowestPrecedence) {
  checkDepth(++depth, location());
  Syntax left = operand();
  while (peek().kind != Token::Kind::String && precedenceOf(peek().text) > lowestPrecedence) {
    Syntax call{.kind = Syntax::Kind::Call, .location = location(), .name = next().text};
    append(call, std::move(left));
    append(call, operation(precedenceOf(call.name)));
    if (call.name[0] == '>') {
      call.name[0] = '<';
      std::swap(call.args[0], call.args[1]);
    }
    left = std::move(call);
  }
  --depth;
  return left;
}

Syntax Parser::operand() {
  Syntax syntax{.location = location()};
  if (at("-") || at("not")) {
    syntax.kind = Syntax::Kind::Call;
    syntax.name = next().text == "-" ? "neg-" : "not";
    append(syntax, operation(syntax.name == "not" ? notPrecedence : negationPrecedence));
  } else if (accept("+")) {
    return operation(negationPrecedence);
  } else if (accept("(")) {
    syntax = expression();
    expect(")");
  } else if (accept("[")) {
    syntax.kind = Syntax::Kind::List;
    readArguments(syntax, "]");
  } else if (at("true") || at("false")) {
    syntax.literal = next().text == "true" ? 1.0 : 0.0;
  } else if (peek().kind == Token::Kind::Number) {
    syntax.literal = next().number;
  } else if (peek().kind == Token::Kind::String) {
    syntax.literal = next().text;
  } else {
    return nameOrCall();
  }
  return syntax;
}

Syntax Parser::nameOrCall() {
  Syntax syntax{.kind = Syntax::Kind::Name, .location = location(), .name = name("an expression")};
  if (accept("@")) {
    syntax.label = syntax.name;
    syntax.location = location();
    syntax.name = name("an operator");
    if (!at("("))
      failExpecting("'('");
  }
  if (accept("(")) {
    syntax.kind = Syntax::Kind::Call;
    readArguments(syntax, ")");
  }
  return syntax;
}

void Parser::readArguments(Syntax &parent, std::string_view close) {
  while (!accept(close)) {
    append(parent, parent.kind == Syntax::Kind::List ? expression() : argument());
    if (!at(close) && !accept(","))
      failExpecting(formatted("',' or '{}'", close));
  }
}

Syntax Parser::argument() {
  if (peek().kind != Token::Kind::Name || !followedBy('='))
    return expression();
  Token keyword = next();
  next();
  Syntax value = expression();
  value.keyword = keyword.text;
  value.keywordOffset = keyword.offset;
  return value;
}

ModelStatement Parser::declaration(ModelStatement::Kind kind) {
  ModelStatement statement{.kind = kind, .location = location(), .name = name("a statement")};
  bool stored = kind == ModelStatement::Kind::Param || kind == ModelStatement::Kind::State;
  if (stored && at("[")) {
    statement.axes = axisLetters(operand());
    if (statement.axes.starts_with('n'))
      failAt(statement.location, "'{}' cannot have the batch axis n", statement.name);
  }
  if (!at("=") && kind == ModelStatement::Kind::Let) {
    std::string hint = suggestion(statement.name, {"const", "def", "import", "output", "train",
                                                   "param", "state", "update", "return"});
    failAt(statement.location, "expected a statement, such as 'name = ...', but found '{}'{}",
           statement.name, hint.find("'" + statement.name + "'") == std::string::npos ? hint : "");
  }
  expect("=");
  statement.value = expression();
  return statement;
}

ModelStatement Parser::statement() {
  using enum ModelStatement::Kind;
  Location start = location();
  for (auto [word, kind] : {std::pair{"param", Param}, {"state", State}, {"update", Update}})
    if (acceptKeyword(word))
      return declaration(kind);
  for (auto [word, kind] : {std::pair{"require", Require}, {"return", Return}, {"output", Output}})
    if (acceptKeyword(word))
      return {.kind = kind, .location = start, .name = word, .value = expression()};
  if (!acceptKeyword("train"))
    return declaration(Let);
  Syntax settings{.kind = Syntax::Kind::Call, .location = start, .name = "train"};
  do
    append(settings, argument());
  while (accept(","));
  return {.kind = Train, .location = start, .name = "train", .value = std::move(settings)};
}

std::string axisLetters(const Syntax &list) {
  std::string_view order = "nchw";
  std::string letters;
  for (const Syntax &axis : list.args) {
    if (axis.kind != Syntax::Kind::Name || axis.name.size() != 1 ||
        order.find(axis.name) == std::string::npos)
      failAt(axis.location, "unknown axis '{}'; the axes are n, c, h and w", printSyntax(axis));
    if (letters.find(axis.name) != std::string::npos)
      failAt(axis.location, "the axis {} is listed twice", axis.name);
    letters += axis.name;
  }
  std::ranges::sort(letters, {}, [&](char letter) { return order.find(letter); });
  return letters;
}

std::string printAttribute(const Attribute &value) {
  if (const auto *number = std::get_if<double>(&value))
    return formatted("{}", *number);
  if (const auto *text = std::get_if<std::string>(&value))
    return '"' + *text + '"';
  std::vector<std::string> parts;
  for (double item : numbersOf(value))
    parts.push_back(formatted("{}", item));
  return "[" + llvm::join(parts, ", ") + "]";
}

std::string printSyntax(const Syntax &syntax) {
  if (syntax.kind == Syntax::Kind::Literal)
    return printAttribute(syntax.literal);
  if (syntax.kind == Syntax::Kind::Name)
    return syntax.name;
  if (syntax.kind == Syntax::Kind::List)
    return "[" + printArguments(syntax) + "]";
  if (syntax.name == "neg-")
    return "-" + printOperand(syntax.args[0], negationPrecedence);
  if (syntax.name == "not")
    return "not " + printOperand(syntax.args[0], notPrecedence);
  if (int precedence = precedenceOf(syntax.name))
    return formatted("{} {} {}", printOperand(syntax.args[0], precedence), syntax.name,
                     printOperand(syntax.args[1], precedence + 1));
  return (syntax.label.empty() ? "" : syntax.label + "@") + syntax.name + "(" +
         printArguments(syntax) + ")";
}

std::string printStatement(const ModelStatement &statement) {
  using enum ModelStatement::Kind;
  if (statement.kind == Train)
    return "train " + printArguments(statement.value);
  if (statement.kind == Require || statement.kind == Return || statement.kind == Output)
    return statement.name + " " + printSyntax(statement.value);
  std::string axes;
  for (char letter : statement.axes)
    axes += formatted("{}{}", axes.empty() ? "[" : ", ", letter);
  const char *keyword = statement.kind == Param    ? "param "
                        : statement.kind == State  ? "state "
                        : statement.kind == Update ? "update "
                                                   : "";
  return formatted("{}{}{}{} = {}", keyword, statement.name, axes, axes.empty() ? "" : "]",
                   printSyntax(statement.value));
}

} // namespace fusec
