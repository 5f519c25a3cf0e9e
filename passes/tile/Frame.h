// How the lanes of a tiled part lie over a tensor's axes, and where they find its elements.
//
// Where a load takes the vector's axis as it is, all lanes read one vector, whatever the other
// subscripts are: a tap, a stride, a group or a border only chooses which vector, or none. Eight
// channels of such vectors are the 8x8 matrix that tensor cores take, read along either axis.
#pragma once

#include "passes/cost/Instructions.h"
#include "passes/fuse/Rewriting.h"

namespace fusec::tiling {

using namespace planning;

constexpr int64_t mostBlockThreads = 1024, mostThreadRegisters = 255;
/// Instructions that a thread may spend on a value in place of one load.
constexpr int cheapStageCost = 8;

/// Their copies and barriers came with sm_80.
inline bool hasTiles(const Target &target) { return target.cuda && target.arch >= 80; }

/// The slab that a lane has.
inline const Expr slabVariable = variable("#slab");

bool usesFloats(const Expr &e);

/// The axes that the lanes of a vector run along. See Layout.
struct Lanes {
  Axis vector, cut;
  int64_t slabs = 1, pitch = 0;

  [[nodiscard]] int64_t vectors() const { return ceilDiv(vector.size * slabs, vectorLength); }
  [[nodiscard]] bool slabsOverlap() const { return slabs > 1 && cut.size > slabs * pitch; }
  /// Where a lane's row lies along the cut axis.
  [[nodiscard]] Expr alongCut(const Expr &row) const { return slabVariable * pitch + row; }
  /// Rewrites `e`, which is in terms of `extents`, so that the cut axis counts a slab's rows.
  [[nodiscard]] Expr inSlabs(const Expr &e, Extents extents) const;
};

/// All the axes of a blocked tensor by their roles. One that it lacks has no name, and size 1. The
/// cut axis is also one of the outer or pixel axes, where its size is that of a slab.
struct Frame : Lanes {
  Frame(const Shape &shape, const Layout &layout);
  explicit Frame(const Stage &stage) : Frame(stage.shape, stage.layout) {}

  Axis channel;
  Shape outer; ///< Any beyond the channel and two of pixels.
  std::array<Axis, 2> pixel;

  [[nodiscard]] int64_t pixels() const { return pixel[0].size * pixel[1].size; }
};

/// A tensor as it lies in memory. The indices of a vector are the tensor's, but that along the
/// vector's axis they count vectors, and along the cut a slab's rows.
struct Stored {
  Stored(std::string name, Shape shape, Layout layout)
      : name(std::move(name)), shape(std::move(shape)), layout(layout) {}
  Stored(const std::string &tensor, const Dataflow &dataflow);

  [[nodiscard]] int64_t words() const { return wordsOf(type, layout.elements(shape)); }
  [[nodiscard]] int64_t wordsOfSigns() const {
    return layout.hasSigns ? ceilDiv(layout.elements(shape), 16) : 0;
  }
  /// Where those start.
  [[nodiscard]] Expr signs() const { return load(name, {integer(layout.elements(shape))}); }
  [[nodiscard]] Expr vectorIndex(const std::vector<Expr> &indices) const {
    return layout.vectorIndex(shape, indices);
  }
  [[nodiscard]] Expr hasVector(std::vector<Expr> indices) const;
  /// One element in any layout, or zero unless it is `wanted`.
  [[nodiscard]] Expr element(const std::vector<Expr> &indices, const Expr &wanted) const {
    return select(wanted, load(name, {layout.offsetOf(shape, indices)}), real(0));
  }
  /// If all of `lanes` read their own lanes of one vector: its indices, but for the vector's axis.
  /// `indices` are in terms of slabVariable and of `own`, a lane's index along its vector's axis.
  [[nodiscard]] std::optional<std::vector<Expr>> vectorAt(std::vector<Expr> indices,
                                                          const Lanes &lanes, const Expr &own,
                                                          const Extents &extents) const;
  /// "bf16 [n/8][h][w][c][n%8]"
  [[nodiscard]] std::string describe() const;

  std::string name;
  Shape shape;
  Layout layout;
  ElementType type = ElementType::F32;
};

/// The layout that a tensor needs for `lanes` to read it by whole vectors, with `channel` if that
/// axis is free. `extents` are those of the load's variables.
std::optional<Layout> layoutUnder(const Expr &load, const Shape &shape, int channel,
                                  const Lanes &lanes, const Extents &extents);

/// Whether a blocked stage reads a blocked tensor lane by lane, since their vectors differ.
inline bool changesLanes(const Stage &reader, const Expr &load, const Layout &ofInput) {
  return !uses(load->args[ofInput.vector], reader.shape[reader.layout.vector].name);
}

/// `condition` without the tests that hold wherever `index` is in [0, size).
Expr withoutBounds(const Expr &condition, const Expr &index, int64_t size);

} // namespace fusec::tiling
