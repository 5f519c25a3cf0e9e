// How a block works through a chain: what is legal, what it costs, and the best choices.
#pragma once

#include "ir/schedule/Schedule.h"
#include "passes/chain/Chain.h"

namespace fusec::tiling {

/// Of the stages that a part stores. Nothing if they are no chain.
std::optional<Chain> chainOf(const PartSchedule &part, const Dataflow &dataflow);

/// Chains multiply halves. This many stand for a number in the target's precision, or 0 if it has
/// no chains.
int piecesInChains(const Target &target);

/// Whether a step's products are summed by themselves, and then added with proper rounding.
inline bool sumsApart(const Chain &chain, int64_t step, int pieces) {
  return pieces == piecesOfFloat && step < chain.columns;
}

/// What follows from a chain's schedule. Each warp has 16 rows.
struct ChainTiling {
  ChainTiling(const Chain &chain, const PartSchedule &part, const Target &target);

  [[nodiscard]] const MatrixInstruction &instruction() const {
    Target inHalves = target;
    inHalves.precision = pieces > 1 ? Precision::Bf16 : target.precision;
    return *findInstruction(inHalves, schedule.warpgroups ? 4 : 1);
  }
  /// Of a streamed factor, with the zeros that fill it up.
  [[nodiscard]] int64_t depthOf(size_t factor) const {
    return roundUp(chain.streamed[factor].depth, 16);
  }
  /// The elements of a slot before a factor's.
  [[nodiscard]] int64_t startOf(size_t factor) const;
  [[nodiscard]] int64_t slotElements() const { return startOf(chain.streamed.size()); }
  /// Of the barriers and the slots, and of those with the pieces.
  [[nodiscard]] int64_t ringBytes() const;
  [[nodiscard]] int64_t operandBytes() const {
    return ringBytes() + (pieces > 1 ? 2 * pieces * slotElements() : 0);
  }
  [[nodiscard]] int64_t sharedBytes() const {
    return operandBytes() + 4 * std::ssize(perColumn) * steps * schedule.step;
  }
  /// Why it cannot be lowered, or null.
  [[nodiscard]] const char *whyIllegal() const;

  const Chain &chain;
  ChainSchedule schedule;
  Target target; ///< In the products' precision.
  ElementType type;
  int pieces;
  int64_t warps, rowTiles, steps;
  /// The parts of the terms that are computed ahead: in registers, and in shared memory.
  std::vector<Expr> perRow, perColumn;
};

/// Whether some schedule leaves a thread enough registers.
bool fitsRegisters(const Chain &chain, const Target &target);

/// Gives the part the schedule of this `rank` by time, and returns how many ranks there are.
int scheduleChain(PartSchedule &part, const Dataflow &dataflow, const Target &target, int rank);

} // namespace fusec::tiling
