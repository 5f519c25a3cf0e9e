#include "passes/chain/EmitChain.h"

#include "passes/chain/ChainSlots.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace fusec::tiling {
namespace {

/// A warp keeps its rows of the held factors and of the results in registers, where the scores pass
/// through too.
class ChainEmitter {
public:
  ChainEmitter(const ChainTiling &tiling, Builder &out)
      : tiling(tiling), chain(tiling.chain), step(tiling.schedule.step),
        threads(tiling.warps * warpSize), out(out), slots(tiling, out) {}

  void emit() {
    Digits digits(out, variable("block"));
    Expr tile = digits.next("row_tile", tiling.rowTiles);
    bindings[Chain::batch->name] = digits.next("batch", chain.batches);
    firstRow = (tile * tiling.warps + out.let("warp", call("warp_index", {}), tiling.warps)) * 16;
    slots.open(bindings[Chain::batch->name]);
    declareSums();
    holdRows();
    tabulateColumns();
    // Only a last, shorter step has columns to leave out.
    int64_t whole = chain.columns / step;
    if (whole > 0)
      out.loop("i", whole, Builder::Loop::Serial, [&](const Expr &i) { takeStep(i); });
    if (whole < tiling.steps)
      takeStep(integer(whole));
    for (size_t i = 0; i < chain.outputs.size(); ++i)
      finish(i);
  }

private:
  using Kind = Chain::Output::Kind;
  static constexpr Builder::Loop unrolled = Builder::Loop::Unrolled;

  void declareSums() {
    int64_t tiles = 0;
    for (const Chain::Output &output : chain.outputs) {
      firstTiles.push_back(tiles);
      tiles += output.kind == Kind::Product ? tiling.depthOf(output.streamed) / 8 : 0;
      carried.emplace_back();
      if (output.kind != Kind::Sum && output.kind != Kind::Maximum)
        continue;
      carried.back() = out.registers(output.stage->name + ".carried", 2);
      out.loop("own_row", 2, unrolled, [&](const Expr &number) {
        out.store(load(carried.back(), {number}),
                  real(reductionOf(output.stage->combiner).carried[0].start));
      });
    }
    scores.emplace(tiling.instruction(), "scores", 1, 1, std::ssize(chain.scores) * step / 8, lane,
                   out);
    if (tiles > 0)
      results.emplace(tiling.instruction(), "results", 1, 1, tiles, lane, out).clear();
  }

  /// Rows past the end repeat the last, and are not stored.
  void forEachRow(llvm::function_ref<void(const Expr &number, const Expr &row)> body) {
    scores->forEachRow([&](const Expr &own, const Expr &number) {
      bool overhangs = chain.rows % (16 * tiling.warps) != 0;
      bindings[Chain::row->name] = out.let(
          "row",
          overhangs ? call("imin", {firstRow + own, integer(chain.rows - 1)}) : firstRow + own,
          chain.rows);
      body(number, firstRow + own);
    });
  }

  void forEachColumn(
      int64_t columns,
      llvm::function_ref<void(const Expr &tile, const Expr &half, const Expr &column)> body) {
    out.loop("j", columns / 8, unrolled, [&](const Expr &tile) {
      out.loop("half", 2, unrolled, [&](const Expr &half) {
        body(tile, half, tile * 8 + scores->firstColumn() + half);
      });
    });
  }

  /// Whether a tensor of halves has neighbouring rows in neighbouring lanes of its vectors.
  [[nodiscard]] static bool pairsRows(const Layout &layout, ElementType type,
                                      const std::vector<Expr> &indices) {
    return isHalf(type) && layout.isBlocked() && layout.slabs == 1 &&
           sameExpr(indices[layout.vector], Chain::row) &&
           llvm::count_if(indices, [](const Expr &e) { return uses(e, Chain::row->name); }) == 1;
  }

  /// What a fragment's columns stand for: a variable, its value in the first, and its end.
  struct Across {
    Expr variable, first;
    int64_t end;
  };

