// Expressions and the bodies of definitions. ir/language/Primitives.cpp has the calls of
// primitives.
#include "ir/language/Evaluator.h"

#include "ir/graph/Ops.h"
#include "ir/support/Limits.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/SaveAndRestore.h>

#include <cmath>

namespace fusec {

void failUnknownName(const Syntax &name, const Scope &scope) {
  std::vector<std::string> known = {"true", "false"};
  for (const auto &[visible, value] : scope)
    known.push_back(visible);
  failAt(name.location, "unknown name '{}'{}", name.name, suggestion(name.name, known));
}

Arguments argumentsOf(const Graph &graph, const Node &node, const Definition &definition,
                      bool foldsConstants) {
  Arguments arguments;
  size_t inputs = 0;
  for (const Definition::Argument &argument : definition.arguments) {
    if (auto found = node.attributes.find(argument.name); found != node.attributes.end())
      arguments.emplace_back(found->second);
    else if (inputs == node.inputs.size())
      arguments.emplace_back();
    else if (NodeId input = node.inputs[inputs++];
             foldsConstants && graph[input].op == Op::Constant)
      arguments.emplace_back(graph[input].attributes.at("value"));
    else
      arguments.emplace_back(Operand::tensor(input));
  }
  return arguments;
}

Attribute evaluateConstant(const Syntax &syntax, const Scope &scope, const Library &library) {
  Graph scratch;
  GraphBuilder builder(scratch);
  Operand value = Evaluator(builder, library).line(syntax, scope, "constant");
  if (value.isTensor())
    failAt(syntax.location, "expected a number, a string or a list, but this is a tensor");
  return value.attribute;
}

std::optional<Attribute> defaultOf(const Definition &definition, size_t index,
                                   const Arguments &arguments, const Library &library) {
  const std::optional<Syntax> &written = definition.arguments[index].fallback;
  if (!written)
    return {};
  Scope earlier;
  for (size_t i = 0; i < index; ++i)
    if (arguments[i] && !arguments[i]->isTensor())
      earlier[definition.arguments[i].name] = *arguments[i];
  try {
    return evaluateConstant(*written, earlier, library);
  } catch (const Error &) {
    return {};
  }
}

const Syntax *Evaluator::namedCall(const Syntax &syntax) const {
  std::vector<const Syntax *> layers;
  visitSyntax(syntax, [&](const Syntax &part) {
    const Definition *callee = part.kind == Syntax::Kind::Call ? library.find(part.name) : nullptr;
    if (callee && callee->hasParameters)
      layers.push_back(&part);
  });
  if (layers.size() > 1 && oneLayerPerLine)
    failAt(
        layers[1]->location,
        "{} and {} both have parameters, which take the name of their line; split the line in two",
        layers[0]->name, layers[1]->name);
  return layers.size() > 1 ? nullptr : layers.empty() ? &syntax : layers[0];
}

void Evaluator::locate(const Location &location) {
  if (!inBuiltIn)
    builder.location = location;
}

Operand Evaluator::line(const Syntax &syntax, const Scope &scope, const std::string &name) {
  return evaluate(syntax, {scope, name, namedCall(syntax)});
}

double Evaluator::number(const Syntax &syntax, const Scope &scope) {
  Operand value = line(syntax, scope, builder.uniqueName("number"));
  locate(syntax.location);
  if (!value.isNumber())
    failAt(builder.location, "'{}' must be a number", printSyntax(syntax));
  return value.number();
}

Operand Evaluator::evaluate(const Syntax &syntax, const Line &line) {
  llvm::SaveAndRestore<int> nested(depth, depth + 1);
  if (depth > limits::expandedDepth)
    failAt(builder.location, "with its definitions, an expression may be at most {} levels deep",
           limits::expandedDepth);
  if (++terms > limits::expandedTerms)
    failAt(builder.location, "the model is too large: expanded, it may have at most {} terms",
           limits::expandedTerms);
  if (syntax.kind == Syntax::Kind::Literal)
    return syntax.literal;
  if (syntax.kind == Syntax::Kind::List)
    return list(syntax, line, /*wantsSizes=*/false);
  if (syntax.kind == Syntax::Kind::Call)
    return isOperatorSymbol(syntax.name) && !library.find(syntax.name) ? logic(syntax, line)
                                                                       : call(syntax, line);
  auto found = line.scope.find(syntax.name);
  if (found == line.scope.end())
    failUnknownName(syntax, line.scope);
  return found->second;
}

Operand Evaluator::list(const Syntax &syntax, const Line &line, bool wantsSizes) {
  auto isAxis = [&](const Syntax &item) {
    return item.kind == Syntax::Kind::Name &&
           (!line.scope.contains(item.name) ||
            (item.name.size() == 1 && llvm::StringRef("nchw").contains(item.name)));
  };
  if (!wantsSizes && (syntax.args.empty() || isAxis(syntax.args[0])))
    return Attribute(axisLetters(syntax));
  std::vector<double> numbers;
  for (const Syntax &item : syntax.args) {
    Operand value = evaluate(item, line);
    if (!value.isNumber())
      failAt(item.location, "a list holds numbers, or the names of axes");
    numbers.push_back(value.number());
  }
  return listOf(std::move(numbers));
}

/// The operators that tensors do not have.
Operand Evaluator::logic(const Syntax &syntax, const Line &line) {
  const std::string &symbol = syntax.name;
  Operand a = evaluate(syntax.args.front(), line);
  Operand b = symbol == "not" ? a : evaluate(syntax.args.back(), line);
  locate(syntax.location);
  auto truth = [](bool holds) { return Attribute(holds ? 1.0 : 0.0); };
  if ((symbol == "==" || symbol == "!=") && !a.isTensor() && !b.isTensor())
    return truth((a == b) == (symbol == "=="));
  if (!a.isNumber() || !b.isNumber())
    failAt(builder.location, "'{}' works only on numbers", symbol);
  if (symbol == "%") {
    if (b.number() == 0)
      failAt(builder.location, "the remainder of a division by zero");
    return Attribute(std::fmod(a.number(), b.number()));
  }
  bool left = a.number() != 0, right = b.number() != 0;
  return truth(symbol == "not" ? !left : symbol == "and" ? left && right : left || right);
}

Operand Evaluator::call(const Syntax &syntax, const Line &line) {
  if (!syntax.label.empty())
    failAt(syntax.location, "only the pattern of a rule can have labels");
  const Definition &callee = library.resolve(syntax);
  Arguments arguments;
  for (const Syntax *arg : bindArguments(callee, syntax)) {
    if (!arg)
      arguments.emplace_back();
    else if (callee.primitive == Op::Input && arg->kind == Syntax::Kind::List)
      arguments.emplace_back(list(*arg, line, /*wantsSizes=*/true));
    else
      arguments.emplace_back(evaluate(*arg, line));
  }
  locate(syntax.location);
  if (&syntax == line.named)
    return apply(callee, arguments, line.name);
  std::string what = callee.primitive ? std::string(opInfo(*callee.primitive).name) : callee.name;
  bool makesNode = !callee.primitive || !opInfo(*callee.primitive).elementwise ||
                   callee.primitive == Op::IfTraining ||
                   llvm::any_of(arguments, [](const auto &arg) { return arg && arg->isTensor(); });
  return apply(callee, arguments, makesNode ? builder.uniqueName(line.name + "." + what) : what);
}

Operand Evaluator::fallback(const Definition &definition, size_t index,
                            const Arguments &arguments) {
  const auto &[name, written] = definition.arguments[index];
  if (!written)
    failAt(builder.location, "{} needs the argument '{}'", definition.name, name);
  Scope earlier;
  for (size_t i = 0; i < index; ++i)
    if (arguments[i])
      earlier[definition.arguments[i].name] = *arguments[i];
  llvm::SaveAndRestore<Location> location(builder.location);
  llvm::SaveAndRestore<bool> hidden(inBuiltIn, inBuiltIn || definition.builtIn);
  return evaluate(*written, {earlier, name, nullptr});
}

Operand Evaluator::apply(const Definition &definition, const Arguments &arguments,
                         const std::string &name) {
  Arguments all = arguments;
  for (size_t i = 0; i < all.size(); ++i)
    if (!all[i])
      all[i] = fallback(definition, i, all);
  if (definition.primitive)
    return primitive(definition, all, name);
  bool takesTensor = llvm::any_of(all, [](const auto &arg) { return arg->isTensor(); });
  if (expands || definition.isBlock || !takesTensor)
    return inlineBody(definition, all, name);
  return keepAsCall(definition, all, name);
}

NodeId Evaluator::tensor(const Operand &value, const std::string &name) {
  if (value.isTensor())
    return value.node;
  if (!value.isNumber())
    failAt(builder.location, "expected a tensor or a number, but found {}",
           printAttribute(value.attribute));
  builder.scope = name;
  return builder.constant(value.number());
}

/// The shape comes from expanding the call in a graph of its own, which also checks it.
Operand Evaluator::keepAsCall(const Definition &definition, const Arguments &arguments,
                              const std::string &name) {
  Node node = makeNode(Op::Call);
  node.callee = definition.name;
  Graph scratch;
  Arguments standIns = arguments;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i]->isTensor()) {
      node.attributes[definition.arguments[i].name] = arguments[i]->attribute;
      continue;
    }
    node.inputs.push_back(arguments[i]->node);
    standIns[i]->node = static_cast<NodeId>(scratch.nodes.size());
    scratch.nodes.push_back({.op = Op::Stored, .shape = builder.graph[arguments[i]->node].shape});
  }
  GraphBuilder scratchBuilder(scratch);
  scratchBuilder.location = builder.location;
  Evaluator inner(scratchBuilder, library, /*expands=*/true);
  inner.depth = depth;
  inner.terms = terms;
  node.shape = scratch[inner.tensor(inner.inlineBody(definition, standIns, name), name)].shape;
  terms = inner.terms;
  return Operand::tensor(builder.addAs(name, std::move(node)));
}

