// How long tiled parts take, in cycles.
#pragma once

#include "passes/cost/Coefficients.h"
#include "passes/tile/Patch.h"
#include "passes/tile/Slot.h"

namespace fusec::tiling {

/// The threads of a block that packs weights, or streams with few registers.
constexpr int64_t streamingThreads = 256;

/// What a patch asks of a thread.
struct PatchLoad {
  PatchLoad() = default;
  PatchLoad(const Patch &patch, const PartContext &context);

  /// Of a patch so many times as large, given those that are twice as wide, as tall, and both.
  /// Tracing each size would take long.
  [[nodiscard]] PatchLoad grown(const PatchLoad &wide, const PatchLoad &tall,
                                const PatchLoad &square, Size2D times) const;

  double instructions = 0; ///< Per lane.
  int64_t fetches = 0, stores = 0;
  int64_t fetchedBytes = 0, storedBytes = 0; ///< Per lane.
  int64_t gatheredBytes = 0;                 ///< This and `sharing` are as in a Patch.
  Size2D sharing{1, 1};
  int64_t mostLanes = vectorLength; ///< That one instruction moves, of each of its tensors.
  int64_t fewestLanes = 2;
  int64_t scalarLookups = 0, laneLookups = 0;
  int64_t laneSums = 0, scalarSums = 0; ///< Registers, and floats written per chunk.
  int64_t carried = 0;                  ///< Registers of all those sums, per chunk of an epilogue.
  int64_t totals = 0, rounds = 0;       ///< Of sums over the channels.
  double uniqueBytes = 0;               ///< Of the whole part.
  Size2D patches{1, 1}, productScale{1, 1};
  int64_t channelThreads = 1;
  int64_t planes = 1; ///< Those times the outer axes.
  int64_t vectors = 1;
  bool isPass = false;
};

/// Beyond the estimate below, so that a thread does not spill.
constexpr int64_t spareRegisters = 16;
int64_t streamingRegisters(const PatchLoad &load, const ThreadSchedule &threads);
/// The threads of a block of a pass.
int64_t passThreads(const PatchLoad &load, const ThreadSchedule &threads);

class TileCost {
public:
  /// Products are in the precision of `target`.
  TileCost(const Target &target, const Coefficients &cost) : target(target), cost(cost) {}

  [[nodiscard]] double streaming(const PatchLoad &load, const ThreadSchedule &threads) const;

  /// Of one block: until its first product, each step of its loop, and after a tile's last step.
  struct Block {
    double fill, step, epilogue;
  };
  /// `busy` is the share of the multiprocessors that compete for the cache.
  [[nodiscard]] Block block(const Tiling &tiling, const PatchLoad &epilogue,
                            const ThreadSchedule &threads, double busy) const;
  /// For the whole device to move that much to or from its memory.
  [[nodiscard]] double moving(double bytes) const {
    return bytes / cost.streamBytesPerCycle / target.processors;
  }
  /// Of a kernel with this part alone.
  [[nodiscard]] double kernel(const PartSchedule &part, const std::optional<ProductForm> &form,
                              const PatchLoad &load) const;

private:
  /// What the warps that copy do with a slot before it is multiplied.
  struct Rework {
    double cycles = 0, sharedBytes = 0, storedBytes = 0;
  };
  [[nodiscard]] Rework reworking(const Tiling &tiling) const;
  /// Of a product that would take so many cycles if all its tensors were in the cache.
  [[nodiscard]] double withMemory(double cycles, const ProductForm &form,
                                  const PatchLoad &load) const;
  [[nodiscard]] double chunkInstructions(const PatchLoad &load,
                                         const ThreadSchedule &threads) const;
  [[nodiscard]] double chunkBytes(const PatchLoad &load, const ThreadSchedule &threads,
                                  int64_t run = 1) const;

  Target target;
  const Coefficients &cost;
};

/// The cycles of a kernel of one part, for any coefficients. The part must outlive it.
std::function<double(const Coefficients &)> estimatorOf(const PartContext &context,
                                                        const Target &device);

} // namespace fusec::tiling
