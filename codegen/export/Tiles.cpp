#include "codegen/export/Tiles.h"

#include "ir/graph/Ops.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringRef.h>

#include <bit>
#include <set>

namespace fusec::exports {
namespace {

constexpr std::string_view axisOrder = "ngcphw";
/// Of a tile: what the registers of 16 warps hold, and what is worth a program of its own.
constexpr int64_t mostElements = 16384, fewestElements = 512;

bool has(const Letters &axes, char axis) { return axes.find(axis) != Letters::npos; }

template <typename Predicate> Letters axesWhere(Predicate holds) {
  Letters result;
  std::ranges::copy_if(axisOrder, std::back_inserter(result), holds);
  return result;
}

Letters unite(const Letters &a, const Letters &b) {
  return axesWhere([&](char axis) { return has(a, axis) || has(b, axis); });
}

Letters without(const Letters &a, const Letters &b) {
  return axesWhere([&](char axis) { return has(a, axis) && !has(b, axis); });
}

} // namespace

void TilePlan::findAxes(const StageProgram &program) {
  std::vector<const Shape *> shapes;
  for (const Source &source : program.sources)
    shapes.push_back(&source.shape);
  for (const Stage &stage : program.stages)
    shapes.insert(shapes.end(), {&stage.shape, &stage.reduction});
  for (const Shape *shape : shapes) {
    planes &= (findAxis(*shape, "h") < 0) == (findAxis(*shape, "w") < 0);
    for (const Axis &axis : *shape)
      if (sizes.try_emplace(axis.name[0], axis.size).first->second != axis.size)
        fail("it has {} of different sizes",
             axis.name == "i" || axis.name == "g" ? "groups" : "axes " + axis.name);
  }
  // The stages call the channel within a group i.
  grouped = sizes.contains('i');
  if (grouped) {
    sizes['g'] = sizes['c'] / sizes['i'];
    sizes['c'] = sizes['i'];
  }
  if (planes && sizes.contains('h'))
    sizes['p'] = sizes['h'] * sizes['w'];
  for (const Shape *shape : shapes)
    all = unite(all, letters(*shape));
}

Letters TilePlan::letters(const Shape &shape) const {
  Letters result;
  for (const Axis &axis : shape) {
    if (axis.name == "c" && grouped)
      result += "gc";
    else if (axis.name == "i")
      result += 'c';
    else
      result += planes && (axis.name == "h" || axis.name == "w") ? "p" : axis.name;
  }
  return unite(result, "");
}

int64_t TilePlan::paddedSize(const Letters &axes) const {
  uint64_t size = 1;
  for (char axis : without(axes, "n"))
    size *= std::bit_ceil(static_cast<uint64_t>(sizes.at(axis)));
  return static_cast<int64_t>(size);
}

/// Programs own more axes until the tile fits, and further while that cuts no sample's reduction.
void TilePlan::chooseOwners(const StageProgram &program) {
  Letters withinSamples;
  for (const Stage &stage : program.stages)
    if (findAxis(stage.reduction, "n") < 0)
      withinSamples += letters(stage.reduction);
  for (char axis : all) {
    Letters rest = without(all, home);
    bool isFree = !has(withinSamples, axis) && paddedSize(rest.substr(1)) >= fewestElements;
    if (!home.empty() && (rest.size() == 1 || (paddedSize(rest) <= mostElements && !isFree)))
      break;
    home += axis;
  }
  constexpr int64_t largestTile = int64_t{1} << 16;
  if (paddedSize(without(all, home)) > largestTile)
    fail("its rows have more than {} elements", largestTile);
}

void TilePlan::add(TileValue value) {
  indices[value.name] = static_cast<int>(values.size());
  values.push_back(std::move(value));
}

/// A sum across owners takes one step within the tile, then one for each owned axis.
void TilePlan::addStage(const Stage &stage) {
  if (stage.combiner != Combiner::None && stage.combiner != Combiner::Sum)
    fail("'{}' is not a sum", stage.name);
  Letters left = letters(stage.reduction);
  // The channels of a group share their sum.
  TileValue value{
      stage.name,   without(letters(stage.shape), left), left, stage.body, stage.finish, stage.role,
      stage.updates};
  if (value.axes != letters(stage.shape) &&
      (value.role != Role::Temporary || !stage.updates.empty())) {
    Stage shared = stage;
    shared.name += ".groups";
    shared.role = Role::Temporary;
    shared.updates.clear();
    addStage(shared);
    add({stage.name,
         letters(stage.shape),
         "",
         load(shared.name, {}),
         {},
         stage.role,
         stage.updates});
    return;
  }
  while (value.reduction.size() > 1 && without(value.reduction, home) != value.reduction) {
    Letters step = without(value.reduction, home);
    if (step.empty())
      step = value.reduction.back();
    value.reduction = without(value.reduction, step);
    std::string name = formatted("{}.by_{}", stage.name, value.reduction);
    while (indices.contains(name))
      name += '_';
    add({name, unite(value.axes, value.reduction), step, value.body});
    value.body = load(name, {});
  }
  add(std::move(value));
}

std::vector<int> TilePlan::operands(int value) const {
  std::vector<int> found;
  for (const Expr &root : {values[value].body, values[value].finish})
    if (root)
      visit(root, [&](const Expr &e) {
        if (e->prim == Prim::Load && !llvm::is_contained(found, indices.at(e->name)))
          found.push_back(indices.at(e->name));
      });
  return found;
}

std::vector<int> TilePlan::reads(int value) const {
  std::vector<int> found, pending = operands(value);
  std::set<int> seen;
  while (!pending.empty()) {
    int next = pending.back();
    pending.pop_back();
    if (!seen.insert(next).second)
      continue;
    if (values[next].kernel >= 0 || !values[next].body)
      found.push_back(next);
    else
      llvm::append_range(pending, operands(next));
  }
  return found;
}

/// For the reader's sake, what the model left nameless moves into the one formula that uses it.
void TilePlan::shorten() {
  std::map<std::string, int> uses;
  for (const TileValue &value : values)
    for (const Expr &root : {value.body, value.finish})
      if (root)
        visit(root, [&](const Expr &e) { uses[e->name] += e->prim == Prim::Load ? 1 : 0; });
  auto simplified = [&](const Expr &e) {
    // The only test of an index is for padding samples, and a batch here has none.
    if (e->prim == Prim::Select && e->args[0]->args[0]->type == Type::Int)
      return e->args[1];
    if (e->prim != Prim::Load)
      return e;
    const TileValue &value = values[indices.at(e->name)];
    if (!value.body || !value.reduction.empty() || value.role != Role::Temporary)
      return e;
    constexpr int mostNodes = 12;
    int nodes = 0;
    visit(value.body, [&](const Expr &part) { nodes += part->type == Type::Int ? 0 : 1; });
    bool isNameless = findOp(llvm::StringRef(value.name).rsplit('.').second.rtrim("_0123456789"));
    return nodes == 1 || (uses[e->name] == 1 && isNameless && nodes <= mostNodes) ? value.body : e;
  };
  for (TileValue &value : values)
    for (Expr *root : {&value.body, &value.finish})
      if (*root)
        *root = rewrite(*root, simplified);
}

/// In the first kernel with the same owners that comes late enough.
void TilePlan::place(int index) {
  TileValue &value = values[index];
  Letters owned = without(home, value.axes).empty() ? home : value.axes;
  int first = 0;
  for (int read : reads(index))
    first = std::max(first, values[read].kernel);
  auto fits = [&](const TileKernel &kernel) {
    return kernel.owned == owned && kernel.forward == value.forward &&
           (owned == home || without(value.reduction, kernel.tile).empty() || kernel.tile.empty());
  };
  value.kernel = static_cast<int>(std::find_if(kernels.begin() + first, kernels.end(), fits) -
                                  kernels.begin());
  if (value.kernel == std::ssize(kernels))
    kernels.push_back({owned, "", value.forward});
  TileKernel &kernel = kernels[value.kernel];
  kernel.tile = unite(kernel.tile, without(unite(value.axes, value.reduction), owned));
  kernel.values.push_back(index);
  for (int read : reads(index))
    values[read].stored |= values[read].body && values[read].kernel != value.kernel;
}

TilePlan::TilePlan(const StageProgram &program) {
  findAxes(program);
  chooseOwners(program);
  for (const Source &source : program.sources)
    add({.name = source.name, .axes = letters(source.shape), .role = source.role});
  for (const Stage &stage : program.stages)
    addStage(stage);
  shorten();

  for (int index = static_cast<int>(values.size()); index-- > 0;) {
    TileValue &value = values[index];
    value.stored = value.role == Role::Result || !value.updates.empty();
    value.forward |= value.name == "y" || !value.updates.empty();
    for (int operand : operands(index))
      values[operand].forward |= value.forward;
  }
  for (bool forward : {true, false})
    for (int index = 0; index < std::ssize(values); ++index)
      if (values[index].forward == forward &&
          (values[index].stored || !values[index].reduction.empty()))
        place(index);
}

} // namespace fusec::exports
