// The shape of each operator's result, and the checks on its inputs and attributes.
#include "ir/graph/Axes.h"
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
  bool isVolume = findAxis(result, "h") >= 0;
  std::ranges::stable_sort(result, {},
                           [&](const Axis &axis) { return usualPlace(axis.name, isVolume); });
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

Shape reduce(const Node &node, const Shape &input) {
  const std::string &over = node.text("over");
  int64_t groups = node.attributes.contains("groups") ? atLeast(node, "groups", 0) : 0;
  for (const std::string &axis : splitAxes(over))
    if (findAxis(input, axis) < 0)
      failAt(node.location, "{} has no axis {} to reduce", printShape(input), axis);
  if (groups > 0) {
    if (!hasAxis(over, "c"))
      failAt(node.location, "'groups' needs the axis c, in the tensor and in 'over'");
    if (int64_t channels = input[findAxis(input, "c")].size; channels % groups != 0)
      failAt(node.location, "{} channels cannot be split into {} equal groups", channels, groups);
  }
  Shape shape;
  for (const Axis &axis : input)
    if (!hasAxis(over, axis.name) || (groups > 0 && axis.name == "c"))
      shape.push_back(axis);
  return node.op == Op::Count ? Shape{} : shape;
}

void checkInput(const Node &node) {
  if (!llvm::is_contained(std::array{"ncdhw", "nchw", "ncw", "nc"}, axesOf(node.shape)))
    failAt(node.location,
           "an input has the axes [n, c, d, h, w], [n, c, h, w], [n, c, w] or [n, c]");
  (void)node.text("data");
  (void)node.number("mean");
  if (!(node.number("std") > 0))
    failAt(node.location, "'std' of input must be above 0, not {}", node.number("std"));
  checkFlag(node, "flip");
  int64_t shift = atLeast(node, "shift", 0);
  if (node.shape.size() != 4 && (shift > 0 || node.number("flip") != 0))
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
  case Op::Target:
    if (findAxis(node.shape, batchAxis) != 0 ||
        (atLeast(node, "classes", 0) > 0 && findAxis(node.shape, "c") != 1))
      failAt(node.location, "a target has the axis n, and then c if it has classes");
    return node.shape;
  case Op::StartFrom:
    if (const Shape &value = graph[node.inputs[1]].shape; value != input)
      failAt(node.location, "a tensor of {} cannot start from one of {}", printShape(input),
             printShape(value));
    return input;
  case Op::Stretch:
    if (axesOf(input) != batchAxis)
      failAt(node.location, "a stretch has only the axis n, not {}", printShape(input));
    return input;
  case Op::Eigenvectors:
    if (input.size() != 2 || input[0].size != input[1].size || input[0].name == batchAxis)
      failAt(node.location, "eigenvectors needs a square matrix, not {}", printShape(input));
    return input;
  case Op::Constant:
    (void)node.number("value");
    return {};
  case Op::Sum:
  case Op::Mean:
  case Op::Var:
  case Op::Count:
    return reduce(node, input);
  default:
    return isBasicLayer(node.callee) && node.shape.empty() ? shapeOfCall(graph, node) : node.shape;
  }
}

} // namespace

void checkElementCount(const Shape &shape, const std::string &name, const Location &location) {
  double elements = 1; // An integer could overflow.
  for (const Axis &axis : shape)
    elements *= static_cast<double>(axis.size);
  if (elements > maxTensorElements)
    failAt(location, "the tensor {}{} has {:.0f} elements; the limit is {}",
           name.empty() ? "" : "'" + name + "' ", printShape(shape), elements, maxTensorElements);
}

Shape inferShape(const Graph &graph, const Node &node) {
  Shape shape = shapeOf(graph, node);
  checkElementCount(shape, node.name, node.location);
  return shape;
}

} // namespace fusec
