#include "passes/fuse/Reassociate.h"

#include "passes/fuse/Rewriting.h"
#include "passes/step/Passes.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {
namespace {

/// If a stage is `tensor / x`, element by element: x.
Expr divisorOf(const Stage &stage, const std::string &tensor, const Dataflow &dataflow) {
  if (stage.combiner != Combiner::None || stage.body->prim != Prim::Mul)
    return {};
  Extents extents = extentsOf(stage.shape);
  Expr element = simplify(load(tensor, ownIndices(stage.shape)), extents);
  for (int side : {0, 1}) {
    Expr factor = stage.body->args[1 - side];
    if (const Stage *inner =
            factor->prim == Prim::Load ? dataflow[dataflow.ids.at(factor->name)].stage : nullptr;
        inner && inner->combiner == Combiner::None)
      factor = substitute(inner->body, bindAxes(inner->shape, factor->args));
    if (sameExpr(simplify(stage.body->args[side], extents), element) && factor->prim == Prim::Div &&
        sameExpr(factor->args[0], real(1)))
      return factor->args[1];
  }
  return {};
}

/// Binds the variables that are the subscripts of `pattern` to those of `instance`.
bool matchSubscripts(const Expr &pattern, const Expr &instance, Bindings &bindings) {
  for (auto [own, other] : llvm::zip(pattern->args, instance->args))
    if (!sameExpr(own->prim == Prim::Var ? bindings.try_emplace(own->name, other).first->second
                                         : own,
                  other) ||
        (own->prim != Prim::Var && own->prim != Prim::Int))
      return false;
  return true;
}

/// The element of `product` that is the sum of `first * second` over `sums`, or null. `first` loads
/// some tensor of the shape of the product's factor `side`.
Expr elementOf(const Stage &product, int side, const Expr &first, const Expr &second,
               const Shape &sums) {
  Bindings bindings;
  const Expr &other = product.body->args[1 - side];
  if (product.finish || other->name != second->name || product.reduction.size() != sums.size() ||
      !matchSubscripts(product.body->args[side], first, bindings) ||
      !matchSubscripts(other, second, bindings))
    return {};
  for (auto [own, axis] : llvm::zip(product.reduction, sums))
    if (own.size != axis.size || !bindings.contains(own.name) ||
        !sameExpr(bindings[own.name], variable(axis.name)))
      return {};
  std::vector<Expr> indices;
  for (const Axis &axis : product.shape) {
    if (!bindings.contains(axis.name) && axis.size > 1)
      return {};
    indices.push_back(bindings.try_emplace(axis.name, integer(0)).first->second);
  }
  return load(product.name, indices);
}

bool usesAny(const Expr &e, const Shape &axes) {
  return llvm::any_of(axes, [&](const Axis &axis) { return uses(e, axis.name); });
}

/// Rewrites sum `id` if its factor `side` is such a product b.
bool reassociate(Stage &sum, int id, int side, const Dataflow &dataflow) {
  int innerId = dataflow[id].accesses[side].tensor;
  const TensorInfo &inner = dataflow[innerId];
  const TensorInfo &weights = dataflow[dataflow[id].accesses[1 - side].tensor];
  if (!inner.isMatrixProduct() || inner.stage->finish || sum.finish ||
      elementCount(inner.stage->reduction) >= elementCount(sum.reduction))
    return false;
  Bindings bindings = bindAxes(inner.stage->shape, sum.body->args[side]->args);
  Shape terms = inner.stage->reduction;
  for (Axis &axis : terms) {
    std::string own = axis.name;
    while (extentsOf(sum).contains(axis.name))
      axis.name += "_";
    bindings[own] = variable(axis.name);
  }
  Expr g = substitute(inner.stage->body->args[0], bindings);
  Expr v = substitute(inner.stage->body->args[1], bindings), e = sum.body->args[1 - side];
  if (usesAny(g, sum.reduction))
    std::swap(g, v);
  for (int scaled : weights.readers) {
    const Stage &stage = *dataflow[scaled].stage;
    Expr x =
        stage.shape == shapeOf(e->name, dataflow) ? divisorOf(stage, e->name, dataflow) : Expr();
    x = x ? substitute(x, bindAxes(stage.shape, e->args)) : x;
    if (!x || usesAny(x, sum.reduction) || usesAny(g, sum.reduction))
      continue;
    for (int reader : dataflow[scaled].readers) {
      const TensorInfo &product = dataflow[reader];
      Expr o = reader < innerId && product.contraction
                   ? elementOf(*product.stage, product.accesses[0].tensor == scaled ? 0 : 1, e, v,
                               sum.reduction)
                   : Expr();
      if (!o || usesAny(o, sum.reduction))
        continue;
      sum.finish = variable(combinedName, Type::Float) * x;
      sum.reduction = terms;
      sum.body = g * o;
      return true;
    }
  }
  return false;
}

/// If a stage is a number times one load: the two.
std::optional<std::pair<Expr, Expr>> asScaled(const Stage &stage) {
  for (int side = 0; side < 2 && stage.combiner == Combiner::None && stage.body->prim == Prim::Mul;
       ++side)
    if (stage.body->args[side]->prim == Prim::Float &&
        stage.body->args[1 - side]->prim == Prim::Load)
      return std::pair(stage.body->args[side], stage.body->args[1 - side]);
  return {};
}

/// Then it is stored as it is. Any other value may need its scale to be within the range of f16.
bool isSliceOfProduct(const TensorInfo &tensor, const Dataflow &dataflow) {
  return tensor.isMatrixProduct() ||
         (tensor.stage && isGuardedCopy(*tensor.stage) &&
          isSliceOfProduct(dataflow[tensor.accesses[0].tensor], dataflow));
}

bool multipliesActivations(const TensorInfo &tensor, const Dataflow &dataflow) {
  return tensor.isMatrixProduct() && !tensor.stage->finish &&
         llvm::all_of(tensor.accesses,
                      [&](const Access &access) {
                        return findAxis(dataflow[access.tensor].shape(), "n") >= 0;
                      }) &&
         findAxis(tensor.stage->shape, "n") >= 0;
}

} // namespace