  /// Calls `body` with each of the lane's pairs of a transposed fragment, which are two rows of one
  /// column, and with whether that is before the end and within the rows' vectors.
  void forEachPairOfRows(
      int64_t tiles, const Across &across,
      llvm::function_ref<void(const Expr &pair, const Bindings &at, const Expr &inside)> body) {
    out.loop("pair", 2 * tiles, unrolled, [&](const Expr &pair) {
      Bindings at = bindings;
      Expr row = at[Chain::row->name] = firstRow + pair % 2 * 8 + scores->firstColumn();
      Expr e = at[across.variable->name] = across.first + pair / 2 * 8 + lane / 4;
      body(pair, at,
           both(less(row, integer(roundUp(chain.rows, vectorLength))),
                less(e, integer(across.end))));
    });
  }

  std::string holdByPairs(const Chain::Factor &factor, int64_t depth) {
    const Stored &tensor = factor.tensor;
    std::string pairs = out.registers(tensor.name + ".rows", depth / 2, tiling.type);
    forEachPairOfRows(
        depth / 8, {Chain::depth, integer(0), factor.depth},
        [&](const Expr &pair, const Bindings &at, const Expr &inside) {
          out.intrinsic(
              "load_vector_if",
              {integer(2), load(pairs, {pair * 2}),
               load(tensor.name,
                    {substitute(tensor.layout.offsetOf(tensor.shape, factor.indices), at)}),
               both(inside, substitute(factor.inside, at))});
        });
    out.intrinsic("transpose_matrices", {integer(depth / 4), load(pairs, {integer(0)})});
    return pairs;
  }

  std::string holdByElements(const Chain::Factor &factor, int64_t depth) {
    Expr element = factor.tensor.element(
        factor.indices, both(factor.inside, less(Chain::depth, integer(factor.depth))));
    Fragment fragment(factor.tensor.name + ".rows", depth, tiling.type, out);
    forEachRow([&](const Expr &number, const Expr &) {
      forEachColumn(depth, [&](const Expr &tile, const Expr &half, const Expr &e) {
        bindings[Chain::depth->name] = e;
        out.store(fragment.at(number, tile, half),
                  out.let("loaded", substitute(element, bindings)));
      });
    });
    return operandOf(fragment);
  }

  /// Its pieces follow each other.
  [[nodiscard]] std::string operandOf(const Fragment &fragment) const {
    return tiling.pieces > 1 ? fragment.split(tiling.pieces) : fragment.pack();
  }

  void holdRows() {
    for (const Chain::Score &score : chain.scores) {
      const Chain::Factor &factor = score.held;
      int64_t depth = tiling.depthOf(score.streamed);
      bool byPairs = factor.tensor.type == tiling.type && !uses(factor.inside, Chain::row->name) &&
                     pairsRows(factor.tensor.layout, tiling.type, factor.indices);
      held.push_back(byPairs ? holdByPairs(factor, depth) : holdByElements(factor, depth));
    }
    if (!tiling.perRow.empty())
      perRow = out.registers("per_row", 2 * std::ssize(tiling.perRow));
    forEachRow([&](const Expr &number, const Expr &) {
      for (int k = 0; const Expr &value : tiling.perRow)
        out.store(load(perRow, {number + 2 * k++}), substitute(value, bindings));
    });
  }

  [[nodiscard]] Expr withinColumns(const Expr &column) const {
    return isInteger(out.simplified(less(column, integer(chain.columns))), 1)
               ? column
               : call("imin", {column, integer(chain.columns - 1)});
  }

  void tabulateColumns() {
    if (tiling.perColumn.empty())
      return;
    int64_t length = tiling.steps * step;
    perColumn =
        out.shared("per_column", std::ssize(tiling.perColumn) * length, tiling.operandBytes() / 4);
    out.stridedLoop("column", thread, length, threads, [&](const Expr &column) {
      bindings[Chain::column->name] = withinColumns(column);
      for (int k = 0; const Expr &value : tiling.perColumn)
        out.store(load(perColumn, {column + length * k++}), substitute(value, bindings));
    });
    out.intrinsic("block_barrier");
  }

