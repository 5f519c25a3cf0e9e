// A part as loops for one CPU thread, with vector lanes along one run of axes.
#include "passes/emit/PartEmitter.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace fusec::planning {
namespace {

constexpr int64_t vectorFloats = 8;
constexpr int64_t vectorRegisters = 16;

/// Neighbouring axes of a stage that one vector loop covers.
struct Run {
  int first = 0, last = -1;
  int64_t length = 1;
  [[nodiscard]] bool holds(int axis) const { return first <= axis && axis <= last; }
};

class CpuEmitter : public PartEmitter {
public:
  using PartEmitter::PartEmitter;

  void emit() {
    for (stage = 0; stage < part.stageCount(); ++stage) {
      describe(stage);
      point.assign(tensor().axisCount(), integer(0));
      tensor().reduces() ? emitReduction() : emitElementwise();
    }
  }

private:
  [[nodiscard]] const TensorDigest &tensor() const { return part[stage]; }
  [[nodiscard]] const Sizes &extents() const { return plan(stage).extents; }
  [[nodiscard]] Expr inRegister(int, const Point &) const override { return {}; }

  void place(const Run &run, const Expr &index) {
    Point indices = unflatten(
        index, llvm::ArrayRef<int64_t>(extents()).slice(run.first, run.last + 1 - run.first));
    llvm::copy(indices, point.begin() + run.first);
  }

