#include "passes/tile/Folding.h"

#include "passes/chain/Chain.h"
#include "passes/cost/Instructions.h"
#include "passes/fuse/Affine.h"
#include "passes/fuse/Prepare.h"
#include "passes/step/Passes.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

Expr assuming(const Expr &e, bool counts) {
  return rewrite(
      e, [&](const Expr &part) { return sameExpr(part, sampleCounts()) ? boolean(counts) : part; });
}

bool isZero(const Expr &e) {
  if (e->prim == Prim::Mul)
    return llvm::any_of(e->args, isZero);
  if (e->prim == Prim::Div)
    return isZero(e->args[0]);
  return e->prim == Prim::Add || e->prim == Prim::Sub || e->prim == Prim::Neg
             ? llvm::all_of(e->args, isZero)
             : sameExpr(e, real(0));
}

/// The stages that take the place of others, or go before them.
struct Changes {
  std::map<int, Stage> replaced;
  std::multimap<int, Stage> inserted;
  std::set<std::string> names, slices;
};

/// One product z = W a. Formulas are in terms of z's axes, with `o` among them, and of `i` and `j`.
class Folder {
public:
  Folder(int id, const Dataflow &dataflow)
      : id(id), dataflow(dataflow), z(*dataflow[id].stage), extents(extentsOf(z.shape)) {}

  /// Returns whether the product and a gradient of its result have the form.
  bool match() {
    if (!matchProduct())
      return false;
    std::set<int> derived{id};
    for (int map : derived)
      for (int reader : dataflow[map].readers) {
        std::optional<Affine> sum =
            isFormulaOnMaps(reader) ? asAffine(dataflow[reader].stage->body, z, o.name, dataflow)
                                    : std::nullopt;
        if (!sum || !sum->factors.contains(z.name) || sum->factors.size() > 2)
          continue;
        if (matchGradient(reader, *sum))
          return true;
        derived.insert(reader);
      }
    return false;
  }

  /// In cycles. It spares a read of z for the sums, another for the gradient, and that one's write.
  [[nodiscard]] double gain(const Target &device) const {
    constexpr double furtherKernels = 6, furtherProducts = 2;
    const Coefficients &cost = coefficientsFor(device);
    Target target = targetFor(z.origin, device);
    const MatrixInstruction *instruction =
        findInstruction(target, findInstruction(target, 4) ? 4 : 1);
    double narrow = static_cast<double>(i.size) / static_cast<double>(o.size);
    auto bytes =
        static_cast<double>(dataflow[id].elements * elementBytes(operandType(target.precision)));
    double multiplying = furtherProducts * narrow * static_cast<double>(dataflow[id].iterations) /
                         (cost.*instruction->rate * instruction->speed);
    double ofWeights =
        furtherProducts * 2 * static_cast<double>(o.size * i.size * i.size) / cost.untiledFlops;
    return (bytes * (3 - furtherProducts * narrow) / cost.streamBytesPerCycle - multiplying -
            ofWeights) /
               target.processors -
           furtherKernels * cost.shortKernel;
  }

  /// The weights that it makes have the range of the gradient, for which f16 has no room. In f32,
  /// a sum of squares would lose what the rounding of the operands has not.
  [[nodiscard]] bool suits(const Target &target) const {
    Precision precision = targetFor(z.origin, target).precision;
    return precision == Precision::Bf16 || precision == Precision::Tf32;
  }

