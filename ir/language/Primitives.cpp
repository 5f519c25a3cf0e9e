// Calls of primitives: their nodes, and what folds away.
#include "ir/graph/Ops.h"
#include "ir/language/Evaluator.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace fusec {

Node Evaluator::makeNode(Op op) const {
  return {.op = op, .origin = builder.origin, .location = builder.location};
}

Operand Evaluator::combine(Op op, const Operand &a, const Operand &b, const std::string &name) {
  Node node = makeNode(op);
  node.inputs = {tensor(a, name), tensor(b, name)};
  return Operand::tensor(builder.addAs(name, std::move(node)));
}

std::optional<Operand> Evaluator::simplify(Op op, const Arguments &arguments,
                                           const std::string &name) {
  llvm::SmallVector<double, 3> numbers;
  for (const auto &argument : arguments)
    if (argument->isNumber())
      numbers.push_back(argument->number());
  if (numbers.size() == arguments.size() && op != Op::IfTraining) {
    double folded = foldElementwise(op, numbers);
    if (!std::isfinite(folded))
      failAt(builder.location, "this gives {}, which is not a finite number",
             std::isnan(folded) ? "NaN" : printAttribute(folded));
    return Attribute(folded);
  }
  // Rules see a model as it is written.
  if (!expands || arguments.size() != 2)
    return {};
  const Operand &a = *arguments[0], &b = *arguments[1];
  auto is = [](const Operand &value, double number) { return value == Operand(number); };
  if (b.isTensor() && ((op == Op::Add && is(a, 0)) || (op == Op::Mul && is(a, 1))))
    return b;
  if (a.isTensor() && (op == Op::Add || op == Op::Sub) && is(b, 0))
    return a;
  if (a.isTensor() && (op == Op::Mul || op == Op::Div || op == Op::Pow) && is(b, 1))
    return a;
  if (op == Op::Pow && is(b, 2))
    return combine(Op::Mul, a, a, name);
  return {};
}

Operand Evaluator::reduction(Node node, const Operand &input, const std::string &name) {
  const auto *written = std::get_if<std::string>(&node.attributes["over"]);
  if (!written)
    failAt(node.location, "'over' of {} must be a list of axes, such as [h, w]", calleeOf(node));
  node.inputs = {input.node};
  const Shape &shape = builder.graph[input.node].shape;
  for (const std::string &axis : splitAxes(*written))
    if (!isImageAxis(axis) && axis != "d" && findAxis(shape, axis) < 0)
      failAt(node.location, "{} has no axis {} to reduce", printShape(shape), axis);
  Shape reduced = shape;
  llvm::erase_if(reduced, [&](const Axis &axis) { return !hasAxis(*written, axis.name); });
  std::string over = axesOf(reduced);
  auto count = static_cast<double>(elementCount(reduced));
  // A definition serves tensors of any axes; on a line of the model, this is a mistake.
  if (over.empty() && !inDefinition)
    failAt(node.location, "{} has nothing to reduce: {} has none of the axes in 'over'",
           calleeOf(node), printShape(shape));
  node.attributes["over"] = over;
  inferShape(builder.graph, node);
  // The size of n is known only when the step runs: the last batch may be smaller.
  if (node.op == Op::Count && !hasAxis(over, batchAxis))
    return Attribute(count / std::max(1.0, node.number("groups")));
  if (over.empty())
    return node.op == Op::Var ? combine(Op::Mul, input, Attribute(0.0), name) : input;
  return Operand::tensor(builder.addAs(name, std::move(node)));
}

Operand Evaluator::primitive(const Definition &definition, const Arguments &arguments,
                             const std::string &name) {
  const OpInfo &info = opInfo(*definition.primitive);
  Node node = makeNode(info.op);
  if (info.elementwise && worksOnElements(arguments))
    return onElements(info.op, arguments, name);
  if (info.elementwise) {
    if (std::optional<Operand> simpler = simplify(info.op, arguments, name))
      return *simpler;
    for (const auto &argument : arguments)
      node.inputs.push_back(tensor(*argument, name));
    return Operand::tensor(builder.addAs(name, std::move(node)));
  }

  if (info.op == Op::SampleNumber)
    return sampleNumber(std::move(node), *arguments[0], name);
  for (size_t i = 0; i < arguments.size(); ++i) {
    bool wantsTensor = static_cast<int>(i) < info.minInputs;
    if (arguments[i]->element)
      failAt(node.location,
             "{} needs a whole tensor, but this is one element of a formula; give it a line of its "
             "own",
             info.name);
    if (arguments[i]->isTensor() != wantsTensor)
      failAt(node.location, "'{}' of {} {} be a tensor", definition.arguments[i].name, info.name,
             wantsTensor ? "must" : "cannot");
    if (wantsTensor)
      node.inputs.push_back(arguments[i]->node);
    else
      node.attributes[definition.arguments[i].name] = arguments[i]->attribute;
  }
  if (info.op == Op::Input || info.op == Op::Target)
    return input(std::move(node), name);
  if (node.attributes.contains("over"))
    return reduction(std::move(node), *arguments[0], name);
  return Operand::tensor(builder.addAs(name, std::move(node)));
}

} // namespace fusec