void moveScalesIntoProducts(StageProgram &program) {
  Dataflow dataflow(program);
  for (int id = 0; id < dataflow.stageCount; ++id) {
    auto scaled = asScaled(program.stages[id]);
    if (!scaled || outlivesStep(program.stages[id]))
      continue;
    auto [scale, element] = *scaled;
    int input = dataflow.ids.at(element->name);
    if (program.stages[id].origin.direction ==
            Direction::Forward && // Gradients have the loss's scale.
        !isSliceOfProduct(dataflow[input], dataflow))
      continue;
    std::vector<int> products = dataflow[id].readers;
    if (dataflow[input].readers.size() == 1 && multipliesActivations(dataflow[input], dataflow) &&
        !outlivesStep(*dataflow[input].stage))
      products = {input};
    if (!llvm::all_of(products, [&](int product) {
          const TensorInfo &tensor = dataflow[product];
          return multipliesActivations(tensor, dataflow) &&
                 tensor.accesses[0].tensor != tensor.accesses[1].tensor;
        }))
      continue;
    program.stages[id].body = element;
    for (int product : products)
      program.stages[product].finish = variable(combinedName, Type::Float) * scale;
  }
}

void reassociateSums(StageProgram &program) {
  Dataflow dataflow(program);
  std::multimap<int, Stage> stages;
  for (int id = dataflow.stageCount - 1; id >= 0; --id) {
    Stage stage = program.stages[id];
    int place = id;
    // It goes before b, so that what needs both can join b's epilogue.
    for (int side = 0; side < 2 && place == id && dataflow[id].contraction; ++side)
      if (reassociate(stage, id, side, dataflow))
        place = dataflow[id].accesses[side].tensor;
    stages.emplace(place, std::move(stage));
  }
  program.stages.clear();
  for (auto &[place, stage] : stages)
    program.stages.push_back(std::move(stage));
  step::removeDeadStages(program, StepKind::Train);
}

} // namespace fusec::planning
