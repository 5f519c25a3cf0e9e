// What one step of a product's loop has in shared memory, and where.
#pragma once

#include "passes/tile/Product.h"

namespace fusec::tiling {

/// The warps that copy.
constexpr int64_t copyingThreads = 128;
/// What one of their threads copies at a time.
constexpr int64_t copyBytes = 16;
/// At the start of shared memory, each slot has room for four barriers: see Ring.
constexpr int64_t mostSlots = 8, barrierWords = 4 * mostSlots * 2;

/// An operand's tile, as an array of vectors. Its last dimension is the eight of a core matrix.
struct Box {
  /// Position i along it adds i * step to an axis of the form.
  struct Dimension {
    int axis;
    int64_t extent, step = 1;
  };
  /// Overlapping windows share their elements: `period` further along `from` is `shift` along `to`.
  struct Overlap {
    int from, to;
    int64_t period, shift;
  };
  llvm::SmallVector<Dimension, 8> dimensions;
  llvm::SmallVector<Overlap, 2> overlaps;

  [[nodiscard]] int64_t vectors() const;
  /// The vector for these distances from the tile's corner, one per TileAxis.
  [[nodiscard]] Expr indexOf(std::array<Expr, tileAxisCount> distances) const;
  /// In vectors: how far a step along one axis leads from the corner.
  [[nodiscard]] int64_t strideOf(int axis, int64_t step) const;
  /// How many of `threads` go along each dimension, so that each makes the fewest copies, and
  /// the fewest choices among the slices of a concatenation.
  [[nodiscard]] llvm::SmallVector<int64_t, 8>
  spread(int64_t threads, llvm::function_ref<bool(int axis)> choosesSlice = nullptr) const;
};

/// Where a lane of a vector of floats lies, if every other four vectors have their halves
/// exchanged. wgmma needs that in tf32, and it spares the threads that split floats a bank
/// conflict.
inline Expr swizzled(const Expr &vector, const Expr &lane) {
  return (lane + vector / 4 * 4) % vectorLength;
}

/// In floats: a core matrix of pieces. Three of them take the place of one of floats.
constexpr int64_t pieceLength = vectorLength * vectorLength / 2;

/// The terms that a vector of the weights stands for.
inline int64_t termsPerVector(const ProductSchedule &schedule) {
  return schedule.sparse ? 2 * vectorLength : vectorLength;
}

/// What follows from a product's schedule.
struct Tiling {
  /// `target` is in the product's precision, and has the schedule's instruction.
  Tiling(const ProductForm &form, const ProductSchedule &schedule, const Target &target);