  void fold(const Target &target, Changes &made) {
    rounding = targetFor(z.origin, target).precision == Precision::Bf16 ? "round_bf16" : "cut_tf32";
    changes = &made;
    int firstReader = ofWeights;
    for (int reader :
         llvm::concat<const int>(llvm::make_first_range(std::as_const(ofInput)), ofBias))
      firstReader = std::min(firstReader, reader);
    std::vector<std::pair<int, Affine>> weighted = findWeightedSums();
    place = firstReader;
    for (int sum : llvm::make_first_range(weighted))
      place = std::min(place, sum);
    all = {o.name, o.size + i.size + vectorLength};
    Expr joined = joinMaps();
    products = sumOf("products", {i, all}, samples, a * joined);
    Expr total = totalOfG();
    for (const auto &[sum, other] : weighted) {
      Expr dot = sumOf("dot", {o}, {i}, products * rounded(w));
      replace(sum, {o}, other.factorOf(z.name) * (dot + bias * total) + other.constant * total);
    }
    place = firstReader;
    // About a's mean, and with W as z has it, so that nothing large has to cancel later.
    Expr centre = sumOf("centre", {o}, {i}, rounded(w) * totalAlong(i)) / count();
    offset = formula("offset", {o}, gamma + beta * (centre + bias));
    scaled = formula("scaled", {o, {j.name, j.size + vectorLength}},
                     concatenated(j, j.size, beta * at(w, i, variable(j.name)), offset, j));
    for (auto [reader, side] : ofInput)
      foldInputGradient(reader, side, joined);
    foldWeightGradient(total);
  }

private:
  [[nodiscard]] bool isFormulaOnMaps(int other) const {
    return !dataflow[other].reduces() && dataflow[other].shape() == z.shape;
  }

  [[nodiscard]] Expr element(const std::string &map) const {
    return load(map, ownIndices(z.shape));
  }
  [[nodiscard]] static Expr at(const Expr &e, const Axis &axis, const Expr &index) {
    return substitute(e, {{axis.name, index}});
  }
  /// Along `axis`, so many of `first` and then those of `second`, which runs along `its`.
  [[nodiscard]] static Expr concatenated(const Axis &axis, int64_t count, const Expr &first,
                                         const Expr &second, const Axis &its) {
    Expr index = variable(axis.name);
    return select(less(index, integer(count)), first, at(second, its, index - count));
  }

  /// A stage's formula in the given axes, which stand for its own. Those of length 1 are left out.
  [[nodiscard]] static Expr rebound(const Expr &e, const Stage &stage, Bindings axes) {
    for (const Axis &axis : llvm::concat<const Axis>(stage.shape, stage.reduction))
      if (axis.size == 1)
        axes.try_emplace(axis.name, integer(0));
    return substitute(e, axes);
  }

  bool matchProduct() {
    const TensorInfo &tensor = dataflow[id];
    if (!tensor.isMatrixProduct() || z.shape[0].name != batchAxis ||
        !tensor.contraction->windows.empty())
      return false;
    const Contraction &product = *tensor.contraction;
    int side = product.sideOf(0), summed = onlyLongAxis(tensor, product.summed);
    int row = side == Contraction::batchSide ? -1 : onlyLongAxis(tensor, product.sides[1 - side]);
    if (row < 0 || summed < 0 || tensor.axes[summed].size >= z.shape[row].size ||
        llvm::any_of(product.sides[Contraction::batchSide],
                     [&](int axis) { return tensor.axes[axis].size > 1; }))
      return false;
    channel = row;
    o = z.shape[row];
    i = {freshAxis("i", z.shape), tensor.axes[summed].size};
    j = {freshAxis("j", z.shape), i.size};
    samples = z.shape;
    samples.erase(samples.begin() + row);
    Bindings axes = bindAxes(z.shape, ownIndices(z.shape));
    axes[tensor.axes[summed].name] = variable(i.name);
    a = rebound(z.body->args[side], z, axes);
    w = rebound(z.body->args[1 - side], z, {{tensor.axes[summed].name, variable(i.name)}});
    bias = real(0);
    if (z.finish && z.finish->prim == Prim::Add && z.finish->args[0]->prim == Prim::Var)
      bias = z.finish->args[1];
    else if (z.finish)
      return false;
    return isPerChannel(bias) && !uses(bias, combinedName) && llvm::none_of(a->args, readsData);
  }

  [[nodiscard]] bool isPerChannel(const Expr &e) const {
    return llvm::none_of(samples, [&](const Axis &axis) { return uses(e, axis.name); });
  }

