#include "passes/tile/PassSearch.h"

namespace fusec::tiling {
namespace {

constexpr int64_t longestChunk = 32, longestUnroll = 8;
/// With so many, a multiprocessor has sixteen warps.
constexpr int64_t usualRegisters = 128;
/// Of a patch's arithmetic, for all its lanes. A longer loop leaves the instruction cache.
constexpr double mostInstructions = 4000;

/// The smallest patch in which the remainders of subscripts are constants, if that is not too long.
Size2D leastPatch(const PartContext &context) {
  constexpr int64_t mostSide = 4;
  Size2D divisors = Patch(context, {1, 1}).divisors;
  Size2D least{std::min(divisors[0], mostSide), std::min(divisors[1], mostSide)};
  return least != Size2D{1, 1} && Patch(context, least).cost() > mostUnrolled ? Size2D{1, 1}
                                                                              : least;
}

class PassSearch {
public:
  PassSearch(const PartContext &context, const TileCost &cost)
      : context(context), cost(cost), least(leastPatch(context)),
        interleaves(sumsInnermost(context)) {}

  Candidates run() {
    PatchLoad unit = traced({1, 1});
    consider(unit, least);
    if (unit.instructions > mostUnrolled || whyMisfit(context, times({1, 2}), longestPassPatch))
      return best;
    PatchLoad wide = traced({1, 2});
    if (wide.fetches >= 2 * unit.fetches) // Its pixels share no loads.
      return best;
    PatchLoad tall = traced({2, 1}), square = traced({2, 2});
    for (int64_t h : evenTiles(unit.patches[0], 1, longestPassPatch))
      for (int64_t w : evenTiles(unit.patches[1], 1, longestPassPatch))
        if (h * w > 1 && !whyMisfit(context, times({h, w}), longestPassPatch))
          consider(unit.grown(wide, tall, square, {h, w}), times({h, w}));
    return best;
  }

private:
  [[nodiscard]] Size2D times(Size2D factors) const {
    return {least[0] * factors[0], least[1] * factors[1]};
  }
  [[nodiscard]] PatchLoad traced(Size2D factors) const {
    return {Patch(context, times(factors)), context};
  }

  void consider(const PatchLoad &load, Size2D patch) {
    for (int64_t lanes = load.mostLanes; lanes >= load.fewestLanes; lanes /= 2) {
      if (passThreads(load, {lanes}) > mostBlockThreads ||
          (patch != least && load.instructions * static_cast<double>(lanes) > mostInstructions))
        continue;
      for (int64_t h : evenTiles(load.patches[0], 1, longestChunk))
        for (int64_t w : evenTiles(load.patches[1], 1, longestChunk))
          for (int64_t most = 1; most <= longestUnroll; most *= 2)
            for (Size2D unroll : unrollsOf({h, w}, most))
              price(load, {lanes, patch, unroll, {h, w}, interleaves && patch[1] == 1});
    }
  }

  /// Beyond the usual registers, fewer warps hide each other's waits. Only the work that a larger
  /// patch saves is worth that, and nothing is worth spilling.
  void price(const PatchLoad &load, const ThreadSchedule &threads) {
    int64_t registers = streamingRegisters(load, threads);
    int64_t allowed =
        threads.unroll == Size2D{1, 1} ? mostThreadRegisters - spareRegisters : usualRegisters;
    allowed = std::min(allowed, registersPerProcessor / passThreads(load, threads));
    auto beyond = [&](int64_t limit) {
      return static_cast<double>(std::max<int64_t>(registers - limit, 0));
    };
    double crowding = 1 + beyond(usualRegisters) / 256 + beyond(allowed) / 32;
    offer(best, {.threads = threads,
                 .cycles = cost.streaming(load, threads) * crowding,
                 .spilling = crowding});
  }

  const PartContext &context;
  const TileCost &cost;
  Size2D least;
  bool interleaves;
  Candidates best;
};

} // namespace

Candidates passCandidates(const PartContext &context, const TileCost &cost) {
  return PassSearch(context, cost).run();
}

} // namespace fusec::tiling
