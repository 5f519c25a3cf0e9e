#include "passes/lower/Accumulators.h"

namespace fusec::planning {

std::string Fragment::pack() const {
  std::string packed = out.registers(name + ".packed", terms / 2, type);
  out.intrinsic("pack_halves",
                {integer(terms / 2), load(packed, {integer(0)}), load(floats, {integer(0)})});
  return packed;
}

std::string Fragment::split(int pieces) const {
  std::string packed = out.registers(name + ".pieces", pieces * terms / 2, ElementType::Bf16);
  out.intrinsic("pack_pieces", {integer(terms / 2), integer(pieces), load(packed, {integer(0)}),
                                load(floats, {integer(0)})});
  return packed;
}

Accumulators::Accumulators(const MatrixInstruction &instruction, const std::string &name,
                           int64_t rowTiles, int64_t lines, int64_t columnTiles, Expr lane,
                           Builder &out)
    : instruction(instruction), rowTiles(rowTiles), lines(lines), columnTiles(columnTiles),
      lane(std::move(lane)), out(out), name(name),
      sums(out.registers(name + ".r", 4 * rowTiles * lines * columnTiles)) {}

void Accumulators::clear() const {
  out.loop("i", 4 * rowTiles * lines * columnTiles, Builder::Loop::Unrolled,
           [&](const Expr &i) { out.store(load(sums, {i}), real(0)); });
}

void Accumulators::addElements(Element element) const {
  constexpr Builder::Loop unrolled = Builder::Loop::Unrolled;
  int64_t quads = instruction.terms / 4;
  std::string a = out.registers(name + ".a", 2 * quads * rowTiles);
  std::string b = out.registers(name + ".b", quads * columnTiles);
  out.loop("quad", quads, unrolled, [&](const Expr &quad) {
    forEachRow([&](const Expr &row, const Expr &number) {
      out.store(load(a, {(number / 2 * quads + quad) * 2 + number % 2}),
                element(0, row, quad, lane % 4));
    });
    out.loop("j", columnTiles, unrolled, [&](const Expr &j) {
      out.store(load(b, {j * quads + quad}), element(1, j * 8 + lane / 4, quad, lane % 4));
    });
  });
  out.loop("i", rowTiles, unrolled, [&](const Expr &i) {
    out.loop("j", columnTiles, unrolled, [&](const Expr &j) {
      out.intrinsic(std::string(instruction.onFragments),
                    {at(i * 2, j, integer(0)), load(a, {i * quads * 2}), load(b, {j * quads})});
    });
  });
}

void Accumulators::addTiles(const Tile &left, const Tile &right, int64_t lineStride,
                            bool transposed, const Expr &metadata) const {
  std::vector<Expr> arguments{integer(rowTiles),
                              integer(lines),
                              integer(columnTiles),
                              integer(transposed ? 1 : 0),
                              load(sums, {integer(0)}),
                              left.first,
                              left.deep,
                              right.first,
                              right.deep,
                              integer(lineStride)};
  if (instruction.isSparse)
    arguments.push_back(metadata);
  out.intrinsic(std::string(instruction.onTiles), arguments);
}

void Accumulators::loadMetadata(const Expr &to, const Tile &from) const {
  out.intrinsic("load_metadata",
                {integer(rowTiles), integer(instruction.rows()), to, from.first, from.deep});
}

void Accumulators::addHeld(int64_t first, int64_t count, const Expr &left, const Tile &right,
                           int64_t across, bool transposed) const {
  out.intrinsic(std::string(instruction.onHeld),
                {integer(count), integer(transposed ? 1 : 0), load(sums, {integer(4 * first)}),
                 left, right.first, right.deep, integer(across)});
}

void Accumulators::awaiting(Builder::Body add) const {
  if (instruction.warps == 1)
    return add();
  std::vector<Expr> all{integer(4 * rowTiles * lines * columnTiles), load(sums, {integer(0)})};
  out.intrinsic("begin_products", all);
  add();
  out.intrinsic("await_products", all);
}

void Accumulators::addApart(llvm::function_ref<void(const Accumulators &)> add) const {
  Accumulators apart(instruction, name + ".apart", rowTiles, lines, columnTiles, lane, out);
  apart.clear();
  apart.awaiting([&] { add(apart); });
  out.intrinsic("add_sums", {integer(4 * rowTiles * lines * columnTiles), load(sums, {integer(0)}),
                             load(apart.sums, {integer(0)})});
}

void Accumulators::forEachRow(llvm::function_ref<void(const Expr &, const Expr &)> body) const {
  out.loop("own_row", 2 * rowTiles, Builder::Loop::Unrolled, [&](const Expr &number) {
    // The rows of a warpgroup's other warps lie between a warp's tiles.
    body(number * 8 + number / 2 * (instruction.rows() - 16) + lane / 4, number);
  });
}

Expr Accumulators::at(const Expr &number, const Expr &tile, const Expr &column) const {
  return load(sums, {(number / 2 * (lines * columnTiles) + tile) * 4 + number % 2 * 2 + column});
}

} // namespace fusec::planning
