#include "passes/fuse/Remainders.h"

#include "ir/support/Index.h"
#include "passes/fuse/Dataflow.h"
#include "passes/fuse/Rewriting.h"
#include "passes/step/Passes.h"

#include <llvm/ADT/STLExtras.h>

#include <optional>

namespace fusec::planning {
namespace {

/// A dimension of an operand that is read at `pixel + tap + offset`, and that is zero unless that
/// plus `shift` is a multiple of `stride`. The quotient is the element's dense position.
struct StuffedDimension {
  size_t dimension;
  Axis pixel, tap;
  int64_t stride, offset, shift;

  /// Of the first tap that meets an element, for a result at `position`.
  [[nodiscard]] int64_t densePosition(int64_t position) const {
    return floorDiv(position + offset + shift + stride - 1, stride);
  }
  [[nodiscard]] int64_t firstTap(int64_t position) const {
    return densePosition(position) * stride - position - offset - shift;
  }
};

/// The results whose first taps are `firstTap` and those after it, which all have as many taps.
struct Phase {
  int64_t firstTap, remainders, taps;
  int64_t lowest = INT64_MAX, highest = INT64_MIN; ///< Their dense positions.
};

std::vector<Phase> phasesOf(const StuffedDimension &stuffed) {
  int64_t taps = stuffed.tap.size, stride = stuffed.stride, longer = taps % stride;
  std::vector<Phase> phases;
  for (Phase phase :
       {Phase{longer, stride - longer, taps / stride}, Phase{0, longer, taps / stride + 1}}) {
    for (int64_t position = 0; position < stuffed.pixel.size; ++position)
      if (int64_t tap = stuffed.firstTap(position) - phase.firstTap;
          tap >= 0 && tap < phase.remainders) {
        phase.lowest = std::min(phase.lowest, stuffed.densePosition(position));
        phase.highest = stuffed.densePosition(position);
      }
    if (phase.taps > 0 && phase.lowest <= phase.highest)
      phases.push_back(phase);
  }
  return phases;
}

/// A dimension of a guarded copy that is zero unless its index plus `shift` is a multiple of
/// `stride`.
struct Stuffing {
  size_t dimension;
  int64_t stride, shift;
};

std::vector<Stuffing> stuffingOf(const Stage *copy) {
  std::vector<Stuffing> found;
  if (!copy || !isGuardedCopy(*copy) || copy->body->prim != Prim::Select ||
      copy->body->args[1]->prim != Prim::Load)
    return found;
  for (const Expr &test : conjuncts(copy->body->args[0])) {
    if (test->prim != Prim::Equal || !isInteger(test->args[1], 0) ||
        test->args[0]->prim != Prim::Mod || test->args[0]->args[1]->prim != Prim::Int)
      continue;
    LinearForm tested = linearForm(test->args[0]->args[0], {});
    if (tested.terms.size() != 1 || tested.terms[0].factor != 1 ||
        tested.terms[0].atom->prim != Prim::Var)
      continue;
    Stuffing stuffing{static_cast<size_t>(findAxis(copy->shape, tested.terms[0].atom->name)),
                      test->args[0]->args[1]->integer, tested.constant};
    if (stuffing.stride > 1 &&
        std::ranges::count(found, stuffing.dimension, &Stuffing::dimension) == 0)
      found.push_back(stuffing);
  }
  return found;
}

/// A guarded copy's value, with other indices along some of its axes.
Expr movedCopy(const Stage &copy, const Bindings &positions, const Shape &shape,
               const Dataflow &dataflow) {
  Extents extents = extentsOf(shape);
  Expr element = simplify(substitute(copy.body->args[1], positions), extents);
  Expr inside = both(withinShape(element->args, shapeOf(element->name, dataflow)),
                     substitute(copy.body->args[0], positions));
  return select(withoutRepeats(simplify(inside, extents)), element, real(0));
}

/// `operand` is a load in `product` of the copy that has the stuffing.
std::optional<StuffedDimension> asStuffed(const Stage &product, const Expr &operand,
                                          const Stuffing &stuffing) {
  size_t dimension = stuffing.dimension;
  LinearForm index = linearForm(operand->args[dimension], {});
  StuffedDimension stuffed{dimension, {}, {}, stuffing.stride, index.constant, stuffing.shift};
  for (const LinearForm::Term &term : index.terms) {
    const Expr &atom = term.atom;
    if (atom->prim != Prim::Var || term.factor != 1 || index.terms.size() > 2 ||
        llvm::count_if(operand->args, [&](const Expr &e) { return uses(e, atom->name); }) > 1)
      return {};
    if (int axis = findAxis(product.shape, atom->name); axis >= 0)
      stuffed.pixel = product.shape[axis];
    else
      stuffed.tap = product.reduction[findAxis(product.reduction, atom->name)];
  }
  if (stuffed.pixel.name.empty() || (index.terms.size() == 2 && stuffed.tap.name.empty()) ||
      phasesOf(stuffed).empty())
    return {};
  return stuffed;
}

class RemainderSplit {
public:
  RemainderSplit(const Dataflow &dataflow, const Stage &product, int side)
      : dataflow(dataflow), product(product), operand(product.body->args[side]),
        other(product.body->args[1 - side]), side(side),
        copy(dataflow[dataflow.ids.at(operand->name)].stage) {
    for (const Stuffing &stuffing : stuffingOf(copy))
      if (auto found = asStuffed(product, operand, stuffing);
          found && !uses(other, found->pixel.name))
        stuffed.push_back(*found);
  }

