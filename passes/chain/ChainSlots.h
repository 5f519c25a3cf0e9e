// How a chain's streamed factors reach shared memory.
#pragma once

#include "passes/chain/ChainSchedule.h"
#include "passes/tile/EmitProduct.h"

namespace fusec::tiling {

/// All threads copy them into a ring of slots, a few steps ahead. Halves are multiplied where they
/// arrive. Floats are split into pieces first, of which there is one step's worth.
class ChainSlots {
public:
  ChainSlots(const ChainTiling &tiling, Builder &out);

  /// Waits for the kernel before, and starts the first copies.
  void open(Expr batch);
  void await(const Expr &step);
  void release(const Expr &step);

  /// A factor's tile is core matrices of eight depths by eight columns, with the columns' inside.
  [[nodiscard]] Expr elementOf(const Expr &step, size_t factor, int piece,
                               const Expr &offset) const;

private:
  void fill(const Expr &step);
  void split(const Expr &step);
  [[nodiscard]] Expr inSlot(const Expr &step, size_t factor, const Expr &offset) const;
  /// Of a vector that is counted with the depth innermost, within its tile.
  [[nodiscard]] Expr inCoreMatrices(size_t factor, const Expr &vector) const;

  const ChainTiling &tiling;
  const Chain &chain;
  int slots;
  int64_t threads, vectorsOfStep;
  Builder &out;
  Ring ring;
  std::string pieces;
  Expr batch;
};

} // namespace fusec::tiling