Operand Evaluator::inlineBody(const Definition &definition, const Arguments &arguments,
                              const std::string &name) {
  Location site = builder.location;
  llvm::SaveAndRestore<Location> location(builder.location);
  llvm::SaveAndRestore<bool> hidden(inBuiltIn, inBuiltIn || definition.builtIn);
  llvm::SaveAndRestore<bool> inside(inDefinition, true), strict(oneLayerPerLine, true);
  try {
    auto first = static_cast<NodeId>(builder.graph.nodes.size());
    Operand result = runBody(definition, arguments, name);
    // Before expansion, a layer's name is what its parameters will be named after.
    if (expands && result.node >= first && builder.graph[result.node].op != Op::Stored)
      builder.rename(result.node, name);
    return result;
  } catch (Error &error) {
    if (!inBuiltIn)
      error.addNote(site, formatted("in this call of '{}'", definition.name));
    throw;
  }
}

Operand Evaluator::runBody(const Definition &definition, const Arguments &arguments,
                           const std::string &name) {
  using enum ModelStatement::Kind;
  Scope scope;
  for (size_t i = 0; i < arguments.size(); ++i)
    scope[definition.arguments[i].name] = *arguments[i];
  for (const ModelStatement &statement :
       llvm::ArrayRef<ModelStatement>(definition.body).drop_back()) {
    std::string inner = name + "." + statement.name;
    if (statement.kind == Let)
      scope[statement.name] = line(statement.value, scope, inner);
    else if (statement.kind == Param || statement.kind == State)
      scope[statement.name] = declare(statement, scope, arguments, inner);
    else if (statement.kind == Update)
      update(statement, scope, inner + ".next");
    else if (number(statement.value, scope) == 0)
      failAt(builder.location, "{} requires {}", definition.name, printSyntax(statement.value));
  }
  return line(definition.body.back().value, scope, name);
}

