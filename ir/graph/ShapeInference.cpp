// The shape of each operator's result, and the checks on its inputs and attributes.
#include "ir/graph/GraphBuilder.h"
#include "ir/graph/Ops.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace fusec {

std::string printShape(const Shape &shape) {
  std::string text;
  for (const Axis &axis : shape)
    text += formatted("{}{}={}", text.empty() ? "" : ", ", axis.name, axis.size);
  return "[" + text + "]";
}

Shape broadcast(const Shape &a, const Shape &b, const Location &location) {
  Shape result = a;
  for (const Axis &axis : b) {
    int at = findAxis(a, axis.name);
    if (at < 0)
      result.push_back(axis);
    else if (a[at].size != axis.size)
      failAt(location, "cannot combine {} with {}: they differ in axis {}", printShape(a),
             printShape(b), axis.name);
  }
  if (result.size() == a.size())
    return a;
  if (result.size() == b.size())
    return b;
  auto rank = [](const Axis &axis) { return std::string_view("nchwoiyx").find(axis.name); };
  std::stable_sort(result.begin(), result.end(),
                   [&](const Axis &x, const Axis &y) { return rank(x) < rank(y); });
  return result;
}

namespace {

int64_t atLeast(const Node &node, const std::string &key, int64_t least) {
  int64_t value = node.integer(key);
  if (value < least)
    failAt(node.location, "'{}' of {} must be at least {}, not {}", key, calleeOf(node), least,
           value);
  return value;
}

void checkFlag(const Node &node, const std::string &key) {
  if (double value = node.number(key); value != 0 && value != 1)
    failAt(node.location, "'{}' of {} must be true or false", key, calleeOf(node));
}

bool hasAxes(const Shape &shape, std::string_view letters) {
  return std::equal(shape.begin(), shape.end(), letters.begin(), letters.end(),
                    [](const Axis &axis, char letter) { return axis.name == std::string{letter}; });
}

void checkDivides(const Node &node, int64_t groups, int64_t channels, const char *which) {
  if (channels % groups != 0)
    failAt(node.location, "{} {} cannot be split into {} equal groups", channels, which, groups);
}

Shape slideWindow(const Node &node, Shape shape) {
  if (!hasAxes(shape, "nchw"))
    failAt(node.location, "{} needs a tensor with the axes [n, c, h, w], not {}", calleeOf(node),
           printShape(shape));
  int64_t kernel = atLeast(node, "kernel", 1), stride = atLeast(node, "stride", 1);
  int64_t padding = atLeast(node, "padding", 0);
  if (node.op != Op::Conv2d && padding > kernel / 2)
    failAt(node.location, "'padding' of {} is {}, but may be at most half of the kernel, {}",
           calleeOf(node), padding, kernel);
  if (std::min(shape[2].size, shape[3].size) + 2 * padding < kernel)
    failAt(node.location, "a kernel of {} does not fit in a {}x{} image with padding {}", kernel,
           shape[2].size, shape[3].size, padding);
  for (int axis : {2, 3})
    shape[axis].size = (shape[axis].size + 2 * padding - kernel) / stride + 1;
  return shape;
}

Shape convolve(const Node &node, const Shape &input) {
  Shape shape = slideWindow(node, input);
  shape[1].size = atLeast(node, "channels", 1);
  int64_t groups = atLeast(node, "groups", 1);
  checkDivides(node, groups, input[1].size, "input channels");
  checkDivides(node, groups, shape[1].size, "output channels");
  checkFlag(node, "bias");
  return shape;
}

Shape reduce(const Node &node, const Shape &input) {
  const std::string &over = node.text("over");
  int64_t groups = node.attributes.contains("groups") ? atLeast(node, "groups", 0) : 0;
  for (char letter : over)
    if (findAxis(input, {letter}) < 0)
      failAt(node.location, "{} has no axis {} to reduce", printShape(input), letter);
  if (groups > 0) {
    if (over.find('c') == std::string::npos)
      failAt(node.location, "'groups' needs the axis c, in the tensor and in 'over'");
    checkDivides(node, groups, input[findAxis(input, "c")].size, "channels");
  }
  Shape shape;
  for (const Axis &axis : input)
    if (over.find(axis.name) == std::string::npos || (groups > 0 && axis.name == "c"))
      shape.push_back(axis);
  return node.op == Op::Count ? Shape{} : shape;
}

void checkInput(const Node &node) {
  if (!hasAxes(node.shape, "nchw") && !hasAxes(node.shape, "nc"))
    failAt(node.location, "an input has the axes [n, c, h, w] or [n, c]");
  (void)node.text("data");
  (void)node.number("mean");
  if (!(node.number("std") > 0))
    failAt(node.location, "'std' of input must be above 0, not {}", node.number("std"));
  checkFlag(node, "flip");
  int64_t shift = atLeast(node, "shift", 0);
  if (node.shape.size() == 2 && (shift > 0 || node.number("flip") != 0))
    failAt(node.location, "'shift' and 'flip' need an image: shape=[channels, height, width]");
  if (shift > 0 && shift >= std::min(node.shape[2].size, node.shape[3].size))
    failAt(node.location, "a shift of {} can move the whole image out of view", shift);
}

Shape shapeOf(const Graph &graph, const Node &node) {
  if (opInfo(node.op).elementwise) {
    Shape shape;
    for (NodeId input : node.inputs)
      shape = broadcast(shape, graph[input].shape, node.location);
    return shape;
  }
  Shape input = node.inputs.empty() ? Shape{} : graph[node.inputs[0]].shape;
  switch (node.op) {
  case Op::Input:
    checkInput(node);
    return node.shape;
  case Op::Constant:
    (void)node.number("value");
    return {};
  case Op::Sum:
  case Op::Mean:
  case Op::Var:
  case Op::Count:
    return reduce(node, input);
  case Op::Conv2d:
    return convolve(node, input);
  case Op::MaxPool2d:
  case Op::AvgPool2d:
    return slideWindow(node, input);
  case Op::Linear:
  case Op::Softmax:
    if (!hasAxes(input, "nc"))
      failAt(node.location, "{} needs a tensor with the axes [n, c], not {}{}", calleeOf(node),
             printShape(input), findAxis(input, "n") == 0 ? "; flatten it first" : "");
    if (node.op == Op::Softmax)
      return input;
    checkFlag(node, "bias");
    return {input[0], {"c", atLeast(node, "features", 1)}};
  case Op::Flatten:
    if (findAxis(input, "n") != 0)
      failAt(node.location, "flatten needs a tensor with the axis n, not {}", printShape(input));
    return {input[0], {"c", elementCount(input) / input[0].size}};
  case Op::Dropout:
    if (double p = node.number("p"); !(p >= 0 && p < 1))
      failAt(node.location, "'p' of dropout must be at least 0 and below 1, not {}", p);
    return input;
  default:
    return node.shape;
  }
}

} // namespace

Shape inferShape(const Graph &graph, const Node &node) {
  Shape shape = shapeOf(graph, node);
  double elements = 1; // An integer could overflow.
  for (const Axis &axis : shape)
    elements *= static_cast<double>(axis.size);
  if (elements > maxTensorElements)
    failAt(node.location, "the tensor {}{} has {:.0f} elements; the limit is {}",
           node.name.empty() ? "" : "'" + node.name + "' ", printShape(shape), elements,
           maxTensorElements);
  return shape;
}

} // namespace fusec
