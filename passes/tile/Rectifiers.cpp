#include "passes/tile/Rectifiers.h"

#include "passes/tile/Prologue.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

using namespace planning;

/// If a stage is one load where another is above zero, and else zero: the two, in that order.
std::optional<std::pair<Expr, Expr>> asMasked(const Stage &stage) {
  const Expr &e = stage.body;
  for (int side = 0; side < 2 && stage.combiner == Combiner::None; ++side) {
    const Expr &choice = e->prim == Prim::Mul ? e->args[side] : e;
    if (choice->prim != Prim::Select || !sameExpr(choice->args[1], real(0)))
      continue;
    Expr tested = testedBy(choice->args[0]);
    Expr value = e->prim == Prim::Mul ? e->args[1 - side] * choice->args[2] : choice->args[2];
    if (tested && value->prim == Prim::Load &&
        std::ranges::equal(value->args, tested->args, sameExpr))
      return std::pair(value, tested);
  }
  return {};
}

/// If a stage's terms are zero but where some tensor has a given value: the load of that.
Expr positionIn(const Stage &stage) {
  Expr position, e = stage.body;
  for (; e->prim == Prim::Select && sameExpr(e->args[2], real(0)); e = e->args[1])
    for (const Expr &condition : conjuncts(e->args[0]))
      if (readsData(condition) &&
          (condition->prim != Prim::Equal || std::exchange(position, condition->args[0])))
        return {};
  return position && position->prim == Prim::Load && !stage.finish &&
                 stage.origin.direction == Direction::Backward
             ? position
             : Expr();
}

/// The maximum over the rectified values of `tested` that an argmax goes with, or -1.
int maximumBeside(const Stage &argmax, const TensorInfo &tested, const Dataflow &dataflow) {
  for (int rectified : tested.readers)
    for (int reader : dataflow[rectified].readers) {
      const Stage &max = *dataflow[reader].stage;
      Expr term = max.body;
      while (term->prim == Prim::Select && !readsData(term->args[0]))
        term = term->args[1];
      if (argmax.combiner == Combiner::Argmax && max.combiner == Combiner::Max && !max.finish &&
          max.shape == argmax.shape && max.reduction == argmax.reduction &&
          sameExpr(max.body, argmax.body) && term->prim == Prim::Load &&
          dataflow[reader].accesses.size() == 1 &&
          rectifies(*dataflow[rectified].stage, *tested.stage))
        return reader;
    }
  return -1;
}

/// As a normalized map does from the product before it, which the gradient reads too.
bool followsFromOneMap(const TensorInfo &tested, const Dataflow &dataflow) {
  std::set<int, std::greater<>> behind{dataflow.ids.at(tested.name)};
  int maps = 0;
  for (int id : behind)
    if (!dataflow[id].stage || dataflow[id].reduces())
      ++maps;
    else
      for (const Access &access : dataflow[id].accesses)
        if (dataflow[access.tensor].elements >= tested.elements && access.tensor < id)
          behind.insert(access.tensor);
  return !tested.reduces() && maps == 1;
}

/// The tensors that a part tests outside its prologue, and reads in no other way.
std::set<std::string> onlyTestedIn(const PartContext &context) {
  std::vector<StageSchedule> inPrologue;
  if (!context.product.prologue.empty())
    inPrologue = passOfPrologue(context).stages;
  std::map<std::string, int> otherLoads;
  for (const StageSchedule &entry : context.part.stages) {
    const Stage &stage = context.stage(entry.name);
    visitLoads(stage, [&](const Expr &load) { ++otherLoads[load->name]; });
    if (std::ranges::count(inPrologue, entry.name, &StageSchedule::name) == 0)
      visit(stage.body, [&](const Expr &e) {
        if (Expr tested = testedBy(e))
          --otherLoads[tested->name];
      });
  }
  std::set<std::string> found;
  for (const auto &[tensor, count] : otherLoads)
    if (count == 0 && context.isStored(tensor))
      found.insert(tensor);
  return found;
}

} // namespace

Expr testedBy(const Expr &e) {
  return e->prim == Prim::LessEqual && e->args[0]->prim == Prim::Load &&
                 sameExpr(e->args[1], real(0))
             ? e->args[0]
             : Expr();
}

void addSigns(const std::vector<FixedKernel> &kernels, const Dataflow &dataflow,
              const Target &target, StageProgram &program) {
  const Coefficients &cost = coefficientsFor(target);
  std::set<std::string> signable, tested;
  for (const FixedKernel &kernel : kernels)
    for (const PartSchedule &part : kernel.schedule.parts) {
      if (!part.tiles)
        continue;
      PartContext context(part, dataflow);
      tested.merge(onlyTestedIn(context));
      signable.insert(context.product.prologue);
      for (const StageSchedule &output : context.outputs)
        if (!part.multiplies() && !context.sumsChannels())
          signable.insert(output.name);
    }
  for (Stage &stage : program.stages)
    stage.layout.hasSigns =
        signable.contains(stage.name) && tested.contains(stage.name) && stage.layout.isBlocked() &&
        stage.layout.slabs == 1 &&
        static_cast<double>(elementCount(stage.shape) * elementBytes(stage.type)) >
            cost.tiledLaunch * cost.streamBytesPerCycle * target.processors;
}

bool rectifies(const Stage &stage, const Stage &tested) {
  Expr x = load(tested.name, ownIndices(tested.shape));
  return stage.shape == tested.shape &&
         sameExpr(stage.body, select(lessEqual(x, real(0)), real(0), x));
}

void maskBeforeSpreading(StageProgram &program, const std::set<std::string> &folded) {
  Dataflow dataflow(program);
  std::map<int, Stage, std::greater<>> added; // By the stage that each goes before.
  for (int id = 0; id < dataflow.stageCount; ++id) {
    auto masked = asMasked(program.stages[id]);
    if (!masked)
      continue;
    int spreadId = dataflow.ids.at(masked->first->name);
    const TensorInfo &spread = dataflow[spreadId];
    const TensorInfo &tested = dataflow[dataflow.ids.at(masked->second->name)];
    Expr position = spread.stage && spread.readers.size() == 1 && !outlivesStep(*spread.stage)
                        ? positionIn(*spread.stage)
                        : Expr();
    int argmaxId = position ? dataflow.ids.at(position->name) : -1;
    const Stage *argmax = position ? dataflow[argmaxId].stage : nullptr;
    int maximum = argmax && tested.stage ? maximumBeside(*argmax, tested, dataflow) : -1;
    if (maximum < 0 || (followsFromOneMap(tested, dataflow) && !folded.contains(dataflow[id].name)))
      continue;
    Stage &own = added[std::max(argmaxId, maximum) + 1] =
        copyOf(argmax->name, argmax->shape, freshName(argmax->name + ".masked", dataflow),
               Role::Temporary, argmax->origin);
    own.body = select(lessEqual(load(dataflow[maximum].name, own.body->args), real(0)), real(-1),
                      own.body);
    redirectLoads(program.stages[spreadId],
                  [&](const std::string &name) { return name == argmax->name ? own.name : name; });
    program.stages[id].body = masked->first;
  }
  for (auto &[place, stage] : added)
    program.stages.insert(program.stages.begin() + place, std::move(stage));
}

} // namespace fusec::tiling