  /// Before the step's products, so that the loads arrive meanwhile.
  void lookUpScores(const Expr &i) {
    perScore.clear();
    for (const Expr &read : chain.tables) {
      const Accumulators &held =
          perScore.emplace_back(tiling.instruction(), read->name, 1, 1, step / 8, lane, out);
      auto from = [&](const Expr &column) {
        bindings[Chain::column->name] = column;
        return substitute(read, bindings);
      };
      bool byPairs = chain.hasPairsOfColumns(read);
      forEachRow([&](const Expr &number, const Expr &) {
        forEachColumn(step, [&](const Expr &tile, const Expr &half, const Expr &within) {
          Expr column = i * step + within, to = held.at(number, tile, half);
          out.when(byPairs ? equal(half, integer(0)) : boolean(true), [&] {
            out.intrinsic("load_constant_if", {integer(byPairs ? 2 : 1), to, from(column),
                                               less(column, integer(chain.columns))});
          });
        });
      });
    }
  }

  [[nodiscard]] Expr fromAhead(const Expr &e, const Expr &number, const Expr &column,
                               const Expr &tile, const Expr &half) const {
    for (auto [read, held] : llvm::zip(chain.tables, perScore))
      if (sameExpr(e, read))
        return held.at(number, tile, half);
    for (int k = 0; k < std::ssize(tiling.perRow); ++k)
      if (sameExpr(e, tiling.perRow[k]))
        return load(perRow, {number + 2 * k});
    for (int k = 0; k < std::ssize(tiling.perColumn); ++k)
      if (sameExpr(e, tiling.perColumn[k]))
        return load(perColumn, {column + tiling.steps * step * k});
    std::vector<Expr> args;
    for (const Expr &arg : e->args)
      args.push_back(fromAhead(arg, number, column, tile, half));
    return args.empty() ? e : withArguments(e, std::move(args));
  }

  /// Calls `body` with each of a row's terms in step `i`.
  void forEachTerm(
      const Chain::Output &output, const Expr &i, const Expr &number,
      llvm::function_ref<void(const Reduction::Term &, const Expr &tile, const Expr &half)> body) {
    forEachColumn(step, [&](const Expr &tile, const Expr &half, const Expr &within) {
      Expr column = i * step + within;
      bindings[Chain::column->name] = withinColumns(column);
      for (int k = 0; k < std::ssize(chain.scores); ++k)
        bindings[Chain::score(k)->name] = scores->at(number, tile + k * step / 8, half);
      body({out.let("term",
                    substitute(fromAhead(output.term, number, column, tile, half), bindings)),
            less(column, integer(chain.columns))},
           tile, half);
    });
  }

  /// Four lanes share a row.
  void combineLanes(Combiner combiner, const Expr &place) {
    for (int mask : {1, 2})
      out.accumulate(combiner, place, {out.let("other", call("lane_xor", {place, integer(mask)}))});
  }

  /// Takes a step's terms into a maximum, and scales the sums that are about it.
  void raise(size_t maximum, const Expr &i, const Expr &number) {
    Expr peak = load(carried[maximum], {number}), before = out.let("before", peak);
    forEachTerm(chain.outputs[maximum], i, number,
                [&](const Reduction::Term &term, const Expr &, const Expr &) {
                  out.accumulate(Combiner::Max, peak, term);
                });
    combineLanes(Combiner::Max, peak);
    Expr running = bindings[Chain::running(maximum)->name] =
        out.let("running", select(equal(peak, real(-INFINITY)), real(0), peak));
    for (size_t k = 0; k < chain.outputs.size() && tiling.steps > 1; ++k) {
      if (chain.outputs[k].follows != static_cast<int>(maximum))
        continue;
      Expr ratio = out.let("ratio", call("exp", {before - running}));
      auto scale = [&](const Expr &sum) { out.store(sum, sum * ratio); };
      if (chain.outputs[k].kind == Kind::Sum)
        scale(load(carried[k], {number}));
      else
        forEachColumn(tiling.depthOf(chain.outputs[k].streamed),
                      [&](const Expr &tile, const Expr &half, const Expr &) {
                        scale(results->at(number, tile + firstTiles[k], half));
                      });
    }
  }

  /// The lanes that fill up the last vector are zeros.
  void storeBlocked(const Chain::Output &output, const Expr &row, const Expr &inside,
                    const Expr &value) {
    const Stage &stage = *output.stage;
    Bindings at = bindings;
    at[Chain::row->name] = row;
    out.when(both(inside, less(row, integer(roundUp(chain.rows, vectorLength)))), [&] {
      out.store(
          load(stage.name, {substitute(stage.layout.offsetOf(stage.shape, output.indices), at)}),
          select(less(row, integer(chain.rows)), value, real(0)));
    });
  }

