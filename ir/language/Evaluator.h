// Turns expressions into nodes. Models, expansion and rules all go through it.
#pragma once

#include "ir/graph/Elementwise.h"
#include "ir/graph/GraphBuilder.h"
#include "ir/language/Library.h"

namespace fusec {

/// A tensor, or something known while compiling: a number, a string, sizes, or axes as letters.
struct Operand {
  Operand() = default;
  Operand(Attribute attribute) : attribute(std::move(attribute)) {} // NOLINT: converts on purpose.
  static Operand tensor(NodeId node) {
    Operand value;
    value.node = node;
    return value;
  }
  [[nodiscard]] bool isTensor() const { return node >= 0; }
  [[nodiscard]] bool isNumber() const { return !isTensor() && attribute.index() == 0; }
  [[nodiscard]] double number() const { return std::get<double>(attribute); }
  bool operator==(const Operand &) const = default;

  NodeId node = -1;
  Attribute attribute;
};

using Scope = std::map<std::string, Operand>;
/// One for each argument of a definition; empty for one that takes its default.
using Arguments = std::vector<std::optional<Operand>>;

[[noreturn]] void failUnknownName(const Syntax &name, const Scope &scope);

/// The arguments that a node was made from. Folding makes a Constant input a number again.
Arguments argumentsOf(const Graph &graph, const Node &node, const Definition &definition,
                      bool foldsConstants = true);

/// Appends a layer's weight and bias, named after `name`, to its inputs.
void addLayerParameters(GraphBuilder &builder, Node &layer, const std::string &name);

/// The value of an expression that needs no graph, in a scope without tensors.
Attribute evaluateConstant(const Syntax &syntax, const Scope &scope, const Library &library);

/// The default of an argument, given those before it; none if it has no default or needs a tensor.
std::optional<Attribute> defaultOf(const Definition &definition, size_t index,
                                   const Arguments &arguments, const Library &library);

class Evaluator {
public:
  /// Unless it expands, only blocks are inlined, and layers get no parameters.
  Evaluator(GraphBuilder &builder, const Library &library, bool expands = false)
      : builder(builder), library(library), expands(expands) {}

  /// The call that has parameters takes the line's `name`, or else the outermost one does. Other
  /// nodes are "<name>.<operator>".
  Operand line(const Syntax &syntax, const Scope &scope, const std::string &name);
  /// The same for an expression of numbers.
  double number(const Syntax &syntax, const Scope &scope);

  /// Calls a definition at builder.location. The result and its parameters are named `name`.
  Operand apply(const Definition &definition, const Arguments &arguments, const std::string &name);
  /// Makes a Constant of a number.
  NodeId tensor(const Operand &value, const std::string &name);

  int64_t batch = 1;           ///< The size of an input's axis n.
  bool oneLayerPerLine = true; ///< If not, each of several layers gets "<name>.<operator>".

private:
  struct Line {
    const Scope &scope;
    const std::string &name;
    const Syntax *named;
  };

  const Syntax *namedCall(const Syntax &syntax) const;
  void locate(const Location &location);
  Operand evaluate(const Syntax &syntax, const Line &line);
  Operand list(const Syntax &syntax, const Line &line, bool wantsSizes);
  Operand logic(const Syntax &syntax, const Line &line);
  Operand call(const Syntax &syntax, const Line &line);
  Operand fallback(const Definition &definition, size_t index, const Arguments &arguments);

  Operand primitive(const Definition &definition, const Arguments &arguments,
                    const std::string &name);
  std::optional<Operand> simplify(Op op, const Arguments &arguments, const std::string &name);
  Operand reduction(Node node, const Operand &input, const std::string &name);
  Operand input(Node node, const std::string &name);
  Operand keepAsCall(const Definition &definition, const Arguments &arguments,
                     const std::string &name);
  Operand inlineBody(const Definition &definition, const Arguments &arguments,
                     const std::string &name);
  Operand runBody(const Definition &definition, const Arguments &arguments,
                  const std::string &name);
  Operand declare(const ModelStatement &statement, const Scope &scope, const Arguments &arguments,
                  const std::string &name);
  void update(const ModelStatement &statement, const Scope &scope, const std::string &name);
  [[nodiscard]] Node makeNode(Op op) const;
  Operand combine(Op op, const Operand &a, const Operand &b, const std::string &name);

  GraphBuilder &builder;
  const Library &library;
  bool expands;
  bool inBuiltIn = false; ///< Errors and nodes then keep the location of the user's call.
  bool inDefinition = false;
  int depth = 0, terms = 0;
};

} // namespace fusec