  /// How many tiles cover an axis of the form.
  [[nodiscard]] int64_t count(int axis) const;
  [[nodiscard]] int64_t tile(int axis) const {
    return axis < tileAxisCount ? schedule.tile(axis) : 1;
  }
  /// The elements of a slot that each vector of an operand has.
  [[nodiscard]] int64_t pitch() const {
    return instruction.takesPieces() ? 3 * pieceLength / vectorLength : vectorLength;
  }
  /// After the vectors of sparse weights comes their metadata, which is 16 bits for each.
  [[nodiscard]] int64_t leftVectors() const {
    return left.vectors() * (pitch() + (schedule.sparse ? 1 : 0)) / vectorLength;
  }
  /// A prologue's further inputs follow the operand.
  [[nodiscard]] int64_t rightVectors() const {
    return right.vectors() * pitch() / vectorLength +
           right.vectors() * std::max<int64_t>(form.prologue.inputs - 1, 0);
  }
  /// Where a lane of a vector is copied to, from the start of its box. `input` is a prologue's.
  [[nodiscard]] Expr placeOfLane(const Expr &vector, const Expr &lane, int64_t input = 0) const;
  /// Last come a prologue's lookups. Loads from memory would wait behind the copies of later slots.
  /// Four fit in the 16 bytes that a thread has of a vector.
  [[nodiscard]] int64_t slotVectors() const {
    return leftVectors() + rightVectors() +
           roundUp(ceilDiv(form.prologue.lookups * lookupPlaces, 4), vectorLength);
  }
  /// wgmma takes tf32 only along the sum.
  [[nodiscard]] bool transposes() const {
    return schedule.warpgroups && instruction.precision == Precision::Tf32 && !form.sumsVectors &&
           !form.isTransposed;
  }
  /// Whether the warps that copy put a slot's floats into another form.
  [[nodiscard]] bool reformsFloats() const { return transposes() || instruction.takesPieces(); }
  /// Whether they work on a slot at all before it is multiplied.
  [[nodiscard]] bool reworksSlots() const { return form.prologue.inputs > 0 || reformsFloats(); }
  /// Then: by how many turns their copies lead that work. The other slots are ready to multiply.
  [[nodiscard]] int64_t copiesAhead() const {
    return std::max(schedule.slots - 1 - (schedule.slots - 2) / 3, 1);
  }
  [[nodiscard]] int64_t sharedBytes() const {
    return 4 * barrierWords + schedule.slots * slotVectors() * vectorLength *
                                  elementBytes(operandType(instruction.precision));
  }
  [[nodiscard]] int64_t stepsPerSplit() const { return ceilDiv(steps, schedule.splits); }
  [[nodiscard]] int64_t tilesInRun() const { return schedule.run[0] * schedule.run[1]; }
  /// What the blocks share out.
  [[nodiscard]] int64_t runs() const { return tiles / tilesInRun() * schedule.splits; }
  /// Of a block: its tiles, and how often it fills a slot.
  [[nodiscard]] int64_t rounds() const { return ceilDiv(runs(), schedule.blocks) * tilesInRun(); }
  [[nodiscard]] int64_t turns() const { return rounds() * stepsPerSplit(); }
  /// Of a thread: its share of the result, and the registers that this takes.
  [[nodiscard]] int64_t sums() const { return 4 * rowTiles * lines * columnTiles; }
  [[nodiscard]] int64_t accumulators() const { return sums() * instruction.registersPerSum(); }
  /// That a thread's epilogue works through.
  [[nodiscard]] int64_t chunks() const { return 2 * rowTiles * schedule.perUnit[vectorAxis]; }
  /// Whether a slot holds the same weights in each of its turns, which are then copied once.
  [[nodiscard]] bool keepsWeights() const;
  /// The tiles of the weights, which are packed ahead as the slots hold them.
  [[nodiscard]] int64_t packedTiles() const;

  const ProductForm &form;
  const ProductSchedule &schedule;
  const MatrixInstruction &instruction;
  Box left, right;
  int64_t tiles = 1, steps = 1; ///< Of the result, and of the sum.
  /// A warp's share of the result: tiles of 16 rows, by lines of tiles of 8 columns.
  int64_t rowTiles, lines, columnTiles;
  int64_t lookupPlaces = 1; ///< Of the right box, each with lookups of its own.
  int64_t depth;            ///< Of a step, in products of two core matrices of the left operand.
};

/// Whether the weights depend on an axis of a form that has them.
inline bool movesWeights(int axis) { return axis != vectorAxis && axis != hAxis && axis != wAxis; }

/// The sums that a thread can hold in a block with so many warps that multiply.
inline int64_t mostAccumulators(int warps) { return warps > 8 ? 96 : 128; }

/// Whether the warps that copy give some of their registers to those that multiply.
inline bool movesRegisters(int warps, int64_t accumulators, const Target &target) {
  return target.arch == 90 && warps == 8 && accumulators > 64;
}
/// What a thread has in a block of twelve warps: if all have the same, and else in either role.
constexpr int64_t evenRegisters = 168, multiplyingRegisters = 216, copyingRegisters = 72;

/// Why a schedule cannot be lowered, or null. The search and the verifier both ask.
const char *whyIllegal(const ProductForm &form, const ProductSchedule &schedule,
                       const Target &target);

} // namespace fusec::tiling
