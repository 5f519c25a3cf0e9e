#include "passes/tile/AffineGradient.h"

#include "ir/graph/Formula.h"
#include "passes/chain/Chain.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>
#include <set>

namespace fusec::tiling {
namespace {

Expr assuming(const Expr &e, bool counts) {
  return rewrite(e, [&](const Expr &part) {
    return sameExpr(part, isRealSample(batchAxis)) ? boolean(counts) : part;
  });
}

bool isAlwaysZero(const Expr &e) {
  if (e->prim == Prim::Mul)
    return llvm::any_of(e->args, isAlwaysZero);
  if (e->prim == Prim::Div)
    return isAlwaysZero(e->args[0]);
  return e->prim == Prim::Add || e->prim == Prim::Sub || e->prim == Prim::Neg
             ? llvm::all_of(e->args, isAlwaysZero)
             : sameExpr(e, real(0));
}

/// A batch's size that no other factor of a mean cancels by chance.
constexpr int64_t trialBatch = 1000003;

/// If `e` is a load or a variable times numbers, which may depend on the batch's size: those two.
std::optional<std::pair<Expr, double>> asMultiple(const Expr &e) {
  Expr known = rewrite(e, [](const Expr &part) {
    return part->prim == Prim::Call && part->name == "batch_size" ? integer(trialBatch) : part;
  });
  if (known->prim == Prim::Load || known->prim == Prim::Var)
    return std::pair(known, 1.0);
  if (known->prim != Prim::Mul || known->args[1]->prim != Prim::Float)
    return {};
  auto inner = asMultiple(known->args[0]);
  return inner ? std::optional(std::pair(inner->first, inner->second * known->args[1]->real))
               : inner;
}

class GradientMatcher {
public:
  GradientMatcher(int id, const Dataflow &dataflow)
      : id(id), dataflow(dataflow), z(*dataflow[id].stage), extents(extentsOf(z.shape)) {}

  std::optional<AffineGradient> run() {
    if (!matchProduct() || !findMean(id, 1, false))
      return {};
    std::set<int> derived{id};
    for (int map : derived)
      for (int reader : dataflow[map].readers) {
        std::optional<Affine> sum =
            isFormulaOnMaps(reader) ? affine(dataflow[reader].stage->body) : std::nullopt;
        if (!sum || !sum->factors.contains(z.name) || sum->factors.size() > 2)
          continue;
        if (matchGradient(reader, *sum)) {
          findSums();
          return found;
        }
        derived.insert(reader);
      }
    return {};
  }

private:
  [[nodiscard]] const Axis &channel() const { return z.shape[found.channel]; }
  [[nodiscard]] std::optional<Affine> affine(const Expr &e) const {
    return asAffine(e, z, channel().name, dataflow);
  }
  [[nodiscard]] bool isFormulaOnMaps(int other) const {
    return !dataflow[other].reduces() && dataflow[other].shape() == z.shape;
  }
  [[nodiscard]] bool areEqual(const Expr &a, const Expr &b) const {
    return sameExpr(simplify(a, extents), simplify(b, extents));
  }
  [[nodiscard]] bool isWhole(const Expr &e, int tensor) const {
    return areEqual(e, load(dataflow[tensor].name, ownIndices(dataflow[tensor].shape())));
  }
  [[nodiscard]] bool isPerChannel(const Expr &e) const {
    return llvm::none_of(found.samples, [&](const Axis &axis) { return uses(e, axis.name); });
  }

