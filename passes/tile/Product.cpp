#include "passes/tile/Product.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// Sorts the axes of a contraction into the roles of a ProductForm.
class FormBuilder {
public:
  FormBuilder(const Stage &stage, const Dataflow &dataflow)
      : stage(stage), dataflow(dataflow), outputs(stage.shape),
        sums(stage.reduction), factors{stage.body->args[0], stage.body->args[1]},
        result(ownIndices(stage.shape)) {
    for (const Axis &axis : outputs)
      fromResult[axis.name] = variable(axis.name);
    normalize({});
  }

  std::optional<ProductForm> build(IsStored isStored, bool gathersTaps) {
    splitGroups();
    overSamples = findAxis(sums, "n") >= 0;
    if (!(overSamples ? assignOverSamples() : assignWithWeights()))
      return {};
    if (gathersTaps && !gatherTaps())
      return {};
    return finish(isStored);
  }

private:
  void normalize(const Bindings &bindings) {
    Extents extents = extentsOf(outputs);
    extents.merge(extentsOf(sums));
    extents.erase("n");
    for (Expr &factor : factors)
      factor = simplify(substitute(factor, bindings), extents);
    for (Expr &index : result)
      index = substitute(index, bindings);
  }

  /// An output axis that subscripts divide, as the channels of a grouped convolution, becomes two.
  void splitGroups() {
    Expr quotient;
    for (const Expr &factor : factors)
      visit(factor, [&](const Expr &e) {
        if (e->prim == Prim::Div && e->args[0]->prim == Prim::Var && e->args[1]->prim == Prim::Int)
          quotient = e;
      });
    int axis = quotient ? findAxis(outputs, quotient->args[0]->name) : -1;
    if (axis < 0 || outputs[axis].size % quotient->args[1]->integer != 0)
      return;
    std::string name = outputs[axis].name, group = name + "#group";
    int64_t members = quotient->args[1]->integer;
    outputs.push_back({group, outputs[axis].size / members});
    outputs[axis].size = members;
    fromResult[group] = variable(name) / members;
    fromResult[name] = variable(name) % members;
    normalize({{name, variable(group) * members + variable(name)}});
  }

  [[nodiscard]] bool isBatched(const Expr &factor) const {
    return isUniformLoad(factor) && hasFrame(shapeOf(factor->name, dataflow));
  }

  [[nodiscard]] const Expr &channelIndex(const Expr &factor) const {
    return factor->args[channelPosition(shapeOf(factor->name, dataflow))];
  }

  /// The longest of `axes` that `accepts`, or "".
  static std::string longest(const Shape &axes,
                             llvm::function_ref<bool(const std::string &)> accepts) {
    Axis best;
    for (const Axis &axis : axes)
      if (axis.size > best.size && axis.name != "n" && accepts(axis.name))
        best = axis;
    return best.name;
  }

  [[nodiscard]] bool hasRole(const std::string &axis) const {
    return llvm::is_contained(roles, axis);
  }

  bool assignWithWeights() {
    if (isBatched(factors[0]))
      std::swap(factors[0], factors[1]);
    if (!hasFrame(stage.shape) || !isBatched(factors[1]) || uses(factors[0], "n") ||
        llvm::any_of(factors[0]->args, readsData))
      return false;
    Frame frame(stage.shape);
    if (!uses(factors[0], frame.channel.name) || uses(factors[1], frame.channel.name))
      return false;
    roles[rowAxis] = frame.channel.name;
    roles[acrossAxis] =
        longest(sums, [&](const auto &axis) { return uses(channelIndex(factors[1]), axis); });
    for (int i : {0, 1}) // An axis that was split in two stays a loop.
      if (llvm::is_contained(outputs, frame.pixel[i]) && !uses(factors[0], frame.pixel[i].name)) {
        roles[hAxis + i] = frame.pixel[i].name;
        findWindow(i, sums);
      }
    return true;
  }

  bool assignOverSamples() {
    if (!isBatched(factors[0]) || !isBatched(factors[1]))
      return false;
    auto outputsUsed = [&](const Expr &factor) {
      return llvm::count_if(outputs, [&](const Axis &axis) { return uses(factor, axis.name); });
    };
    if (outputsUsed(factors[0]) > outputsUsed(factors[1]))
      std::swap(factors[0], factors[1]);
    for (int side : {0, 1})
      roles[side == 0 ? rowAxis : acrossAxis] = longest(outputs, [&](const auto &axis) {
        return uses(channelIndex(factors[side]), axis) && !uses(factors[1 - side], axis);
      });
    if (roles[rowAxis].empty())
      return false;
    int pixel = 1;
    for (const Axis &axis : llvm::reverse(sums))
      if (axis.name != "n" && pixel >= 0) {
        roles[hAxis + pixel] = axis.name;
        findWindow(pixel--, outputs);
      }
    return true;
  }

  /// Looks among `candidates` for the tap that goes with a pixel axis.
  void findWindow(int i, const Shape &candidates) {
    const std::string &pixel = roles[hAxis + i];
    auto subscriptsWith = [&](const std::string &axis) {
      return llvm::count_if(factors[1]->args, [&](const Expr &e) { return uses(e, axis); });
    };
    for (const Expr &index : factors[1]->args) {
      LinearForm form = linearForm(index, {});
      if (form.terms.size() != 2 || llvm::any_of(form.terms, [&](const auto &term) {
            return term.atom->prim != Prim::Var || term.factor < 1 ||
                   subscriptsWith(term.atom->name) > 1;
          }))
        continue;
      if (form.terms[1].atom->name == pixel)
        std::swap(form.terms[0], form.terms[1]);
      const std::string &tap = form.terms[1].atom->name;
      if (form.terms[0].atom->name == pixel && findAxis(candidates, tap) >= 0 && !hasRole(tap) &&
          !(overSamples && uses(factors[0], tap))) {
        roles[yAxis + i] = tap;
        windows[i] = {form.terms[0].factor, form.terms[1].factor};
      }
    }
  }

