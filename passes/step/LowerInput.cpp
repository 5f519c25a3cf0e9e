// The stages that read samples from the Feed: inputs and targets, moved and mirrored alike.
#include "ir/graph/Task.h"
#include "passes/step/Lowering.h"

#include <algorithm>

namespace fusec::step {
namespace {

const Expr n = variable("n");

/// 0 <= index < size, for an index that goes from `least` to `most`, with no test that cannot fail.
Expr within(const Expr &index, int64_t least, int64_t most, int64_t size) {
  return both(least < 0 ? lessEqual(integer(0), index) : boolean(true),
              most >= size ? less(index, integer(size)) : boolean(true));
}

/// The element at `offset` of what the Feed has for a node of this sample.
Expr storedElement(const Node &node, const Shape &sample, const Expr &offset) {
  if (!isInRecord(node))
    return call("pixel", {n, integer(elementCount(sample)), offset});
  return call("field", {n, integer(node.integer("record")), offset + node.integer("offset")});
}

/// Where in a stored sample an element is, and whether it is in view.
struct Place {
  Expr offset, inside;
};

/// After the `flip` and `shift` of `input`, on the sample's last two axes.
Place movedPlace(Lowering &lowering, const Node &node, const Shape &sample, const Node &input) {
  auto draw = [&](const char *name, RandomStream stream, int64_t choices) {
    // Whole numbers from the 24 random bits, so that every precision draws the same.
    Expr bits = call("int", {call("uniform", {integer(stream), n}) * real(1 << 24)});
    Stage stage{.shape = {node.shape[0]}, .body = call("float", {bits % choices})};
    return call("int", {load(lowering.addHelper(node, name, std::move(stage)), {n})});
  };
  Bindings moved;
  for (const Axis &axis : sample)
    moved[axis.name] = variable(axis.name);
  Expr inside = boolean(true);
  if (input.number("flip") != 0)
    moved["w"] = select(equal(draw("flip", flipStream, 2), integer(0)), moved["w"],
                        integer(sample.back().size - 1) - moved["w"]);
  if (int64_t shift = input.integer("shift"); shift > 0) {
    const Axis &rows = sample[sample.size() - 2], &columns = sample.back();
    moved[rows.name] = moved[rows.name] + draw("shift_h", shiftDownStream, 2 * shift + 1) - shift;
    moved["w"] = moved["w"] + draw("shift_w", shiftRightStream, 2 * shift + 1) - shift;
    for (const Axis &axis : {rows, columns})
      inside = both(inside, within(moved[axis.name], -shift, axis.size - 1 + shift, axis.size));
  }
  return {substitute(flatIndex(sample), moved), inside};
}

} // namespace

Stage lowerTarget(Lowering &lowering, const Node &node) {
  bool isOneHot = node.integer("classes") > 0;
  Shape sample(node.shape.begin() + (isOneHot ? 2 : 1), node.shape.end());
  if (!isInRecord(node))
    failAt(node.location, "a label cannot be lowered: run the passes before 'lower' first");
  Place place = {flatIndex(sample), boolean(true)};
  // In evaluation, no input has these.
  auto input = std::ranges::find_if(lowering.graph.nodes, [](const Node &other) {
    return other.op == Op::Input && (other.number("flip") != 0 || other.number("shift") != 0);
  });
  if (node.attributes.contains("moves") && input != lowering.graph.nodes.end())
    place = movedPlace(lowering, node, sample, *input);
  Expr value = storedElement(node, sample, place.offset);
  if (isOneHot) {
    Expr isHot = equal(call("float", {variable("c")}), value);
    if (node.attributes.contains("ignore"))
      value = select(equal(value, real(node.number("ignore"))), real(0),
                     select(isHot, real(1), real(0)));
    else
      value = select(isHot, real(1), real(0));
  }
  return {.shape = node.shape, .body = select(place.inside, value, real(0))};
}

Stage lowerInput(Lowering &lowering, const Node &node) {
  Shape sample(node.shape.begin() + 1, node.shape.end());
  auto [offset, inside] = movedPlace(lowering, node, sample, node);
  Expr value = select(inside, storedElement(node, sample, offset), real(0));
  return {.shape = node.shape,
          .body = (value - real(node.number("mean"))) * real(1 / node.number("std"))};
}

} // namespace fusec::step
