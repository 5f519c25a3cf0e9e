// A part as loops for one CPU thread, shaped so that the C++ compiler vectorises them.
#include "passes/emit/PartEmitter.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {
namespace {

constexpr int64_t vectorFloats = 16;
/// Vectors of sums that stay in registers.
constexpr int64_t mostSums = 12;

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
    // Where an index divides the last axis, as behind a pooling, each quotient is one iteration.
    int64_t divisor = 1;
    for (const Access &access : tensor().accesses)
      for (const Subscript &subscript : access.subscripts)
        for (const auto &term : subscript.terms)
          if (term.axis == run.last && term.divisor <= 4 && run.length % term.divisor == 0)
            divisor = std::max(divisor, term.divisor);
    loopOver(axesOutside(run, 0, tensor().rank), Loop::Serial, [&] {
      out.loop("i", run.length / divisor, Loop::Vector, [&](const Expr &i) {
        out.loop("j", divisor, Loop::Unrolled, [&](const Expr &j) {
          place(run, i * divisor + j);
          out.when(outputInRange(stage, point),
                   [&] { publish(stage, point, finished(stage, point, body(stage, point))); });
        });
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

  /// How much of each output axis a register tile takes, so that a contraction reuses its loads.
  [[nodiscard]] Sizes tileOf(const Run &run, int64_t room) const {
    Sizes tile(tensor().rank, 1);
    for (int axis = tensor().rank - 1; tensor().contraction && axis >= 0; --axis) {
      bool reusesVectors =
          llvm::any_of(llvm::ArrayRef<Access>(tensor().accesses).take_front(2),
                       [&](const Access &a) { return a.uses(run.last) && !a.uses(axis); });
      if (run.holds(axis) || !reusesVectors)
        continue;
      tile[axis] = std::min(room, extents()[axis]);
      while (extents()[axis] % tile[axis] != 0)
        --tile[axis];
      room /= tile[axis];
    }
    return tile;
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
    bool overruns = run.length > 4 && mayOverrun(run);
    int64_t lanes = run.length > 4 * vectorFloats ? 2 * vectorFloats
                    : overruns ? roundUp(run.length, run.length <= 8 ? 8 : vectorFloats)
                               : run.length;
    if (run.length > 4 * vectorFloats && !tensor().contraction)
      lanes *= 2;
    Sizes tile =
        tileOf(run, (run.first < tensor().rank ? mostSums : 20) / ceilDiv(lanes, vectorFloats));
    Tile t{run, lanes, overruns && run.length < lanes, tile,
           out.registers(tensor().name + ".r", volume(tile) * lanes)};
    t.peaks = tensor().stage->combiner == Combiner::Argmax
                  ? out.registers(tensor().name + ".peak", volume(tile) * lanes)
                  : t.sums;
    Point corner(tensor().rank, integer(0));
    std::function<void(int)> descend = [&](int axis) {
      if (axis == tensor().rank)
        return run.first < tensor().rank ? reduceAlongOutputs(t, corner)
                                         : reduceAlongTerms(t, corner);
      out.loop(tensor().axes[axis].name, run.holds(axis) ? 1 : extents()[axis] / tile[axis],
               Loop::Serial, [&](const Expr &index) {
                 corner[axis] = index * tile[axis];
                 descend(axis + 1);
               });
    };
    descend(0);
  }

  struct Tile {
    Run run;
    int64_t lanes;
    bool padded; ///< One piece covers the run, with lanes to spare.
    Sizes extents;
    std::string sums, peaks;
  };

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
        out.loop("lane", t.padded ? t.lanes : count, Loop::Vector, [&](const Expr &lane) {
          place(t.run, first + lane);
          out.when(
              t.padded ? boolean(true) : inRange(stage, point, t.run.first, t.run.last + 1), [&] {
                accumulate(stage, point, load(t.sums, {row + lane}), load(t.peaks, {row + lane}));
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
      forEachRow(t, corner, Loop::Serial, [&](const Expr &row) {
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
    forEachRow(t, corner, Loop::Serial, [&](const Expr &row) {
      for (int64_t left = std::min(t.lanes, t.run.length); left > 1; left = ceilDiv(left, 2))
        out.loop("lane", left / 2, Loop::Vector, [&](const Expr &lane) {
          Expr sum = load(t.sums, {row + lane});
          out.store(sum, sum + load(t.sums, {row + lane + ceilDiv(left, 2)}));
        });
      Point output(point.begin(), point.begin() + tensor().rank);
      out.when(outputInRange(stage, output),
               [&] { publish(stage, output, finished(stage, output, load(t.sums, {row}))); });
    });
  }

  int stage = 0;
  Point point; ///< Where the loops that are open have got to.
};

} // namespace

void emitForCpu(const EmitRequest &request, Builder &out) { CpuEmitter(request, out).emit(); }

} // namespace fusec::planning
