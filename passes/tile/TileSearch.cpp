#include "passes/tile/TileSearch.h"

#include "ir/support/Parallel.h"
#include "passes/tile/PassSearch.h"

#include <llvm/ADT/STLExtras.h>

#include <queue>

namespace fusec::tiling {
namespace {

/// Registers that an epilogue has for loads, beside the sums.
constexpr int64_t epilogueRegisters = 32;
/// And those that it needs for addresses and the values in flight.
constexpr int64_t workingRegisters = 56;

/// Of a thread, unless the warps that copy give it theirs.
int64_t evenShareOfRegisters(int warps) {
  return std::min(evenRegisters,
                  registersPerProcessor / (copyingThreads + int64_t{warps} * warpSize));
}

int64_t spareInEpilogue(const Tiling &tiling, const Target &target) {
  int warps = tiling.schedule.warps();
  return (movesRegisters(warps, tiling.accumulators(), target) ? multiplyingRegisters
                                                               : evenShareOfRegisters(warps)) -
         tiling.accumulators() - workingRegisters;
}

/// The longest that gives no block more tiles. Longer ones than `mostTiles` save little more, and
/// spread the blocks over more of a map than the cache holds.
Size2D longestRun(const Tiling &tiling, int64_t processors) {
  constexpr int64_t mostTiles = 8;
  auto length = [&](int axis) { return tiling.schedule.units[axis] > 1 ? 1 : tiling.count(axis); };
  Size2D best{1, 1};
  for (int64_t w = std::min(length(wAxis), mostTiles); w >= 1; --w)
    for (int64_t h = 1; h * w <= mostTiles; ++h)
      if (length(hAxis) % h == 0 && length(wAxis) % w == 0 && h * w > best[0] * best[1] &&
          ceilDiv(tiling.tiles, processors) % (h * w) == 0)
        best = {h, w};
  return best;
}

/// It loads early what there are registers for.
ThreadSchedule epilogueThreads(const Tiling &tiling, const PatchLoad &load, const Target &target) {
  const ProductSchedule &product = tiling.schedule;
  ThreadSchedule threads;
  for (int axis : {0, 1})
    threads.chunk[axis] = product.perUnit[hAxis + axis] / load.productScale[axis];
  int64_t spare = spareInEpilogue(tiling, target) -
                  (tiling.tilesInRun() > 1 ? (tiling.chunks() - 1) * load.carried : 0);
  int64_t perPatch = load.fetchedBytes * threads.lanes / 4;
  int64_t fetched = tiling.chunks() * threads.chunk[0] * threads.chunk[1] * perPatch;
  int64_t lookedUp =
      2 * tiling.rowTiles * load.scalarLookups + tiling.chunks() * load.laneLookups * threads.lanes;
  threads.earlyLookups = lookedUp > 0 && lookedUp <= spare;
  threads.earlyFetches = fetched > 0 && lookedUp + fetched <= spare;
  int64_t most =
      threads.earlyFetches ? fetched : epilogueRegisters / std::max<int64_t>(perPatch, 1);
  threads.unroll = std::ranges::max(unrollsOf(threads.chunk, most), {},
                                    [](const Size2D &unroll) { return unroll[0] * unroll[1]; });
  return threads;
}

/// Calls `visitor` with each way to share out a tile's result among units.
void forEachUnitLayout(const ProductForm &form, ProductSchedule schedule, int mostWarps,
                       bool isTall, llvm::function_ref<void(const ProductSchedule &)> visitor) {
  auto rows = schedule.warpgroups ? evenTiles(form.extent(rowAxis), 64, isTall ? 128 : 64)
                                  : evenTiles(form.extent(rowAxis), 16, 64);
  std::array axes = form.sumsVectors ? std::array{rowAxis, yAxis, channelAxis, vectorAxis}
                                     : std::array{rowAxis, hAxis, wAxis, vectorAxis};
  Sizes counts{1, 2, 4, 8};
  // A sum over vectors has few registers for three, which only pay for the rows of a concatenation.
  bool takesThree =
      !form.sumsVectors || (!form.left.others.empty() && ceilDiv(form.extent(rowAxis), 64) == 3);
  Sizes alongRows = schedule.warpgroups && takesThree ? Sizes{1, 2, 3} : counts;
  for (int64_t perUnit : rows) {
    schedule.perUnit[rowAxis] = perUnit;
    for (int64_t a : alongRows)
      for (int64_t b : form.sumsVectors ? Sizes{1, form.extent(yAxis)} : counts)
        for (int64_t c : counts)
          for (int64_t d : form.sumsVectors ? Sizes{1} : counts) {
            std::array<int64_t, 4> units{a, b, c, d};
            bool idle = (a - 1) * perUnit >= form.extent(rowAxis);
            for (size_t i = 0; i < axes.size(); ++i) {
              schedule.units[axes[i]] = units[i];
              idle |= units[i] > form.extent(axes[i]);
            }
            if (!idle && schedule.warps() <= mostWarps)
              visitor(schedule);
          }
  }
}

/// Calls `visitor` with each size of a unit's share and of a step.
void forEachTile(const ProductForm &form, const Size2D &scale, ProductSchedule schedule,
                 const MatrixInstruction &instruction,
                 llvm::function_ref<void(ProductSchedule &)> visitor) {
  TileSizes &size = schedule.perUnit;
  auto share = [&](int axis) { return ceilDiv(form.extent(axis), schedule.units[axis]); };
  auto wholeOrOne = [&](int axis) {
    return form.extent(axis) == schedule.units[axis] ? Sizes{1} : Sizes{form.extent(axis), 1};
  };
  // The column tiles that a thread's registers hold.
  int64_t sums = form.sumsVectors || schedule.warps() <= 8
                     ? mostAccumulators(8)
                     : evenShareOfRegisters(schedule.warps()) - workingRegisters;
  int64_t room = sums / instruction.registersPerSum() / 4 * instruction.rows() / size[rowAxis];
  for (int64_t x : wholeOrOne(xAxis))
    for (int64_t y : wholeOrOne(yAxis)) {
      size[xAxis] = x;
      size[yAxis] = y;
      if (x == 1 && form.extent(xAxis) > 1 && schedule.tile(yAxis) > 1)
        continue;
      Sizes depths =
          form.sumsVectors
              ? evenTiles(share(channelAxis), vectorLength, room * vectorLength / (x * y))
              : evenTiles(form.extent(channelAxis), 2 * termsPerVector(schedule),
                          x * y > 1                   ? 32
                          : instruction.takesPieces() ? mostTermsApart
                                                      : 128);
      for (int64_t channels : llvm::ArrayRef<int64_t>(depths).take_back(4))
        for (int64_t h : evenTiles(share(hAxis), scale[0], form.sumsVectors ? 8 : 4))
          for (int64_t w : evenTiles(share(wAxis), scale[1], form.sumsVectors ? 16 : room / h)) {
            Sizes vectors = form.sumsVectors ? Sizes{1, 2, 4, 8}
                                             : evenTiles(share(vectorAxis), 1, room / (h * w));
            for (int64_t vector : llvm::ArrayRef<int64_t>(vectors).take_back(4)) {
              size[channelAxis] = channels;
              size[hAxis] = h;
              size[wAxis] = w;
              size[vectorAxis] = vector;
              visitor(schedule);
            }
          }
    }
}

} // namespace

const Candidates &TileSearch::productCandidates(const PartSchedule &part, int64_t processors,
                                                int mostWarps) {
  PartContext context = contextOf(part);
  ProductForm plain = *formOf(context, false);
  PatchLoad load = plain.sumsVectors ? PatchLoad() : PatchLoad(Patch(context, {1, 1}), context);
  std::string key = formatted(
      "{} {} {} {} {} {} {} {} {} {} {} {} {} {} {}", plain.sumsVectors, plain.isSparse, processors,
      mostWarps, static_cast<int>(context.targetOfProduct(target).precision), load.fetchedBytes,
      load.storedBytes, load.instructions, load.fetches, load.stores, load.laneSums,
      load.laneLookups, load.scalarLookups, load.productScale[0], load.productScale[1]);
  key += formatted(" {} {} {} {} {} {}", plain.prologue.lookups, load.carried, plain.isTransposed,
                   plain.prologue.inputs, plain.prologue.instructions, plain.prologue.stores);
  for (size_t axis = 0; axis < plain.axes.size(); ++axis)
    key += formatted(" {}{}", plain.extent(static_cast<int>(axis)), plain.summed[axis] ? "+" : "");
  for (const Window &window : plain.windows)
    key += formatted(" {} {}", window.stride, window.dilation);
  std::unique_lock lock(mutex);
  auto &entry = searched[key];
  lock.unlock();
  std::call_once(entry.first, [&] {
    entry.second = searchProduct(context, load, processors, mostWarps, false);
    if (plain.isSparse)
      entry.second =
          weighSparse(entry.second, searchProduct(context, load, processors, mostWarps, true));
  });
  return entry.second;
}

/// The best of the other kind keeps a rank, so that the tuner measures it.
Candidates TileSearch::weighSparse(const Candidates &dense, const Candidates &packed) const {
  if (dense.empty() || packed.empty())
    return dense.empty() ? packed : dense;
  Candidates best = sparse.value_or(packed[0].cycles < dense[0].cycles) ? packed : dense;
  if (!sparse) {
    best.resize(std::min(best.size(), ranks - 1));
    const Candidate &other = (best[0].product.sparse ? dense : packed)[0];
    best.insert(best.begin() + 1, other);
  }
  for (Candidate &own : best)
    own.product.passedOver = static_cast<int64_t>((own.product.sparse ? dense : packed)[0].cycles);
  return best;
}

Candidates TileSearch::searchProduct(const PartContext &context, const PatchLoad &load,
                                     int64_t processors, int mostWarps, bool isSparse) const {
  Target own = context.targetOfProduct(target);
  TileCost ownCost(own, coefficientsFor(target));
  Candidates best;
  auto consider = [&](const ProductForm &form, ProductSchedule &schedule) {
    schedule.slots = 1;
    schedule.blocks = 1;
    schedule.run = {1, 1};
    if (whyIllegal(form, schedule, own))
      return;
    Tiling tiling(form, schedule, own);
    // Parts beside it may have as many warps.
    if (form.sumsVectors && tiling.accumulators() > mostAccumulators(mostWarps))
      return;
    if (load.carried > 0 && (tiling.chunks() - 1) * load.carried <= spareInEpilogue(tiling, target))
      schedule.run = longestRun(tiling, processors);
    if (!form.sumsVectors)
      schedule.blocks = ceilDiv(tiling.tiles, ceilDiv(tiling.tiles, processors));
    schedule.slots = static_cast<int>(
        std::min({target.sharedBytes / tiling.sharedBytes(), mostSlots, tiling.turns()}));
    // With a multiple of the steps, each slot could keep its weights.
    if (!form.sumsVectors && schedule.slots > tiling.steps) {
      int most = std::exchange(schedule.slots,
                               static_cast<int>(schedule.slots / tiling.steps * tiling.steps));
      if (!tiling.keepsWeights())
        schedule.slots = most;
    }
    Candidate made{schedule, {}, 0, {}, tiling.tiles, tiling.steps};
    double share = static_cast<double>(tiling.tiles) / static_cast<double>(processors);
    if (form.sumsVectors) { // Its sum will be split to fill the device, and then be added up.
      made.tile = ownCost.block(tiling, load, made.threads, 1);
      made.cycles = share * made.tile.step * static_cast<double>(tiling.steps) +
                    std::max(share, 1.0) * (made.tile.fill + 2 * made.tile.epilogue);
      // Among equals, the one that takes the samples in the order of the kernels around it.
      made.cycles +=
          schedule.gathersTaps ? 0 : static_cast<double>(schedule.tile(vectorAxis)) / 1024;
    } else {
      made.threads = epilogueThreads(tiling, load, target);
      made.tile = ownCost.block(tiling, load, made.threads, std::min(share, 1.0));
      made.cycles = made.tile.fill + static_cast<double>(tiling.turns()) * made.tile.step +
                    static_cast<double>(tiling.rounds()) * made.tile.epilogue;
    }
    offer(best, made, form.sumsVectors ? 1 : 1.01); // Those that seem alike may split differently.
  };
  // Tall tiles pay where columns cost more to bring than rows: beside sparse ones, or through a
  // prologue. An epilogue that fetches has no registers for so many rows.
  bool isTall = isSparse || (!context.product.prologue.empty() && load.fetches <= 1);
  for (bool gathers : {false, true}) {
    if (gathers && (isSparse || !context.product.prologue.empty() ||
                    formOf(context, false)->extent(channelAxis) >= 16))
      break;
    std::optional<ProductForm> form = formOf(context, gathers);
    for (bool warpgroups : {true, false}) {
      ProductSchedule schedule{context.product.stage, warpgroups, gathers};
      schedule.sparse = isSparse;
      const auto *instruction = findInstruction(own, schedule.warpsPerUnit(), isSparse);
      if (form && instruction)
        forEachUnitLayout(*form, schedule, mostWarps, isTall, [&](const ProductSchedule &units) {
          forEachTile(*form, load.productScale, units, *instruction,
                      [&](ProductSchedule &sized) { consider(*form, sized); });
        });
    }
  }
  return best;
}

/// Tries lengths for the blocks of sums over vectors. Short ones share out the device evenly, and
/// long ones leave few partial sums.
double TileSearch::chooseRuns(std::vector<PartSchedule> &parts, const Candidates &chosen) const {
  double work = 0, least = INFINITY;
  for (const Candidate &of : chosen)
    work += of.tile.step * static_cast<double>(of.tiles * of.steps) / target.processors;
  for (double length = 1.5 * work; length > work / 8; length *= 0.97) {
    std::vector<std::pair<double, int64_t>> blocks; // Their cycles, and how many.
    std::vector<int64_t> splits;
    double bytes = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      const Candidate &of = chosen[i];
      auto steps = std::clamp<int64_t>(static_cast<int64_t>(length / of.tile.step), 1, of.steps);
      splits.push_back(ceilDiv(of.steps, steps));
      steps = ceilDiv(of.steps, splits.back());
      blocks.emplace_back(of.tile.step * static_cast<double>(steps + 1) + of.tile.epilogue,
                          of.tiles * splits.back());
      bytes +=
          4.0 * static_cast<double>(
                    splits.back() *
                    elementCount(contextOf(parts[i]).stage(parts[i].tiles->product.stage).shape));
    }
    std::vector<std::pair<double, int64_t>> longestFirst = blocks;
    std::ranges::sort(longestFirst, std::greater());
    std::priority_queue<double, std::vector<double>, std::greater<>> ends(
        std::greater<>(), std::vector<double>(target.processors));
    double end = 0;
    for (auto [cycles, count] : longestFirst)
      for (; count > 0; --count) {
        double next = ends.top() + cycles;
        ends.pop();
        ends.push(next);
        end = std::max(end, next);
      }
    if (end + cost.moving(bytes) >= least)
      continue;
    least = end + cost.moving(bytes);
    for (size_t i = 0; i < parts.size(); ++i) {
      parts[i].tiles->product.splits = splits[i];
      parts[i].tiles->product.blocks = blocks[i].second;
      // The blocks of longer parts start first, and the longest stands for the whole kernel.
      parts[i].cycles = static_cast<int64_t>(blocks[i].first / longestFirst[0].first * end);
    }
  }
  std::ranges::stable_sort(parts, std::greater(), &PartSchedule::cycles);
  return least;
}

