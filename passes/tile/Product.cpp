#include "passes/tile/Product.h"

#include "passes/fuse/Sparsity.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// Gives the axes of a contraction the roles of a ProductForm.
class FormBuilder {
public:
  FormBuilder(const Stage &stage, const Dataflow &dataflow, LayoutOf layoutOf)
      : stage(stage), dataflow(dataflow), layoutOf(layoutOf), outputs(stage.shape),
        sums(stage.reduction), factors{stage.body->args[0], stage.body->args[1]},
        result(ownIndices(stage.shape)) {
    for (const Axis &axis : outputs)
      fromResult[axis.name] = variable(axis.name);
  }

  std::optional<ProductForm> build(IsStored isStored, bool gathersTaps) {
    if (!findLanes())
      return {};
    normalize({});
    splitGroups();
    const Lanes &read = transposed ? *transposed : lanes;
    for (int side : {0, 1}) {
      const Expr &factor = factors[side];
      Layout own = layoutOf(factor->name);
      bool keepsVector = own.isBlocked() && uses(factor->args[own.vector], read.vector.name);
      layouts[side] = layoutUnder(factor, shapeOf(factor->name, dataflow),
                                  keepsVector ? own.channel : -1, read, extents());
    }
    Contraction product(factors, outputs, sums);
    if (!(sumsVectors ? assignOverVectors(product) : assignWithWeights(product)))
      return {};
    if (gathersTaps && (transposed || !gatherTaps()))
      return {};
    return finish(isStored);
  }

private:
  /// The lanes of a factor, if its vector is summed. Beyond the cut axis's end they must be zeros.
  [[nodiscard]] std::optional<Lanes> summedLanes(const Expr &factor) const {
    Layout layout = layoutOf(factor->name);
    Shape shape = shapeOf(factor->name, dataflow);
    auto summedAt = [&](int d) {
      int axis =
          d < 0 || factor->args[d]->prim != Prim::Var ? -1 : findAxis(sums, factor->args[d]->name);
      return axis >= 0 && sums[axis].size == shape[d].size ? sums[axis] : Axis();
    };
    Lanes found{summedAt(layout.vector), summedAt(layout.cut), layout.slabs, layout.pitch};
    if (found.vector.name.empty())
      return {};
    return found.cut.name.empty() || found.slabsOverlap() ? Lanes{found.vector} : found;
  }

  bool findLanes() {
    std::array summed{summedLanes(factors[0]), summedLanes(factors[1])};
    Layout own = layoutOf(stage.name);
    bool agree = summed[0] && summed[1] && summed[0]->vector == summed[1]->vector;
    for (int side = 0; side < 2 && own.isBlocked() && own.slabs == 1; ++side)
      if (const std::string &vector = outputs[own.vector].name;
          summed[side] && summed[side]->slabs == 1 && uses(factors[side], vector) &&
          !uses(factors[1 - side], vector))
        transposed = summed[side];
    sumsVectors = !transposed && (agree || (!own.isBlocked() && (summed[0] || summed[1])));
    if (sumsVectors)
      lanes = *summed[!summed[0] || (agree && summed[1]->slabs > summed[0]->slabs) ? 1 : 0];
    else if (own.isBlocked())
      lanes = frame.emplace(stage.shape, own);
    return sumsVectors || frame;
  }

  [[nodiscard]] Extents extents() const {
    Extents all = extentsOf(outputs);
    all.merge(extentsOf(sums));
    all.erase(lanes.vector.name);
    all.erase(transposed.value_or(lanes).vector.name);
    return all;
  }

  void normalize(const Bindings &bindings) {
    for (Expr &factor : factors)
      factor = simplify(substitute(factor, bindings), extents());
    for (Expr &index : result)
      index = substitute(index, bindings);
  }

