#include "passes/fuse/Affine.h"

#include "passes/fuse/Prepare.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {
namespace {

/// Bounds the size of the factors, since a stage is opened for each of its readers.
constexpr int mostAffineLoads = 64;

Affine mapped(Affine sum, llvm::function_ref<Expr(const Expr &)> change) {
  for (Expr &factor : llvm::make_second_range(sum.factors))
    factor = change(factor);
  sum.constant = sameExpr(sum.constant, real(0)) ? sum.constant : change(sum.constant);
  return sum;
}

Affine added(Affine sum, const Affine &more) {
  for (const auto &[map, factor] : more.factors)
    sum.factors[map] = sum.factors.contains(map) ? sum.factors[map] + factor : factor;
  sum.constant = sum.constant + more.constant;
  return sum;
}

class AffineFinder {
public:
  AffineFinder(const Stage &about, const std::string &channel, const Dataflow &dataflow)
      : about(about.name), shape(about.shape), channel(channel), dataflow(dataflow) {}

  std::optional<Affine> of(const Expr &e) {
    if (!usesPixels(e))
      return Affine{{}, withoutTables(e)};
    if (e->prim == Prim::Load)
      return ofMap(e);
    std::vector<Affine> parts;
    for (const Expr &arg : e->args)
      if (std::optional<Affine> part = arg->type == Type::Float ? of(arg) : std::nullopt)
        parts.push_back(std::move(*part));
      else
        return {};
    auto negative = [](const Expr &x) { return -x; };
    if (e->prim == Prim::Neg)
      return mapped(parts[0], negative);
    if (e->prim == Prim::Add || e->prim == Prim::Sub)
      return added(parts[0], e->prim == Prim::Add ? parts[1] : mapped(parts[1], negative));
    if (e->prim == Prim::Mul && parts[0].factors.empty())
      std::swap(parts[0], parts[1]);
    if ((e->prim != Prim::Mul && e->prim != Prim::Div) || !parts[1].factors.empty())
      return {};
    return mapped(parts[0], [&](const Expr &x) { return binary(e->prim, x, parts[1].constant); });
  }

private:
  [[nodiscard]] bool usesPixels(const Expr &e) const {
    return llvm::any_of(shape,
                        [&](const Axis &axis) {
                          return axis.name != batchAxis && axis.name != channel &&
                                 uses(e, axis.name);
                        }) ||
           (e->prim == Prim::Load && shapeOf(e->name, dataflow) == shape) ||
           llvm::any_of(e->args, [&](const Expr &arg) { return usesPixels(arg); });
  }

  Expr withoutTables(const Expr &e) {
    return rewrite(e, [&](const Expr &part) {
      Expr inner = opened(part, dataflow);
      return !sameExpr(inner, part) && isPerSample(shapeOf(part->name, dataflow)) &&
                     ++loads < mostAffineLoads
                 ? withoutTables(inner)
                 : part;
    });
  }

  std::optional<Affine> ofMap(const Expr &e) {
    Extents extents = extentsOf(shape);
    if (shapeOf(e->name, dataflow) != shape ||
        !sameExpr(simplify(e, extents), simplify(load(e->name, ownIndices(shape)), extents)))
      return {};
    Expr inner = opened(e, dataflow);
    std::optional<Affine> found =
        !sameExpr(inner, e) && ++loads < mostAffineLoads ? of(inner) : std::nullopt;
    return found && found->factors.size() - found->factors.count(about) <= 1
               ? found
               : Affine{{{e->name, real(1)}}};
  }

  const std::string &about;
  const Shape &shape;
  const std::string &channel;
  const Dataflow &dataflow;
  int loads = 0;
};

} // namespace

Expr opened(const Expr &e, const Dataflow &dataflow) {
  const Stage *stage = e->prim == Prim::Load ? dataflow[dataflow.ids.at(e->name)].stage : nullptr;
  return stage && stage->combiner == Combiner::None && stage->type == ElementType::F32
             ? substitute(stage->body, bindAxes(stage->shape, e->args))
             : e;
}

std::optional<Affine> asAffine(const Expr &e, const Stage &about, const std::string &channel,
                               const Dataflow &dataflow) {
  return AffineFinder(about, channel, dataflow).of(e);
}

} // namespace fusec::planning