  /// The largest step in memory along a run, or -1 if an index needs a division.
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
            widest = std::max(widest, term.atom->name == "#" ? std::abs(term.factor) : 0);
      });
    return divides ? -1 : widest;
  }

  /// The longest run that ends with the last axis of [first, last) that has more than one index.
  Run longestRun(int first, int last) {
    while (last > first && extents()[last - 1] == 1)
      --last;
    if (last == first)
      return {first, first - 1};
    Run run{last - 1, last - 1, extents()[last - 1]};
    while (run.first > first) {
      Run longer{run.first - 1, run.last, run.length * extents()[run.first - 1]};
      if (widestStride(longer) < 0)
        break;
      run = longer;
    }
    return run;
  }

  void loopOver(llvm::ArrayRef<int> axes, Loop kind, Builder::Body body) {
    if (axes.empty())
      return body();
    out.loop(tensor().axes[axes[0]].name, extents()[axes[0]], kind, [&](const Expr &index) {
      point[axes[0]] = index;
      loopOver(axes.drop_front(), kind, body);
    });
  }

  [[nodiscard]] static llvm::SmallVector<int, 8> axesOutside(const Run &run, int first, int last) {
    llvm::SmallVector<int, 8> axes;
    for (int axis = first; axis < last; ++axis)
      if (!run.holds(axis))
        axes.push_back(axis);
    return axes;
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

  /// Whether lanes past the end of a run may compute nonsense that is then ignored.
  bool mayOverrun(const Run &run) {
    bool safe = widestStride(run) >= 0 && widestStride(run) <= 2;
    visit(tensor().stage->body, [&](const Expr &e) {
      safe &= e->prim != Prim::Call || !findFunction(e->name)->readsStep;
    });
    for (size_t a = 0; a < tensor().accesses.size(); ++a)
      for (int axis = run.first; axis <= run.last; ++axis)
        safe &= tensor().accesses[a].inFinish || !tensor().accesses[a].uses(axis) ||
                isOnChip(part.hood.operands[stage][a]);
    return safe && isInteger(bases[stage][run.first], 0);
  }

  struct Tile {
    Run run;
    int64_t lanes = 1;
    Sizes extents;       ///< Per output axis.
    bool padded = false; ///< The last piece of the run is rounded up to whole vectors.
    std::string sums, peaks;
  };

  /// Cycles per output of a contraction, or infinity if the tile does not fit in registers.
  [[nodiscard]] double costOf(const Tile &t) const {
    int64_t rows = volume(t.extents), terms = 1;
    for (int axis : axesOutside(t.run, tensor().rank, tensor().axisCount()))
      terms *= extents()[axis];
    auto cyclesOfPiece = [&](int64_t vectors) -> double {
      int64_t loads[2];
      for (int side : {0, 1}) {
        const Access &access = tensor().accesses[side];
        loads[side] = access.uses(t.run.last) ? vectors : 1;
        for (int axis = 0; axis < tensor().rank; ++axis)
          loads[side] *= access.uses(axis) ? t.extents[axis] : 1;
      }
      if (rows * vectors + std::min(loads[0], loads[1]) >= vectorRegisters)
        return INFINITY;
      // Two loads and two multiply-adds start each cycle, and a sum waits four for the one before.
      auto loading = static_cast<double>(loads[0] + loads[1]) / 2;
      return std::max({static_cast<double>(rows * vectors) / 2, loading, 4.0}) + loading / 4;
    };
    int64_t pieces = t.run.length / t.lanes, rest = ceilDiv(t.run.length % t.lanes, vectorFloats);
    double perTerm =
        (pieces ? static_cast<double>(pieces) * cyclesOfPiece(t.lanes / vectorFloats) : 0) +
        (rest ? cyclesOfPiece(rest) : 0);
    double folding = t.run.first < tensor().rank ? 0 : static_cast<double>(t.lanes) / vectorFloats;
    return perTerm * static_cast<double>(terms) / static_cast<double>(rows) + folding;
  }

  /// Tries every way to widen a tile along the output axes up to `axis`.
  void searchTiles(Tile &t, int axis, Tile &best) const {
    if (axis < 0) {
      if (costOf(t) < costOf(best))
        best = t;
      return;
    }
    int64_t most = t.run.holds(axis) ? 1 : (vectorRegisters - 1) / volume(t.extents);
    for (int64_t extent = most; extent >= 1; --extent)
      if (extents()[axis] % extent == 0) {
        t.extents[axis] = extent;
        searchTiles(t, axis - 1, best);
      }
  }

  /// The sums that are in registers together: enough to hide latency, and to reuse loads.
  [[nodiscard]] Tile chooseTile(const Run &run) const {
    int64_t vectors = std::min<int64_t>(ceilDiv(run.length, vectorFloats), 4);
    Tile best{run, vectors * vectorFloats, Sizes(tensor().rank, 1)};
    if (run.length == 1)
      best.lanes = 1;
    else if (tensor().contraction && tensor().accesses.size() >= 2)
      for (Tile t = best; t.lanes > 0; t.lanes -= vectorFloats)
        searchTiles(t, tensor().rank - 1, best);
    return best;
  }

  /// Lanes run along outputs, or along the reduction if that is a sum and reads memory better.
  Run chooseLanes() {
    Run outputs = longestRun(0, tensor().rank);
    Run terms = longestRun(tensor().rank, tensor().axisCount());
    auto merit = [&](const Run &run) {
      int64_t stride = widestStride(run);
      return static_cast<double>(std::min(run.length, vectorFloats)) /
             (stride < 0 || stride > 2 ? 16 : 1);
    };
    bool alongTerms = tensor().stage->combiner == Combiner::Sum && merit(terms) > merit(outputs);
    return alongTerms ? terms : outputs;
  }

  void emitReduction() {
    Run run = chooseLanes();
    Tile t = chooseTile(run);
    // Spare lanes along a reduction are dropped at the end, so no other piece may add to them.
    t.padded =
        run.length > 1 && (run.first < tensor().rank || run.length < t.lanes) && mayOverrun(run);
    int64_t floats = volume(t.extents) * t.lanes;
    t.sums = out.registers(tensor().name + ".r", floats);
    t.peaks = tensor().stage->combiner == Combiner::Argmax
                  ? out.registers(tensor().name + ".peak", floats)
                  : t.sums;
    Point corner(tensor().rank, integer(0));
    std::function<void(int)> descend = [&](int axis) {
      if (axis == tensor().rank)
        return run.first < tensor().rank ? reduceAlongOutputs(t, corner)
                                         : reduceAlongTerms(t, corner);
      out.loop(tensor().axes[axis].name, run.holds(axis) ? 1 : extents()[axis] / t.extents[axis],
               Loop::Serial, [&](const Expr &index) {
                 corner[axis] = index * t.extents[axis];
                 descend(axis + 1);
               });
    };
    descend(0);
  }

  /// Calls `body(first, count)` for the whole pieces of a run, and for what is left.
  void forEachPiece(const Tile &t, llvm::function_ref<void(const Expr &, int64_t)> body) {
    int64_t whole = t.run.length / t.lanes;
    if (whole > 0)
      out.loop("piece", whole, Loop::Serial,
               [&](const Expr &piece) { body(piece * t.lanes, t.lanes); });
    if (t.run.length % t.lanes != 0)
      body(integer(whole * t.lanes), t.run.length % t.lanes);
  }

  void forEachRow(const Tile &t, const Point &corner, Loop kind, Builder::LoopBody body) {
    out.loop("row", volume(t.extents), kind, [&](const Expr &row) {
      Point within = unflatten(row, t.extents);
      for (int axis = 0; axis < tensor().rank; ++axis)
        point[axis] = corner[axis] + within[axis];
      body(row * t.lanes);
    });
  }

  void clear(const Tile &t, const Point &corner) {
    forEachRow(t, corner, Loop::Unrolled, [&](const Expr &row) {
      out.loop("lane", t.lanes, Loop::Vector, [&](const Expr &lane) {
        startAccumulating(stage, load(t.sums, {row + lane}), load(t.peaks, {row + lane}));
      });
    });
  }

  void accumulatePiece(const Tile &t, const Point &corner, const Expr &first, int64_t count) {
    forEachRow(t, corner, Loop::Unrolled, [&](const Expr &row) {
      Expr rowInside = both(inRange(stage, point, 0, t.run.first),
                            inRange(stage, point, t.run.last + 1, tensor().axisCount()));
      out.when(rowInside, [&] {
        out.loop("lane", t.padded ? roundUp(count, vectorFloats) : count, Loop::Vector,
                 [&](const Expr &lane) {
                   place(t.run, first + lane);
                   out.when(t.padded ? boolean(true)
                                     : inRange(stage, point, t.run.first, t.run.last + 1),
                            [&] {
                              accumulate(stage, point, load(t.sums, {row + lane}),
                                         load(t.peaks, {row + lane}));
                            });
                 });
      });
    });
  }

  void reduceAlongOutputs(const Tile &t, const Point &corner) {
    auto terms = axesOutside(t.run, tensor().rank, tensor().axisCount());
    bool few = volume(llvm::ArrayRef<int64_t>(extents()).drop_front(tensor().rank)) <= 4;
    forEachPiece(t, [&](const Expr &first, int64_t count) {
      clear(t, corner);
      loopOver(terms, few ? Loop::Unrolled : Loop::Serial,
               [&] { accumulatePiece(t, corner, first, count); });
      forEachRow(t, corner, Loop::Unrolled, [&](const Expr &row) {
        out.loop("lane", count, Loop::Vector, [&](const Expr &lane) {
          place(t.run, first + lane);
          Point output(point.begin(), point.begin() + tensor().rank);
          out.when(outputInRange(stage, output), [&] {
            publish(stage, output, finished(stage, output, load(t.sums, {row + lane})));
          });
        });
      });
    });
  }

  void reduceAlongTerms(const Tile &t, const Point &corner) {
    clear(t, corner);
    loopOver(axesOutside(t.run, tensor().rank, tensor().axisCount()), Loop::Serial, [&] {
      forEachPiece(
          t, [&](const Expr &first, int64_t count) { accumulatePiece(t, corner, first, count); });
    });
    std::string totals = out.registers(tensor().name + ".total", volume(t.extents));
    forEachRow(t, corner, Loop::Unrolled, [&](const Expr &row) {
      Expr total = load(totals, {row / t.lanes});
      out.intrinsic("add_lanes",
                    {integer(std::min(t.lanes, t.run.length)), total, load(t.sums, {row})});
      Point output(point.begin(), point.begin() + tensor().rank);
      out.when(outputInRange(stage, output),
               [&] { publish(stage, output, finished(stage, output, total)); });
    });
  }

  int stage = 0;
  Point point; ///< Where the loops that are open have got to.
};

} // namespace

void emitForCpu(const EmitRequest &request, Builder &out) { CpuEmitter(request, out).emit(); }

} // namespace fusec::planning
