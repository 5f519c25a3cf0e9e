#include "passes/tile/TileCost.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace fusec::tiling {
namespace {

/// Limits overlap, but not entirely.
double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times)
    sum += time * time * time;
  return std::cbrt(sum);
}

double area(const Size2D &size) { return static_cast<double>(size[0] * size[1]); }

} // namespace

PatchLoad::PatchLoad(const Patch &patch, const PartContext &context)
    : instructions(static_cast<double>(patch.cost())),
      fetches(patch.count(Patch::Value::Kind::Fetch)), gatheredBytes(patch.gatheredBytes),
      sharing(patch.sharing), totals(patch.count(Patch::Value::Kind::Total)),
      patches(patch.grid.patches), channelThreads(patch.grid.channelThreads()),
      planes(channelThreads * elementCount(patch.grid.frame.outer)),
      vectors(patch.grid.frame.vectors()), isPass(patch.grid.isPass) {
  std::map<std::string, int64_t> moved; // The vectors of each tensor that a patch moves.
  auto bytesOf = [&](const std::string &tensor) {
    int bytes = elementBytes(context.typeOf(tensor));
    if (context.isBlocked(tensor))
      mostLanes = std::min<int64_t>(mostLanes, 16 / bytes);
    return bytes;
  };
  for (const Patch::Value &value : patch.values) {
    rounds = std::max<int64_t>(rounds, value.round);
    if (value.kind == Patch::Value::Kind::Lookup)
      ++(Patch::differsByLane(value.expr) ? laneLookups : scalarLookups);
    if (value.kind == Patch::Value::Kind::Fetch) {
      moved[value.tensor] += value.isSign ? 0 : 1;
      fetchedBytes += value.isSign ? 2 : bytesOf(value.tensor); // Two lanes have a register.
    }
  }
  for (const Patch::Result &result : patch.results)
    if (const StageSchedule &output = context.outputs[result.output];
        output.tables.empty() && !context.isChannelSum(output)) {
      ++stores;
      storedBytes += bytesOf(output.name);
      fewestLanes = context.stage(output.name).layout.hasSigns ? 4 : fewestLanes;
    }
  for (const StageSchedule &output : context.outputs) {
    if (output.tables.empty()) {
      moved[output.name] = maxTensorElements;
      continue;
    }
    PixelSum sum = *asPixelSum(context.stage(output.name), context.dataflow);
    (sum.sumsVectors ? scalarSums : laneSums) +=
        elementCount(sum.window) * std::ssize(output.tables) * patch.grid.channelsEach;
    carried += (sum.sumsVectors ? elementCount(sum.window) : 2) *
               std::ssize(reductionOf(context.stage(output.name).combiner).carried);
  }
  for (const auto &[name, count] : moved) { // Of a slice, the rest is not read.
    Stored tensor(name, context.dataflow);
    double all = area(patches) * static_cast<double>(planes * vectors) *
                 static_cast<double>(count * wordsOf(tensor.type, vectorLength));
    uniqueBytes += 4 * std::min(static_cast<double>(tensor.words()), all);
  }
  for (int axis = 0; axis < 2 && context.part.multiplies(); ++axis)
    productScale[axis] = patch.grid.scale(Frame(context.stage(context.product.stage)), axis);
}

PatchLoad PatchLoad::grown(const PatchLoad &wide, const PatchLoad &tall, const PatchLoad &square,
                           Size2D times) const {
  PatchLoad load = *this;
  auto grow = [&]<typename Count>(Count PatchLoad::*count) {
    auto down = static_cast<Count>(times[0] - 1), across = static_cast<Count>(times[1] - 1);
    Count own = this->*count, perColumn = wide.*count - own, perRow = tall.*count - own;
    load.*count += perRow * down + perColumn * across +
                   (square.*count - own - perRow - perColumn) * down * across;
  };
  grow(&PatchLoad::instructions);
  for (auto count : {&PatchLoad::fetches, &PatchLoad::stores, &PatchLoad::fetchedBytes,
                     &PatchLoad::storedBytes, &PatchLoad::gatheredBytes, &PatchLoad::totals})
    grow(count);
  load.patches = {ceilDiv(patches[0], times[0]), ceilDiv(patches[1], times[1])};
  return load;
}