  [[nodiscard]] static bool storesPairs(const Chain::Output &output) {
    return pairsRows(output.stage->layout, output.stage->type, output.indices);
  }

  void storePairs(const Chain::Output &output, const Fragment &fragment, int64_t tiles,
                  const Across &across) {
    const Stage &stage = *output.stage;
    std::string pairs = fragment.pack();
    out.intrinsic("transpose_matrices", {integer(2 * tiles), load(pairs, {integer(0)})});
    forEachPairOfRows(tiles, across, [&](const Expr &pair, const Bindings &at, const Expr &inside) {
      out.when(inside, [&] {
        out.intrinsic(
            "store_pair",
            {load(stage.name, {substitute(stage.layout.offsetOf(stage.shape, output.indices), at)}),
             load(pairs, {pair * 2})});
      });
    });
  }

  void multiplyScores(const Expr &i) {
    scores->clear();
    scores->awaiting([&] {
      for (const std::array<int, 2> &pair : pairsOf(tiling.pieces))
        for (int k = 0; k < std::ssize(chain.scores); ++k) {
          size_t factor = chain.scores[k].streamed;
          int64_t depth = tiling.depthOf(factor);
          out.loop("k", depth / 16, unrolled, [&](const Expr &terms) {
            scores->addHeld(
                k * step / 8, step / 8, load(held[k], {terms * 8 + pair[0] * depth / 2}),
                {slots.elementOf(i, factor, pair[1], terms * (16 * step)), integer(8 * step)}, 64,
                true);
          });
        }
    });
  }

  void multiplyTerms(const Expr &i, const std::map<size_t, std::string> &terms) {
    auto addTo = [&](const Accumulators &sums) {
      for (const std::array<int, 2> &pair : pairsOf(tiling.pieces))
        for (const auto &product : terms) {
          size_t factor = chain.outputs[product.first].streamed;
          out.loop("k", step / 16, unrolled, [&](const Expr &k) {
            sums.addHeld(firstTiles[product.first], tiling.depthOf(factor) / 8,
                         load(product.second, {k * 8 + pair[0] * step / 2}),
                         {slots.elementOf(i, factor, pair[1], k * 128), integer(64)}, 8 * step,
                         false);
          });
        }
    };
    if (sumsApart(chain, step, tiling.pieces))
      results->addApart(addTo);
    else
      results->awaiting([&] { addTo(*results); });
  }

  void takeStep(const Expr &i) {
    lookUpScores(i);
    slots.await(i);
    multiplyScores(i);
    std::map<size_t, Fragment> fragments;
    for (size_t k = 0; k < chain.outputs.size(); ++k)
      if (const Chain::Output &output = chain.outputs[k];
          output.kind == Kind::Product || (output.kind == Kind::Scores && storesPairs(output)))
        fragments.try_emplace(k, chain.outputs[k].stage->name + ".terms", step, tiling.type, out);
    forEachRow([&](const Expr &number, const Expr &row) {
      for (size_t k = 0; k < chain.outputs.size(); ++k) {
        const Chain::Output &output = chain.outputs[k];
        out.comment(printFormula(*output.stage));
        if (output.kind == Kind::Maximum) {
          raise(k, i, number);
          continue;
        }
        forEachTerm(output, i, number,
                    [&](const Reduction::Term &term, const Expr &tile, const Expr &half) {
                      if (output.kind == Kind::Sum)
                        out.accumulate(Combiner::Sum, load(carried[k], {number}), term);
                      else if (output.kind == Kind::Product)
                        out.store(fragments.at(k).at(number, tile, half),
                                  select(term.counts, term.value, real(0)));
                      else if (storesPairs(output))
                        out.store(fragments.at(k).at(number, tile, half),
                                  select(less(row, integer(chain.rows)), term.value, real(0)));
                      else
                        storeBlocked(output, row, term.counts, term.value);
                    });
      }
    });
    std::map<size_t, std::string> terms;
    for (const auto &[k, fragment] : fragments)
      if (chain.outputs[k].kind == Kind::Product)
        terms[k] = operandOf(fragment);
      else
        storePairs(chain.outputs[k], fragment, step / 8, {Chain::column, i * step, chain.columns});
    if (results)
      multiplyTerms(i, terms);
    slots.release(i);
  }

