#include "passes/Planner.h"

#include "passes/Draft.h"
#include "passes/cost/Coefficients.h"
#include "passes/cpu/Arrange.h"
#include "passes/fuse/BlockMapper.h"
#include "passes/fuse/PartialSums.h"
#include "passes/fuse/Prepare.h"
#include "passes/fuse/Remainders.h"
#include "passes/fuse/Twins.h"
#include "passes/kernel/Passes.h"
#include "passes/lower/Lower.h"
#include "passes/rows/RowSchedule.h"
#include "passes/schedule/Scheduler.h"
#include "passes/tile/TiledSchedule.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/Sequence.h>

#include <optional>

namespace fusec {
namespace {

using namespace planning;

/// The copies, a product, the loss, its gradient and the update.
constexpr int fewestTiledKernels = 5;
/// One kernel for many steps.
constexpr const char *persistentChoice = "persistent";
/// Each kernel that needs a cheap product computes it, and none stores it.
constexpr const char *recomputeChoice = "recompute";
/// Products are tiled, and the tensors around them blocked: see passes/tile.
constexpr const char *tilesChoice = "tiles";
/// Blocked maps are cut into slabs, which fill the lanes that a small batch leaves empty.
constexpr const char *slabsChoice = "slabs";
/// Products whose results are large for their sums are computed again, and not stored: see
/// passes/chain.
constexpr const char *chainsChoice = "chains";
/// Tiled products with 2:4 weights use the sparse instructions.
constexpr const char *sparseChoice = "sparse";
/// A pass runs inside the product that reads its result: see passes/tile/Prologue.h.
constexpr const char *prologuesChoice = "prologues";
/// A normalization's gradient is folded into the products before it: see passes/tile/Folding.h.
constexpr const char *foldsChoice = "folds";
/// A sum into a subscript that is data goes by an inverse index, and does not test every pair.
constexpr const char *indexChoice = "index";

/// What the kernels would have to share as the phases of one, if the device can hold each at once.
std::optional<Constraints> persistentConstraints(const Fusion &fusion, const Dataflow &dataflow,
                                                 const Target &target) {
  if (target.arch < 90 || target.models > 1 || fusion.kernels.size() < 2 ||
      !fusion.kernels.back()[0].isUpdate)
    return {};
  Constraints shared{threadsSideBySide, 1, target.processors};
  for (const KernelGroups &groups : fusion.kernels)
    for (const Group &group : groups) {
      if (group.isUpdate)
        continue;
      if (group.partition.blocks() > target.processors)
        return {};
      shared.cluster = std::max(shared.cluster, group.partition.cluster());
      for (int stage : group.stages)
        if (dataflow[stage].elements > 64 * group.partition.blocks() * threadsSideBySide)
          shared.threads = 2 * threadsSideBySide;
    }
  shared.mostBlocks -=
      shared.mostBlocks % (shared.cluster > 2 ? 4 * shared.cluster : shared.cluster);
  if (shared.mostBlocks == 0) // A slice of a GPU may be too small for such clusters.
    return {};
  return shared;
}

/// Every block runs through the code of all the phases in each step.
bool fitsInstructionCache(const Fusion &fusion, const Coefficients &cost) {
  size_t stages = 0;
  for (const KernelGroups &groups : fusion.kernels)
    for (const Group &group : groups)
      stages += group.stages.size();
  return static_cast<double>(stages) * cost.stageCodeBytes <= instructionCacheBytes;
}

/// A grid barrier costs less than a launch, but launches leave each kernel its own registers and
/// size of block. So it takes several short kernels to gain.
bool gainsFromPersistence(const std::vector<KernelSchedule> &phases, const Coefficients &cost) {
  int64_t cycles = 0;
  for (const KernelSchedule &phase : phases)
    cycles += std::ranges::max_element(phase.parts, {}, &PartSchedule::cycles)->cycles;
  return static_cast<double>(phases.size() - 1) * cost.phaseSaving >
         static_cast<double>(cycles) * cost.phaseSlowdown;
}

/// Most of that gain is from activations that stay on chip, in blocks that fill the device.
bool keepsActivations(const Plan &plan) {
  const Module &module = plan.module;
  return llvm::all_of(
             llvm::ArrayRef<Kernel>(module.kernels).drop_back(),
             [&](const Kernel &phase) { return 2 * phase.blocks > module.target.processors; }) &&
         std::ranges::count(plan.reports[0].values, "kept", &KernelReport::Value::place) > 0;
}

/// A result that takes half of the cache has left it by the time that the backward pass reads it.
bool hasLargeCheapProduct(const Dataflow &dataflow, const Target &target) {
  double cacheBytes = cacheBytesOf(target, coefficientsFor(target));
  return llvm::any_of(llvm::seq(0, dataflow.stageCount), [&](int stage) {
    return isCheapProduct(dataflow, stage) &&
           4 * static_cast<double>(dataflow[stage].elements) > cacheBytes / 2;
  });
}

/// A choice is 0 where the planner decides, 1 for yes and 2 for no.
std::optional<bool> answer(const Tuning &tuning, const char *choice) {
  auto found = tuning.choices.find(choice);
  if (found == tuning.choices.end() || found->second == 0)
    return {};
  return found->second == 1;
}

/// The kernels as the phases of one, if that is possible, and asked for or estimated to be faster.
std::optional<ScheduledProgram> scheduleAsPhases(const StageProgram &program,
                                                 const Dataflow &dataflow, const Fusion &fusion,
                                                 const PlanOptions &options) {
  const Coefficients &cost = coefficientsFor(options.target);
  std::optional<bool> asked = answer(options.tuning, persistentChoice);
  std::optional<Constraints> shared = persistentConstraints(fusion, dataflow, options.target);
  if (!shared || options.stageClocks || !asked.value_or(fitsInstructionCache(fusion, cost)))
    return {};
  ScheduledProgram phases{options.target, program,
                          scheduleKernels(program, dataflow, fusion, options, shared), true,
                          fusion.refusedRules};
  if (!asked.value_or(gainsFromPersistence(phases.kernels, cost)))
    return {};
  Plan plan = emitKernels(phases, false);
  bool fits = llvm::all_of(plan.module.kernels, [&](const Kernel &kernel) {
    return kernel.blocks <= shared->mostBlocks;
  });
  return fits && asked.value_or(keepsActivations(plan)) ? std::optional(std::move(phases))
                                                        : std::nullopt;
}

ScheduledProgram scheduleWithoutTiles(StageProgram program, const PlanOptions &options) {
  if (options.target.cuda)
    splitSums(program, options.target);
  else
    cpu::arrangeStages(program, options, answer(options.tuning, tilesChoice));
  Dataflow dataflow(program);
  bool wholeStepOnGpu = options.fuse == FuseLevel::All && options.target.cuda;
  bool recompute = wholeStepOnGpu && answer(options.tuning, recomputeChoice)
                                         .value_or(hasLargeCheapProduct(dataflow, options.target));
  Fusion fusion = fuseForBlocks(program, dataflow, options, recompute);
  if (auto phases =
          wholeStepOnGpu ? scheduleAsPhases(program, dataflow, fusion, options) : std::nullopt)
    return std::move(*phases);
  std::vector<KernelSchedule> kernels = scheduleKernels(program, dataflow, fusion, options);
  return {options.target, std::move(program), std::move(kernels), false, fusion.refusedRules};
}

} // namespace

const std::vector<TuningChoice> &tuningChoices() {
  static const std::vector<TuningChoice> choices{
      {persistentChoice, 3}, {recomputeChoice, 3}, {tilesChoice, 3},  {slabsChoice, 3},
      {chainsChoice, 3},     {indexChoice, 3},     {sparseChoice, 3}, {prologuesChoice, 3},
      {foldsChoice, 3},      {draftChoice, 2}};
  return choices;
}

void setTuning(Tuning &tuning, const std::string &name, int value) {
  bool isChoice = std::ranges::count(tuningChoices(), name, &TuningChoice::name) > 0;
  (isChoice ? tuning.choices : tuning.ranks)[name] = value;
}

ScheduledProgram scheduleStages(StageProgram program, const PlanOptions &options) {
  isolateUpdates(program);
  auto planBetween = [](StageProgram between, PlanOptions own) {
    own.tuning.choices[persistentChoice] = own.tuning.choices[indexChoice] = 2;
    return scheduleStages(std::move(between), own);
  };
  if (std::optional<bool> indexed = answer(options.tuning, indexChoice); indexed != false)
    if (auto byRows = scheduleByRows(program, options, indexed.has_value(), planBetween))
      return std::move(*byRows);
  inlineWithinOperators(program);
  snapshotOldValues(program);
  splitByRemainder(program);
  addTwins(program, options.target);

  // Tiles take several kernels for each layer, which few products cannot pay for.
  std::optional<bool> asked = answer(options.tuning, tilesChoice);
  std::optional<ScheduledProgram> tiled;
  double products = 0;
  if (tiling::hasTiles(options.target)) {
    products = tiling::untiledProductCycles(Dataflow(program), options.target);
    if (asked.value_or(products > fewestTiledKernels * coefficientsFor(options.target).tiledLaunch))
      tiled = tiling::scheduleTiles(
          program, options,
          {asked.has_value(), answer(options.tuning, chainsChoice).value_or(true),
           answer(options.tuning, slabsChoice), answer(options.tuning, sparseChoice),
           answer(options.tuning, prologuesChoice), answer(options.tuning, foldsChoice)});
  }
  // Where tiles clearly beat what the products alone would take, nothing else is planned.
  double clearLead = coefficientsFor(options.target).clearLead;
  if (tiled && (asked || estimatedCycles(*tiled) < clearLead * products))
    return std::move(*tiled);
  ScheduledProgram untiled = scheduleWithoutTiles(std::move(program), options);
  // In f32, tiles gain only where the operands are large. Among many models, what their further
  // kernels pass on has left the cache.
  double lead =
      options.target.precision == Precision::F32 || options.target.models > 1 ? clearLead : 1;
  return tiled && estimatedCycles(*tiled) < lead * estimatedCycles(untiled) ? std::move(*tiled)
                                                                            : std::move(untiled);
}

Plan lowerSchedule(const ScheduledProgram &program, bool stageClocks) {
  Plan plan = emitKernels(program, stageClocks);
  for (size_t k = 0; k < program.kernels.size() && program.persistent; ++k)
    if (int64_t blocks = plan.module.kernels[k].blocks; blocks > program.target.processors)
      failAt(program.kernels[k].location,
             "with those that prefetch, this phase has {} blocks, but there are {} multiprocessors",
             blocks, program.target.processors);
  for (const KernelPass &pass : kernelPasses())
    pass.run(plan.module);
  return plan;
}

Plan planKernels(StageProgram program, const PlanOptions &options) {
  return lowerSchedule(scheduleStages(std::move(program), options), options.stageClocks);
}

} // namespace fusec