int64_t streamingRegisters(const PatchLoad &load, const ThreadSchedule &threads) {
  constexpr int64_t forAddresses = 24;
  return forAddresses +
         (load.fetchedBytes * threads.unroll[0] * threads.unroll[1] + load.storedBytes) *
             threads.lanes / 4 +
         (2 * load.laneLookups + (load.laneSums + load.totals) * 3 / 2) * threads.lanes +
         load.scalarLookups + load.scalarSums;
}

int64_t passThreads(const PatchLoad &load, const ThreadSchedule &threads) {
  if (load.totals > 0)
    return roundUp(load.channelThreads * vectorLength / threads.lanes, warpSize);
  // One block alone would leave its multiprocessor idle whenever it starts or ends.
  bool twoFit = 2 * streamingThreads * (streamingRegisters(load, threads) + spareRegisters) <=
                registersPerProcessor;
  return twoFit ? streamingThreads : streamingThreads / 2;
}

double TileCost::chunkInstructions(const PatchLoad &load, const ThreadSchedule &threads) const {
  auto lanes = static_cast<double>(threads.lanes);
  auto accesses = static_cast<double>(load.fetches + load.stores);
  double once = static_cast<double>(load.laneLookups + load.laneSums) * lanes +
                static_cast<double>(load.scalarLookups + load.scalarSums);
  return area(threads.chunk) * (load.instructions * lanes + cost.vectorAccess * accesses) +
         once * cost.vectorAccess / 2 + cost.chunkStart;
}

double TileCost::chunkBytes(const PatchLoad &load, const ThreadSchedule &threads,
                            int64_t run) const {
  auto words = static_cast<double>((load.fetchedBytes + load.storedBytes) * threads.lanes) / 4;
  // The first cache serves the pixels of a chunk that gather from the same vectors.
  auto shared = [&](int axis) {
    return std::min(load.sharing[axis], threads.chunk[axis] * threads.patch[axis]);
  };
  words += static_cast<double>(load.gatheredBytes * threads.lanes) / 4 /
           static_cast<double>(std::max(shared(0), shared(1)));
  auto sums = static_cast<double>(load.laneSums * threads.lanes) +
              static_cast<double>(load.scalarSums * (load.isPass ? threads.lanes : vectorLength)) /
                  vectorLength;
  return 4 * (area(threads.chunk) * words + static_cast<double>(load.laneLookups * threads.lanes) +
              sums * cost.partialSumByte / static_cast<double>(run));
}

double TileCost::streaming(const PatchLoad &load, const ThreadSchedule &threads) const {
  int64_t size = passThreads(load, threads), mostBlocks = 2 * mostBlockThreads / size;
  int64_t chunks = load.vectors * vectorLength / threads.lanes * load.planes *
                   ceilDiv(load.patches[0], threads.chunk[0]) *
                   ceilDiv(load.patches[1], threads.chunk[1]);
  int64_t blocks = ceilDiv(chunks, size * target.processors);
  auto perProcessor = static_cast<double>(std::min(blocks * size, chunks));
  int64_t resident = std::clamp<int64_t>(
      registersPerProcessor / size / streamingRegisters(load, threads), 1, mostBlocks);
  double waves = std::max(static_cast<double>(blocks) / static_cast<double>(resident), 1.0);
  double life =
      (area(threads.chunk) / area(threads.unroll) + 0.5 * static_cast<double>(1 + load.rounds)) *
          cost.slotLatency +
      cost.tiledIssue * chunkInstructions(load, threads);
  double total = overlapped(
      {perProcessor * chunkInstructions(load, threads) / cost.chunkIssueRate,
       perProcessor * chunkBytes(load, threads) / cost.tileBytesPerCycle,
       fitsCache(load.uniqueBytes, target, cost) ? 0 : moving(load.uniqueBytes), waves * life});
  return total * (1 + 0.15 / waves); // The last blocks leave the device half empty.
}

