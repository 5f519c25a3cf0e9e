// The instructions that multiply matrices, and the GPUs that have each.
#pragma once

#include "ir/support/Tensor.h"
#include "passes/cost/Coefficients.h"

#include <span>

namespace fusec::planning {

/// sums (16 * warps x 8) += a (16 * warps x terms) * b (terms x 8). All leave their sums as
/// mma.m16n8 does: lane 4g + t of a warp has columns 2t and 2t + 1 of its rows g and g + 8.
struct MatrixInstruction {
  std::string_view name;
  Precision precision;
  int firstArch, lastArch;
  int warps, terms;
  /// The order in which a lane wants eight terms of its rows of `a`, if it reads them from memory.
  enum class Terms { InOrder, FourApart, RowsInTurn } order;
  /// The helpers that run it on tiles in shared memory, with only `b` there, and on fragments in
  /// registers, or "".
  std::string_view onTiles, onHeld, onFragments;
  /// Multiply-adds a cycle are this coefficient times `speed`.
  double Coefficients::*rate;
  double speed;
  /// `a` is 2:4. It holds two of every four terms, and metadata says which.
  bool isSparse = false;

  [[nodiscard]] int rows() const { return 16 * warps; }
  [[nodiscard]] bool usesTensorCores() const { return terms > 1; }
  /// Whether it takes each float as the sum of three bf16, its pieces.
  [[nodiscard]] bool takesPieces() const {
    return precision == Precision::F32 && usesTensorCores();
  }
  /// Products of pieces are summed apart for a few terms, and then added with proper rounding.
  [[nodiscard]] int registersPerSum() const { return takesPieces() ? 2 : 1; }
};

constexpr int piecesOfFloat = 3;
/// The pieces of two floats that are multiplied. The other three products are below a float's last
/// bit. Tensor cores cut their sums off, so the small ones come first.
constexpr std::array<int, 2> piecePairs[] = {{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}};
/// Those of numbers with so many pieces.
inline std::span<const std::array<int, 2>> pairsOf(int pieces) {
  return std::span(piecePairs).last(pieces * (pieces + 1) / 2);
}
/// So many terms are summed there at a time, since the error grows with them.
constexpr int64_t mostTermsApart = 64;

/// The one that so many warps run together in the target's precision, or null.
const MatrixInstruction *findInstruction(const Target &target, int warps = 1, bool sparse = false);

/// Why there is none, or none with tensor cores where they are needed, or null.
const char *whyNoInstruction(const Target &target, int warps, bool needsTensorCores);

/// What the operands of that precision are stored as.
inline ElementType operandType(Precision precision) {
  return precision == Precision::Bf16  ? ElementType::Bf16
         : precision == Precision::F16 ? ElementType::F16
                                       : ElementType::F32;
}

} // namespace fusec::planning