/// Three warpgroups suit the three rows of a filter, but leave mma.sync too few registers. With an
/// epilogue, they would also take those of the parts beside them.
int TileSearch::mostWarpsFor(llvm::ArrayRef<PartSchedule> parts) const {
  PartContext first = contextOf(parts[0]);
  return findInstruction(first.targetOfProduct(target), 4) &&
                 (parts.size() == 1 || formOf(first, false)->sumsVectors)
             ? 12
             : 8;
}

/// Parts either follow each other on all multiprocessors, or share those out by their times.
std::vector<Candidates> TileSearch::shareDevice(const std::vector<PartSchedule> &parts,
                                                bool sumsVectors) {
  int mostWarps = mostWarpsFor(parts);
  std::vector<Candidates> inTurn(parts.size()), atOnce(parts.size());
  onThreads(parts.size(), [&](size_t i) {
    inTurn[i] = productCandidates(parts[i], target.processors, mostWarps);
  });
  double total = 0, longest = 0;
  for (auto [part, candidates] : llvm::zip(parts, inTurn)) {
    if (candidates.empty())
      fail("no tiles of '{}' fit into {} of shared memory", part.tiles->product.stage,
           formatBytes(static_cast<double>(target.sharedBytes)));
    total += candidates[0].cycles;
  }
  if (parts.size() == 1 || std::ssize(parts) > target.processors)
    return inTurn;
  onThreads(parts.size(), [&](size_t i) {
    double share = inTurn[i][0].cycles / total * target.processors;
    atOnce[i] =
        productCandidates(parts[i], std::max<int64_t>(static_cast<int64_t>(share), 1), mostWarps);
  });
  for (const Candidates &candidates : atOnce)
    longest = std::max(longest, candidates[0].cycles);
  return sumsVectors || longest < total ? atOnce : inTurn;
}

