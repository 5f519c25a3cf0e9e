// A part as loops for one CPU thread, with vector lanes along one run of each stage's axes.
#include "passes/fuse/Rewriting.h"
#include "passes/lower/CpuTile.h"
#include "passes/lower/PartEmitter.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {
namespace {

using Axes = llvm::SmallVector<int, 8>;

/// Some lanes of a run.
struct Piece {
  Expr first;
  int64_t count;
};

class CpuEmitter : public PartEmitter {
public:
  using PartEmitter::PartEmitter;

  void emit() {
    for (stage = 0; stage < part.stageCount(); ++stage) {
      describe(stage);
      if (stage + 1 < part.stageCount() && isPeakOf(stage, stage + 1))
        continue;
      point.assign(tensor().axisCount(), integer(0));
      tensor().reduces() ? emitReduction() : emitElementwise();
    }
  }

private:
  [[nodiscard]] const TensorInfo &tensor() const { return part[stage]; }
  [[nodiscard]] const Sizes &extents() const { return plan(stage).extents; }
  [[nodiscard]] Expr inRegister(int, const Point &) const override { return {}; }

  /// Whether a stage is the maximum that an argmax finds anyway.
  [[nodiscard]] bool isPeakOf(int peak, int argmax) const {
    if (peak < 0)
      return false;
    const Stage &a = *part[peak].stage, &b = *part[argmax].stage;
    return a.combiner == Combiner::Max && b.combiner == Combiner::Argmax && !a.finish &&
           !b.finish && a.shape == b.shape && a.reduction == b.reduction &&
           sameExpr(a.body, b.body) && plan(peak).extents == plan(argmax).extents &&
           std::ranges::equal(bases[peak], bases[argmax], sameExpr);
  }

  void place(const Run &run, const Expr &index) {
    Point indices = unflatten(
        index, llvm::ArrayRef<int64_t>(extents()).slice(run.first, run.last + 1 - run.first));
    llvm::copy(indices, point.begin() + run.first);
  }

  int64_t widestStride(const Run &run) {
    Extents ranges = out.ranges();
    for (int axis = 0; axis < tensor().axisCount(); ++axis) {
      point[axis] = variable("#" + std::to_string(axis));
      ranges[point[axis]->name] = extents()[axis];
    }
    ranges["#"] = run.length;
    place(run, variable("#"));
    std::vector<Expr> probes{body(stage, point), inRange(stage, point, 0, tensor().axisCount())};
    if (run.first < tensor().rank)
      probes.insert(probes.end(), {finished(stage, point, real(0)),
                                   isOnChip(stage) ? onChip(stage, point) : real(0),
                                   part.isStored(stage) ? inBuffer(stage, point) : real(0)});
    int64_t widest = 0;
    bool divides = false;
    for (const Expr &probe : probes)
      visit(simplify(probe, ranges), [&](const Expr &e) {
        if (e->type == Type::Int && (e->prim == Prim::Div || e->prim == Prim::Mod))
          visit(e, [&](const Expr &inner) { divides |= inner->name == "#"; });
        if (e->prim == Prim::Load)
          for (const auto &term : linearForm(e->args[0], ranges).terms)
            if (term.atom->name == "#")
              widest = std::max(widest, term.factor < 0 ? INT32_MAX : term.factor);
      });
    point.assign(tensor().axisCount(), integer(0));
    return divides ? -1 : widest;
  }

  /// The longest run that ends with the last axis of [first, last) that has more than one index.
  Run longestRun(int first, int last) {
    while (last > first && extents()[last - 1] == 1)
      --last;
    if (last == first)
      return {first, first - 1};
    Run run{last - 1, last - 1, extents()[last - 1]};
    run.stride = widestStride(run);
    while (run.first > first) {
      Run longer{run.first - 1, run.last, run.length * extents()[run.first - 1]};
      longer.stride = widestStride(longer);
      if (longer.stride < 0)
        break;
      run = longer;
    }
    return run;
  }

  [[nodiscard]] static Axes axesOutside(const Run &run, int first, int last) {
    Axes axes;
    for (int axis = first; axis < last; ++axis)
      if (!run.holds(axis))
        axes.push_back(axis);
    return axes;
  }

  void loopOver(llvm::ArrayRef<int> axes, Loop kind, Builder::Body body) {
    if (axes.empty())
      return body();
    out.loop(tensor().axes[axes[0]].name, extents()[axes[0]], kind, [&](const Expr &index) {
      point[axes[0]] = index;
      loopOver(axes.drop_front(), kind, body);
    });
  }