  bool matchGradient(int gradient, Affine sum) {
    if (sum.factors.size() != 2 || outlivesStep(*dataflow[gradient].stage))
      return false;
    Expr ofZ = sum.factors.extract(z.name).mapped();
    std::tie(g, alpha) = *sum.factors.begin();
    isMasked = !isPerChannel(ofZ) || !isPerChannel(sum.constant);
    beta = assuming(ofZ, true);
    gamma = assuming(sum.constant, true);
    ofWeights = -1;
    ofInput.clear();
    ofBias.clear();
    return isPerChannel(alpha + beta + gamma) &&
           (!isMasked || isZero(assuming(ofZ + sum.constant, false))) && matchReaders(gradient) &&
           ofWeights >= 0;
  }

  /// If `read` takes a map whole: the variables of its reader, in z's axes.
  [[nodiscard]] std::optional<Bindings> axesOfLoad(const Expr &read, const Stage &reader) const {
    Bindings axes;
    Extents own = extentsOf(reader);
    for (auto [index, axis] : llvm::zip(read->args, z.shape))
      if (axis.size > 1 && (index->prim != Prim::Var || own[index->name] != axis.size ||
                            !axes.try_emplace(index->name, variable(axis.name)).second))
        return {};
    return axes;
  }

  /// The stage that has the sum over all samples and pixels of what `sum` adds up, or -1. Its terms
  /// are in z's axes.
  [[nodiscard]] int totalFrom(int sum) const {
    const Stage &stage = *dataflow[sum].stage;
    if (stage.combiner != Combiner::Sum ||
        elementCount(stage.shape) * elementCount(stage.reduction) != dataflow[id].elements ||
        llvm::any_of(z.shape, [&](const Axis &axis) {
          return axis.size > 1 && !llvm::is_contained(dataflow[sum].axes, axis);
        }))
      return -1;
    if (stage.shape == Shape{o})
      return sum;
    if (stage.finish || outlivesStep(stage) || dataflow[sum].readers.size() != 1)
      return -1;
    const TensorInfo &outer = dataflow[dataflow[sum].readers[0]];
    return outer.stage->combiner == Combiner::Sum && outer.shape() == Shape{o} &&
                   outer.iterations == dataflow[sum].elements &&
                   sameExpr(simplify(outer.stage->body, extents),
                            simplify(load(stage.name, ownIndices(stage.shape)), extents))
               ? dataflow[sum].readers[0]
               : -1;
  }

  [[nodiscard]] bool isElementOf(const Expr &e, int map) const {
    return sameExpr(simplify(e, extents), simplify(element(dataflow[map].name), extents));
  }

  bool matchReaders(int gradient) {
    return llvm::all_of(dataflow[gradient].readers, [&](int reader) {
      const TensorInfo &tensor = dataflow[reader];
      if (!isElementOf(tensor.stage->body, gradient))
        return tensor.isMatrixProduct() && matchProductOf(gradient, reader);
      if (isFormulaOnMaps(reader))
        return !outlivesStep(*tensor.stage) && matchReaders(reader);
      return ofBias.emplace_back(totalFrom(reader)) >= 0;
    });
  }

  bool matchProductOf(int gradient, int reader) {
    const TensorInfo &tensor = dataflow[reader];
    const Stage &stage = *tensor.stage;
    int side = tensor.accesses[0].tensor == gradient ? 0 : 1;
    std::optional<Bindings> axes = axesOfLoad(stage.body->args[side], stage);
    int other = onlyLongAxis(tensor, tensor.contraction->sides[1 - side]);
    if (!axes || other < 0 || tensor.axes[other].size != i.size ||
        tensor.iterations != dataflow[id].iterations)
      return false;
    (*axes)[tensor.axes[other].name] = variable(i.name);
    Expr factor = simplify(rebound(stage.body->args[1 - side], stage, *axes), extents);
    if (tensor.elements == o.size * i.size && ofWeights < 0 &&
        sameExpr(factor, simplify(a, extents))) {
      ofWeights = reader;
      weightAxes = *axes;
      return true;
    }
    ofInput.emplace_back(reader, side);
    llvm::sort(ofInput);
    return elementCount(stage.reduction) == o.size && sameExpr(factor, simplify(w, extents)) &&
           findAxis(stage.reduction, stage.body->args[side]->args[channel]->name) >= 0;
  }