  /// An output axis that subscripts divide, as the channels of a grouped convolution, becomes two.
  void splitGroups() {
    Expr quotient;
    for (const Expr &factor : factors)
      visit(factor, [&](const Expr &e) {
        if (e->prim == Prim::Div && e->args[0]->prim == Prim::Var &&
            e->args[1]->prim == Prim::Int && !runsAlongLanes(e))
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

  [[nodiscard]] bool runsAlongLanes(const Expr &e) const {
    return uses(e, lanes.vector.name) || uses(e, lanes.cut.name);
  }

  [[nodiscard]] const Axis &axisAt(int number) const {
    return number < std::ssize(outputs) ? outputs[number] : sums[number - outputs.size()];
  }

  /// The longest of `axes` along a factor's channel, where its vectors are neighbours. If there is
  /// none, the longest that is in no window.
  [[nodiscard]] std::string channelAmong(const Contraction::Axes &axes, int side,
                                         const Contraction &product) const {
    std::pair<bool, int64_t> best{false, 1};
    std::string name;
    for (int number : axes) {
      const Axis &axis = axisAt(number);
      bool isChannel = uses(factors[side]->args[layouts[side]->channel], axis.name);
      bool isTap = llvm::any_of(product.windows, [&](const Contraction::Window &window) {
        return window.outer == number || window.summed == number;
      });
      if (std::pair merit{isChannel, axis.size}; axis.size > 1 && axis != lanes.vector &&
                                                 merit > best && (isChannel || !isTap) &&
                                                 uses(factors[side], axis.name)) {
        best = merit;
        name = axis.name;
      }
    }
    return name;
  }

  [[nodiscard]] bool hasRole(const std::string &axis) const {
    return llvm::is_contained(roles, axis);
  }

  bool assignWithWeights(const Contraction &product) {
    right = product.sideOf(findAxis(outputs, lanes.vector.name));
    if (right == Contraction::batchSide || !layouts[right])
      return false;
    const Expr &left = factors[1 - right];
    if (runsAlongLanes(left) || llvm::any_of(left->args, readsData) ||
        product.sideOf(findAxis(outputs, frame->channel.name)) != 1 - right)
      return false;
    roles[rowAxis] = frame->channel.name;
    roles[channelAxis] =
        transposed ? transposed->vector.name : channelAmong(product.summed, right, product);
    for (int i : {0, 1}) // An axis that was split in two stays a loop.
      if (const std::string &pixel = frame->pixel[i].name;
          !pixel.empty() && findAxis(outputs, pixel + "#group") < 0 && !uses(left, pixel)) {
        roles[hAxis + i] = pixel;
        findWindow(i, product);
      }
    return true;
  }

  bool assignOverVectors(const Contraction &product) {
    if (!layouts[0] || !layouts[1])
      return false;
    right = product.sides[0].size() > product.sides[1].size() ? 0 : 1;
    roles[rowAxis] = channelAmong(product.sides[1 - right], 1 - right, product);
    roles[channelAxis] = channelAmong(product.sides[right], right, product);
    if (roles[rowAxis].empty())
      return false;
    int pixel = 1;
    for (const Axis &axis : llvm::reverse(sums))
      if (axis != lanes.vector && pixel >= 0) {
        roles[hAxis + pixel] = axis.name;
        findWindow(pixel--, product);
      }
    return true;
  }

  /// Looks for the tap that goes with a pixel axis.
  void findWindow(int i, const Contraction &product) {
    for (Contraction::Window window : product.windows) {
      if (sumsVectors) {
        std::swap(window.outer, window.summed);
        std::swap(window.outerStep, window.summedStep);
      }
      const std::string &tap = axisAt(window.summed).name;
      if (window.side == right && axisAt(window.outer).name == roles[hAxis + i] && !hasRole(tap) &&
          !(sumsVectors && uses(factors[1 - right], tap))) {
        roles[yAxis + i] = tap;
        windows[i] = {window.outerStep, window.summedStep};
      }
    }
  }

  /// Merges the channels with the taps, and with what would be loops, such as a flattened map.
  bool gatherTaps() {
    Shape &axes = sumsVectors ? outputs : sums;
    std::vector<std::string> names{roles[channelAxis], roles[xAxis], roles[yAxis]};
    for (const Axis &axis : llvm::reverse(axes))
      if (axis.size > 1 && !hasRole(axis.name) &&
          !(sumsVectors && uses(factors[1 - right], axis.name)))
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
      if (sumsVectors)
        position = position + fromResult[axes[axis].name] * merged.size;
      merged.size *= axes[axis].size;
      axes.erase(axes.begin() + axis);
    }
    axes.push_back(merged);
    roles[channelAxis] = merged.name;
    fromResult[merged.name] = position;
    windows = {};
    normalize(parts);
    return true;
  }

  /// The stage that computes a blocked tensor which is not in memory, or null.
  [[nodiscard]] const Stage *unstored(const Expr &load, IsStored isStored) const {
    const TensorInfo &tensor = dataflow[dataflow.ids.at(load->name)];
    return tensor.layout().isBlocked() && !isStored(load->name) ? tensor.stage : nullptr;
  }

  /// Reads through padding and the like, to the tensor that is stored.
  [[nodiscard]] Operand packedOperand(int side, IsStored isStored) const {
    Expr element = factors[side], inside = boolean(true);
    for (const Stage *copy = nullptr;
         (copy = unstored(element, isStored)) && isGuardedCopy(*copy);) {
      Bindings axes = bindAxes(copy->shape, element->args);
      auto [inner, guard] = guardedLoad(*copy);
      element = substitute(inner, axes);
      inside = both(inside, substitute(guard, axes));
    }
    return {Stored(element->name, dataflow), element->args, inside, side};
  }

  /// Returns whether it can be read by vectors.
  bool addSlices(const View &view, int side, IsStored isStored,
                 std::vector<Operand> &slices) const {
    auto stored = [&](const std::string &name) { return Stored(name, dataflow); };
    if (const Stage *copy = unstored(view.load, isStored))
      if (std::vector<View> behind = viewsOf(*copy, view.layout, stored); !behind.empty())
        return llvm::all_of(behind, [&](const View &inner) {
          Bindings axes = bindAxes(copy->shape, view.load->args);
          return addSlices({substitute(inner.load, axes),
                            both(view.inside, substitute(inner.inside, axes)), inner.layout,
                            view.isMasked || inner.isMasked},
                           side, isStored, slices);
        });
    Stored tensor = stored(view.load->name);
    if (!tensor.layout.hasLanesOf(view.layout))
      tensor.layout = view.layout;
    Extents rows = extents();
    rows[slabVariable->name] = lanes.slabs;
    const Lanes &read = transposed ? *transposed : lanes;
    auto indices = tensor.vectorAt(lanes.inSlabs(view.load, extents())->args, read,
                                   variable(read.vector.name), rows);
    if (indices)
      slices.push_back(
          {tensor, *indices, lanes.inSlabs(view.inside, extents()), side, {}, view.isMasked});
    return indices.has_value();
  }

  [[nodiscard]] std::optional<Operand> operandOfVectors(int side, IsStored isStored) const {
    std::vector<Operand> slices;
    if (!addSlices({factors[side], boolean(true), *layouts[side]}, side, isStored, slices))
      return {};
    slices[0].others.assign(slices.begin() + 1, slices.end());
    return slices[0];
  }

  static void rebind(Operand &operand, const Bindings &bindings) {
    operand.inside = substitute(operand.inside, bindings);
    for (Expr &index : operand.indices)
      index = substitute(index, bindings);
    for (Operand &other : operand.others)
      rebind(other, bindings);
  }

  /// A slot has the same core matrices as for any right operand, each with its two axes exchanged.
  void transposeCoreMatrices(ProductForm &form) {
    Axis &sum = sums[findAxis(sums, transposed->vector.name)];
    Expr term = variable(sum.name), own = variable(lanes.vector.name);
    Bindings exchanged{{sum.name, term / vectorLength},
                       {own->name, own * vectorLength + term % vectorLength}};
    rebind(form.right, exchanged);
    form.left.inside = both(form.left.inside, less(term, integer(sum.size)));
    form.isTransposed = true;
    sum.size = roundUp(sum.size, vectorLength);
  }

  std::optional<ProductForm> finish(IsStored isStored) {
    std::optional<Operand> second = operandOfVectors(right, isStored);
    std::optional<Operand> left =
        sumsVectors ? operandOfVectors(1 - right, isStored) : packedOperand(1 - right, isStored);
    if (!left || !second)
      return {};
    ProductForm form{sumsVectors, *left, *second};
    form.windows = windows;
    if (Shape &axes = sumsVectors ? sums : outputs; lanes.slabs > 1)
      axes[findAxis(axes, lanes.cut.name)].size =
          sumsVectors ? lanes.pitch : layoutOf(stage.name).rows(stage.shape);
    if (transposed)
      transposeCoreMatrices(form);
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
    roles[vectorAxis] = lanes.vector.name;
    for (int role = 0; role < tileAxisCount; ++role) {
      bool ofSamples = role == vectorAxis || role == hAxis || role == wAxis;
      add(std::string(tileAxisNames[role]), roles[role],
          role != rowAxis && ofSamples == sumsVectors);
    }
    form.axes[vectorAxis].size = lanes.vectors();
    for (bool summed : {false, true})
      for (const Axis &axis : summed ? sums : outputs)
        if (!hasRole(axis.name))
          add(formatted("loop{}", form.axes.size() - tileAxisCount), axis.name, summed);

    rebind(form.left, renamed);
    rebind(form.right, renamed);
    for (const Expr &index : result)
      form.resultIndices.push_back(substitute(index, renamed));
    form.isSparse =
        !sumsVectors && isTwoOfFour(load(form.left.tensor.name, form.left.indices),
                                    form.axes[channelAxis].name, extentsOf(form.axes), dataflow);
    return form;
  }

  const Stage &stage;
  const Dataflow &dataflow;
  LayoutOf layoutOf;
  Shape outputs, sums;
  std::array<Expr, 2> factors;
  std::array<std::optional<Layout>, 2> layouts; ///< Of the factors that can be read by vectors.
  std::vector<Expr> result;
  Bindings fromResult;
  bool sumsVectors = false;
  int right = 1; ///< Among the factors.
  Lanes lanes;
  std::optional<Lanes> transposed;              ///< Those of the right operand, if they are others.
  std::optional<Frame> frame;                   ///< Of the result, unless its vectors are summed.
  std::array<std::string, tileAxisCount> roles; ///< The axis that has each, or "".
  std::array<Window, 2> windows;
};

/// Returns whether `e` only chooses among loads, by their subscripts.
bool addChoices(const Expr &e, const Expr &inside, std::vector<View> &views) {
  if (e->prim == Prim::Load)
    return llvm::none_of(views.emplace_back(View{e, inside}).load->args, readsData);
  if (e->prim != Prim::Select || e->args[0]->prim != Prim::Less || usesFloats(e->args[0]))
    return false;
  const Expr &test = e->args[0];
  return addChoices(e->args[1], both(inside, test), views) &&
         addChoices(e->args[2], both(inside, lessEqual(test->args[1], test->args[0])), views);
}

/// Gives a view of `tensor` its layout, and returns whether there is one.
bool fitView(View &view, const Stage &stage, const Layout &layout, const Stored &tensor) {
  auto &[load, inside, behind, isMasked] = view;
  Frame frame(stage.shape, layout);
  Extents extents = extentsOf(stage.shape);
  std::optional<Layout> needed =
      layoutUnder(load, tensor.shape, tensor.layout.channel, frame, extents);
  if (!needed)
    return false;
  if (needed->cut >= 0) { // The lanes cannot be told apart, so the halo has to supply the zeros.
    const Expr &row = load->args[needed->cut];
    int64_t size = tensor.shape[needed->cut].size;
    inside = withoutBounds(inside, row, size);
    // Beyond both of its own ends, a view must then lead beyond those of the tensor behind it.
    auto rowAt = [&](int64_t index) {
      return rangeOf(substitute(row, {{frame.cut.name, integer(index)}}), extents);
    };
    if (rowAt(frame.cut.size).low < static_cast<double>(size) ||
        rowAt(frame.pitch - 1).high >= static_cast<double>(needed->pitch))
      return false;
  }
  behind = *needed;
  return !uses(inside, frame.vector.name) &&
         !uses(frame.inSlabs(inside, extents), slabVariable->name);
}

} // namespace

std::vector<Operand> ProductForm::slicesInSlots() const {
  std::vector<Operand> slices;
  for (const Operand *operand : {&left, &right})
    if (operand == &right || sumsVectors) {
      slices.push_back(*operand);
      llvm::append_range(slices, operand->others);
    }
  return slices;
}

Shape ProductForm::tableShape(int64_t splits) const {
  Shape shape{{"split", splits}};
  for (size_t axis = tileAxisCount; axis < axes.size(); ++axis)
    if (!summed[axis])
      shape.push_back(axes[axis]);
  for (int axis : {rowAxis, yAxis, xAxis, channelAxis})
    shape.push_back(axes[axis]);
  return shape;
}

std::vector<View> viewsOf(const Stage &stage, const Layout &layout,
                          llvm::function_ref<Stored(const std::string &)> behind) {
  if (stage.combiner != Combiner::None || stage.finish || outlivesStep(stage))
    return {};
  std::vector<View> views;
  if (isGuardedCopy(stage)) {
    auto [load, inside] = guardedLoad(stage);
    views.push_back({load, inside});
  } else if (masksSamples(stage) && layout.slabs == 1 &&
             stage.shape[layout.vector].name == batchAxis) {
    views.push_back({.load = stage.body->args[1], .inside = boolean(true), .isMasked = true});
  } else if (layout.slabs > 1 || !addChoices(stage.body, boolean(true), views)) {
    return {};
  }
  return llvm::all_of(
             views,
             [&](View &view) { return fitView(view, stage, layout, behind(view.load->name)); })
             ? views
             : std::vector<View>();
}

std::optional<ProductForm> productForm(const Stage &stage, const Dataflow &dataflow,
                                       IsStored isStored, bool gathersTaps, LayoutOf layoutOf) {
  if (!dataflow[dataflow.ids.at(stage.name)].contraction)
    return {};
  auto own = [&](const std::string &name) { return dataflow[dataflow.ids.at(name)].layout(); };
  return FormBuilder(stage, dataflow, layoutOf ? layoutOf : own).build(isStored, gathersTaps);
}

} // namespace fusec::tiling