double TileSearch::cyclesAlone(const PartSchedule &part) {
  if (part.multiplies() && productCandidates(part, target.processors, mostWarpsFor({part})).empty())
    return INFINITY;
  std::vector<PartSchedule> parts{part};
  schedule(parts, 0);
  return estimatorOf(contextOf(parts[0]), target)(coefficientsFor(target));
}

int TileSearch::schedule(std::vector<PartSchedule> &parts, int rank) {
  bool sumsVectors = parts[0].multiplies() && formOf(contextOf(parts[0]), false)->sumsVectors;
  std::vector<Candidates> all =
      parts[0].multiplies() ? shareDevice(parts, sumsVectors)
                            : std::vector<Candidates>(1, passCandidates(contextOf(parts[0]), cost));
  size_t count = std::ranges::max_element(all, {}, &Candidates::size)->size();
  std::multimap<double, std::vector<PartSchedule>> ranked;
  for (size_t r = 0; r < count; ++r) {
    std::vector<PartSchedule> tried = parts;
    Candidates chosen;
    for (size_t i = 0; i < parts.size(); ++i) {
      Candidate &own = chosen.emplace_back(all[i][std::min(r, all[i].size() - 1)]);
      own.product.stage = parts[i].tiles->product.stage;
      own.product.prologue = parts[i].tiles->product.prologue;
      tried[i].tiles->product = own.product;
      tried[i].tiles->threads = own.threads;
      tried[i].cycles = static_cast<int64_t>(own.cycles / own.spilling);
    }
    // A sum of few long steps cannot be split evenly, which the candidates' order does not know.
    double key = sumsVectors ? chooseRuns(tried, chosen) : static_cast<double>(r);
    ranked.emplace(key, std::move(tried));
  }
  parts = std::next(ranked.begin(), std::min<int64_t>(rank, std::ssize(ranked) - 1))->second;
  return static_cast<int>(count);
}

} // namespace fusec::tiling
