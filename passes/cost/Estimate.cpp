#include "passes/cost/Estimate.h"

#include "ir/support/Index.h"

#include <algorithm>
#include <cmath>

namespace fusec::planning {
namespace {

/// Per processor, in cycles and bytes.
struct Machine {
  double instructionsPerCycle; ///< Counting each lane.
  double bytesPerCycle;        ///< From the cache that the processors share.
  double sharedBytesPerCycle;  ///< The same when all of them ask at once.
  double memoryBytesPerCycle;
  double launch;
  double blockLatency; ///< Before a block's first results, and after its last.
  double waitLatency;  ///< Per dependent reduction.
  double perStage;     ///< Instructions, however small the stage.
  double heldElements; ///< See elementsInRegisters.
  int64_t transfer;    ///< Floats that move together.
  int mostResident;
};

constexpr double paddedFloatBytes = 4.3;
constexpr Machine gpu{90, 40, 21, 12, launchCycles, 1200, 200, 1500, elementsInRegisters, 8, 4};
constexpr Machine cpu{16, 16, 12, 6, 30000, 100, 0, 100, 1, 32, 1};

/// Bytes moved for a box of a row-major tensor: short runs waste the rest of each transfer.
double trafficOf(const TensorInfo &tensor, const Sizes &extents, int64_t transfer) {
  int64_t run = 1, runs = 1;
  bool contiguous = true;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    (contiguous ? run : runs) *= std::min(extents[axis], tensor.axes[axis].size);
    contiguous &= extents[axis] >= tensor.axes[axis].size;
  }
  return 4.0 * static_cast<double>(runs * (run % transfer == 0 ? run : run + transfer - 1));
}

double product(llvm::ArrayRef<int64_t> sizes) {
  double result = 1;
  for (int64_t size : sizes)
    result *= static_cast<double>(size);
  return result;
}

int chainOfLargeReductions(const Subgraph &subgraph) {
  int64_t largest = 0;
  for (int i = 0; i < subgraph.stageCount; ++i)
    largest = std::max(largest, subgraph[i].elements);
  std::vector<int> length(subgraph.size());
  for (int i = 0; i < subgraph.stageCount; ++i) {
    for (int operand : subgraph.operands[i])
      length[i] = std::max(length[i], length[operand]);
    length[i] += subgraph[i].reduces() && 8 * subgraph[i].iterations >= largest ? 1 : 0;
  }
  return *std::ranges::max_element(length);
}

/// How many products each element of a product's result and of its largest operand takes part in.
int64_t productReuse(const Subgraph &subgraph, int stage) {
  return subgraph[stage].iterations /
         std::max({subgraph[stage].elements, subgraph[subgraph.operands[stage][0]].elements,
                   subgraph[subgraph.operands[stage][1]].elements});
}

} // namespace

struct Estimator::BlockLoad {
  double instructions = 0, traffic = 0, footprint = 0, exchanged = 0;
  double held = 0; ///< Elements of the largest tensor that waits in registers.
  int clusterSums = 0;
};

Estimator::Estimator(const Subgraph &subgraph, llvm::ArrayRef<Ownership> ownership,
                     const Target &target)
    : subgraph(subgraph), ownership(ownership), target(target), lastReader(subgraph.size(), -1),
      depth(subgraph.size()) {
  for (int i = 0; i < subgraph.stageCount; ++i)
    multiplies |= subgraph[i].isMatrixProduct() && productReuse(subgraph, i) >= 16;
  std::vector<llvm::SmallVector<int, 4>> keptBehind(subgraph.size());
  for (int i = 0; i < subgraph.stageCount; ++i) {
    for (size_t a = 0; a < subgraph.operands[i].size(); ++a) {
      int operand = subgraph.operands[i][a];
      depth[i] = std::max(depth[i], depth[operand]);
      // Around a large product, inputs that it does not multiply pass straight through.
      bool kept = operand >= subgraph.stageCount ? !multiplies : !passesThrough(operand);
      if (kept || (a < 2 && subgraph[i].isMatrixProduct()))
        lastReader[operand] = i;
      if (kept)
        keptBehind[i].push_back(operand);
      else if (!subgraph[i].isMatrixProduct() || a >= 2)
        keptBehind[i].append(keptBehind[operand]);
    }
    sortUnique(keptBehind[i]);
    for (int kept : keptBehind[i])
      lastReader[kept] = i;
    depth[i] += static_cast<int>(subgraph[i].reduces());
    waits = std::max(waits, depth[i]);
  }
  longChain = chainOfLargeReductions(subgraph) > 3;
  for (int i = 0; i < subgraph.size(); ++i)
    if (i >= subgraph.stageCount || ownership[i] == Ownership::Stored)
      uniqueBytes += 4.0 * static_cast<double>(subgraph[i].elements);
}

bool Estimator::passesThrough(int stage) const {
  return ownership[stage] == Ownership::Recomputed && !subgraph[stage].isMatrixProduct();
}

double Estimator::instructions(int stage, const Sizes &extents) const {
  const TensorInfo &tensor = subgraph[stage];
  double iterations = product(extents);
  double outputs = product(llvm::ArrayRef<int64_t>(extents).take_front(tensor.rank));
  double finishing = outputs * (tensor.finishCost + 1);
  if (!tensor.isMatrixProduct())
    return iterations * (tensor.bodyCost + 0.5) + finishing;

  double sides[3] = {1, 1, 1};
  for (int axis = 0; axis < tensor.rank; ++axis)
    sides[tensor.sideOf(axis)] *= static_cast<double>(extents[axis]);
  // Each side's elements are loaded once per tile of the other side.
  auto loads = [&](double tile) {
    return 1 / std::min(sides[0], tile) + 1 / std::min(sides[1], tile);
  };
  double perProduct = target.cuda ? 1 + loads(8) * 2 : std::max(1.0, loads(4));
  if (target.cuda && target.precision != Precision::F32 && iterations >= 16 * outputs) {
    double tiles = sides[TensorInfo::batchSide] * std::ceil(std::max(sides[0], sides[1]) / 16) *
                   std::ceil(std::min(sides[0], sides[1]) / 8);
    double idle = std::max(tiles, 8.0) * 128 / outputs;
    perProduct = std::min(perProduct, (0.15 + loads(std::sqrt(outputs / 8)) * 2.5) * idle);
  }
  return iterations * perProduct + finishing;
}