  /// The totals of g times something affine in z.
  [[nodiscard]] std::vector<std::pair<int, Affine>> findWeightedSums() const {
    std::vector<std::pair<int, Affine>> found;
    std::set<int> derived{dataflow.ids.at(g)};
    for (int reader : derived)
      for (int next : dataflow[reader].readers)
        if (isFormulaOnMaps(next) && !dataflow[next].stage->boundary)
          derived.insert(next);
        else if (int total = totalFrom(next); total >= 0)
          if (std::optional<Affine> other = timesG(dataflow[next].stage->body);
              other && other->factors.size() == 1 && other->factors.contains(z.name) &&
              isPerChannel(other->constant + other->factorOf(z.name)))
            found.emplace_back(total, *other);
    return found;
  }

  /// What `e` multiplies g by.
  [[nodiscard]] std::optional<Affine> timesG(const Expr &e) const {
    Expr product = opened(e, dataflow);
    for (int side = 0; side < 2 && product->prim == Prim::Mul; ++side)
      if (isElementOf(product->args[side], dataflow.ids.at(g)))
        return asAffine(product->args[1 - side], z, o.name, dataflow);
    return {};
  }

  Expr totalOfG() {
    int map = dataflow.ids.at(g);
    for (int reader : dataflow[map].readers)
      if (int total = totalFrom(reader); total >= 0 && total < place &&
                                         !dataflow[total].stage->finish &&
                                         isElementOf(dataflow[reader].stage->body, map))
        return load(dataflow[total].name, {variable(o.name)});
    return sumOf("total", {o}, samples, element(g));
  }

  Expr sumOf(const char *role, const Shape &shape, const Shape &reduction, const Expr &body) {
    for (const auto &[before, same] : changes->inserted)
      if (before <= place && same.shape == shape && same.reduction == reduction &&
          same.origin.precision == z.origin.precision && sameExpr(same.body, body))
        return load(same.name, ownIndices(shape));
    Stage stage{freshName(formatted("{}.{}", z.name, role), dataflow), shape, reduction,
                reduction.empty() ? Combiner::None : Combiner::Sum, body};
    while (!changes->names.insert(stage.name).second)
      stage.name += "_";
    stage.origin = {z.origin.op, Direction::Backward, z.origin.precision};
    return load(changes->inserted.emplace(place, std::move(stage))->second.name, ownIndices(shape));
  }

  Expr formula(const char *role, const Shape &shape, const Expr &body) {
    return sumOf(role, shape, {}, body);
  }

  /// A sum becomes `value`, which is in terms of `axes` in the place of its own.
  void replace(int sum, const Shape &axes, const Expr &value) {
    Stage stage = *dataflow[sum].stage;
    Bindings own;
    for (auto [axis, theirs] : llvm::zip(axes, stage.shape))
      own[axis.name] = variable(theirs.name);
    stage.body = substitute(value, own);
    if (stage.finish)
      stage.body = substitute(std::exchange(stage.finish, {}), {{combinedName, stage.body}});
    stage.combiner = Combiner::None;
    stage.reduction.clear();
    changes->replaced[sum] = std::move(stage);
  }

  [[nodiscard]] Shape mapOf(const Axis &channels) const {
    Shape shape = z.shape;
    shape[channel] = channels;
    return shape;
  }

  [[nodiscard]] Expr rounded(const Expr &e) const { return call(rounding, {e}); }
  /// The sum of a, and how many terms that has.
  [[nodiscard]] Expr totalAlong(const Axis &channels) const {
    return at(at(products, o, integer(o.size + i.size)), i, variable(channels.name));
  }
  [[nodiscard]] Expr count() const {
    auto batch = static_cast<double>(z.shape[0].size);
    return real(static_cast<double>(elementCount(samples)) / batch) *
           (isMasked ? call("float", {call("batch_size", {})}) : real(batch));
  }

