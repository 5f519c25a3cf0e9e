#include "passes/tile/TiledSchedule.h"

#include "ir/support/Parallel.h"
#include "passes/chain/ChainSchedule.h"
#include "passes/chain/ScoreTables.h"
#include "passes/fuse/Concatenations.h"
#include "passes/fuse/PartialSums.h"
#include "passes/fuse/Prepare.h"
#include "passes/fuse/Reassociate.h"
#include "passes/schedule/Contents.h"
#include "passes/schedule/Interleave.h"
#include "passes/tile/Alignment.h"
#include "passes/tile/ChannelsLast.h"
#include "passes/tile/Folding.h"
#include "passes/tile/NarrowGroups.h"
#include "passes/tile/Packing.h"
#include "passes/tile/PrologueSearch.h"
#include "passes/tile/Rectifiers.h"
#include "passes/tile/Tables.h"
#include "passes/tile/TileMapper.h"
#include "passes/tile/TileSearch.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// Along a batch of one, subscripts have been simplified to 0. Layouts go by the subscripts.
void nameTheBatch(StageProgram &program) {
  std::set<std::string> single;
  auto note = [&](const auto &tensor) {
    if (!tensor.shape.empty() && tensor.shape[0] == Axis{"n", 1})
      single.insert(tensor.name);
  };
  llvm::for_each(program.sources, note);
  llvm::for_each(program.stages, note);
  for (Stage &stage : program.stages)
    for (Expr *formula : {&stage.body, &stage.finish})
      if (Extents axes = formula == &stage.body ? extentsOf(stage) : extentsOf(stage.shape);
          *formula && axes["n"] == 1)
        *formula = rewrite(*formula, [&](const Expr &e) {
          if (e->prim != Prim::Load || !single.contains(e->name) || !isInteger(e->args[0], 0))
            return e;
          std::vector<Expr> indices = e->args;
          indices[0] = variable("n");
          return load(e->name, indices);
        });
}

/// A row beyond a halo counts as zero, which may hide the reads that depend on its value. So this
/// goes on until no halo grows.
void setHalos(const std::vector<FixedKernel> &kernels, const Dataflow &dataflow,
              StageProgram &program) {
  Halos halos;
  for (bool grew = true; std::exchange(grew, false);) {
    for (const FixedKernel &kernel : kernels)
      for (const PartSchedule &part : kernel.schedule.parts)
        if (part.tiles)
          addHalos({part, dataflow}, halos);
    for (Stage &stage : program.stages)
      grew |= std::exchange(stage.layout.halo, halos[stage.name]) != halos[stage.name];
  }
}

/// What is stored for ordinary parts alone, such as the scores for a loss, is not rounded.
void keepFloats(const std::vector<FixedKernel> &kernels, Classified &classified) {
  std::set<std::string> alone = classified.readByOrdinary;
  for (const FixedKernel &kernel : kernels)
    for (const std::string &input : kernel.inputs)
      alone.erase(input);
  for (Stage &stage : classified.program.stages)
    if (alone.contains(stage.name))
      stage.type = ElementType::F32;
}

/// With no names or tile sizes yet.
std::vector<FixedKernel> kernelsOf(const Fusion &fusion, const Classified &classified,
                                   const Dataflow &dataflow) {
  std::vector<FixedKernel> kernels;
  for (const KernelGroups &groups : fusion.kernels) {
    KernelSchedule kernel{.cut = groups[0].cut};
    for (const Group &group : groups)
      kernel.parts.push_back(partOnTiles(group, classified, dataflow));
    kernels.push_back({kernel, inputsOf(kernel, dataflow)});
  }
  return kernels;
}

void chooseTileSizes(std::vector<FixedKernel> &kernels, const Dataflow &dataflow,
                     const PlanOptions &options, TileSearch &search) {
  onThreads(kernels.size(), [&](size_t k) {
    KernelSchedule &kernel = kernels[k].schedule;
    auto tuned = options.tuning.ranks.find(kernel.name);
    int rank = tuned == options.tuning.ranks.end() ? 0 : std::max(tuned->second, 0);
    kernel.candidates = kernel.parts[0].chain
                            ? scheduleChain(kernel.parts[0], dataflow, options.target, rank)
                            : search.schedule(kernel.parts, rank);
  });
}