Estimator::BlockLoad Estimator::loadOfBlock(const Partition &partition) const {
  const Machine &machine = target.cuda ? gpu : cpu;
  int64_t transfer = machine.transfer;
  BlockLoad load;
  llvm::SmallVector<double, 64> change(subgraph.stageCount + 1); // In the bytes on chip.
  for (int i = 0; i < subgraph.size(); ++i) {
    Sizes extents = partition.extents(subgraph, i);
    double elements = product(llvm::ArrayRef<int64_t>(extents).take_front(subgraph[i].rank));
    bool input = i >= subgraph.stageCount;
    // A CPU keeps a small input that every task reads, such as a layer's weights, in its own cache.
    bool cached = !target.cuda && input && elements >= static_cast<double>(subgraph[i].elements) &&
                  8 * subgraph[i].elements <= target.sharedBytes;
    if (input || ownership[i] == Ownership::Stored)
      load.traffic += trafficOf(subgraph[i], extents, transfer) * (cached ? 0.2 : 1);
    bool recomputed = !input && passesThrough(i);
    if (target.cuda && !multiplies && !input && waits > 1 &&
        (recomputed ? subgraph[i].readers.size() > 1 && subgraph[i].bodyCost >= 4
                    : lastReader[i] >= 0)) {
      load.held = std::max(load.held, elements);
    } else if (lastReader[i] >= 0) { // What needs only the inputs is made at once.
      change[depth[i] == 0 ? 0 : i] += paddedFloatBytes * elements;
      change[lastReader[i] + 1] -= paddedFloatBytes * elements;
    }
    if (input)
      continue;
    load.instructions +=
        instructions(i, extents) + machine.perStage * (subgraph[i].reduces() ? 4 : 1);
    if (recomputed && lastReader[i] >= 0) // Staging an operand.
      load.instructions += 10 * elements;
    for (const auto &split : partition.splits)
      if (split->slices[i].axis >= subgraph[i].rank) {
        ++load.clusterSums;
        load.exchanged += 4 * static_cast<double>(split->count) *
                          product(llvm::ArrayRef<int64_t>(extents).take_front(subgraph[i].rank));
      }
  }
  double live = 0;
  for (double bytes : change)
    load.footprint = std::max(load.footprint, live += bytes);
  return load;
}

void Estimator::estimate(Partition &partition) const {
  const Machine &machine = target.cuda ? gpu : cpu;
  BlockLoad load = loadOfBlock(partition);
  double capacity = static_cast<double>(target.sharedBytes);
  load.footprint += load.exchanged;
  load.traffic += 4 * load.exchanged;
  if (load.footprint > capacity) {
    load.traffic += 4 * (load.footprint - capacity);
    load.instructions *= multiplies ? 3 : 1.2;
  }
  // A kernel with both passes of a layer holds more tensors of that size than one with one pass.
  double holdable = machine.heldElements * (longChain ? 1 : 2.6);
  if (load.held > holdable)
    load.instructions *= std::min(3.0, 0.3 + load.held / holdable);
  for (const auto &split : partition.splits) // A last, smaller share needs guards.
    load.instructions *= split->even ? 1 : 1.15;

  auto blocks = static_cast<double>(partition.blocks());
  // Large clusters cannot use every multiprocessor.
  double processors = target.processors * (partition.cluster() > 2 ? 0.9 : 1.0);
  if (partition.cluster() > 4 && waits > 4) // Every sum waits for the slowest of their blocks.
    processors *= 0.9;
  // A CPU's threads take tasks as they come free, so there only the last task is waited for.
  double waves = target.cuda ? std::ceil(blocks / processors) : blocks / processors + 0.5;
  double resident = std::clamp(
      std::floor(std::min(capacity / (load.footprint + 1024), holdable / (load.held + 1))), 1.0,
      std::clamp(waves, 1.0, static_cast<double>(machine.mostResident)));
  double computing = waves * load.instructions / machine.instructionsPerCycle;
  double moving = std::max({waves * load.traffic / machine.bytesPerCycle,
                            blocks * load.traffic / machine.sharedBytesPerCycle / processors,
                            uniqueBytes / machine.memoryBytesPerCycle / target.processors *
                                (uniqueBytes > 30e6 ? 1 : 0)});
  double latency = machine.blockLatency + machine.waitLatency * waits;
  if (partition.cluster() > 1)
    latency += 100.0 * partition.cluster() + 150.0 * load.clusterSums;
  // A long chain of stages computes while its later inputs arrive.
  // After their first round, blocks that share a multiprocessor compute while the others wait.
  double rounds = std::ceil(waves / resident);
  double exposed = (1 + (rounds - 1) / resident / resident) / rounds;
  partition.cycles =
      machine.launch + std::max(computing, moving) +
      (std::min(computing, moving) * (longChain ? 0.4 : 1) + latency * rounds) * exposed +
      60 * waves + blocks;
  partition.resident = static_cast<int>(resident);
}

} // namespace fusec::planning