  void emitElementwise() {
    Run run = longestRun(0, tensor().rank);
    loopOver(axesOutside(run, 0, tensor().rank), Loop::Serial, [&] {
      out.loop("i", run.length, Loop::Vector, [&](const Expr &i) {
        place(run, i);
        out.when(outputInRange(stage, point),
                 [&] { publish(stage, point, finished(stage, point, body(stage, point))); });
      });
    });
  }

  // A reduction goes tile by tile: clear the sums, add the terms, publish.

  [[nodiscard]] bool alongOutputs() const {
    return tile.run.first < tensor().rank || tile.run.length == 1;
  }
  [[nodiscard]] Axes outputAxes() const { return axesOutside(tile.run, 0, tensor().rank); }
  [[nodiscard]] Axes termAxes() const {
    return axesOutside(tile.run, tensor().rank, tensor().axisCount());
  }

  /// By the subscripts as written: one such as `c / 3 * 3` is constant only while c is in range.
  [[nodiscard]] bool staysInPadding(size_t access, const std::string &axis) const {
    for (const Expr &index : tensor().accesses[access].load->args)
      for (const LinearForm::Term &term : linearForm(index, {}).terms)
        if (uses(term.atom, axis) &&
            (term.atom->prim != Prim::Var || !isOnChip(part.subgraph.operands[stage][access])))
          return false;
    return true;
  }

  /// Whether lanes past the end of the run may compute nonsense that is then ignored.
  [[nodiscard]] bool mayOverrun() const {
    const Run &run = tile.run;
    // Along a reduction, spare lanes are dropped at the end, so no other piece may add to them.
    bool safe = run.length > 1 && run.stride >= 0 && run.stride <= 2 && tile.packed < 0 &&
                (alongOutputs() || run.length < tile.lanes);
    visit(tensor().stage->body, [&](const Expr &e) {
      safe &= e->prim != Prim::Call || !findFunction(e->name)->readsStep;
    });
    for (size_t a = 0; a < tensor().accesses.size(); ++a)
      for (int axis = run.first; axis <= run.last; ++axis)
        safe &= tensor().accesses[a].inFinish || staysInPadding(a, tensor().axes[axis].name);
    for (int axis = run.first; axis <= run.last; ++axis)
      safe &= isInteger(bases[stage][axis], 0) && extents()[axis] <= tensor().axes[axis].size;
    return safe;
  }

  [[nodiscard]] int64_t wholeVectors(const Piece &piece) const {
    return std::min(roundUp(piece.count, vectorFloats), tile.lanes);
  }

  std::string declareRows(const std::string &suffix, int64_t rows) {
    return out.registers(tensor().name + "." + suffix, rows * tile.lanes);
  }

  void forEachPiece(llvm::function_ref<void(const Piece &)> body) {
    int64_t whole = tile.run.length / tile.lanes, rest = tile.run.length % tile.lanes;
    if (whole > 0)
      out.loop("piece", whole,
               whole * tile.lanes <= 32 && !alongOutputs() ? Loop::Unrolled : Loop::Serial,
               [&](const Expr &piece) {
                 body({piece * tile.lanes, tile.lanes});
               });
    if (rest > 0)
      body({integer(whole * tile.lanes), rest});
  }

  void forEachTile(llvm::ArrayRef<int> axes, Builder::Body body) {
    if (axes.empty())
      return body();
    int axis = axes[0];
    out.loop(tensor().axes[axis].name, extents()[axis] / tile.extents[axis], Loop::Serial,
             [&](const Expr &index) {
               corner[axis] = index * tile.extents[axis];
               forEachTile(axes.drop_front(), body);
             });
  }

  void forEachRow(llvm::ArrayRef<int> axes, Builder::Body body) {
    if (axes.empty())
      return body();
    int axis = axes[0];
    out.loop("row_" + tensor().axes[axis].name, tile.extents[axis], Loop::Unrolled,
             [&](const Expr &index) {
               point[axis] = corner[axis] + index;
               forEachRow(axes.drop_front(), body);
             });
  }

  /// Where the current row starts in an array that has a row for each index of `axes`.
  [[nodiscard]] Expr rowAmong(llvm::ArrayRef<int> axes) const {
    Expr row = integer(0);
    for (int axis : axes)
      row = row * tile.extents[axis] + point[axis] - corner[axis];
    return row * tile.lanes;
  }