  /// g, a and a vector of ones, which products read where they lie.
  Expr joinMaps() {
    Expr ones = formula("ones", {z.shape[0], {i.name, vectorLength}}, real(1));
    changes->slices.insert({g, ones->name});
    Shape wider = mapOf({i.name, i.size + vectorLength});
    Expr input = formula("input", wider, concatenated(i, i.size, a, ones, i));
    if (isMasked)
      input = formula("counted", wider, select(sampleCounts(), input, real(0)));
    return formula("joined", mapOf(all), concatenated(o, o.size, element(g), input, i));
  }

  void foldInputGradient(int reader, int side, const Expr &joined) {
    Stage stage = *dataflow[reader].stage;
    Expr square = sumOf("square", {{j.name, j.size + vectorLength}, i}, {o}, scaled * w);
    Expr shift = at(square, j, integer(j.size)) -
                 sumOf("drift", {i}, {j}, rounded(square) * totalAlong(j)) / count();
    Expr one =
        variable(j.name); // Two of the ones take the shift, which has more bits than a weight.
    Expr ofOnes = select(less(one, integer(1)), shift,
                         select(less(one, integer(2)), shift - rounded(shift), real(0)));
    Expr weights =
        formula("weights", {all, i},
                concatenated(o, o.size, alpha * w, concatenated(j, j.size, square, ofOnes, j), j));

    Bindings own = bindAxes(z.shape, stage.body->args[side]->args);
    const TensorInfo &tensor = dataflow[reader];
    own[i.name] =
        variable(tensor.axes[onlyLongAxis(tensor, tensor.contraction->sides[1 - side])].name);
    stage.reduction = {{own[o.name]->name, all.size}};
    stage.body = substitute(joined * weights, own);
    changes->replaced[reader] = std::move(stage);
  }

  void foldWeightGradient(const Expr &total) {
    Expr squares = at(products, o, variable(j.name) + o.size);
    Expr spread = formula("spread", {j, i}, squares - totalAlong(j) * (totalAlong(i) / count()));
    Expr mixed = sumOf("mixed", {o, i}, {j}, scaled * spread);
    for (int sum : ofBias)
      replace(sum, {o}, alpha * total + offset * count());
    Shape axes = dataflow[ofWeights].shape();
    for (Axis &axis : axes)
      axis.name = weightAxes.contains(axis.name) ? weightAxes[axis.name]->name : "";
    replace(ofWeights, axes, alpha * products + mixed + offset * totalAlong(i));
  }

  int id;
  const Dataflow &dataflow;
  const Stage &z;
  Extents extents;
  int channel = 0;
  Axis o, i, j;
  Shape samples; ///< All of z's axes but `o`.
  Expr a, w, bias;
  std::string rounding; ///< What a product makes of its operands.

  std::string g;
  Expr alpha, beta, gamma;
  bool isMasked = false; ///< Then beta and gamma are only for the samples that count.
  /// The gradient's readers. With a product for the input goes the side that has the gradient.
  int ofWeights = -1;
  Bindings weightAxes;
  std::vector<std::pair<int, int>> ofInput;
  std::vector<int> ofBias;

  Axis all;      ///< The channels of g, a and the ones.
  Expr products; ///< Of a with those.
  Expr offset;   ///< The gradient where g is 0 and a its mean.
  Expr scaled;   ///< beta W, and beside it the offset.
  Changes *changes = nullptr;
  int place = 0; ///< New stages go before this one.
};

} // namespace

std::set<std::string> foldGradients(StageProgram &program, const Target &target,
                                    std::optional<bool> asked) {
  Dataflow dataflow(program);
  Changes changes;
  for (int id = dataflow.stageCount - 1; id >= 0 && asked != false; --id)
    if (Folder folder(id, dataflow);
        folder.suits(target) && folder.match() && (asked || folder.gain(target) > 0))
      folder.fold(target, changes);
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