  void bindResults(size_t before, const Expr &number) {
    for (size_t earlier = 0; earlier < before; ++earlier)
      bindings[Chain::result(earlier)->name] = load(carried[earlier], {number});
  }

  void storeProduct(size_t k) {
    const Chain::Output &output = chain.outputs[k];
    const Stage &stage = *output.stage;
    int64_t depth = chain.streamed[output.streamed].depth, tiles = ceilDiv(depth, 8);
    std::optional<Fragment> fragment;
    if (storesPairs(output))
      fragment.emplace(stage.name + ".new", 8 * tiles, stage.type, out);
    forEachRow([&](const Expr &number, const Expr &row) {
      bindResults(k, number);
      forEachColumn(8 * tiles, [&](const Expr &tile, const Expr &half, const Expr &e) {
        bindings[Chain::depth->name] = e;
        bindings[combinedName] = results->at(number, tile + firstTiles[k], half);
        Expr value = substitute(output.value, bindings), inside = less(e, integer(depth));
        if (fragment)
          out.store(fragment->at(number, tile, half),
                    select(both(inside, less(row, integer(chain.rows))), value, real(0)));
        else
          storeBlocked(output, row, inside, value);
      });
    });
    if (fragment)
      storePairs(output, *fragment, tiles, {Chain::depth, integer(0), depth});
  }

  void finish(size_t k) {
    const Chain::Output &output = chain.outputs[k];
    if (output.kind == Kind::Scores)
      return;
    if (output.kind == Kind::Product)
      return storeProduct(k);
    forEachRow([&](const Expr &number, const Expr &row) {
      bindResults(k, number);
      Expr combined = bindings[combinedName] = load(carried[k], {number});
      if (output.kind == Kind::Sum)
        combineLanes(Combiner::Sum, combined);
      out.store(combined, substitute(output.value, bindings));
      out.when(both(equal(lane % 4, integer(0)), less(row, integer(chain.rows))), [&] {
        out.store(load(output.stage->name,
                       {substitute(rowMajorIndex(output.indices, output.stage->shape), bindings)}),
                  combined);
      });
    });
  }

  const ChainTiling &tiling;
  const Chain &chain;
  int64_t step, threads;
  Builder &out;
  ChainSlots slots;
  Expr thread = variable("thread"), lane = thread % warpSize, firstRow;
  Bindings bindings;
  std::optional<Accumulators> scores, results;
  std::vector<std::string> held;    ///< Per score.
  std::vector<std::string> carried; ///< Per output that reduces a row: a register for each of two.
  std::vector<int64_t> firstTiles;  ///< Per output that is a product, among the results.
  std::string perRow, perColumn;
  std::vector<Accumulators> perScore; ///< A step's values of each of the chain's tables.
};

} // namespace

std::string emitChain(const PartSchedule &part, const Dataflow &dataflow, const Target &target,
                      Kernel &kernel) {
  std::optional<Chain> chain = chainOf(part, dataflow);
  if (!chain || chain->outputs.empty())
    failAt(part.location, "these stages are no chain of products under one loop");
  ChainTiling tiling(*chain, part, target);
  if (const char *reason = tiling.whyIllegal())
    failAt(part.location, "{}", reason);
  kernel.blocks = chain->batches * tiling.rowTiles;
  kernel.threads = part.threads;
  kernel.resident = part.resident;
  kernel.sharedBytes = tiling.sharedBytes();
  Builder out(kernel.body, {{"block", kernel.blocks}, {"thread", kernel.threads}});
  for (const std::string &argument : kernel.arguments)
    out.reserve(argument);
  ChainEmitter(tiling, out).emit();
  return formatted("{} blocks with {} warps on tensor cores ({}{}): a chain over {} rows, in {} "
                   "steps of {} columns through {} slots",
                   kernel.blocks, tiling.warps, tiling.instruction().name,
                   tiling.pieces > 1 ? formatted(", on floats in {} pieces", tiling.pieces) : "",
                   16 * tiling.warps, tiling.steps, tiling.schedule.step, tiling.schedule.slots);
}

} // namespace fusec::tiling
