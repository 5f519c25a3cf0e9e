// The two roles in a block that multiplies tiles, and the packing of its weights.
#pragma once

#include "passes/lower/Accumulators.h"
#include "passes/tile/EmitChunk.h"
#include "passes/tile/Slot.h"

namespace fusec::tiling {

inline const Expr threadIndex = variable("thread");

/// The arrays in shared memory: for each slot a barrier that says it is full, one that says it is
/// free, and its tiles. The parts of a kernel have them in common.
struct Ring {
  Ring() = default;
  Ring(ElementType type, int64_t sharedBytes, Builder &out);
  /// For slots that are worked on before they are full.
  void declareEarlierBarriers(bool hasTwoSteps, Builder &out);

  std::string full, free, copied, computed, slots;
};

class ProductEmitter {
public:
  /// `packed` is the buffer with the weights, if the product has them.
  ProductEmitter(const PartContext &context, const Target &target, std::string packed);

  /// These are for a block whose number, counted from the part's first, is `block`. With
  /// `hasWeights` they are packed by now, and start moving while the kernel before still runs.
  void openRing(Ring arrays, const Expr &block, bool hasWeights, Builder &out);
  void emitCopies(const Expr &block, Builder &out);
  /// `warp` counts from the first that multiplies.
  void emitProducts(const Expr &block, const Expr &warp, Builder &out);

  /// Each of `packedVectors()` threads writes one, but that metadata and pieces go with their
  /// vector.
  void emitPacking(const Expr &thread, Builder &out) const;
  [[nodiscard]] int64_t packedVectors() const {
    return tiling.packedTiles() * tiling.leftVectors();
  }

  [[nodiscard]] ElementType operandType() const { return type; }

  const ProductForm form;
  const Tiling tiling;

private:
  using Distances = std::array<Expr, tileAxisCount>;

  /// Where a block is in its loops.
  struct Progress {
    std::vector<Expr> tile; ///< Per axis of the form: the number of the tile.
    Expr split, round, term;
    Expr turn, slot, parity; ///< A turn is a use of a slot.
  };
  using ProgressBody = llvm::function_ref<void(Progress &)>;

  /// What is copied for an operand's vector, in terms of the form's axes.
  struct Input {
    std::string tensor;
    Expr vector, wanted;
  };

  void inRound(const Expr &round, const Expr &block, Builder &out, ProgressBody body) const;
  void inStep(const Expr &i, Progress &at, Builder &out, Builder::Body body) const;
  void inTurn(const Expr &turn, const Expr &block, Builder &out, ProgressBody body) const;
  void forEachTile(const Expr &block, Builder &out, ProgressBody body) const;
  void forEachStep(Progress &at, Builder &out, Builder::Body body) const;
  void decode(const Expr &number, bool summed, Progress &at, Builder &out) const;
  [[nodiscard]] Expr inSlot(const Expr &slot, const Expr &vector) const;
  [[nodiscard]] Expr packedTile(const std::vector<Expr> &tile) const;

  // These are in FillSlots.cpp.
  [[nodiscard]] static Input inputOf(const Operand &operand);
  void copyBox(const Box &box, const Operand &operand, llvm::ArrayRef<Input> inputs,
               const Progress &at, int64_t firstVector, Builder &out) const;
  [[nodiscard]] Expr lacksWeights(const Expr &turn) const;
  void copyWeightsInBulk(const Progress &at, Builder &out) const;
  void copyWeights(const Progress &at, Builder &out) const;
  void startCopies(const Progress &at, Builder &out) const;
  [[nodiscard]] Expr storesOperand(const Progress &at) const;
  [[nodiscard]] Expr rightBoxIn(const Expr &slot) const;
  void reworkSlot(const Progress &at, Builder &out) const;

  [[nodiscard]] std::array<Distances, 2> coreMatricesAt(const Distances &unit, const Expr &k) const;
  void packVector(const Expr &index, Builder &out) const;
  void multiply(const Distances &unit, const Expr &slot, Builder &out) const;
  void forEachRow(const Progress &at, const Distances &unit, Builder &out,
                  llvm::function_ref<void(const Expr &row, const Expr &number)> body) const;
  void forEachChunk(const Patch &patch, const Progress &at, const Distances &unit, Builder &out,
                    llvm::function_ref<void(const ChunkPlace &)> body) const;
  void storePartialSums(const Progress &at, const Distances &unit, Builder &out) const;

  const PartContext &context;
  const ProductSchedule &schedule;
  Target target; ///< In the product's precision.
  ElementType type;
  std::string packed;
  Ring ring;
  std::optional<Accumulators> sums;
  CarriedSums carried;
  Expr warpInUnit;
  bool hasFirstWeights = false; ///< openRing() has asked for those of each slot's first turn.
};

} // namespace fusec::tiling
