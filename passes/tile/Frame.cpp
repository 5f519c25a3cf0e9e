#include "passes/tile/Frame.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {

bool usesFloats(const Expr &e) {
  return e->type == Type::Float || llvm::any_of(e->args, usesFloats);
}

Expr Lanes::inSlabs(const Expr &e, Extents extents) const {
  if (slabs == 1)
    return e;
  extents.erase(vector.name);
  extents[slabVariable->name] = slabs;
  extents[cut.name] = maxTensorElements; // The last tiles overhang.
  return simplify(substitute(e, {{cut.name, alongCut(variable(cut.name))}}), extents);
}

Frame::Frame(const Shape &shape, const Layout &layout)
    : Lanes{shape[layout.vector], layout.cut < 0 ? Axis() : shape[layout.cut], layout.slabs,
            layout.pitch},
      channel(shape[layout.channel]) {
  for (int axis = 0; axis < std::ssize(shape); ++axis)
    if (axis != layout.vector && axis != layout.channel)
      outer.push_back(axis == layout.cut ? Axis{cut.name, layout.rows(shape)} : shape[axis]);
  for (int axis = 1; axis >= 0 && !outer.empty(); --axis)
    pixel[axis] = outer.pop_back_val();
  if (pixel[1].size == 1 && pixel[0].size > 1) // As if it lacked that axis, as its neighbours may.
    std::swap(pixel[0], pixel[1]);
}

Stored::Stored(const std::string &tensor, const Dataflow &dataflow)
    : Stored(tensor, shapeOf(tensor, dataflow), dataflow[dataflow.ids.at(tensor)].layout()) {
  type = dataflow[dataflow.ids.at(tensor)].type();
}

Expr Stored::hasVector(std::vector<Expr> indices) const {
  if (layout.cut >= 0)
    indices[layout.cut] = indices[layout.cut] + layout.halo[0];
  return withinShape(indices, layout.shapeInVectors(shape));
}

std::optional<std::vector<Expr>> Stored::vectorAt(std::vector<Expr> indices, const Lanes &lanes,
                                                  const Expr &own, const Extents &extents) const {
  if (!layout.isBlocked() || layout.slabs != lanes.slabs ||
      shape[layout.vector].size != lanes.vector.size ||
      (lanes.vector.size > 1 && !sameExpr(indices[layout.vector], own)))
    return {};
  if (layout.cut >= 0) {
    Expr &row = indices[layout.cut];
    row = simplify(row - slabVariable * layout.pitch, extents);
    if (!rangeOf(row, extents).isKnown())
      return {};
  }
  for (int axis = 0; axis < std::ssize(indices); ++axis)
    if (const Expr &index = indices[axis];
        axis != layout.vector && (uses(index, slabVariable->name) || uses(index, own->name) ||
                                  readsData(index) || usesFloats(index)))
      return {};
  return indices;
}

std::string Stored::describe() const {
  const std::string &vector = shape[layout.vector].name;
  int64_t inVector = vectorLength / layout.slabs;
  std::string text = formatted("{} ", typeName(type));
  for (int axis : layout.order(static_cast<int>(shape.size())))
    if (axis == layout.vector && inVector > 1)
      text += formatted("[{}/{}]", vector, inVector);
    else if (axis == layout.cut)
      text += formatted("[{}%{}]", shape[axis].name, layout.pitch);
    else
      text += formatted("[{}]", shape[axis].name);
  if (inVector > 1)
    text += formatted("[{}%{}]", vector, inVector);
  if (layout.hasSigns)
    text += " with signs";
  return layout.cut < 0 ? text : text + formatted("[{}/{}]", shape[layout.cut].name, layout.pitch);
}

std::optional<Layout> layoutUnder(const Expr &load, const Shape &shape, int channel,
                                  const Lanes &lanes, const Extents &extents) {
  Expr own = variable(lanes.vector.name);
  Layout layout{.slabs = lanes.slabs};
  std::vector<Expr> indices;
  for (const Expr &index : load->args) {
    auto axis = static_cast<int>(indices.size());
    indices.push_back(lanes.inSlabs(index, extents));
    if (sameExpr(index, own))
      layout.vector = axis;
    for (const LinearForm::Term &term : linearForm(indices.back(), {}).terms)
      if (sameExpr(term.atom, slabVariable) && term.factor > 0) {
        layout.cut = axis;
        layout.pitch = term.factor;
      }
  }
  auto isFree = [&](int axis) { return axis != layout.vector && axis != layout.cut; };
  if (channel < 0 || !isFree(channel))
    for (channel = static_cast<int>(shape.size()) - 1; channel >= 0 && !isFree(channel);)
      --channel;
  layout.channel = channel;
  Extents rows = extents;
  rows[slabVariable->name] = lanes.slabs;
  if (channel < 0 || (lanes.slabs > 1 && layout.cut < 0) ||
      !Stored(load->name, shape, layout).vectorAt(indices, lanes, own, rows))
    return {};
  return layout;
}

Expr withoutBounds(const Expr &condition, const Expr &index, int64_t size) {
  Expr kept = boolean(true);
  for (const Expr &test : conjuncts(condition)) {
    bool follows = false;
    if ((test->prim == Prim::Less || test->prim == Prim::LessEqual) &&
        test->args[0]->type == Type::Int) {
      // The test is excess <= 0. If that is linear in the index, both ends settle it.
      Expr excess = test->args[0] - test->args[1] + (test->prim == Prim::Less ? 1 : 0);
      LinearForm tested = linearForm(excess, {}), along = linearForm(index, {});
      if (!tested.terms.empty() && !along.terms.empty()) {
        int64_t slope = tested.terms[0].factor / along.terms[0].factor;
        LinearForm rest = linearForm(excess - index * slope, {});
        follows =
            rest.terms.empty() && rest.constant + std::max<int64_t>(slope * (size - 1), 0) <= 0;
      }
    }
    kept = follows ? kept : both(kept, test);
  }
  return kept;
}

} // namespace fusec::tiling
