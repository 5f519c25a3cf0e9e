#include "passes/chain/ChainSlots.h"

namespace fusec::tiling {

ChainSlots::ChainSlots(const ChainTiling &tiling, Builder &out)
    : tiling(tiling), chain(tiling.chain), slots(tiling.schedule.slots),
      threads(tiling.warps * warpSize), vectorsOfStep(tiling.schedule.step / vectorLength),
      out(out), ring(tiling.type, tiling.ringBytes(), out) {
  if (tiling.pieces > 1)
    pieces = out.shared("pieces", tiling.pieces * tiling.slotElements(), tiling.ringBytes() / 4, {},
                        ElementType::Bf16);
}

Expr ChainSlots::inSlot(const Expr &step, size_t factor, const Expr &offset) const {
  return load(ring.slots, {step % slots * tiling.slotElements() + tiling.startOf(factor) + offset});
}

Expr ChainSlots::elementOf(const Expr &step, size_t factor, int piece, const Expr &offset) const {
  return pieces.empty()
             ? inSlot(step, factor, offset)
             : load(pieces, {offset + (piece * tiling.slotElements() + tiling.startOf(factor))});
}

Expr ChainSlots::inCoreMatrices(size_t factor, const Expr &vector) const {
  Expr e = vector % tiling.depthOf(factor), column = vector / tiling.depthOf(factor);
  return ((e / 8 * vectorsOfStep + column) * 8 + e % 8) * vectorLength;
}

void ChainSlots::open(Expr ofBlock) {
  batch = std::move(ofBlock);
  out.when(less(threadIndex, integer(slots)), [&] {
    for (const std::string &barriers : {ring.full, ring.free})
      out.intrinsic("open_barrier", {load(barriers, {threadIndex}), integer(threads)});
  });
  out.intrinsic("block_barrier");
  if (tiling.target.arch >= 90)
    out.intrinsic("await_previous_kernel");
  out.loop("i", std::min<int64_t>(slots, tiling.steps), Builder::Loop::Unrolled,
           [&](const Expr &step) { fill(step); });
}

void ChainSlots::fill(const Expr &step) {
  int64_t lanes = copyBytes / elementBytes(tiling.type), copiesOfVector = vectorLength / lanes;
  for (size_t k = 0; k < chain.streamed.size(); ++k) {
    const Chain::Factor &factor = chain.streamed[k];
    int64_t depth = tiling.depthOf(k), copies = depth * vectorsOfStep * copiesOfVector;
    out.stridedLoop("copy", threadIndex, copies, threads, [&](const Expr &copy) {
      Expr vector = copy / copiesOfVector, lane = copy % copiesOfVector * lanes;
      Bindings at{{Chain::batch->name, batch},
                  {Chain::depth->name, vector % depth},
                  {Chain::column->name, step * vectorsOfStep + vector / depth}};
      Expr wanted = both(both(factor.inside, less(Chain::depth, integer(factor.depth))),
                         both(less(Chain::column, integer(ceilDiv(chain.columns, vectorLength))),
                              factor.tensor.hasVector(factor.indices)));
      out.intrinsic(
          "copy_or_clear",
          {inSlot(step, k,
                  pieces.empty() ? inCoreMatrices(k, vector)
                                 : vector * vectorLength + swizzled(vector, lane)),
           load(factor.tensor.name,
                {substitute(factor.tensor.vectorIndex(factor.indices), at) * vectorLength + lane}),
           withoutRepeats(out.simplified(substitute(wanted, at)))});
    });
  }
  out.intrinsic("arrive_after_copies", {load(ring.full, {step % slots})});
}

void ChainSlots::split(const Expr &step) {
  for (size_t k = 0; k < chain.streamed.size(); ++k)
    out.stridedLoop(
        "vector", threadIndex, tiling.depthOf(k) * vectorsOfStep, threads, [&](const Expr &vector) {
          auto from = [&](int lane) {
            return inSlot(step, k, vector * vectorLength + swizzled(vector, integer(lane)));
          };
          out.intrinsic("split_from_slot", {integer(tiling.pieces), integer(tiling.slotElements()),
                                            elementOf(step, k, 0, inCoreMatrices(k, vector)),
                                            from(0), from(vectorLength / 2)});
        });
}

void ChainSlots::await(const Expr &step) {
  out.intrinsic("await_barrier", {load(ring.full, {step % slots}), step / slots % 2});
  if (pieces.empty())
    return;
  if (tiling.steps > 1)
    out.intrinsic("block_barrier");
  split(step);
  out.intrinsic("block_barrier");
  out.when(less(step + slots, integer(tiling.steps)), [&] { fill(step + slots); });
}

void ChainSlots::release(const Expr &step) {
  if (!pieces.empty() || slots >= tiling.steps)
    return;
  out.intrinsic("arrive_at_barrier", {load(ring.free, {step % slots})});
  out.comment("The slot of the step before, so that warps may be a step apart.");
  out.when(both(less(integer(0), step), less(step + (slots - 1), integer(tiling.steps))), [&] {
    Expr next = out.let("next", step + (slots - 1), tiling.steps + slots);
    out.intrinsic("await_barrier", {load(ring.free, {next % slots}), (next / slots + 1) % 2});
    fill(next);
  });
}

} // namespace fusec::tiling