TileCost::Rework TileCost::reworking(const Tiling &tiling) const {
  if (!tiling.reworksSlots())
    return {};
  const PrologueLoad &prologue = tiling.form.prologue;
  auto elements = static_cast<double>(tiling.right.vectors() * vectorLength);
  double bytes = elements * elementBytes(operandType(target.precision));
  auto accesses = static_cast<double>(prologue.inputs > 0 ? prologue.inputs + 1 : 0);
  double instructions = 0, moved = bytes * accesses;
  if (tiling.reformsFloats()) {
    constexpr double perSplit = 7.5, perTransposition = 2; // Instructions, for each float.
    double vectors = static_cast<double>(tiling.right.vectors() +
                                         (tiling.form.sumsVectors ? tiling.left.vectors() : 0));
    instructions = vectors * vectorLength / copyingThreads *
                   (tiling.transposes() ? perTransposition : perSplit);
    moved += 4 * vectors * static_cast<double>(vectorLength + tiling.pitch());
  }
  if (prologue.inputs > 0) {
    int64_t lanes = copyBytes / elementBytes(operandType(target.precision));
    double places = 1, vectors = 1; // Of a thread.
    for (auto [dimension, ways] : llvm::zip(
             tiling.right.dimensions, tiling.right.spread(copyingThreads * lanes / vectorLength))) {
      auto rounds = static_cast<double>(ceilDiv(dimension.extent, ways));
      vectors *= rounds;
      places *= prologue.varies[dimension.axis] ? rounds : 1;
    }
    instructions +=
        vectors *
            (static_cast<double>(lanes) * prologue.instructions + accesses * cost.vectorAccess) +
        places * (cost.chunkStart + static_cast<double>(prologue.lookups) * 2 * cost.vectorAccess);
  }
  const ProductSchedule &schedule = tiling.schedule;
  auto own = static_cast<double>(schedule.tile(vectorAxis) * schedule.tile(channelAxis) *
                                 schedule.tile(hAxis) * schedule.tile(wAxis)) /
             static_cast<double>(tiling.right.vectors() * tiling.count(rowAxis) *
                                 tiling.count(yAxis) * tiling.count(xAxis));
  return {cost.reworkLatency + instructions * cost.reworkIssue, moved,
          prologue.stores ? bytes * own : 0};
}

