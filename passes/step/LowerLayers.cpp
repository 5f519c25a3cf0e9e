// The stages of the operators that move data. A contraction is always a plain sum of products of
// two loads; its zero padding is a stage of its own. Gradients gather, and never scatter.
#include "passes/step/Lowering.h"
#include "passes/step/Passes.h"

#include <llvm/ADT/STLExtras.h>

#include <array>
#include <limits>

namespace fusec::step {
namespace {

const Expr n = variable("n"), c = variable("c"), h = variable("h"), w = variable("w");
const Expr o = variable("o"), i = variable("i"), y = variable("y"), x = variable("x");
const Expr combined = variable(combinedName, Type::Float);

struct Window {
  explicit Window(const Node &node)
      : kernel(node.integer("kernel")), stride(node.integer("stride")),
        padding(node.integer("padding")) {
    if (kernel < 1 || stride < 1 || padding < 0)
      failAt(node.location, "'{}' needs a kernel and a stride of at least 1", node.name);
  }
  int64_t kernel, stride, padding;
};

/// Passes make sure of this; a graph that was read from text may not.
const Shape &requireRank(const Node &user, const Shape &shape, size_t rank) {
  if (shape.size() != rank)
    failAt(user.location, "'{}' needs a tensor of {} axes, not {}", user.name, rank, shape.size());
  return shape;
}

const Shape &imageShape(const Lowering &lowering, const Node &node, size_t input) {
  if (input >= node.inputs.size())
    failAt(node.location, "'{}' has no weight yet: run the pass 'expand' first", node.name);
  requireRank(node, node.shape, 4);
  return requireRank(node, lowering.graph[node.inputs[input]].shape, 4);
}

Expr plus(const Expr &index, int64_t offset) {
  return offset < 0 ? index - -offset : index + offset;
}

/// 0 <= index < size, for an index that goes from `least` to `most`, with no test that cannot fail.
Expr within(const Expr &index, int64_t least, int64_t most, int64_t size) {
  return both(least < 0 ? lessEqual(integer(0), index) : boolean(true),
              most >= size ? less(index, integer(size)) : boolean(true));
}

Stage contraction(Shape shape, Shape reduction, const Expr &a, const Expr &b) {
  return {"", std::move(shape), std::move(reduction), Combiner::Sum, a * b};
}

/// The planes of `id` at `offset` in zeros of the size given, with `step` - 1 zeros between their
/// elements. Returns the element [n, channel, row, column] of that.
Expr readPadded(Lowering &lowering, const Node &node, NodeId id, const char *suffix,
                std::array<int64_t, 2> size, int64_t offset, int64_t step, std::vector<Expr> at) {
  Shape shape = lowering.graph[id].shape;
  std::vector<Expr> from = {n, c};
  Expr inside = boolean(true);
  for (int axis : {2, 3}) {
    Expr index = plus(variable(shape[axis].name), -offset);
    int64_t extent = (shape[axis].size - 1) * step + 1;
    shape[axis].size = size[axis - 2];
    inside = both(inside, within(index, -offset, shape[axis].size - 1 - offset, extent));
    inside = both(inside, equal(index % step, integer(0)));
    from.push_back(index / step);
  }
  if (offset == 0 && isInteger(inside, 1))
    return lowering.read(id, std::move(at));
  Stage padded{.shape = shape, .body = select(inside, lowering.read(id, from), real(0))};
  return load(lowering.addHelper(node, suffix, std::move(padded)), std::move(at));
}

/// The `member`-th of the `theirs` channels in the group of `channel`, which is one of `ours`.
Expr groupMember(const Expr &channel, int64_t ours, int64_t theirs, int64_t groups,
                 const Expr &member) {
  return groups == 1 ? member : channel / (ours / groups) * (theirs / groups) + member;
}

} // namespace

Stage lowerInput(Lowering &lowering, const Node &node) {
  auto draw = [&](const char *name, RandomStream stream, int64_t choices) {
    // Whole numbers from the 24 random bits, so that every precision draws the same.
    Expr bits = call("int", {call("uniform", {integer(stream), n}) * real(1 << 24)});
    Stage stage{.shape = {node.shape[0]}, .body = call("float", {bits % choices})};
    return call("int", {load(lowering.addHelper(node, name, std::move(stage)), {n})});
  };
  Shape sample(node.shape.begin() + 1, node.shape.end());
  Bindings moved = {{"h", h}, {"w", w}};
  Expr inside = boolean(true);
  if (node.number("flip") != 0)
    moved["w"] =
        select(equal(draw("flip", flipStream, 2), integer(0)), w, integer(sample[2].size - 1) - w);
  if (int64_t shift = node.integer("shift"); shift > 0) {
    moved["h"] = moved["h"] + draw("shift_h", shiftDownStream, 2 * shift + 1) - shift;
    moved["w"] = moved["w"] + draw("shift_w", shiftRightStream, 2 * shift + 1) - shift;
    for (const Axis &axis : {sample[1], sample[2]})
      inside = both(inside, within(moved[axis.name], -shift, axis.size - 1 + shift, axis.size));
  }
  Expr offset = substitute(flatIndex(sample), moved);
  Expr value = select(inside, call("pixel", {n, integer(elementCount(sample)), offset}), real(0));
  return {.shape = node.shape,
          .body = (value - real(node.number("mean"))) * real(1 / node.number("std"))};
}

Stage lowerFlatten(const Lowering &lowering, const Node &node) {
  const Shape &input = lowering.graph[node.inputs[0]].shape;
  const Shape &whole = node.op == Op::Flatten ? input : node.shape;
  Shape sample = whole;
  llvm::erase_if(sample, [](const Axis &axis) { return axis.name == "n"; });
  std::vector<Expr> indices = {n};
  if (node.op == Op::Unflatten) {
    indices.push_back(flatIndex(sample));
  } else {
    int64_t stride = elementCount(sample);
    for (const Axis &axis : sample) {
      stride /= axis.size;
      indices.push_back(indices.size() == 1 ? c / stride : c / stride % axis.size);
    }
  }
  return {.shape = node.shape, .body = lowering.read(node.inputs[0], indices)};
}

Stage lowerDense(const Lowering &lowering, const Node &node) {
  NodeId a = node.inputs[0], b = node.inputs[1];
  if (node.op != Op::Dense) {
    const Shape &g = requireRank(node, lowering.graph[a].shape, 2);
    Axis over = node.op == Op::DenseWeightGradient ? g[0] : Axis{"o", g[1].size};
    return contraction(node.shape, {over}, lowering.read(a, {n, o}), lowering.read(b));
  }
  // The output's axis is o, since c belongs to the input.
  Shape shape = requireRank(node, node.shape, 2), features = lowering.graph[a].shape;
  shape[1].name = "o";
  llvm::erase_if(features, [](const Axis &axis) { return axis.name == "n"; });
  Stage stage = contraction(shape, features, lowering.read(a), lowering.read(b));
  if (features.empty())
    stage.reduction = {{"i", 1}};
  if (node.inputs.size() > 2)
    stage.finish = combined + lowering.read(node.inputs[2], {o});
  return stage;
}

Stage lowerConvolution(Lowering &lowering, const Node &node) {
  auto [kernel, stride, padding] = Window(node);
  NodeId a = node.inputs[0], b = node.inputs.size() > 1 ? node.inputs[1] : -1;
  const Shape &first = imageShape(lowering, node, 0), &second = imageShape(lowering, node, 1);
  int64_t groups = node.integer("groups");
  if (groups < 1 || first[1].size % groups != 0 ||
      node.shape[node.op == Op::ConvWeightGradient ? 0 : 1].size % groups != 0)
    failAt(node.location, "the channels of '{}' do not split into {} groups", node.name, groups);

  auto readImage = [&, s = stride, p = padding](NodeId image, const Expr &out, int64_t outputs) {
    const Shape &in = lowering.graph[image].shape;
    Expr channel = groupMember(out, outputs, in[1].size, groups, i);
    return readPadded(lowering, node, image, "padded", {in[2].size + 2 * p, in[3].size + 2 * p}, p,
                      1, {n, channel, h * s + y, w * s + x});
  };
  if (node.op == Op::Conv2d) {
    Expr image = readImage(a, c, node.shape[1].size);
    Stage stage = contraction(node.shape, {{"i", second[1].size}, {"y", kernel}, {"x", kernel}},
                              image, lowering.read(b, {c, i, y, x}));
    if (node.inputs.size() > 2)
      stage.finish = combined + lowering.read(node.inputs[2], {c});
    return stage;
  }
  if (node.op == Op::ConvWeightGradient)
    return contraction(node.shape, {first[0], first[2], first[3]}, lowering.read(a, {n, o, h, w}),
                       readImage(b, o, first[1].size));

  // A convolution with the kernel turned around, over the gradient spread out by the stride.
  int64_t inputs = node.shape[1].size, outputs = first[1].size;
  Expr channel = groupMember(c, inputs, outputs, groups, o), last = integer(kernel - 1);
  Expr g = readPadded(lowering, node, a, "grad.padded",
                      {node.shape[2].size + kernel - 1, node.shape[3].size + kernel - 1},
                      kernel - 1 - padding, stride, {n, channel, h + y, w + x});
  Expr member = groups == 1 ? c : c % (inputs / groups);
  return contraction(node.shape, {{"o", outputs / groups}, {"y", kernel}, {"x", kernel}}, g,
                     lowering.read(b, {channel, member, last - y, last - x}));
}

Stage lowerPooling(const Lowering &lowering, const Node &node) {
  auto [kernel, stride, padding] = Window(node);
  const Shape &input = imageShape(lowering, node, 0);
  std::vector<Expr> at = {n, c, h * stride + y - padding, w * stride + x - padding};
  Expr inside = boolean(true);
  for (int axis : {2, 3}) {
    int64_t most = (node.shape[axis].size - 1) * stride + kernel - 1 - padding;
    inside = both(inside, within(at[axis], -padding, most, input[axis].size));
  }
  Stage stage{.shape = node.shape, .reduction = {{"y", kernel}, {"x", kernel}}};
  double outside = -std::numeric_limits<double>::infinity();
  stage.combiner = node.op == Op::MaxPool2d ? Combiner::Max : Combiner::Argmax;
  if (node.op == Op::AvgPool2d) {
    outside = 0;
    stage.combiner = Combiner::Sum;
    stage.finish = combined * real(1 / static_cast<double>(kernel * kernel));
  }
  stage.body = select(inside, lowering.read(node.inputs[0], at), real(outside));
  return stage;
}

Stage lowerPoolingGradient(const Lowering &lowering, const Node &node) {
  auto [kernel, stride, padding] = Window(node);
  const Shape &pooled = imageShape(lowering, node, 0);
  // Along each axis, this many windows can hold an element: the last that starts at or before it,
  // and the ones before that.
  int64_t windows = (kernel + stride - 1) / stride;
  std::vector<Expr> window = {n, c}, place;
  Expr inside = boolean(true);
  for (int axis : {2, 3}) {
    Expr index = variable(node.shape[axis].name) + padding;
    Expr back = windows == 1 ? integer(0) : axis == 2 ? y : x;
    window.push_back(index / stride - back);
    place.push_back(index % stride + back * stride);
    inside =
        both(inside, within(window.back(), padding / stride - (windows - 1),
                            (node.shape[axis].size - 1 + padding) / stride, pooled[axis].size));
    inside = both(inside, within(place.back(), 0, windows * stride - 1, kernel));
  }
  Expr g = lowering.read(node.inputs[0], window);
  if (node.op == Op::MaxPoolGradient) {
    Expr position = call("float", {place[0] * kernel + place[1]});
    g = select(equal(lowering.read(node.inputs[1], window), position), g, real(0));
  } else {
    g = g * real(1 / static_cast<double>(kernel * kernel));
  }
  Stage stage{.shape = node.shape, .body = select(inside, g, real(0))};
  if (windows > 1) {
    stage.reduction = {{"y", windows}, {"x", windows}};
    stage.combiner = Combiner::Sum;
  }
  return stage;
}

} // namespace fusec::step
