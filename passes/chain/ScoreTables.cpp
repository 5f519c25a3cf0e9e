#include "passes/chain/ScoreTables.h"

#include "passes/chain/Chain.h"
#include "passes/fuse/Prepare.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// The names of a score's rows and columns, or empty ones.
using ScoreAxes = std::array<std::string, 2>;

ScoreAxes axesOf(const TensorInfo &score, const Dataflow &dataflow,
                 const std::map<int, ScoreAxes> &known) {
  ScoreAxes axes;
  for (int side : {0, 1}) {
    if (score.contraction) {
      axes[side] = score.axes[onlyLongAxis(score, score.contraction->sides[side])].name;
      continue;
    }
    for (const Access &access : score.accesses)
      if (auto input = known.find(access.tensor); input != known.end())
        if (int axis = findAxis(dataflow[access.tensor].axes, input->second[side]);
            axis >= 0 && access.load->args[axis]->prim == Prim::Var)
          axes[side] = access.load->args[axis]->name;
  }
  return axes;
}

/// A causal mask, say, is not: it follows from the subscripts, or from a value for each of them.
bool isLookedUp(const TensorInfo &tensor, const Dataflow &dataflow) {
  return !tensor.stage || tensor.reduces() || tensor.bodyCost > cheapStageCost ||
         llvm::any_of(tensor.accesses, [&](const Access &access) {
           auto isRead = [&](const Axis &axis) { return uses(access.load, axis.name); };
           return llvm::count_if(tensor.axes, isRead) > 1 &&
                  isLookedUp(dataflow[access.tensor], dataflow);
         });
}

/// `e` without the sample, or null if it differs between samples. A framework may have repeated a
/// mask for each.
Expr forAllSamples(const Expr &e, const Dataflow &dataflow) {
  bool differs = false;
  Expr shared = rewrite(e, [&](const Expr &part) {
    if (part->prim != Prim::Load || differs)
      return part;
    const TensorInfo &read = dataflow[dataflow.ids.at(part->name)];
    if (!isPerSample(read.shape()))
      return part;
    Expr body = read.stage && !read.reduces() ? forAllSamples(read.stage->body, dataflow) : Expr();
    differs = !body || arithmeticCost(body) > cheapStageCost;
    return differs ? part : substitute(body, bindAxes(read.shape(), part->args));
  });
  return differs || uses(shared, "n") ? Expr() : shared;
}

/// Returns the load that takes the place of `value`.
Expr tabulate(const Expr &value, const Stage &score, const ScoreAxes &axes, Stage &table) {
  std::vector<Expr> indices;
  Bindings within;
  Expr inside = boolean(true), read = simplify(value, extentsOf(score));
  for (const Axis &axis : score.shape)
    if (uses(read, axis.name) && !llvm::is_contained(axes, axis.name)) {
      table.shape.push_back(axis);
      indices.push_back(variable(axis.name));
    }
  for (const std::string &name : axes) {
    int64_t size = score.shape[findAxis(score.shape, name)].size;
    table.shape.push_back({name + "_tile", ceilDiv(size, vectorLength)});
    indices.push_back(variable(name) / vectorLength);
    within[name] = variable(name + "_tile") * vectorLength + variable(name);
    inside = both(inside, less(variable(name), integer(size)));
  }
  for (const std::string &name : axes) {
    table.shape.push_back({name, vectorLength});
    indices.push_back(variable(name) % vectorLength);
  }
  table.body = simplify(substitute(select(inside, read, real(0)), within), extentsOf(table.shape));
  return load(table.name, indices);
}

} // namespace

void tileScoreTables(StageProgram &program, const Scores &scores) {
  Dataflow dataflow(program);
  std::map<int, ScoreAxes> known;
  std::vector<Stage> stages;
  for (int id = 0; id < dataflow.stageCount; ++id) {
    Stage stage = program.stages[id];
    if (scores.recomputed.contains(stage.name))
      known[id] = axesOf(dataflow[id], dataflow, known);
    int tables = 0;
    if (known.contains(id) && !dataflow[id].reduces())
      stage.body = rewrite(stage.body, [&](const Expr &e) {
        const ScoreAxes &axes = known[id];
        if (e->prim != Prim::Load || !uses(e, axes[0]) || !uses(e, axes[1]) || axes[0] == axes[1] ||
            llvm::any_of(e->args, readsData))
          return e;
        const TensorInfo &read = dataflow[dataflow.ids.at(e->name)];
        Expr shared = forAllSamples(e, dataflow);
        if (!shared || !isLookedUp(read, dataflow) ||
            (read.stage ? read.stage->type : read.source->type) != ElementType::F32)
          return e;
        Stage &table = stages.emplace_back(
            Stage{freshName(formatted("{}.table{}", stage.name, ++tables), dataflow)});
        table.origin = stage.origin;
        return tabulate(select(withinShape(e->args, read.shape()), shared, real(0)), stage, axes,
                        table);
      });
    stages.push_back(std::move(stage));
  }
  program.stages = std::move(stages);
}

} // namespace fusec::tiling
