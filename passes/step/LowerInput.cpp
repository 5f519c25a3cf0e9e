// The stages that read samples from the Feed: an input, moved and mirrored, or a target.
#include "ir/graph/Task.h"
#include "passes/step/Lowering.h"

namespace fusec::step {
namespace {

const Expr n = variable("n"), h = variable("h"), w = variable("w");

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

} // namespace

Stage lowerTarget(const Node &node) {
  bool isOneHot = node.integer("classes") > 0;
  Shape sample(node.shape.begin() + (isOneHot ? 2 : 1), node.shape.end());
  if (!isInRecord(node))
    failAt(node.location, "a label cannot be lowered: run the passes before 'lower' first");
  Expr value = storedElement(node, sample, flatIndex(sample));
  if (isOneHot) {
    Expr isHot = equal(call("float", {variable("c")}), value);
    if (node.attributes.contains("ignore"))
      value = select(equal(value, real(node.number("ignore"))), real(0),
                     select(isHot, real(1), real(0)));
    else
      value = select(isHot, real(1), real(0));
  }
  return {.shape = node.shape, .body = value};
}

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
  Expr value = select(inside, storedElement(node, sample, offset), real(0));
  return {.shape = node.shape,
          .body = (value - real(node.number("mean"))) * real(1 / node.number("std"))};
}

} // namespace fusec::step