  bool matchProduct() {
    const TensorInfo &tensor = dataflow[id];
    if (!tensor.isMatrixProduct() || z.shape[0].name != batchAxis)
      return false;
    const Contraction &product = *tensor.contraction;
    int side = product.sideOf(0);
    int row = side == Contraction::batchSide ? -1 : onlyLongAxis(tensor, product.sides[1 - side]);
    if (row < 0 || llvm::any_of(product.sides[Contraction::batchSide],
                                [&](int axis) { return tensor.axes[axis].size > 1; }))
      return false;
    found.z = &z;
    found.channel = row;
    found.samples = z.shape;
    found.samples.erase(found.samples.begin() + row);
    Bindings single;
    for (const Axis &axis : z.reduction)
      if (axis.size > 1)
        found.terms.push_back(axis);
      else
        single[axis.name] = integer(0);
    extents = extentsOf(z.shape, found.terms);
    found.a = substitute(z.body->args[side], single);
    found.w = simplify(substitute(z.body->args[1 - side], single), extents);
    bool addsBias = z.finish && z.finish->prim == Prim::Add && z.finish->args[0]->prim == Prim::Var;
    found.bias = addsBias ? z.finish->args[1] : real(0);
    return (addsBias || !z.finish) && isPerChannel(found.bias) && !uses(found.bias, combinedName) &&
           !found.terms.empty() && llvm::none_of(found.a->args, readsData);
  }

  /// Follows sums, masks and scales from z. The terms in `from` have this `weight` in all.
  bool findMean(int from, double weight, bool wasMasked) {
    const TensorInfo &tensor = dataflow[from];
    if (tensor.shape() == Shape{channel()} && std::abs(weight - 1) < 1e-9) {
      found.mean = load(tensor.name, ownIndices(tensor.shape()));
      return true;
    }
    return llvm::any_of(tensor.readers, [&](int reader) {
      const Stage &stage = *dataflow[reader].stage;
      auto term = asMultiple(assuming(stage.body, true));
      auto last = asMultiple(stage.finish ? stage.finish : variable(combinedName, Type::Float));
      if (!term || !last || last->first->prim != Prim::Var || !isWhole(term->first, from) ||
          dataflow[reader].iterations != tensor.elements ||
          (dataflow[reader].reduces() && stage.combiner != Combiner::Sum))
        return false;
      bool isMasked = wasMasked || stage.body->prim == Prim::Select;
      double own = weight * term->second * last->second;
      for (const Axis &axis : stage.reduction)
        own *= static_cast<double>(isMasked && axis.name == batchAxis ? trialBatch : axis.size);
      return findMean(reader, own, isMasked);
    });
  }

  bool matchGradient(int gradient, Affine sum) {
    if (sum.factors.size() != 2 || outlivesStep(*dataflow[gradient].stage))
      return false;
    Expr slope = sum.factors.extract(z.name).mapped();
    std::tie(found.g, found.alpha) = *sum.factors.begin();
    found.isMasked = !isPerChannel(slope + sum.constant);
    found.beta = assuming(slope, true);
    found.gamma = assuming(sum.constant, true);
    found.ofWeights.reset();
    found.ofInput.reset();
    found.ofBias.clear();
    return isPerChannel(found.alpha + found.beta + found.gamma) &&
           (!found.isMasked || isAlwaysZero(assuming(slope + sum.constant, false))) &&
           matchReaders(gradient) && found.ofWeights;
  }

  bool matchReaders(int gradient) {
    return llvm::all_of(dataflow[gradient].readers, [&](int reader) {
      const TensorInfo &tensor = dataflow[reader];
      if (!isWhole(tensor.stage->body, gradient))
        return tensor.isMatrixProduct() && matchProductOf(gradient, reader);
      if (isFormulaOnMaps(reader))
        return !outlivesStep(*tensor.stage) && matchReaders(reader);
      return found.ofBias.emplace_back(totalFrom(reader)) >= 0;
    });
  }