  [[nodiscard]] Expr cell(const std::string &array, const Expr &lane) const {
    return load(array, {rowAmong(outputAxes()) + lane});
  }

  void forEachLane(const Piece &piece, int64_t count, Builder::LoopBody body) {
    out.loop("lane", count, Loop::Vector, [&](const Expr &lane) {
      place(tile.run, piece.first + lane);
      body(lane);
    });
  }

  [[nodiscard]] Expr inRangeAlong(llvm::ArrayRef<int> axes) const {
    Expr inside = boolean(true);
    for (int axis : axes)
      inside = both(inside, inRange(stage, point, axis, axis + 1));
    return inside;
  }

  [[nodiscard]] Expr laneInRange() const {
    return overruns ? boolean(true) : inRange(stage, point, tile.run.first, tile.run.last + 1);
  }

  /// The innermost few terms, such as a filter's taps, are unrolled.
  void forEachTerm(Builder::Body body) {
    Axes axes = termAxes();
    bool hasSpareRegisters = volume(tile.extents) * tile.lanes <= 8 * vectorFloats;
    int64_t mostUnrolled = alongOutputs() && hasSpareRegisters ? 5 : 1;
    size_t serial = axes.size();
    for (int64_t terms = 1; serial > 0 && terms * extents()[axes[serial - 1]] <= mostUnrolled;)
      terms *= extents()[axes[--serial]];
    loopOver(llvm::ArrayRef<int>(axes).take_front(serial), Loop::Serial, [&] {
      loopOver(llvm::ArrayRef<int>(axes).drop_front(serial), Loop::Unrolled,
               [&] { out.when(inRangeAlong(axes), body); });
    });
  }

  void emitReduction() {
    tile = chooseTile(tensor(), extents(), longestRun(0, tensor().rank),
                      longestRun(tensor().rank, tensor().axisCount()));
    overruns = mayOverrun();
    corner.assign(tensor().rank, integer(0));
    sums = declareRows("r", volume(tile.extents));
    peaks = tensor().stage->combiner == Combiner::Argmax ? declareRows("peak", 1) : sums;
    auto reducePiece = [&](const Piece &piece) {
      clear();
      forEachTerm([&] { addTerm(piece); });
      publishLanes(piece);
    };
    if (!alongOutputs()) {
      forEachTile(outputAxes(), [&] {
        clear();
        forEachTerm([&] { forEachPiece([&](const Piece &piece) { addTerm(piece); }); });
        publishTotals();
      });
    } else if (tile.packed >= 0 || (tensor().contraction && tile.run.length > 64)) {
      forEachPiece([&](const Piece &piece) { // What a piece reads stays in cache for all tiles.
        pack(piece);
        forEachTile(outputAxes(), [&] { reducePiece(piece); });
      });
    } else {
      forEachTile(outputAxes(), [&] { forEachPiece(reducePiece); });
    }
  }

  void clear() {
    forEachRow(outputAxes(), [&] {
      out.loop("lane", tile.lanes, Loop::Vector, [&](const Expr &lane) {
        startAccumulating(stage, cell(sums, lane), cell(peaks, lane));
      });
    });
  }

  void addTerm(const Piece &piece) {
    if (tensor().contraction)
      return addProducts(piece);
    out.when(inRangeAlong(outputAxes()), [&] {
      forEachLane(piece, overruns ? wholeVectors(piece) : piece.count, [&](const Expr &lane) {
        out.when(laneInRange(),
                 [&] { accumulate(stage, point, cell(sums, lane), cell(peaks, lane)); });
      });
    });
  }

  void publishValue(const Expr &combined, const Expr &peak = {}) {
    Point output(point.begin(), point.begin() + tensor().rank);
    out.when(outputInRange(stage, output), [&] {
      publish(stage, output, finished(stage, output, combined));
      if (isPeakOf(stage - 1, stage))
        publish(stage - 1, output, peak);
    });
  }

  void publishLanes(const Piece &piece) {
    if (tile.packed >= 0)
      return publishTransposed(piece);
    forEachRow(outputAxes(), [&] {
      forEachLane(piece, piece.count,
                  [&](const Expr &lane) { publishValue(cell(sums, lane), cell(peaks, lane)); });
    });
  }