double untiledFlopsPerCycle(const Target &target) {
  const Coefficients &cost = coefficientsFor(target);
  return (target.precision == Precision::F32 ? cost.untiledExactFlops : cost.untiledFlops) *
         target.processors;
}

/// A product has to earn its kernel. A short sum over samples is better left to the update, where
/// it takes no longer than reading and writing the weight and its state.
LeastProduct leastProduct(const Target &target) {
  constexpr double bytesOfUpdate = 16;
  const Coefficients &cost = coefficientsFor(target);
  double updateCycles = bytesOfUpdate / cost.memoryBytesPerCycle / target.processors;
  return {static_cast<int64_t>(cost.shortKernel * untiledFlopsPerCycle(target)),
          static_cast<int64_t>(updateCycles * untiledFlopsPerCycle(target) / 2)};
}

} // namespace

double untiledProductCycles(const Dataflow &dataflow, const Target &target) {
  double cycles = 0;
  for (const TensorInfo &tensor : dataflow.tensors)
    if (tensor.isMatrixProduct())
      cycles += 2 * static_cast<double>(tensor.iterations) /
                untiledFlopsPerCycle(targetFor(tensor.stage->origin, target));
  return cycles;
}

std::optional<ScheduledProgram> scheduleTiles(StageProgram program, const PlanOptions &options,
                                              const TileChoices &choices) {
  nameTheBatch(program);
  reassociateSums(program);
  moveScalesIntoProducts(program);
  findConcatenations(program);
  joinNarrowGroups(program);
  std::set<std::string> slices = foldGradients(
      program, options.target, options.fuse == FuseLevel::None ? false : choices.folds);
  maskBeforeSpreading(program, slices);
  Scores scores =
      options.fuse != FuseLevel::None && choices.chains ? findScores(program, options) : Scores();
  tileScoreTables(program, scores);
  LeastProduct least = choices.everyProduct ? LeastProduct{} : leastProduct(options.target);
  alignFrames(program, options.target, {least.flops, false, scores.outputs});
  Classified classified =
      classify(std::move(program), options.target, least, choices.slabs, std::move(scores), slices);
  putChannelsLast(classified);
  Dataflow dataflow(classified.program);
  Fusion fusion = fuseForTiles(classified, dataflow, options);
  std::vector<FixedKernel> kernels = kernelsOf(fusion, classified, dataflow);
  if (kernels.empty())
    return {};
  setHalos(kernels, dataflow, classified.program);
  keepFloats(kernels, classified);
  TileSearch search(options.target, dataflow, choices.sparse);
  takePrologues(fusion.kernels, kernels, classified, dataflow, options, search, choices.prologues);
  addSigns(kernels, dataflow, options.target, classified.program);
  for (size_t k = 0; const std::string &name :
                     nameKernels(classified.program, findContents(dataflow, fusion.kernels)))
    kernels[k++].schedule.name = "tiled_" + name;
  chooseTileSizes(kernels, dataflow, options, search);
  addPacking(kernels, classified, dataflow, options.target);
  StageProgram summed = classified.program;
  for (const FixedKernel &kernel : kernels)
    for (const PartSchedule &part : kernel.schedule.parts)
      if (part.tiles)
        readTables({part, dataflow}, classified.finalSums, summed);
  splitSums(summed, options.target, [&](const Stage &stage) {
    return classified.kindOf(stage.name) == StageKind::Ordinary;
  });
  joinFinalSums(summed, options.target,
                [&](const Stage &stage) { return classified.finalSums.contains(stage.name); });
  ScheduledProgram scheduled = interleave(summed, kernels, options);
  llvm::append_range(scheduled.refusedRules, fusion.refusedRules);
  return scheduled;
}

} // namespace fusec::tiling
