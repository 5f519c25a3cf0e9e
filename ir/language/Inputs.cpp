// The primitives that read a step's samples.
#include "ir/graph/Ops.h"
#include "ir/language/Evaluator.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec {

/// Takes the attribute 'shape' off a node.
static std::vector<int64_t> takeSizes(Node &node) {
  Attribute shape = node.attributes.extract("shape").mapped();
  if (shape == Attribute(std::string()) || (shape.index() > 1 && numbersOf(shape).empty()))
    return {};
  if (shape.index() <= 1)
    failAt(node.location, "'shape' of {} is that of one sample, in brackets", calleeOf(node));
  const auto *sizes = std::get_if<std::vector<int64_t>>(&shape);
  if (!sizes || llvm::any_of(*sizes, [](int64_t size) { return size < 1; }))
    failAt(node.location, "a size is a whole number from 1 to {}", maxTensorElements);
  return *sizes;
}

Operand Evaluator::input(Node node, const std::string &name) {
  Attributes &given = node.attributes;
  std::vector<int64_t> sizes = takeSizes(node);
  bool isInput = node.op == Op::Input;
  if (int64_t classes = isInput ? 0 : node.integer("classes"); classes != 0) {
    if (classes < 1 || sizes.size() > 3)
      failAt(node.location, "a target with classes has at least one, and the shape [], [width], "
                            "[height, width] or [depth, height, width]");
    sizes.insert(sizes.begin(), classes);
  }
  if (sizes.size() >= mostUsualAxes || (isInput && sizes.empty()))
    failAt(node.location,
           "'shape' of {} is that of one sample: [channels, depth, height, width], [channels, "
           "height, width], [channels, length] or "
           "[features]",
           calleeOf(node));
  sizes.insert(sizes.begin(), batch);
  node.shape = usualShape(sizes);

  if (!isInput) {
    if (numbersOf(given["ignore"]).empty())
      given.erase("ignore");
    else if (node.integer("classes") == 0 || given["ignore"].index() != 0)
      failAt(node.location, "'ignore' is one whole number, and needs 'classes'");
    return Operand::tensor(builder.addAs(name, std::move(node)));
  }
  if (node.number("raw") == 0) // A checkpoint knows its model by the attributes.
    given.erase("raw");
  if (given["mean"].index() <= 1 && given["std"].index() <= 1)
    return Operand::tensor(builder.addAs(name, std::move(node)));
  if (llvm::any_of(numbersOf(given["std"]), [](double value) { return value <= 0; }))
    failAt(node.location, "'std' of input must be above 0, not {}", printAttribute(given["std"]));
  Arguments arguments = {{}, std::exchange(given["mean"], 0.0), std::exchange(given["std"], 1.0)};
  arguments[0] =
      Operand::tensor(builder.addAs(builder.uniqueName(name + ".stored"), std::move(node)));
  return apply(*Library::builtIn()->find("_standardize"), arguments, name);
}

Operand Evaluator::sampleNumber(Node node, const Operand &like, const std::string &name) {
  if (!like.isTensor() || findAxis(builder.graph[like.node].shape, batchAxis) != 0)
    failAt(node.location, "sample_number needs a tensor with the axis n, not {}", describe(like));
  node.shape = {builder.graph[like.node].shape[0]};
  return Operand::tensor(builder.addAs(name, std::move(node)));
}

} // namespace fusec