  [[nodiscard]] bool applies() const { return !stuffed.empty(); }

  void appendStages(std::vector<Stage> &stages) {
    stages.push_back(denseCopy());
    dense = stages.back().name;
    Stage interleaved = product;
    std::vector<Phase> chosen;
    interleaved.body = choosePhases(chosen, stages);
    if (product.finish)
      interleaved.body = substitute(product.finish, {{combinedName, interleaved.body}});
    interleaved.reduction.clear();
    interleaved.combiner = Combiner::None;
    interleaved.finish = {};
    stages.push_back(std::move(interleaved));
  }

private:
  /// The operand without the zeros between its elements, from the position of the first result on.
  [[nodiscard]] Stage denseCopy() const {
    Stage made{freshName(product.name + ".dense", dataflow), copy->shape};
    made.origin = product.origin;
    Bindings positions;
    for (const StuffedDimension &along : stuffed) {
      Axis &axis = made.shape[along.dimension];
      int64_t first = along.densePosition(0);
      axis.size = 1;
      for (const Phase &phase : phasesOf(along))
        axis.size = std::max(axis.size, phase.highest + phase.taps - first);
      positions[axis.name] = (variable(axis.name) + first) * along.stride - along.shift;
    }
    made.body = movedCopy(*copy, positions, made.shape, dataflow);
    return made;
  }

  /// An element of the result, in the phases that are `chosen` and any of the other dimensions.
  Expr choosePhases(std::vector<Phase> &chosen, std::vector<Stage> &stages) {
    if (chosen.size() == stuffed.size())
      return addPhaseProduct(chosen, stages);
    const StuffedDimension &along = stuffed[chosen.size()];
    Expr value = real(0), tap = firstTapOf(along);
    int64_t covered = 0;
    for (const Phase &phase : phasesOf(along)) {
      chosen.push_back(phase);
      Expr holds = both(lessEqual(integer(phase.firstTap), tap),
                        less(tap, integer(phase.firstTap + phase.remainders)));
      value = select(holds, choosePhases(chosen, stages), value);
      chosen.pop_back();
      covered += phase.remainders;
    }
    if (covered == along.stride && value->args[2]->prim == Prim::Select)
      value = select(value->args[0], value->args[1], value->args[2]->args[1]);
    return simplify(value, extentsOf(product.shape));
  }

  /// The pixel, moved so that its quotient by the stride counts dense positions from the first.
  static Expr moved(const StuffedDimension &along) {
    return variable(along.pixel.name) + (along.stride - 1 - along.firstTap(0));
  }
  static Expr firstTapOf(const StuffedDimension &along) {
    return integer(along.stride - 1) - moved(along) % along.stride;
  }

  Expr addPhaseProduct(const std::vector<Phase> &phases, std::vector<Stage> &stages) {
    Stage made{freshName(formatted("{}.phase{}", product.name, ++count), dataflow), product.shape,
               product.reduction, Combiner::Sum};
    made.origin = product.origin;
    std::vector<Expr> at = operand->args, read = ownIndices(product.shape);
    Bindings taps;
    int firstPixel = static_cast<int>(product.shape.size());
    for (const StuffedDimension &along : stuffed)
      firstPixel = std::min(firstPixel, findAxis(product.shape, along.pixel.name));
    for (size_t i = 0; i < stuffed.size(); ++i) {
      const StuffedDimension &along = stuffed[i];
      const Phase &phase = phases[i];
      int64_t skipped = phase.lowest - along.densePosition(0);
      int pixel = findAxis(made.shape, along.pixel.name);
      made.shape[pixel].size = phase.highest - phase.lowest + 1;
      read[pixel] = moved(along) / along.stride - skipped;
      at[along.dimension] = variable(along.pixel.name) + skipped;
      if (along.tap.name.empty())
        continue;
      Expr tap = variable(along.tap.name), remainder = integer(0);
      made.reduction[findAxis(made.reduction, along.tap.name)].size = phase.taps;
      at[along.dimension] = at[along.dimension] + tap;
      if (phase.remainders > 1) {
        remainder = variable(along.pixel.name + "_remainder");
        made.shape.insert(made.shape.begin() + firstPixel, {remainder->name, phase.remainders});
        read.insert(read.begin() + firstPixel++, firstTapOf(along) - phase.firstTap);
      }
      taps[along.tap.name] = tap * along.stride + remainder + phase.firstTap;
    }
    Expr element = load(dense, at), factor = substitute(other, taps);
    made.body = side == 0 ? element * factor : factor * element;
    stages.push_back(made);
    return load(made.name, read);
  }

