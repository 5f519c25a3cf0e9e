// The library's `intrinsic` functions: questions about shapes and lists, and random numbers.
#include "ir/language/Elements.h"
#include "ir/language/Evaluator.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace fusec {

int nextRandomStream(const Graph &graph) {
  int next = firstModelStream;
  for (const Node &node : graph.nodes)
    if (node.op == Op::Uniform)
      next = std::max(next, static_cast<int>(node.integer("stream")) + 1);
  return next;
}

Operand Evaluator::random(const Operand &like, const std::string &name) {
  if (!like.isTensor() && !indexing)
    failAt(builder.location, "random numbers need a shape: write random(x), or a formula such as "
                             "noise[n, c] = random()");
  if (!like.isTensor() && indexing->initialDraws)
    return operandOf(fusec::call(
        "uniform", {integer((*indexing->initialDraws)++), flatIndex(indexing->indices)}));
  Node node = makeNode(Op::Uniform);
  node.shape = like.isTensor() ? builder.graph[like.node].shape : indexing->indices;
  node.attributes["stream"] = static_cast<double>(nextRandomStream(builder.graph));
  return Operand::tensor(builder.addAs(name, std::move(node)));
}

Operand Evaluator::sizeOf(const Shape &shape, const Operand &axis) const {
  int at = -1;
  if (axis.isString()) {
    if (std::vector<std::string> names = splitAxes(std::get<std::string>(axis.attribute));
        names.size() == 1)
      at = findAxis(shape, names[0]);
  } else if (axis.isNumber() && axis.number() >= 0 &&
             axis.number() < static_cast<double>(shape.size()) &&
             asIndex(elementOf(axis.number()))) {
    at = static_cast<int>(axis.number());
  }
  if (at < 0)
    failAt(builder.location, "{} has no axis {}", printShape(shape), describe(axis));
  if (shape[at].name == batchAxis)
    failAt(builder.location,
           "the last batch may be smaller, so n has no fixed size; use count(x, over=[n])");
  return Attribute(static_cast<double>(shape[at].size));
}

Operand Evaluator::intrinsic(const Definition &definition, const Arguments &arguments,
                             const std::string &name) {
  const std::string &function = definition.name;
  const Operand &first = *arguments.front(), &last = *arguments.back();
  auto answer = [](auto number) { return Attribute(static_cast<double>(number)); };
  if (function == "random")
    return random(first, name);

  std::vector<double> items =
      first.isNumber() || first.isList() ? numbersOf(first.attribute) : std::vector<double>();
  if (function == "length")
    return answer(first.isString() ? splitAxes(std::get<std::string>(first.attribute)).size()
                                   : items.size());
  if (function == "whole")
    return answer(!items.empty() && last.isNumber() && llvm::all_of(items, [&](double item) {
      return item >= last.number() && asIndex(elementOf(item));
    }));
  if (function == "item") {
    Expr at = last.isNumber() ? asIndex(elementOf(last.number())) : Expr();
    if (items.empty() || !at || at->integer < 0)
      failAt(builder.location,
             "item takes a number or a list, and a position from 0; not {} and {}", describe(first),
             describe(last));
    return answer(items[at->integer % items.size()]);
  }

  if (!first.isTensor())
    failAt(builder.location, "{} needs a tensor, not {}", function, describe(first));
  const Shape &shape = builder.graph[first.node].shape;
  if (function == "size")
    return sizeOf(shape, last);
  if (function == "rank")
    return answer(shape.size());
  if (function == "elements")
    return answer(elementCount(sampleOf(shape)));
  if (function == "position") {
    if (!indexing)
      failAt(builder.location, "position can only be inside a formula");
    for (const Axis &axis : sampleOf(shape))
      (void)indexFor(axis, first.node);
    return operandOf(flatIndex(sampleOf(shape)));
  }
  if (!last.isString())
    failAt(builder.location, "{} needs a list of axes, not {}", function, describe(last));
  const auto &axes = std::get<std::string>(last.attribute);
  if (function == "axes") {
    std::vector<std::string> names = splitAxes(axesOf(shape));
    std::erase_if(names, [&](const std::string &axis) { return hasAxis(axes, axis); });
    return Attribute(sortedAxes(std::move(names)));
  }
  if (function == "laid_out")
    return answer(axesOf(shape) == axes);
  return answer(llvm::all_of(splitAxes(axes),
                             [&](const std::string &axis) { return findAxis(shape, axis) >= 0; }));
}

} // namespace fusec
