#include "passes/tile/Folding.h"

#include "ir/graph/Formula.h"
#include "passes/cost/Instructions.h"
#include "passes/fuse/Prepare.h"
#include "passes/step/Passes.h"
#include "passes/tile/AffineGradient.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// The stages that take the place of others, or go before them.
struct Changes {
  std::map<int, Stage> replaced;
  std::multimap<int, Stage> inserted;
  std::set<std::string> names, slices;
};

Expr withIndex(const Expr &e, const Axis &axis, const Expr &index) {
  return substitute(e, {{axis.name, index}});
}

/// Along `axis`, so many of `first` and then those of `second`, which runs along `its`.
Expr concatenated(const Axis &axis, int64_t count, const Expr &first, const Expr &second,
                  const Axis &its) {
  Expr index = variable(axis.name);
  return select(less(index, integer(count)), first, withIndex(second, its, index - count));
}

class Folder : AffineGradient {
public:
  Folder(AffineGradient gradient, const Dataflow &dataflow, const Target &device, Changes &changes)
      : AffineGradient(std::move(gradient)), dataflow(dataflow),
        target(targetFor(z->origin, device)), changes(changes), o(z->shape[channel]),
        i(terms[0]), j{freshAxis("j", dataflow[dataflow.ids.at(z->name)].axes), i.size},
        other(ofInput ? i : o), all{o.name, o.size + other.size + vectorLength} {}

  /// Its sums cancel, so they have to be of just the numbers that the forward pass had. But tf32
  /// cuts z after its mean is taken, and a only on tensor cores. In f32 their own rounding would
  /// show.
  [[nodiscard]] bool isPossible() const {
    if (!ofInput)
      return isHalf(operandType(target.precision));
    return target.precision != Precision::F32 && terms.size() == 1 && i.size >= vectorLength &&
           i.size < o.size;
  }

  /// In cycles. It spares two reads of z, and the gradient's write and one read of it.
  [[nodiscard]] double gain() const {
    if (samples[0].size % vectorLength != 0) // Slabs are joined by a copy.
      return 0;
    const Coefficients &cost = coefficientsFor(target);
    const MatrixInstruction &instruction =
        *findInstruction(target, findInstruction(target, 4) ? 4 : 1);
    auto pixels = static_cast<double>(elementCount(samples));
    auto wide = static_cast<double>(o.size), more = static_cast<double>(other.size);
    double products = ofInput ? 2 : 1, kernels = ofInput ? 6 : 2;
    double spared = pixels * ((ofInput ? 3 : 4) * wide - more) *
                    elementBytes(operandType(target.precision)) / cost.streamBytesPerCycle;
    double multiplied = products * pixels * more * static_cast<double>(elementCount(terms)) /
                        (cost.*instruction.rate * instruction.speed);
    double ofMatrices = ofInput ? 4 * wide * more * more / cost.untiledFlops : 0;
    return (spared - multiplied - ofMatrices) / target.processors - kernels * cost.shortKernel;
  }