  /// From a copy: a loop that is not unrolled would force the sums themselves into memory.
  void publishTransposed(const Piece &piece) {
    std::string copy = declareRows("done", volume(tile.extents));
    forEachRow(outputAxes(), [&] {
      forEachLane(piece, wholeVectors(piece),
                  [&](const Expr &lane) { out.store(cell(copy, lane), cell(sums, lane)); });
    });
    out.loop("lane", piece.count, Loop::Serial, [&](const Expr &lane) {
      place(tile.run, piece.first + lane);
      forEachRow(outputAxes(), [&] { publishValue(cell(copy, lane)); });
    });
  }

  void publishTotals() {
    Expr total = load(out.registers(tensor().name + ".total", 1), {integer(0)});
    forEachRow(outputAxes(), [&] {
      out.intrinsic("add_lanes", {integer(std::min(tile.lanes, tile.run.length)), total,
                                  cell(sums, integer(0))});
      publishValue(total);
    });
  }

  // Contractions: each vector that is loaded takes part in several products.

  [[nodiscard]] Axes axesOf(int side, bool used = true) const {
    Axes axes = outputAxes();
    llvm::erase_if(axes, [&](int axis) { return tensor().accesses[side].uses(axis) != used; });
    return axes;
  }

  [[nodiscard]] Expr inPanel(const Expr &lane) const {
    Expr term = integer(0);
    for (int axis : termAxes())
      term = term * extents()[axis] + point[axis];
    return load(panel, {term * tile.lanes + lane});
  }

  void pack(const Piece &piece) {
    if (tile.packed < 0)
      return;
    panel =
        declareRows("panel", volume(llvm::ArrayRef<int64_t>(extents()).drop_front(tensor().rank)));
    for (int axis : outputAxes())
      point[axis] = integer(0);
    loopOver(termAxes(), Loop::Serial, [&] {
      forEachLane(piece, wholeVectors(piece), [&](const Expr &lane) {
        out.store(inPanel(lane),
                  select(inRangeAlong(termAxes()), fromMemory(tile.packed, piece, lane), real(0)));
      });
    });
  }

  /// Zero outside the tensor and the piece, so that the sums need no masks.
  [[nodiscard]] Expr fromMemory(int side, const Piece &piece, const Expr &lane) const {
    Expr inside = inRangeAlong(axesOf(side));
    if ((isVector(side) || !alongOutputs()) && !overruns)
      inside = both(inside, both(less(lane, integer(piece.count)), laneInRange()));
    return select(out.simplified(inside), operand(stage, side, point), real(0));
  }

  [[nodiscard]] bool isVector(int side) const { return tile.run.isUsedBy(tensor().accesses[side]); }

  [[nodiscard]] Expr factor(int side, const Piece &piece, const Expr &lane) const {
    return side == tile.packed ? inPanel(lane) : fromMemory(side, piece, lane);
  }

  /// Loads the rows along `axes` of an operand into registers, if it is a vector that is reused.
  std::string preload(int side, const Piece &piece, llvm::ArrayRef<int> axes) {
    int64_t rows = tile.rowsOf(tensor().accesses[side]);
    if (!isVector(side) || rows == volume(tile.extents))
      return {};
    std::string array = declareRows(side == 0 ? "a" : "b", axes.empty() ? 1 : rows);
    forEachRow(axes, [&] {
      forEachLane(piece, wholeVectors(piece), [&](const Expr &lane) {
        out.store(load(array, {rowAmong(axes) + lane}), factor(side, piece, lane));
      });
    });
    return array;
  }

  void addProducts(const Piece &piece) {
    int held = tile.held, streamed = 1 - held;
    std::string heldRows = preload(held, piece, axesOf(held));
    forEachRow(axesOf(streamed), [&] {
      std::string streamedRow = preload(streamed, piece, {});
      forEachRow(axesOf(streamed, false), [&] {
        forEachLane(piece, wholeVectors(piece), [&](const Expr &lane) {
          Expr a = heldRows.empty() ? factor(held, piece, lane)
                                    : load(heldRows, {rowAmong(axesOf(held)) + lane});
          Expr b = streamedRow.empty() ? factor(streamed, piece, lane) : load(streamedRow, {lane});
          out.store(cell(sums, lane), cell(sums, lane) + a * b);
        });
      });
    });
  }

  int stage = 0;
  Point point; ///< Where the loops that are open have got to.

  Tile tile;
  Point corner;          ///< Of the tile.
  bool overruns = false; ///< The last piece is rounded up to whole vectors, without masks.
  std::string sums, peaks, panel;
};

} // namespace

void emitForCpu(const EmitRequest &request, Builder &out) { CpuEmitter(request, out).emit(); }

} // namespace fusec::planning