  /// Of a product that reads a map whole: those axes are z's, and its other long ones the terms.
  [[nodiscard]] std::optional<Bindings> axesOf(const TensorInfo &reader, const Expr &read) const {
    Bindings axes;
    Extents own = extentsOf(reader.axes);
    for (auto [index, axis] : llvm::zip(read->args, z.shape))
      if (index->prim == Prim::Var ? own[index->name] != axis.size ||
                                         !axes.try_emplace(index->name, variable(axis.name)).second
                                   : axis.size > 1)
        return {};
    llvm::ArrayRef<Axis> terms = found.terms;
    for (const Axis &axis : reader.axes)
      if (axis.size == 1) {
        axes.try_emplace(axis.name, integer(0));
      } else if (!axes.contains(axis.name)) {
        if (terms.empty() || terms[0].size != axis.size)
          return {};
        axes[axis.name] = variable(terms[0].name);
        terms = terms.drop_front();
      }
    return terms.empty() ? std::optional(axes) : std::nullopt;
  }

  bool matchProductOf(int gradient, int reader) {
    const Stage &stage = *dataflow[reader].stage;
    int side = dataflow[reader].accesses[0].tensor == gradient ? 0 : 1;
    std::optional<Bindings> axes = axesOf(dataflow[reader], stage.body->args[side]);
    if (!axes)
      return false;
    bool sumsChannels = llvm::any_of(stage.reduction, [&](const Axis &axis) {
      return uses(axes->at(axis.name), channel().name);
    });
    auto &role = sumsChannels ? found.ofInput : found.ofWeights;
    bool isFirst = !role;
    role = {reader, *axes};
    return isFirst &&
           areEqual(substitute(stage.body->args[1 - side], *axes),
                    sumsChannels ? found.w : found.a) &&
           elementCount(stage.shape) ==
               elementCount(found.terms) *
                   (sumsChannels ? elementCount(found.samples) : channel().size);
  }

  /// The stage that has the sum over all samples and pixels of what `sum` adds up, or -1. Its terms
  /// are in z's axes.
  [[nodiscard]] int totalFrom(int sum) const {
    const Stage &stage = *dataflow[sum].stage;
    if (stage.combiner != Combiner::Sum || dataflow[sum].iterations != dataflow[id].elements ||
        llvm::any_of(z.shape, [&](const Axis &axis) {
          return axis.size > 1 && !llvm::is_contained(dataflow[sum].axes, axis);
        }))
      return -1;
    if (stage.shape == Shape{channel()})
      return sum;
    if (stage.finish || outlivesStep(stage) || dataflow[sum].readers.size() != 1)
      return -1;
    const TensorInfo &outer = dataflow[dataflow[sum].readers[0]];
    return outer.stage->combiner == Combiner::Sum && outer.shape() == Shape{channel()} &&
                   outer.iterations == dataflow[sum].elements && isWhole(outer.stage->body, sum)
               ? dataflow[sum].readers[0]
               : -1;
  }

  void findSums() {
    int g = dataflow.ids.at(found.g);
    std::set<int> derived{g};
    for (int map : derived)
      for (int reader : dataflow[map].readers) {
        const Expr &body = dataflow[reader].stage->body;
        int total = totalFrom(reader);
        if (isFormulaOnMaps(reader) && map == g)
          derived.insert(reader);
        else if (total >= 0 && isWhole(body, g) && !dataflow[total].stage->finish)
          found.totalOfG = total;
        else if (total >= 0)
          addIfWeighted(total, opened(body, dataflow), g);
      }
  }

  void addIfWeighted(int total, const Expr &term, int g) {
    for (int side = 0; side < 2 && term->prim == Prim::Mul; ++side)
      if (std::optional<Affine> other =
              isWhole(term->args[side], g) ? affine(term->args[1 - side]) : std::nullopt;
          other && other->factors.size() == 1 && other->factors.contains(z.name) &&
          isPerChannel(other->constant + other->factors.at(z.name)))
        found.weighted.push_back({total, other->factors.at(z.name), other->constant});
  }

  int id;
  const Dataflow &dataflow;
  const Stage &z;
  Extents extents;
  AffineGradient found{};
};

} // namespace

std::optional<AffineGradient> AffineGradient::of(int product, const Dataflow &dataflow) {
  return GradientMatcher(product, dataflow).run();
}

} // namespace fusec::tiling