  void fold() {
    int firstReader = std::min(ofWeights->stage, ofInput.value_or(*ofWeights).stage);
    for (int sum : ofBias)
      firstReader = std::min(firstReader, sum);
    place = firstReader;
    for (const WeightedSum &sum : weighted)
      place = std::min(place, sum.stage);
    Expr joined = joinMaps();
    Shape shape = terms;
    shape.push_back(all);
    products = sumOf("products", shape, samples, a * joined);
    Expr total = totalOfG >= 0 && totalOfG < place
                     ? load(dataflow[totalOfG].name, {variable(o.name)})
                     : sumOf("total", {o}, samples, element(g));
    for (const WeightedSum &sum : weighted)
      replace(sum.stage,
              sum.slope * (sumOf("dot", {o}, terms, products * rounded(w)) + bias * total) +
                  sum.constant * total);
    place = firstReader;
    offset = formula("offset", {o}, gamma + beta * mean);
    for (int sum : ofBias)
      replace(sum, alpha * total + offset * count());
    Expr rest = ofInput ? foldThroughInput(joined) : beta * withOthers(o) + gamma * totalOfA();
    replace(ofWeights->stage, alpha * products + rest, ofWeights->axes);
  }

private:
  [[nodiscard]] Expr element(const std::string &map) const {
    return load(map, ownIndices(z->shape));
  }
  [[nodiscard]] Shape mapOf(const Axis &channels) const {
    Shape shape = z->shape;
    shape[channel] = channels;
    return shape;
  }
  [[nodiscard]] Expr rounded(const Expr &operand) const {
    return call(target.precision == Precision::Tf32
                    ? "cut_tf32"
                    : formatted("round_{}", typeName(operandType(target.precision))),
                {operand});
  }
  /// The products of a with the second of the joined maps, and with the ones.
  [[nodiscard]] Expr withOthers(const Axis &along) const {
    return withIndex(products, o, variable(along.name) + o.size);
  }
  [[nodiscard]] Expr totalOfA() const {
    return withIndex(products, o, integer(o.size + other.size));
  }
  [[nodiscard]] Expr count() const {
    auto batch = static_cast<double>(z->shape[0].size);
    return real(static_cast<double>(elementCount(samples)) / batch) *
           (isMasked ? call("float", {call("batch_size", {})}) : real(batch));
  }

  Expr sumOf(const char *role, const Shape &shape, const Shape &reduction, const Expr &body,
             Combiner combiner = Combiner::Sum) {
    Origin origin{z->origin.op, Direction::Backward, z->origin.precision};
    if (target.precision == Precision::F16 && !isPerSample(shape) && !isPerSample(reduction))
      origin.precision = Precision::Tf32; // It has as many bits, and the range that these need.
    for (const auto &[before, same] : changes.inserted)
      if (before <= place && same.shape == shape && same.reduction == reduction &&
          same.origin.precision == origin.precision && sameExpr(same.body, body))
        return load(same.name, ownIndices(shape));
    Stage stage{freshName(formatted("{}.{}", z->name, role), dataflow), shape, reduction, combiner,
                body};
    while (!changes.names.insert(stage.name).second)
      stage.name += "_";
    stage.origin = origin;
    return load(changes.inserted.emplace(place, std::move(stage))->second.name, ownIndices(shape));
  }

  Expr formula(const char *role, const Shape &shape, const Expr &body) {
    return sumOf(role, shape, {}, body, Combiner::None);
  }

  [[nodiscard]] static Bindings inverseOf(const Bindings &axes) {
    Bindings inverse;
    for (const auto &[own, ofZ] : axes)
      if (ofZ->prim == Prim::Var)
        inverse[ofZ->name] = variable(own);
    return inverse;
  }

  void replace(int sum, const Expr &value, const Bindings &axes = {}) {
    Stage &stage = changes.replaced[sum] = *dataflow[sum].stage;
    stage.body = substitute(value, inverseOf(axes));
    if (stage.finish)
      stage.body = substitute(std::exchange(stage.finish, {}), {{combinedName, stage.body}});
    stage.combiner = Combiner::None;
    stage.reduction.clear();
  }

  /// g, then a or z, and a vector of ones. Products read each where it lies.
  Expr joinMaps() {
    Axis few{"c", vectorLength}, wider{other.name, other.size + vectorLength};
    Expr ones = formula("ones", {z->shape[0], few}, real(1));
    changes.slices.insert({g, ones->name, ofInput ? g : z->name});
    Expr rest = formula("rest", mapOf(wider),
                        concatenated(other, other.size, ofInput ? a : element(z->name), ones, few));
    if (isMasked)
      rest = formula("counted", mapOf(wider), select(isRealSample(batchAxis), rest, real(0)));
    return formula("joined", mapOf(all), concatenated(o, o.size, element(g), rest, other));
  }

