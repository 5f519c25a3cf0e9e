// A warp's sums of a product, and the matrix instructions that add to them.
#pragma once

#include "passes/cost/Instructions.h"
#include "passes/lower/Builder.h"

namespace fusec::planning {

/// A warp's 16 rows of a left operand, which its lanes compute as they hold sums.
class Fragment {
public:
  Fragment(const std::string &name, int64_t terms, ElementType type, Builder &out)
      : name(name), floats(out.registers(name, terms / 2)), terms(terms), type(type), out(out) {}

  /// See Accumulators::at().
  [[nodiscard]] Expr at(const Expr &number, const Expr &tile, const Expr &column) const {
    return load(floats, {tile * 4 + number * 2 + column});
  }
  /// Returns the registers with its halves, eight for every sixteen terms.
  [[nodiscard]] std::string pack() const;
  /// The same for each of its pieces in turn.
  [[nodiscard]] std::string split(int pieces) const;

private:
  std::string name, floats;
  int64_t terms;
  ElementType type;
  Builder &out;
};

class Accumulators {
public:
  /// Declares tiles of 16 rows, by `lines` of tiles of 8 columns.
  Accumulators(const MatrixInstruction &instruction, const std::string &name, int64_t rowTiles,
               int64_t lines, int64_t columnTiles, Expr lane, Builder &out);

  void clear() const;

  /// One instruction for each tile, on operands that the lanes load one by one, in fours along the
  /// sum. `element` gives that of a side at a row or column, in a four, and at a place within that.
  using Element =
      llvm::function_ref<Expr(int side, const Expr &index, const Expr &quad, const Expr &term)>;
  void addElements(Element element) const;

  /// An operand's core matrices in shared memory: the first, and how far the next eight terms are.
  struct Tile {
    Expr first, deep;
  };
  /// Two core matrices of the left one for each sum. With `transposed`, the right one has the
  /// columns innermost. A sparse instruction takes the registers of loadMetadata().
  void addTiles(const Tile &left, const Tile &right, int64_t lineStride, bool transposed,
                const Expr &metadata = {}) const;
  /// Loads a pair of halves for each tile of rows, from the metadata of a left operand.
  void loadMetadata(const Expr &to, const Tile &from) const;
  /// As addTiles(), for `count` tiles of columns, from a packed Fragment. The right operand's core
  /// matrices are `across` apart along the columns.
  void addHeld(int64_t first, int64_t count, const Expr &left, const Tile &right, int64_t across,
               bool transposed) const;
  /// Calls `add`, and waits for instructions that run beside the warp.
  void awaiting(Builder::Body add) const;
  /// The same with other sums that start from zero, and which the lanes then add to these.
  void addApart(llvm::function_ref<void(const Accumulators &)> add) const;

  /// Calls `body` with each of the lane's rows, and with its number among them.
  void forEachRow(llvm::function_ref<void(const Expr &row, const Expr &number)> body) const;
  /// Of a tile's eight columns, the lane has this one and the next.
  [[nodiscard]] Expr firstColumn() const { return lane % 4 * 2; }
  /// The register for such a row, a tile of columns in any line, and one of its two.
  [[nodiscard]] Expr at(const Expr &number, const Expr &tile, const Expr &column) const;

private:
  const MatrixInstruction &instruction;
  int64_t rowTiles, lines, columnTiles;
  Expr lane;
  Builder &out;
  std::string name, sums;
};

} // namespace fusec::planning
