#include "passes/tile/NarrowGroups.h"

#include "passes/tile/Frame.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

constexpr int64_t joinedChannels = 16;

/// A factor that reads channel `outer / members * inner.size + inner + offset`.
struct GroupedRead {
  int side, position; ///< Of the factor, and of the subscript.
  Axis outer, inner;
  int64_t members, offset;

  /// How many groups become one.
  [[nodiscard]] int64_t joined() const {
    int64_t count = std::max<int64_t>(joinedChannels / std::max(members, inner.size), 1);
    while (outer.size / members % count != 0)
      --count;
    return count;
  }
  /// Which of those `outer` is in.
  [[nodiscard]] Expr ownGroup() const { return variable(outer.name) / members % joined(); }
};

std::optional<GroupedRead> groupedRead(const Stage &stage, int side, int position) {
  const Expr &factor = stage.body->args[side];
  if (!uses(factor, "n") || llvm::any_of(factor->args, readsData))
    return {};
  LinearForm form = linearForm(factor->args[position], {});
  if (form.terms.size() != 2)
    return {};
  if (form.terms[0].atom->prim == Prim::Var)
    std::swap(form.terms[0], form.terms[1]);
  const Expr &group = form.terms[0].atom, &inner = form.terms[1].atom;
  if (group->prim != Prim::Div || group->args[0]->prim != Prim::Var ||
      group->args[1]->prim != Prim::Int || inner->prim != Prim::Var || form.terms[1].factor != 1)
    return {};
  int outer = findAxis(stage.shape, group->args[0]->name);
  int64_t members = group->args[1]->integer, width = extentsOf(stage).at(inner->name);
  auto subscripts = llvm::count_if(factor->args, [&](const Expr &index) {
    return uses(index, inner->name) || uses(index, group->args[0]->name);
  });
  if (outer < 0 || stage.shape[outer].size % members != 0 || form.terms[0].factor != width ||
      subscripts != 1)
    return {};
  return GroupedRead{side,    position,     stage.shape[outer], {inner->name, width},
                     members, form.constant};
}

/// The grouped factor, with its inner axis running over all of the joined groups.
Expr widenedFactor(const Stage &stage, const GroupedRead &read) {
  const Expr &factor = stage.body->args[read.side];
  std::vector<Expr> indices = factor->args;
  Expr group = variable(read.outer.name) / (read.members * read.joined());
  indices[read.position] =
      offsetBy(group * (read.inner.size * read.joined()) + variable(read.inner.name), read.offset);
  indices[read.position] = simplify(indices[read.position], extentsOf(stage.shape));
  return load(factor->name, indices);
}

/// Returns the weights with zeros between the groups, which `product` reads from now on.
Stage widenWeights(Stage &product, const GroupedRead &read, const Dataflow &dataflow) {
  Expr weight = product.body->args[1 - read.side], inner = variable(read.inner.name);
  Expr activation = widenedFactor(product, read);
  product.reduction[findAxis(product.reduction, read.inner.name)].size *= read.joined();
  Stage weights{freshName(product.name + ".joined", dataflow)};
  for (const Shape &axes : {product.shape, product.reduction})
    llvm::copy_if(axes, std::back_inserter(weights.shape), [&](const Axis &axis) {
      return uses(weight, axis.name) || axis == read.outer || axis.name == read.inner.name;
    });
  weights.body =
      simplify(select(equal(inner / read.inner.size, read.ownGroup()),
                      substitute(weight, {{read.inner.name, inner % read.inner.size}}), real(0)),
               extentsOf(weights.shape));
  weights.origin = product.origin;
  product.body = activation * load(weights.name, ownIndices(weights.shape));
  return weights;
}

/// Returns the product over all pairs of the joined groups, from which `product` picks from now on.
Stage widenResult(Stage &product, const GroupedRead &read, const Dataflow &dataflow) {
  Stage whole{freshName(product.name + ".joined", dataflow), product.shape,
              std::exchange(product.reduction, {}), std::exchange(product.combiner, Combiner::None),
              product.body->args[1 - read.side] * widenedFactor(product, read)};
  whole.origin = product.origin;
  int inner = findAxis(whole.shape, read.inner.name);
  whole.shape[inner].size *= read.joined();
  std::vector<Expr> indices = ownIndices(product.shape);
  indices[inner] = read.ownGroup() * read.inner.size + indices[inner];
  product.body = simplify(load(whole.name, indices), extentsOf(product.shape));
  if (product.finish)
    product.body = substitute(std::exchange(product.finish, {}), {{combinedName, product.body}});
  return whole;
}

/// Rewrites `stage` if it is a product of narrow groups, and returns the stage that it then needs.
std::optional<Stage> joinGroupsOf(Stage &stage, const Dataflow &dataflow) {
  for (int side : {0, 1}) {
    std::optional<GroupedRead> read;
    for (int position = 0; position < std::ssize(stage.body->args[side]->args) && !read; ++position)
      read = groupedRead(stage, side, position);
    if (!read || read->joined() == 1)
      continue;
    const Expr &other = stage.body->args[1 - side];
    if (findAxis(stage.reduction, read->inner.name) >= 0) {
      if (!uses(other, "n") && llvm::none_of(other->args, readsData))
        return widenWeights(stage, *read, dataflow);
    } else if (findAxis(stage.reduction, "n") >= 0 && !uses(other, read->inner.name)) {
      return widenResult(stage, *read, dataflow);
    }
  }
  return {};
}

} // namespace

void joinNarrowGroups(StageProgram &program) {
  Dataflow dataflow(program);
  std::vector<Stage> stages;
  for (int id = 0; id < dataflow.stageCount; ++id) {
    Stage stage = program.stages[id];
    if (auto needed = dataflow[id].contraction ? joinGroupsOf(stage, dataflow) : std::nullopt)
      stages.push_back(std::move(*needed));
    stages.push_back(std::move(stage));
  }
  program.stages = std::move(stages);
}

} // namespace fusec::tiling