Operand Evaluator::declare(const ModelStatement &statement, const Scope &scope,
                           const Arguments &arguments, const std::string &name) {
  double fill = number(statement.value, scope);
  locate(statement.location);
  Node node = makeNode(Op::Stored);
  node.role = statement.kind == ModelStatement::Kind::Param ? Role::Parameter : Role::Statistic;
  node.storage.fill = fill;
  bool hasTensor = !arguments.empty() && arguments[0]->isTensor();
  Shape like = hasTensor ? builder.graph[arguments[0]->node].shape : Shape{};
  for (char letter : statement.axes) {
    int axis = findAxis(like, {letter});
    if (axis < 0)
      failAt(builder.location, "'{}' takes its axis {} from the first argument, which is {}",
             statement.name, letter, hasTensor ? printShape(like) : "no tensor");
    node.shape.push_back(like[axis]);
    node.storage.savedShape.push_back(like[axis].size);
  }
  return Operand::tensor(builder.addAs(name, std::move(node)));
}

void Evaluator::update(const ModelStatement &statement, const Scope &scope,
                       const std::string &name) {
  Operand state = scope.at(statement.name), value = line(statement.value, scope, name);
  locate(statement.location);
  value = Operand::tensor(tensor(value, name));
  Shape target = builder.graph[state.node].shape, given = builder.graph[value.node].shape;
  if (broadcast(target, given, builder.location) != target)
    failAt(builder.location, "'{}' is {}, but its new value is {}; reduce the other axes",
           statement.name, printShape(target), printShape(given));
  if (given != target) {
    Operand zeros = combine(Op::Mul, state, Attribute(0.0), builder.uniqueName(name));
    value = combine(Op::Add, zeros, value, builder.uniqueName(name));
  }
  builder.graph.updates.push_back({state.node, value.node});
}

} // namespace fusec