TileCost::Block TileCost::block(const Tiling &tiling, const PatchLoad &epilogue,
                                const ThreadSchedule &threads, double busy) const {
  constexpr double tensorCores = 4;
  const ProductSchedule &schedule = tiling.schedule;
  double vectorBytes =
      static_cast<double>(elementBytes(operandType(target.precision)) * vectorLength);
  double warps = schedule.warps(), depth = static_cast<double>(tiling.depth);
  auto sums = static_cast<double>(tiling.sums() * warpSize);
  auto lines = static_cast<double>(tiling.lines);
  // The vectors of the right operand's columns that go with one of each row.
  auto columns = static_cast<double>(tiling.columnTiles * termsPerVector(schedule));
  // Each tensor core serves its own warps.
  const MatrixInstruction &instruction = tiling.instruction;
  bool isExact = !instruction.usesTensorCores();
  double rate = cost.*instruction.rate * instruction.speed;
  // A warp that has a scheduler to itself leaves it idle during its loads.
  double turns = std::max(std::ceil(warps / tensorCores), isExact ? cost.loneWarp : 1);
  double multiplying =
      depth * static_cast<double>(2 * termsPerVector(schedule)) * sums * tensorCores * turns / rate;
  auto rows = static_cast<double>(16 * tiling.rowTiles);
  // Each piece has half the bytes of a float.
  double reads = instruction.takesPieces() ? std::size(piecePairs) / 2.0 : 1;
  double read =
      2 * depth * vectorBytes * reads *
      (schedule.warpgroups ? warps / 4 * rows / 16 * lines * (64 + columns)
       : isExact ? warps * (cost.exactRowReads * rows + cost.exactColumnReads * lines * columns)
                 : warps * (rows + lines * columns));
  // Floats are split on chip, unless they are packed.
  int64_t rightRoom = tiling.right.vectors() * (tiling.pitch() - vectorLength) / vectorLength;
  int64_t leftRoom = tiling.form.sumsVectors ? tiling.leftVectors() - tiling.left.vectors() : 0;
  double filled = static_cast<double>(tiling.slotVectors() - leftRoom - rightRoom) * vectorBytes;
  double copied = filled;
  if (tiling.keepsWeights() && schedule.slots < tiling.turns())
    copied -= static_cast<double>(tiling.leftVectors()) * vectorBytes *
              (1 - schedule.slots / static_cast<double>(tiling.turns()));
  double gathered = tiling.form.sumsVectors || target.arch < 90
                        ? copied
                        : static_cast<double>(tiling.rightVectors() - rightRoom) * vectorBytes;
  double bytesPerCycle = std::min(cost.tileBytesPerCycle / busy, cost.loneBytesPerCycle);
  Rework rework = reworking(tiling);
  Block cycles{
      cost.slotLatency + filled / bytesPerCycle + rework.cycles,
      overlapped({multiplying, (read + copied + rework.sharedBytes) / cost.sharedBytesPerCycle,
                  (copied + rework.storedBytes) / bytesPerCycle,
                  gathered / copyBytes / copyingThreads * cost.copyCycles + rework.cycles}) +
          cost.stepLatency * (warps > 4 ? 1 : 2),
      cost.slotLatency + warps * sums * 4 / bytesPerCycle};
  // A slot that is used again must be filled in the time that the others last.
  if (schedule.slots < tiling.turns())
    cycles.step = schedule.slots > 1
                      ? overlapped({cycles.step, (cost.refillLatency + rework.cycles +
                                                  cost.refillShare * copied / bytesPerCycle) /
                                                     (schedule.slots - 1)})
                      : cycles.step + cycles.fill;
  if (tiling.form.sumsVectors)
    return cycles;
  auto chunks = static_cast<double>(tiling.chunks());
  bool waits = (epilogue.fetches > 0 && !threads.earlyFetches) ||
               (epilogue.laneLookups > 0 && !threads.earlyLookups);
  double unrolls = waits ? chunks * area(threads.chunk) / area(threads.unroll) : 0;
  cycles.epilogue =
      overlapped({chunks * chunkInstructions(epilogue, threads) *
                      std::max(warps * warpSize / cost.chunkIssueRate, cost.tiledIssue),
                  warps * warpSize * chunks * chunkBytes(epilogue, threads, tiling.tilesInRun()) /
                      bytesPerCycle,
                  unrolls * cost.epilogueLatency});
  return cycles;
}

double TileCost::kernel(const PartSchedule &part, const std::optional<ProductForm> &form,
                        const PatchLoad &load) const {
  if (!form)
    return cost.tiledLaunch + streaming(load, part.tiles->threads);
  Tiling tiling(*form, part.tiles->product, target);
  int64_t waves = ceilDiv(part.tiles->product.blocks, target.processors);
  Block cycles = block(tiling, load, part.tiles->threads,
                       static_cast<double>(part.tiles->product.blocks) /
                           static_cast<double>(waves * target.processors));
  return cost.tiledLaunch +
         withMemory(static_cast<double>(waves) *
                        (cycles.fill + static_cast<double>(tiling.turns()) * cycles.step +
                         static_cast<double>(tiling.rounds()) * cycles.epilogue),
                    *form, load);
}

double TileCost::withMemory(double cycles, const ProductForm &form, const PatchLoad &load) const {
  double bytes = load.uniqueBytes + form.prologue.readBytes;
  if (form.prologue.inputs == 0 || form.prologue.stores)
    for (const Operand &slice : form.slicesInSlots())
      bytes += 4 * static_cast<double>(slice.tensor.words());
  return fitsCache(bytes, target, cost) ? cycles
                                        : overlapped({cycles, cost.productTraffic * moving(bytes)});
}

std::function<double(const Coefficients &)> estimatorOf(const PartContext &context,
                                                        const Target &device) {
  const PartSchedule &part = context.part;
  std::optional<ProductForm> form;
  PatchLoad load;
  if (part.multiplies())
    form = formOf(context, part.tiles->product.gathersTaps);
  if (!form || !form->sumsVectors)
    load = {Patch(context, part.tiles->threads.patch), context};
  Target target = form ? context.targetOfProduct(device) : device;
  return [target, &part, form, load](const Coefficients &cost) {
    return TileCost(target, cost).kernel(part, form, load);
  };
}

} // namespace fusec::tiling