  /// Some of the weights for a's gradient are of that gradient's size. In this unit, the largest
  /// for each channel is near the top of f16's range.
  Expr unitFor(const Expr &square, const Expr &meanOfA, const Expr &constant) {
    constexpr double top = 0x1p15, least = 0x1p-100;
    auto size = [](const Expr &e) { return call("abs", {e}); };
    Expr bound = sumOf("largest", {i}, {o}, size(alpha * w), Combiner::Max) + size(constant) +
                 sumOf("reach", {i}, {j}, size(square) * (size(meanOfA) + real(1)));
    return formula("unit", {i}, bound * real(1 / top) + real(least));
  }

  /// Returns W's gradient without g's share. All is about a's mean, since products round their
  /// operands, and nothing large may cancel after that.
  Expr foldThroughInput(const Expr &joined) {
    Axis wider{j.name, j.size + vectorLength};
    Expr one = variable(j.name), meanOfA = withIndex(totalOfA(), i, one) / count();
    Expr scaled = formula("scaled", {o, wider},
                          concatenated(j, j.size, beta * withIndex(w, i, one), offset, j));
    Expr square = sumOf("square", {wider, i}, {o}, scaled * w);
    Expr constant = withIndex(square, j, integer(j.size));
    Expr unit = target.precision == Precision::F16 ? unitFor(square, meanOfA, constant) : real(1);
    Expr shift = constant / unit - sumOf("drift", {i}, {j}, rounded(square / unit) * meanOfA);
    // Two of the ones take the shift, which needs more bits than a weight has.
    Expr ofOnes = select(less(one, integer(1)), shift,
                         select(less(one, integer(2)), shift - rounded(shift), real(0)));
    Expr weights = formula("weights", {all, i},
                           concatenated(o, o.size, alpha * w / unit,
                                        concatenated(j, j.size, square / unit, ofOnes, j), j));

    Stage &stage = changes.replaced[ofInput->stage] = *dataflow[ofInput->stage].stage;
    Bindings own = inverseOf(ofInput->axes);
    for (const Axis &axis : samples)
      if (axis.size == 1)
        own[axis.name] = integer(0);
    stage.reduction = {{own.at(o.name)->name, all.size}};
    stage.body = substitute(joined * weights, own);
    if (Expr sum = variable(combinedName, Type::Float) * substitute(unit, own); readsData(sum))
      stage.finish = stage.finish ? substitute(stage.finish, {{combinedName, sum}}) : sum;

    Expr spread = formula("spread", {j, i}, withOthers(j) - meanOfA * totalOfA());
    return sumOf("mixed", {o, i}, {j}, scaled * spread) + offset * totalOfA();
  }

  const Dataflow &dataflow;
  Target target;
  Changes &changes;
  Axis o, i, j;    ///< z's channels, and a's twice.
  Axis other, all; ///< The channels of the second of the joined maps, and of all three.
  Expr products;   ///< Of a with the joined maps.
  Expr offset;     ///< The gradient where g is 0 and z its mean.
  int place = 0;   ///< New stages go before this one.
};

} // namespace

std::set<std::string> foldGradients(StageProgram &program, const Target &target,
                                    std::optional<bool> asked) {
  Dataflow dataflow(program);
  Changes changes;
  for (int id = dataflow.stageCount - 1; id >= 0 && asked != false; --id)
    if (std::optional<AffineGradient> gradient = AffineGradient::of(id, dataflow))
      if (Folder folder(*gradient, dataflow, target, changes);
          folder.isPossible() && (asked || folder.gain() > 0))
        folder.fold();
  if (changes.replaced.empty())
    return {};
  std::vector<Stage> stages;
  for (int id = 0; id < dataflow.stageCount; ++id) {
    for (auto [next, end] = changes.inserted.equal_range(id); next != end; ++next)
      stages.push_back(std::move(next->second));
    stages.push_back(changes.replaced.contains(id) ? changes.replaced[id] : program.stages[id]);
  }
  program.stages = std::move(stages);
  step::removeDeadStages(program, StepKind::Train);
  snapshotOldValues(program);
  return changes.slices;
}

} // namespace fusec::tiling
