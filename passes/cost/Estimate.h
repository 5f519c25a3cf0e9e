// The coarse cost model: how long a partition takes, before any thread is assigned.
#pragma once

#include "passes/fuse/Partition.h"

namespace fusec::planning {

constexpr double cyclesPerMicrosecond = 1750;
constexpr double launchCycles = 4000; ///< On a GPU, with the ramp up and down.
/// Of a tensor, with the few others made from it, that a multiprocessor's registers hold.
constexpr int64_t elementsInRegisters = 13000;

class Estimator {
public:
  Estimator(const Subgraph &subgraph, llvm::ArrayRef<Ownership> ownership, const Target &target);

  /// Sets the partition's cycles and resident blocks.
  void estimate(Partition &partition) const;

private:
  struct BlockLoad;
  /// Whether a stage is computed where it is read, and so takes no room.
  [[nodiscard]] bool passesThrough(int stage) const;
  [[nodiscard]] BlockLoad loadOfBlock(const Partition &partition) const;
  [[nodiscard]] double instructions(int stage, const Sizes &extents) const;

  const Subgraph &subgraph;
  llvm::ArrayRef<Ownership> ownership;
  const Target &target;
  std::vector<int> lastReader; ///< Per tensor that is kept on chip; -1 for the others.
  std::vector<int> depth;      ///< Per tensor: the longest chain of reductions that leads to it.
  int waits = 0;               ///< The longest chain of reductions.
  double uniqueBytes = 0;
  bool longChain = false;  ///< It holds more than one pass of one layer.
  bool multiplies = false; ///< It has a large product, whose operands must be in shared memory.
};

} // namespace fusec::planning
