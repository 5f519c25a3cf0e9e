#include "passes/tile/Prologue.h"

#include "passes/tile/TileCost.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// The warps that copy have few registers.
constexpr int64_t mostPrologueInputs = 4, mostPrologueLookups = 24;

/// Whether an index counts from 0 to at least `size`, by variables that no other index has.
bool countsUpTo(const Expr &index, int64_t size, Extents &unused) {
  LinearForm form = linearForm(index, unused);
  std::ranges::sort(form.terms, {}, &LinearForm::Term::factor);
  int64_t count = 1;
  for (const auto &[atom, step] : form.terms) {
    if (atom->prim != Prim::Var || !unused.contains(atom->name) || step != count)
      return false;
    count *= unused.extract(atom->name).mapped();
  }
  return form.constant == 0 && count >= size;
}

bool readsEachOnce(const ProductForm &form, const Size2D &tap) {
  const Operand &operand = form.right;
  Bindings fixed;
  for (const Axis &axis : form.axes)
    if (llvm::none_of(operand.indices, [&](const Expr &index) { return uses(index, axis.name); }))
      fixed[axis.name] = integer(0);
  for (int i : {0, 1})
    fixed[form.axes[yAxis + i].name] = integer(tap[i]);
  Extents extents = extentsOf(form.axes), unused = extents;
  Shape sizes = operand.tensor.layout.shapeInVectors(operand.tensor.shape);
  for (auto [index, axis] : llvm::zip(operand.indices, sizes)) {
    Expr centred = simplify(substitute(index, fixed), extents);
    if (!countsUpTo(centred, axis.size, unused))
      return false;
    if (centred->prim == Prim::Var)
      extents[centred->name] = axis.size;
  }
  return isInteger(simplify(substitute(operand.inside, fixed), extents), 1);
}

/// All that a prologue reads comes through the slots.
const char *whyNotCopied(const Patch::Value &value, const PartContext &pass) {
  bool loads = false;
  visit(value.expr, [&](const Expr &e) { loads |= e->prim == Prim::Load; });
  switch (value.kind) {
  case Patch::Value::Kind::Fetch:
    return pass.typeOf(value.tensor) == pass.typeOf(pass.outputs[0].name)
               ? nullptr
               : "a prologue's inputs must have the type of its result";
  case Patch::Value::Kind::Lookup:
    return pass.typeOf(value.tensor) == ElementType::F32 && isLoadOrGuarded(value.expr)
               ? nullptr
               : "a prologue looks up only floats";
  default:
    return loads ? "a prologue looks up only what is the same in all pixels" : nullptr;
  }
}

} // namespace

PartSchedule passOfPrologue(const PartContext &context) {
  const std::string &operand = context.product.prologue;
  std::vector<std::string> names{operand};
  for (size_t i = 0; i < names.size(); ++i)
    visitLoads(context.stage(names[i]), [&](const Expr &load) {
      if (!context.isStored(load->name) && !llvm::is_contained(names, load->name))
        names.push_back(load->name);
    });
  PartSchedule pass{.tiles = TileSchedule()};
  pass.tiles->isPrologue = true;
  pass.tiles->threads.lanes = copyBytes / elementBytes(context.typeOf(operand));
  for (const StageSchedule &stage : context.part.stages)
    if (llvm::is_contained(names, stage.name))
      pass.stages.push_back(
          {stage.name, stage.name == operand ? Ownership::Stored : Ownership::Recomputed});
  return pass;
}

Bindings patchVariables(const Operand &operand) {
  Frame frame(operand.tensor.shape, operand.tensor.layout);
  auto along = [&](const Axis &axis) {
    return axis.name.empty() ? integer(0)
                             : operand.indices[findAxis(operand.tensor.shape, axis.name)];
  };
  Bindings at{{Patch::vector->name, along(frame.vector)}, {Patch::c->name, along(frame.channel)}};
  for (int i : {0, 1})
    at[Patch::position[i]->name] = along(frame.pixel[i]);
  for (size_t axis = 0; axis < frame.outer.size(); ++axis)
    at[Patch::outer(axis)->name] = along(frame.outer[axis]);
  return at;
}

PrologueLoad loadOfPrologue(const PartContext &context, const ProductForm &form) {
  PartSchedule pass = passOfPrologue(context);
  PartContext own(pass, context.dataflow);
  PatchLoad load(Patch(own, {1, 1}), own);
  const std::string &operand = context.product.prologue;
  bool stores = std::ranges::find(context.part.stages, operand, &StageSchedule::name)->ownership ==
                Ownership::Stored;
  PrologueLoad prologue{.inputs = load.fetches,
                        .lookups = load.scalarLookups + load.laneLookups * own.threads.lanes,
                        .instructions = load.instructions,
                        .readBytes =
                            load.uniqueBytes -
                            4 * static_cast<double>(Stored(operand, context.dataflow).words()),
                        .stores = stores};
  for (const auto &[name, index] : patchVariables(form.right))
    for (int axis = 0; axis < tileAxisCount; ++axis)
      prologue.varies[axis] |= name != Patch::position[0]->name &&
                               name != Patch::position[1]->name &&
                               uses(index, form.axes[axis].name);
  return prologue;
}

std::optional<Size2D> centreTap(const ProductForm &form) {
  for (int64_t y = 0; y < form.extent(yAxis); ++y)
    for (int64_t x = 0; x < form.extent(xAxis); ++x)
      if (readsEachOnce(form, {y, x}))
        return Size2D{y, x};
  return {};
}

const char *whyNoPrologue(const PartContext &context) {
  const std::string &name = context.product.prologue;
  auto form = productForm(context.stage(context.product.stage), context.dataflow, context.isStored,
                          context.product.gathersTaps);
  auto listed = std::ranges::find(context.part.stages, name, &StageSchedule::name);
  if (!form || form->sumsVectors || form->right.tensor.name != name ||
      !form->right.others.empty() || form->right.isMasked || form->left.tensor.name == name ||
      listed == context.part.stages.end() || !context.isBlocked(name))
    return "a prologue is a stage of its part, and the right operand of packed weights";
  if (context.stage(name).layout.halo != Size2D{})
    return "a prologue cannot fill a halo";
  PartSchedule pass = passOfPrologue(context);
  PartContext own(pass, context.dataflow);
  if (llvm::any_of(pass.stages, [&](const StageSchedule &stage) {
        return own.isChannelSum(stage) ||
               elementCount(own.stage(stage.name).reduction) > mostWindowTerms;
      }))
    return "a prologue has no long reductions";
  ProductForm sized = *formOf(context, context.product.gathersTaps);
  if (sized.prologue.inputs == 0 || sized.prologue.inputs > mostPrologueInputs ||
      sized.prologue.lookups > mostPrologueLookups)
    return "a prologue reads one to four vectors for each of its own, and few other values";
  for (Patch patch(own, {1, 1}); const Patch::Value &value : patch.values)
    if (const char *misfit = whyNotCopied(value, own))
      return misfit;
  if (std::ranges::count(Patch(context, {1, 1}).values, name, &Patch::Value::tensor) > 0)
    return "the epilogue reads what the prologues of other blocks compute";
  if (listed->ownership == Ownership::Stored && !centreTap(sized))
    return "a prologue stores only an operand that one tap reads whole";
  return nullptr;
}

} // namespace fusec::tiling