  /// Merges the channels with the taps, and with what would be loops, such as a flattened map.
  bool gatherTaps() {
    Shape &axes = overSamples ? outputs : sums;
    std::vector<std::string> names{roles[acrossAxis], roles[xAxis], roles[yAxis]};
    for (const Axis &axis : llvm::reverse(axes))
      if (axis.size > 1 && !hasRole(axis.name) && !(overSamples && uses(factors[0], axis.name)))
        names.push_back(axis.name);
    if (llvm::all_of(llvm::drop_begin(names), [](const auto &name) { return name.empty(); }))
      return false;
    roles[yAxis] = roles[xAxis] = "";
    Axis merged{"#gathered", 1};
    Bindings parts;
    Expr position = integer(0);
    for (const std::string &name : names) {
      int axis = findAxis(axes, name);
      if (axis < 0)
        continue;
      parts[axes[axis].name] = variable(merged.name) / merged.size % axes[axis].size;
      if (overSamples)
        position = position + fromResult[axes[axis].name] * merged.size;
      merged.size *= axes[axis].size;
      axes.erase(axes.begin() + axis);
    }
    axes.push_back(merged);
    roles[acrossAxis] = merged.name;
    fromResult[merged.name] = position;
    windows = {};
    normalize(parts);
    return true;
  }

  /// Reads through padding and the like, to the tensor that is stored.
  [[nodiscard]] Operand resolve(Expr element, IsStored isStored) const {
    Expr inside = boolean(true);
    while (isBatched(element) && !isStored(element->name)) {
      const Stage *copy = dataflow[dataflow.ids.at(element->name)].stage;
      if (!copy || !isGuardedCopy(*copy))
        break;
      Bindings axes = bindAxes(copy->shape, element->args);
      Expr inner = copy->body, guard = inside;
      for (; inner->prim == Prim::Select; inner = inner->args[1])
        guard = both(guard, substitute(inner->args[0], axes));
      inner = substitute(inner, axes);
      if (inner->prim != Prim::Load || !isBatched(inner) || uses(guard, "n"))
        break;
      element = inner;
      inside = guard;
    }
    return {element->name, shapeOf(element->name, dataflow), element->args, inside};
  }

  ProductForm finish(IsStored isStored) {
    ProductForm form{overSamples};
    form.windows = windows;
    Bindings renamed;
    auto add = [&](const std::string &name, const std::string &original, bool summed) {
      const Shape &axes = summed ? sums : outputs;
      int axis = findAxis(axes, original);
      form.axes.push_back({name, axis < 0 ? 1 : axes[axis].size});
      form.summed.push_back(summed);
      renamed[original] = variable(name);
      if (!summed)
        form.fromResult[name] = axis < 0 ? integer(0) : fromResult[original];
    };
    roles[groupAxis] = "n";
    for (int role = 0; role < tileAxisCount; ++role) {
      bool ofSamples = role == groupAxis || role == hAxis || role == wAxis;
      add(std::string(tileAxisNames[role]), roles[role],
          role != rowAxis && ofSamples == overSamples);
    }
    form.axes[groupAxis].size = ceilDiv(form.extent(groupAxis), octet);
    for (bool summed : {false, true})
      for (const Axis &axis : summed ? sums : outputs)
        if (!hasRole(axis.name))
          add(formatted("loop{}", form.axes.size() - tileAxisCount), axis.name, summed);

    form.left = resolve(factors[0], isStored);
    form.moving = resolve(factors[1], isStored);
    for (Operand *operand : {&form.left, &form.moving}) {
      operand->inside = substitute(operand->inside, renamed);
      for (Expr &index : operand->indices)
        index = substitute(index, renamed);
    }
    for (const Expr &index : result)
      form.resultIndices.push_back(substitute(index, renamed));
    return form;
  }

  const Stage &stage;
  const Dataflow &dataflow;
  Shape outputs, sums;
  std::array<Expr, 2> factors; ///< In the end: left, moving.
  std::vector<Expr> result;
  Bindings fromResult;
  bool overSamples = false;
  std::array<std::string, tileAxisCount> roles; ///< The axis that has each, or "".
  std::array<Window, 2> windows;
};

} // namespace

Shape ProductForm::tableShape(int64_t splits) const {
  Shape shape{{"split", splits}};
  for (size_t axis = tileAxisCount; axis < axes.size(); ++axis)
    if (!summed[axis])
      shape.push_back(axes[axis]);
  for (int axis : {rowAxis, yAxis, xAxis, acrossAxis})
    shape.push_back(axes[axis]);
  return shape;
}

bool isUniformLoad(const Expr &load) {
  return load->args.size() >= 2 && sameExpr(load->args[0], variable("n")) &&
         std::none_of(load->args.begin() + 1, load->args.end(),
                      [](const Expr &index) { return uses(index, "n") || readsData(index); });
}

std::optional<ProductForm> productForm(const Stage &stage, const Dataflow &dataflow,
                                       IsStored isStored, bool gathersTaps) {
  if (!dataflow[dataflow.ids.at(stage.name)].contraction)
    return {};
  return FormBuilder(stage, dataflow).build(isStored, gathersTaps);
}

} // namespace fusec::tiling
