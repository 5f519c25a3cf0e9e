#include "passes/fuse/Rewriting.h"

#include "ir/graph/Formula.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {

std::string freshName(std::string name, const Dataflow &dataflow) {
  while (dataflow.ids.contains(name))
    name += "_";
  return name;
}

bool masksSamples(const Stage &stage) {
  const std::vector<Expr> &parts = stage.body->args;
  return stage.combiner == Combiner::None && stage.body->prim == Prim::Select &&
         sameExpr(parts[0], isRealSample(batchAxis)) && parts[1]->prim == Prim::Load &&
         llvm::none_of(parts[1]->args, readsData) && sameExpr(parts[2], real(0));
}

Stage copyOf(const std::string &tensor, const Shape &shape, std::string name, Role role,
             Origin origin) {
  Stage copy{std::move(name), shape};
  copy.body = load(tensor, ownIndices(shape));
  copy.role = role;
  copy.origin = origin;
  return copy;
}

std::pair<Expr, Expr> guardedLoad(const Stage &copy) {
  Expr inner = copy.body, inside = boolean(true);
  for (; inner->prim == Prim::Select; inner = inner->args[1])
    inside = both(inside, inner->args[0]);
  return {inner, inside};
}

bool readsSamples(const Expr &e) {
  return (e->prim == Prim::Call && findFunction(e->name)->readsStep && !e->args.empty()) ||
         llvm::any_of(e->args, readsSamples);
}

void redirectLoads(Stage &stage, llvm::function_ref<std::string(const std::string &)> rename) {
  for (Expr *root : {&stage.body, &stage.finish})
    if (*root)
      *root = rewrite(*root, [&](const Expr &e) {
        return e->prim == Prim::Load ? load(rename(e->name), e->args) : e;
      });
}

Shape shapeOf(const std::string &tensor, const Dataflow &dataflow) {
  const TensorInfo &info = dataflow[dataflow.ids.at(tensor)];
  return {info.axes.begin(), info.axes.begin() + info.rank};
}

Extents extentsOf(const Stage &stage) { return extentsOf(stage.shape, stage.reduction); }

Expr withinShape(const std::vector<Expr> &indices, const Shape &shape) {
  Expr inside = boolean(true);
  for (size_t i = 0; i < shape.size(); ++i)
    inside = both(both(inside, lessEqual(integer(0), indices[i])),
                  less(indices[i], integer(shape[i].size)));
  return inside;
}

bool uses(const Expr &e, const std::string &variable) {
  return (e->prim == Prim::Var && e->name == variable) ||
         llvm::any_of(e->args, [&](const Expr &arg) { return uses(arg, variable); });
}

bool readsData(const Expr &e) {
  return e->prim == Prim::Load || (e->prim == Prim::Call && findFunction(e->name)->readsStep) ||
         llvm::any_of(e->args, readsData);
}

std::vector<Expr> conjuncts(const Expr &condition) {
  if (condition->prim != Prim::And)
    return {condition};
  std::vector<Expr> all = conjuncts(condition->args[0]);
  llvm::append_range(all, conjuncts(condition->args[1]));
  return all;
}

Expr withoutRepeats(const Expr &condition) {
  std::vector<Expr> tests = conjuncts(condition);
  Expr all = boolean(true);
  for (auto test = tests.begin(); test != tests.end(); ++test)
    if (std::none_of(tests.begin(), test, [&](const Expr &e) { return sameExpr(e, *test); }))
      all = both(all, *test);
  return all;
}

bool isGuardedCopy(const Stage &stage) {
  Expr e = stage.body;
  while (e->prim == Prim::Select && !readsData(e->args[0]) && sameExpr(e->args[2], real(0)))
    e = e->args[1];
  return stage.combiner == Combiner::None && !stage.finish && e->prim == Prim::Load &&
         llvm::none_of(e->args, readsData);
}

} // namespace fusec::planning