  const Dataflow &dataflow;
  const Stage &product;
  Expr operand, other;
  int side;
  const Stage *copy;
  std::vector<StuffedDimension> stuffed;
  std::string dense;
  int count = 0;
};

/// Where it is the sum that runs along the stuffed dimensions, as in the filter's gradient of a
/// transposed convolution, it takes only the elements, and strides over the other factor.
void sumOverElements(const Dataflow &dataflow, Stage product, int side,
                     std::vector<Stage> &stages) {
  Expr operand = product.body->args[side], other = product.body->args[1 - side];
  const Stage *copy = dataflow[dataflow.ids.at(operand->name)].stage;
  std::vector<Stuffing> stuffings = stuffingOf(copy);
  if (stuffings.empty())
    return;
  Shape shape = shapeOf(other->name, dataflow);
  Stage dense{freshName(product.name + ".dense", dataflow), copy->shape};
  Stage padded{freshName(product.name + ".padded", dataflow), shape};
  std::vector<Expr> inDense = operand->args, inPadded = other->args, behind = ownIndices(shape);
  Bindings positions;
  for (auto [dimension, stride, shift] : stuffings) {
    const Expr &index = operand->args[dimension];
    auto *pixel =
        llvm::find_if(product.reduction, [&](const Axis &axis) { return uses(index, axis.name); });
    if (pixel == product.reduction.end())
      continue;
    Expr own = variable(pixel->name), tap = simplify(index - own, {});
    auto isAlong = [&](const Expr &e) { return uses(e, pixel->name); };
    size_t along = llvm::find_if(other->args, isAlong) - other->args.begin();
    if (llvm::any_of(product.reduction, [&](const Axis &axis) { return uses(tap, axis.name); }) ||
        llvm::count_if(operand->args, isAlong) != 1 || llvm::count_if(other->args, isAlong) != 1 ||
        !sameExpr(other->args[along], own) || shape[along].size != pixel->size)
      continue;
    // The places of the copy that hold an element are stride * j - shift, from `first` on.
    Axis &axis = dense.shape[dimension];
    int64_t first = floorDiv(shift + stride - 1, stride);
    int64_t count = floorDiv(axis.size - 1 + shift, stride) - first + 1;
    // Those at its ends may be padding.
    const Expr &element = copy->body->args[1];
    for (size_t d = 0; d < element->args.size(); ++d)
      if (LinearForm index = linearForm(
              substitute(element->args[d], {{axis.name, (own + first) * stride - shift}}),
              {{pixel->name, maxTensorElements}});
          uses(element->args[d], axis.name) && index.terms.size() == 1 &&
          sameExpr(index.terms[0].atom, own) && index.terms[0].factor == 1) {
        int64_t skipped = std::max<int64_t>(-index.constant, 0);
        count =
            std::min(count, shapeOf(element->name, dataflow)[d].size - index.constant) - skipped;
        first += skipped;
      }
    Expr place = (own + first) * stride - shift - tap;
    Extents extents = extentsOf(product.shape);
    extents[pixel->name] = count;
    IndexRange range = rangeOf(place, extents);
    if (count < 1 || !range.isKnown())
      continue;
    auto lowest = static_cast<int64_t>(range.low);
    positions[axis.name] = (variable(axis.name) + first) * stride - shift;
    axis.size = pixel->size = count;
    inDense[dimension] = own;
    inPadded[along] = simplify(place - lowest, extents);
    behind[along] = offsetBy(behind[along], lowest);
    padded.shape[along].size = static_cast<int64_t>(range.high) - lowest + 1;
  }
  if (positions.empty())
    return;
  dense.body = movedCopy(*copy, positions, dense.shape, dataflow);
  padded.body = simplify(select(withinShape(behind, shape), load(other->name, behind), real(0)),
                         extentsOf(padded.shape));
  dense.origin = padded.origin = product.origin;
  product.body = load(dense.name, inDense) * load(padded.name, inPadded);
  stages.insert(stages.end(), {dense, padded, product});
}

} // namespace

void splitByRemainder(StageProgram &program) {
  Dataflow dataflow(program);
  std::vector<Stage> stages;
  for (int id = 0; id < dataflow.stageCount; ++id) {
    size_t before = stages.size();
    for (int side = 0; side < 2 && dataflow[id].contraction && stages.size() == before; ++side)
      if (RemainderSplit split(dataflow, program.stages[id], side); split.applies())
        split.appendStages(stages);
      else
        sumOverElements(dataflow, program.stages[id], side, stages);
    if (stages.size() == before)
      stages.push_back(program.stages[id]);
  }
  program.stages = std::move(stages);
  step::removeDeadStages(program, StepKind::Train);
}

} // namespace fusec::planning
