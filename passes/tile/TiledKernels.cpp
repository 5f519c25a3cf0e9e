#include "passes/tile/TiledKernels.h"

#include "ir/support/Parallel.h"
#include "passes/chain/EmitChain.h"
#include "passes/fuse/Sparsity.h"
#include "passes/schedule/Interleave.h"
#include "passes/tile/EmitPass.h"
#include "passes/tile/EmitProduct.h"
#include "passes/tile/Prologue.h"
#include "passes/tile/TileChecks.h"
#include "passes/tile/TileCost.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <deque>

namespace fusec::tiling {
namespace {

Builder builderFor(Kernel &kernel) {
  Builder out(kernel.body, {{"block", kernel.blocks}, {"thread", kernel.threads}});
  for (const std::string &argument : kernel.arguments)
    out.reserve(argument);
  return out;
}

void awaitPrevious(const Kernel &kernel, Builder &out) {
  if (kernel.overlapsPrevious)
    out.intrinsic("await_previous_kernel");
}

void addArgument(Kernel &kernel, const std::string &buffer, int64_t words) {
  if (llvm::is_contained(kernel.arguments, buffer))
    return;
  kernel.arguments.push_back(buffer);
  kernel.bytes += 4 * words;
}

void checkSigns(const PartSchedule &part, const std::string &stored, const Dataflow &dataflow) {
  if (dataflow[dataflow.ids.at(stored)].layout().hasSigns &&
      !(part.tiles && (part.tiles->threads.lanes >= 4 || part.tiles->product.prologue == stored)))
    failAt(part.location,
           "only a prologue, or a pass with 4 lanes or more, stores the signs of '{}'", stored);
}

bool copiesSource(const TensorInfo &tensor, const Dataflow &dataflow) {
  return !tensor.stage || (isGuardedCopy(*tensor.stage) &&
                           copiesSource(dataflow[tensor.accesses[0].tensor], dataflow));
}

std::string describeProduct(const Tiling &tiling) {
  const MatrixInstruction &instruction = tiling.instruction;
  const ProductSchedule &schedule = tiling.schedule;
  std::vector<std::string> result, sum;
  for (int axis = 0; axis < tileAxisCount; ++axis)
    if (int64_t size = schedule.tile(axis); size > 1 || axis == vectorAxis)
      (tiling.form.summed[axis] ? sum : result)
          .push_back(axis == vectorAxis    ? formatted("{} lanes", size * vectorLength)
                     : axis == rowAxis     ? formatted("{} rows", size)
                     : axis == channelAxis ? formatted("{} channels", size)
                                           : formatted("{} in {}", size, tileAxisNames[axis]));
  return formatted(
      "{} blocks with {} warps {} tensor cores ({}{}): tiles of {}, in {} steps of {} "
      "through {} slots{}",
      schedule.blocks, schedule.warps(), instruction.usesTensorCores() ? "on" : "without",
      instruction.name, instruction.takesPieces() ? ", on floats in 3 pieces" : "",
      llvm::join(result, " x "), tiling.stepsPerSplit(), llvm::join(sum, " x "), schedule.slots,
      schedule.splits > 1 ? formatted(", to {} partial sums", schedule.splits) : "");
}

/// Of a product with 2:4 weights.
std::string describeSparsity(const Tiling &tiling, int64_t cycles, const Target &target) {
  const ProductSchedule &schedule = tiling.schedule;
  std::string text = formatted("{} is {}", schedule.stage, schedule.sparse ? "sparse" : "dense");
  if (!findInstruction(target, 1, true))
    return text + ": sparse instructions need bf16 or f16";
  if (!tiling.form.isSparse && schedule.passedOver == 0)
    return text + ": its zeros do not lie along the channels of its sum";
  if (schedule.passedOver > 0 && cycles > 0)
    text += formatted(": {} instructions were passed over, at an estimated {:.2f} times its time",
                      schedule.sparse ? "dense" : "sparse",
                      static_cast<double>(schedule.passedOver) / static_cast<double>(cycles));
  return text;
}

} // namespace

TiledKernels::TiledKernels(const ScheduledProgram &program, const Dataflow &dataflow)
    : program(program), dataflow(dataflow) {
  std::vector<std::pair<const PartSchedule *, bool>> checks; // With whether it is packed by then.
  for (size_t k = 0; k < program.kernels.size(); ++k) {
    const KernelSchedule &kernel = program.kernels[k];
    for (const std::string &product : kernel.packs)
      packedBy[product] = k;
    for (const PartSchedule &part : kernel.parts) {
      for (const StageSchedule &stage : part.stages)
        if (stage.ownership == Ownership::Stored) {
          storedBy[stage.name] = k;
          checkSigns(part, stage.name, dataflow);
        }
      if (part.tiles) {
        checks.emplace_back(&part, packedBy.contains(part.tiles->product.stage));
        products[part.tiles->product.stage] = &part;
      }
    }
  }
  onThreads(checks.size(), [&](size_t i) {
    checkPart(contextOf(*checks[i].first), program.target, checks[i].second);
  });
  if (llvm::any_of(program.kernels, [](const KernelSchedule &kernel) { return kernel.isTiled(); }))
    cacheUses = planCacheUse(program, dataflow);
}

std::string TiledKernels::packedName(const std::string &product) const {
  return freshName(product + ".packed", dataflow);
}

int64_t TiledKernels::wordsOf(const std::string &tensor) const {
  Stored stored(tensor, dataflow);
  return stored.words() + stored.wordsOfSigns();
}

std::function<double(const Coefficients &)> TiledKernels::estimatorOf(size_t k) const {
  return tiling::estimatorOf(contextOf(program.kernels[k].parts.at(0)), program.target);
}

/// Adds the part's arguments, and what --explain says about it.
void TiledKernels::describe(const PartContext &context, Kernel &kernel, KernelReport &report,
                            std::vector<Buffer> &made) const {
  const PartSchedule &part = context.part;
  std::string text;
  bool hasPatches = true;
  if (part.multiplies()) {
    ProductEmitter product(context, program.target, {});
    hasPatches = !product.form.sumsVectors;
    if (hasPatches)
      addArgument(kernel, packedName(part.tiles->product.stage),
                  fusec::wordsOf(product.operandType(), product.packedVectors() * vectorLength));
    Target target = context.targetOfProduct(program.target);
    text = describeProduct(product.tiling);
    const std::string &operand = product.form.right.tensor.name;
    if (context.product.prologue.empty()) {
      for (const Operand &slice : product.form.slicesInSlots())
        addArgument(kernel, slice.tensor.name, wordsOf(slice.tensor.name));
    } else {
      addInputs({passOfPrologue(context), dataflow}, kernel);
      int64_t read = 4 * wordsOf(operand);
      text += formatted(", with a prologue that computes {} and so spares {} its {}", operand,
                        product.form.prologue.stores ? "reading" : "writing and reading",
                        formatBytes(static_cast<double>(read)));
      report.bytesSaved += product.form.prologue.stores ? read : 0;
    }
    if (hasSparseFactor(dataflow[dataflow.ids.at(context.product.stage)], dataflow))
      report.sparsity.push_back(describeSparsity(product.tiling, part.cycles, target));
  } else {
    int64_t channels = Grid(context, part.tiles->threads.patch).channelsEach;
    text = formatted(
        "{} threads, each with {} of {} lanes over {} x {} patches", streamingThreadCount(context),
        channels == 1 ? "one channel" : formatted("{} channels", channels),
        part.tiles->threads.lanes, part.tiles->threads.chunk[0], part.tiles->threads.chunk[1]);
    text += context.sumsChannels() ? "; a block adds up the channels" : "";
  }
  report.schedule += (report.schedule.empty() ? "" : "; beside ") + text;
  if (hasPatches)
    addInputs(context, kernel);
  describeStages(part, kernel, report, made);
}

void TiledKernels::addInputs(const PartContext &context, Kernel &kernel) const {
  for (Patch patch(context, context.threads.patch); const Patch::Value &value : patch.values)
    if (dataflow.ids.contains(value.tensor) && context.isStored(value.tensor))
      addArgument(kernel, value.tensor,
                  value.isSign ? Stored(value.tensor, dataflow).wordsOfSigns()
                               : wordsOf(value.tensor));
}

void TiledKernels::describeStages(const PartSchedule &part, Kernel &kernel, KernelReport &report,
                                  std::vector<Buffer> &made) const {
  for (const StageSchedule &stage : part.stages) {
    const TensorInfo &tensor = dataflow[dataflow.ids.at(stage.name)];
    kernel.flops += tensor.iterations * (tensor.contraction ? 2 : tensor.bodyCost);
    if (stage.ownership == Ownership::Stored) {
      std::string layout =
          tensor.layout().isBlocked() ? Stored(stage.name, dataflow).describe() : "";
      int64_t words = wordsOf(stage.name);
      if (stage.tables.empty())
        made.push_back({stage.name,
                        words,
                        tensor.stage->role,
                        {},
                        0,
                        layout,
                        tensor.type(),
                        words - (copiesSource(tensor, dataflow) ? 0 : tensor.elements)});
      for (const std::string &name : stage.written()) {
        addArgument(kernel, name, wordsOf(name));
        report.values.push_back({name, "global", 4 * wordsOf(name), layout});
      }
    } else if (tensor.stage->boundary) {
      int64_t bytes = elementBytes(tensor.type()) * tensor.elements;
      report.values.push_back(
          {tensor.name, tensor.isMatrixProduct() ? "register" : "recomputed", bytes});
      report.bytesSaved += 2 * bytes; // A write and a read.
    }
  }
}

void TiledKernels::lowerChain(const PartSchedule &part, Kernel &kernel, KernelReport &report,
                              std::vector<Buffer> &made) const {
  for (const std::string &input : inputsOf({.parts = {part}}, dataflow))
    addArgument(kernel, input, wordsOf(input));
  describeStages(part, kernel, report, made);
  report.schedule = emitChain(part, dataflow, program.target, kernel);
}

void TiledKernels::lowerStreams(size_t k, const std::set<std::string> &pending, Kernel &kernel,
                                KernelReport &report, std::vector<Buffer> &made) const {
  std::deque<PartContext> contexts;
  std::deque<ProductEmitter> emitters;
  std::vector<int64_t> blocks;
  for (const std::string &name : program.kernels[k].packs) {
    const PartSchedule *part = products.at(name);
    const ProductEmitter &product = emitters.emplace_back(contexts.emplace_back(contextOf(*part)),
                                                          program.target, packedName(name));
    const std::string &weights = product.form.left.tensor.name;
    if (auto writer = storedBy.find(weights);
        product.form.sumsVectors ||
        (writer == storedBy.end() ? dataflow[dataflow.ids.at(weights)].stage != nullptr
                                  : writer->second >= k))
      failAt(program.kernels[k].location, "'{}' has no weights that are in memory by now", name);
    int64_t words = fusec::wordsOf(product.operandType(), product.packedVectors() * vectorLength);
    made.push_back({packedName(name),
                    words,
                    Role::Temporary,
                    {},
                    0,
                    formatted("{} in the order of its tiles{}", typeName(product.operandType()),
                              product.tiling.schedule.sparse ? ", 2:4" : ""),
                    product.operandType(),
                    words});
    report.values.push_back({made.back().name, "global", 4 * words, made.back().layout});
    addArgument(kernel, product.form.left.tensor.name, wordsOf(product.form.left.tensor.name));
    addArgument(kernel, made.back().name, words);
    kernel.blocks += blocks.emplace_back(ceilDiv(product.packedVectors(), kernel.threads));
  }
  if (!emitters.empty())
    report.schedule += formatted("{}{} blocks that pack weights",
                                 report.schedule.empty() ? "" : "; beside ", kernel.blocks);
  const std::vector<PartSchedule> &parts = program.kernels[k].parts;
  int64_t registers = 0;
  for (const PartSchedule &part : parts) {
    PartContext context = contextOf(part);
    PatchLoad load(Patch(context, part.tiles->threads.patch), context);
    registers = std::max(registers, streamingRegisters(load, part.tiles->threads));
    if (parts.size() + emitters.size() == 1)
      kernel.threads = static_cast<int>(passThreads(load, part.tiles->threads));
    else if (context.sumsChannels())
      failAt(part.location, "a pass that adds up channels needs a kernel to itself");
    // Each round of sums starts a new row of the threads' partial sums.
    kernel.sharedBytes =
        load.totals == 0 ? 0
                         : 4 * kernel.threads *
                               (ceilDiv(load.totals * vectorLength, warpSize) + load.rounds - 1);
    kernel.blocks += blocks.emplace_back(ceilDiv(streamingThreadCount(context), kernel.threads));
  }
  kernel.resident = static_cast<int>(
      std::clamp<int64_t>(registersPerProcessor / kernel.threads / (registers + spareRegisters), 1,
                          mostBlockThreads / kernel.threads));

  Builder out = builderFor(kernel);
  bool partsWait = kernel.overlapsPrevious && emitters.empty();
  if (!partsWait)
    awaitPrevious(kernel, out);
  out.sideBySide(blocks, [&](size_t i, const Expr &block) {
    if (i >= emitters.size())
      return emitPass({parts[i - emitters.size()], dataflow, cacheUses[k]},
                      cacheUses[k].backwards ? integer(blocks[i] - 1) - block : block,
                      kernel.threads, partsWait ? &pending : nullptr, out);
    Expr thread = block * kernel.threads + variable("thread");
    out.comment(formatted("The weights of {}.", program.kernels[k].packs[i]));
    out.when(less(thread, integer(emitters[i].packedVectors())),
             [&] { emitters[i].emitPacking(thread, out); });
  });
}

void TiledKernels::lowerProducts(size_t k, Kernel &kernel) const {
  constexpr int64_t copyingWarps = copyingThreads / warpSize;
  std::deque<PartContext> contexts;
  std::deque<ProductEmitter> emitters;
  std::vector<int64_t> blocks;
  int warps = 0;
  int64_t accumulators = 0;
  bool reworks = false, reworksTwice = false;
  for (const PartSchedule &part : program.kernels[k].parts) {
    const Tiling &tiling = emitters
                               .emplace_back(contexts.emplace_back(part, dataflow, cacheUses[k]),
                                             program.target, packedName(part.tiles->product.stage))
                               .tiling;
    kernel.blocks += blocks.emplace_back(part.tiles->product.blocks);
    kernel.sharedBytes = std::max(kernel.sharedBytes, tiling.sharedBytes());
    reworks |= tiling.reworksSlots();
    reworksTwice |= tiling.reformsFloats() && !tiling.schedule.prologue.empty();
    warps = std::max(warps, part.tiles->product.warps());
    accumulators = std::max(accumulators, tiling.accumulators());
  }
  kernel.threads = static_cast<int>(copyingThreads) + warps * warpSize;
  if (accumulators > mostAccumulators(warps))
    failAt(program.kernels[k].location, "beside {} warps, a thread cannot hold {} sums", warps,
           accumulators);
  if (llvm::any_of(emitters, [&](const ProductEmitter &emitter) {
        return emitter.operandType() != emitters[0].operandType();
      }))
    failAt(program.kernels[k].location, "the products of a kernel must have operands of one type");
  bool isUneven = movesRegisters(warps, accumulators, program.target);

  Builder out = builderFor(kernel);
  Expr warp = out.let("warp", call("warp_index", {}), kernel.threads / warpSize);
  Ring ring(emitters[0].operandType(), kernel.sharedBytes, out);
  if (reworks)
    ring.declareEarlierBarriers(reworksTwice, out);
  out.sideBySide(blocks, [&](size_t i, const Expr &block) {
    auto packer = packedBy.find(emitters[i].tiling.schedule.stage);
    emitters[i].openRing(ring, block, packer != packedBy.end() && packer->second + 1 < k, out);
  });
  out.intrinsic("block_barrier");
  awaitPrevious(kernel, out);
  out.comment("These warps fill the slots.");
  out.when(less(warp, integer(copyingWarps)), [&] {
    if (isUneven)
      out.intrinsic("set_registers", {integer(copyingRegisters)});
    out.sideBySide(blocks,
                   [&](size_t i, const Expr &block) { emitters[i].emitCopies(block, out); });
    out.intrinsic("commit_copies");
    out.intrinsic("await_copies", {integer(0)});
  });
  out.comment("These multiply what is in them.");
  out.when(lessEqual(integer(copyingWarps), warp), [&] {
    if (isUneven)
      out.intrinsic("set_registers", {integer(multiplyingRegisters)});
    out.sideBySide(blocks, [&](size_t i, const Expr &block) {
      int own = emitters[i].tiling.schedule.warps();
      out.comment(printFormula(contexts[i].stage(emitters[i].tiling.schedule.stage)));
      out.when(less(warp, integer(copyingWarps + own)), [&] {
        emitters[i].emitProducts(block, out.let("own_warp", warp - copyingWarps, own), out);
      });
    });
  });
}

std::vector<Buffer> TiledKernels::lower(size_t k, const std::set<std::string> &pending,
                                        Kernel &kernel, KernelReport &report) const {
  const KernelSchedule &stated = program.kernels[k];
  kernel.blocks = 0;
  kernel.threads = streamingThreads;
  kernel.overlapsPrevious = program.target.arch >= 90;
  std::vector<Buffer> made;
  if (stated.packs.empty() && stated.parts[0].chain) {
    lowerChain(stated.parts[0], kernel, report, made);
    return made;
  }
  for (const PartSchedule &part : stated.parts)
    describe(contextOf(part), kernel, report, made);
  if (stated.packs.empty() && stated.parts[0].multiplies())
    lowerProducts(k, kernel);
  else
    lowerStreams(k, pending, kernel, report, made);
  return made;
}

} // namespace fusec::tiling
