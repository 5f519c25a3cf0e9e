#include "passes/tile/EmitProduct.h"

#include "passes/tile/TileCost.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

using Unrolling = Statement::Loop;

const Expr laneIndex = variable("thread") % 32;

/// Whether what all blocks' epilogues fetch for one tile outlasts what passes through meanwhile.
bool staysInCache(const PatchLoad &load, const Tiling &tiling, const ThreadSchedule &threads,
                  const Target &target) {
  int64_t perThread =
      load.fetchedBytes * threads.lanes * threads.chunk[0] * threads.chunk[1] * tiling.chunks();
  int64_t all = perThread * tiling.schedule.warps() * warpSize * tiling.schedule.blocks;
  return fitsCache(2 * static_cast<double>(all), target, coefficientsFor(target));
}

/// The axes of the weights, from the least stride to the largest.
std::vector<int> packingOrder(const ProductForm &form) {
  auto place = [&](int moved) {
    Bindings axes;
    for (int axis = 0; axis < static_cast<int>(form.axes.size()); ++axis)
      axes[form.axes[axis].name] = integer(axis == moved ? 1 : 0);
    return simplify(substitute(rowMajorIndex(form.left.indices, form.left.tensor.shape), axes), {})
        ->integer;
  };
  std::vector<int> order;
  for (int axis = 0; axis < static_cast<int>(form.axes.size()); ++axis)
    if (movesWeights(axis))
      order.push_back(axis);
  std::ranges::stable_sort(order, {}, [&](int axis) { return std::abs(place(axis) - place(-1)); });
  return order;
}

} // namespace

ProductEmitter::ProductEmitter(const PartContext &context, const Target &target, std::string packed)
    : form(*formOf(context, context.product.gathersTaps)),
      tiling(form, context.product, context.targetOfProduct(target)), context(context),
      schedule(context.product), target(context.targetOfProduct(target)),
      type(planning::operandType(this->target.precision)), packed(std::move(packed)) {}

Ring::Ring(ElementType type, int64_t sharedBytes, Builder &out)
    : full(out.shared("full", mostSlots, 0, {}, ElementType::I64)),
      free(out.shared("emptied", mostSlots, barrierWords / 4, {}, ElementType::I64)),
      slots(out.shared("slots", (sharedBytes - 4 * barrierWords) / elementBytes(type), barrierWords,
                       {}, type)) {}

void Ring::declareEarlierBarriers(bool hasTwoSteps, Builder &out) {
  copied = out.shared("copied", mostSlots, barrierWords / 2, {}, ElementType::I64);
  if (hasTwoSteps)
    computed = out.shared("computed", mostSlots, barrierWords / 4 * 3, {}, ElementType::I64);
}

void ProductEmitter::openRing(Ring arrays, const Expr &block, bool hasWeights, Builder &out) {
  ring = std::move(arrays);
  hasFirstWeights = hasWeights && !form.sumsVectors && target.arch >= 90;
  out.when(less(threadIndex, integer(schedule.slots)), [&] {
    for (const std::string &barriers : {ring.full, ring.copied, ring.computed})
      if (!barriers.empty())
        out.intrinsic("open_barrier", {load(barriers, {threadIndex}), integer(copyingThreads)});
    out.intrinsic("open_barrier",
                  {load(ring.free, {threadIndex}), integer(int64_t{schedule.warps()} * warpSize)});
    if (hasFirstWeights) // The thread that has opened a slot's barriers does so for that slot.
      out.when(less(threadIndex, integer(tiling.turns())), [&] {
        inTurn(threadIndex, block, out, [&](Progress &at) { copyWeightsInBulk(at, out); });
      });
  });
}

/// Neighbouring numbers differ first in the axes along which tiles share an operand.
void ProductEmitter::decode(const Expr &number, bool summed, Progress &at, Builder &out) const {
  std::vector<int> order{rowAxis, channelAxis, xAxis, yAxis, wAxis, hAxis};
  for (int axis = tileAxisCount; axis < static_cast<int>(form.axes.size()); ++axis)
    order.push_back(axis);
  order.push_back(vectorAxis);
  bool turns = !summed && context.cache.backwards && !form.sumsVectors;
  int64_t runs = tiling.runs();
  Digits digits(out, turns ? out.let("turned", integer(runs - 1) - number, runs) : number);
  for (int axis : order) {
    if (form.summed[axis] != summed)
      continue;
    std::string name = form.axes[axis].name;
    int64_t run = axis == hAxis || axis == wAxis ? schedule.run[axis - hAxis] : 1;
    at.tile[axis] = digits.next(name + (run > 1 ? "_run" : "_tile"), tiling.count(axis) / run);
    if (run > 1)
      at.tile[axis] =
          out.let(name + "_tile",
                  at.tile[axis] * run + at.round / (axis == hAxis ? schedule.run[1] : 1) % run,
                  tiling.count(axis));
  }
  if (!summed)
    at.split = digits.next("split", schedule.splits);
}

void ProductEmitter::inRound(const Expr &round, const Expr &block, Builder &out,
                             ProgressBody body) const {
  Expr number = round / tiling.tilesInRun() * schedule.blocks + block;
  out.when(less(number, integer(tiling.runs())), [&] {
    Progress at{std::vector<Expr>(form.axes.size()), {}, round};
    decode(out.let("tile", number, tiling.runs()), false, at, out);
    body(at);
  });
}

/// The last parts of a split sum may have fewer steps.
void ProductEmitter::inStep(const Expr &i, Progress &at, Builder &out, Builder::Body body) const {
  bool inOrder = form.sumsVectors && context.cache.inOrder;
  Expr term = inOrder ? i * schedule.splits + at.split : at.split * tiling.stepsPerSplit() + i;
  out.when(less(term, integer(tiling.steps)), [&] {
    at.term = out.let("term",
                      inOrder && context.cache.backwards ? integer(tiling.steps - 1) - term : term,
                      tiling.steps);
    decode(at.term, true, at, out);
    Digits digits(out, at.turn);
    at.slot = digits.next("ring_slot", schedule.slots);
    at.parity = digits.next("parity", 2);
    body();
  });
}

void ProductEmitter::inTurn(const Expr &turn, const Expr &block, Builder &out,
                            ProgressBody body) const {
  Expr known = out.let("turn", turn, tiling.turns());
  int64_t steps = tiling.stepsPerSplit();
  inRound(out.let("round", known / steps, tiling.rounds()), block, out, [&](Progress &at) {
    at.turn = known;
    inStep(known % steps, at, out, [&] { body(at); });
  });
}

void ProductEmitter::forEachTile(const Expr &block, Builder &out, ProgressBody body) const {
  out.loop("round", tiling.rounds(), Unrolling::Serial,
           [&](const Expr &round) { inRound(round, block, out, body); });
}

void ProductEmitter::forEachStep(Progress &at, Builder &out, Builder::Body body) const {
  out.loop("i", tiling.stepsPerSplit(), Unrolling::Serial, [&](const Expr &i) {
    at.turn = at.round * tiling.stepsPerSplit() + i;
    inStep(i, at, out, body);
  });
}

Expr ProductEmitter::inSlot(const Expr &slot, const Expr &vector) const {
  return (slot * tiling.slotVectors() + vector) * vectorLength;
}

Expr ProductEmitter::packedTile(const std::vector<Expr> &tile) const {
  Expr number = integer(0);
  for (int axis = 0; axis < static_cast<int>(form.axes.size()); ++axis)
    if (movesWeights(axis))
      number = number * tiling.count(axis) + tile[axis];
  return number;
}

/// Where the two core matrices of the left operand are that a step's instruction `k` takes.
std::array<ProductEmitter::Distances, 2> ProductEmitter::coreMatricesAt(const Distances &unit,
                                                                        const Expr &k) const {
  std::array<Distances, 2> pair{unit, unit};
  for (int half : {0, 1}) {
    Expr rest = k * 2 + half;
    int64_t within = 1;
    for (int axis : {channelAxis, xAxis, yAxis, wAxis, hAxis, vectorAxis}) {
      if (!form.summed[axis])
        continue;
      int64_t step = axis == channelAxis ? termsPerVector(schedule) : 1,
              count = schedule.tile(axis) / step;
      // Spelt so that the distance between the two is a constant wherever it can be.
      pair[half][axis] = count % 2 == 0 && within == 1 ? (k % (count / 2) * 2 + half) * step
                         : within % 2 == 0             ? k / (within / 2) % count * step
                                                       : rest / within % count * step;
      within *= count;
    }
  }
  return pair;
}

void ProductEmitter::multiply(const Distances &unit, const Expr &slot, Builder &out) const {
  int64_t lineStride = tiling.right.strideOf(form.sumsVectors ? yAxis : hAxis, 1);
  // Of an array that starts at a slot's vector `start`, with `length` elements for each of a box's.
  auto tileIn = [&](const Box &box, int64_t start, int64_t length, const Expr &k) {
    auto [first, second] = coreMatricesAt(unit, k);
    return Accumulators::Tile{
        load(ring.slots, {inSlot(slot, integer(start)) + box.indexOf(first) * length}),
        (box.indexOf(second) - box.indexOf(first)) * length};
  };
  // Longer code is no faster, and slow to compile. A warpgroup's instructions are few and large.
  constexpr int64_t mostInstructions = 144;
  int64_t unrolled = tiling.instruction.takesPieces() ? mostTermsApart / tiling.instruction.terms
                     : schedule.warpgroups            ? tiling.depth
                     : !tiling.instruction.usesTensorCores()
                         ? 1
                         : mostInstructions / (tiling.sums() / 4);
  while (tiling.depth % unrolled != 0)
    --unrolled;
  out.loop("k_round", tiling.depth / unrolled, Unrolling::Serial, [&](const Expr &round) {
    std::string metadata;
    auto metadataAt = [&](const Expr &k) { return load(metadata, {k * tiling.rowTiles * 2}); };
    if (schedule.sparse) { // A load between two wgmma would make the second wait for the first.
      metadata = out.registers("metadata", 2 * unrolled * tiling.rowTiles, type);
      out.loop("k", unrolled, Unrolling::Unrolled, [&](const Expr &k) {
        sums->loadMetadata(metadataAt(k),
                           tileIn(tiling.left, tiling.left.vectors(), 1, round * unrolled + k));
      });
    }
    // A piece's core matrices lie among those of the others.
    auto add = [&](const Accumulators &to, std::array<int, 2> pieces) {
      out.loop("k", unrolled, Unrolling::Unrolled, [&](const Expr &k) {
        constexpr int64_t perPiece = pieceLength / vectorLength;
        Accumulators::Tile right = tileIn(tiling.right, tiling.leftVectors() + pieces[1] * perPiece,
                                          tiling.pitch(), round * unrolled + k);
        if (schedule.sparse) // It has two core matrices for each of the left one's.
          right.deep = integer(tiling.right.strideOf(channelAxis, vectorLength) * vectorLength);
        to.addTiles(tileIn(tiling.left, pieces[0] * perPiece, tiling.pitch(), round * unrolled + k),
                    right, lineStride * tiling.pitch(), !form.sumsVectors && !form.isTransposed,
                    metadataAt(k));
      });
    };
    if (!tiling.instruction.takesPieces())
      return sums->awaiting([&] { add(*sums, {0, 0}); });
    sums->addApart([&](const Accumulators &apart) {
      for (const std::array<int, 2> &pieces : piecePairs)
        add(apart, pieces);
    });
  });
}

void ProductEmitter::forEachRow(
    const Progress &at, const Distances &unit, Builder &out,
    llvm::function_ref<void(const Expr &row, const Expr &number)> body) const {
  sums->forEachRow([&](const Expr &own, const Expr &number) {
    Expr row = at.tile[rowAxis] * schedule.tile(rowAxis) + unit[rowAxis] + warpInUnit * 16 + own;
    out.when(less(row, integer(form.extent(rowAxis))),
             [&] { body(out.let("row", row, form.extent(rowAxis)), number); });
  });
}

/// A thread has two lanes of each vector, for all of its unit's pixels.
void ProductEmitter::forEachChunk(const Patch &patch, const Progress &at, const Distances &unit,
                                  Builder &out,
                                  llvm::function_ref<void(const ChunkPlace &)> body) const {
  const Shape &shape = context.stage(schedule.stage).shape;
  Frame frame(context.stage(schedule.stage));
  int64_t vectors = schedule.perUnit[vectorAxis];
  forEachRow(at, unit, out, [&](const Expr &row, const Expr &number) {
    Bindings axes;
    for (int axis = 0; axis < static_cast<int>(form.axes.size()); ++axis)
      if (!form.summed[axis])
        axes[form.axes[axis].name] = axis < tileAxisCount ? at.tile[axis] * schedule.units[axis] +
                                                                unit[axis] / schedule.perUnit[axis]
                                                          : at.tile[axis];
    axes[form.axes[rowAxis].name] = row;
    auto along = [&](const Axis &axis) {
      return axis.name.empty() ? integer(0)
                               : substitute(form.resultIndices[findAxis(shape, axis.name)], axes);
    };
    ChunkPlace place{
        {}, sums->firstColumn(), out.let("c", along(frame.channel), frame.channel.size)};
    place.inRun = at.round % tiling.tilesInRun();
    place.carried = carried;
    for (const Axis &axis : frame.outer)
      place.outer.push_back(along(axis));
    for (int i : {0, 1}) {
      place.chunks[i] = std::max(tiling.count(hAxis + i) * schedule.units[hAxis + i],
                                 ceilDiv(patch.grid.patches[i], context.threads.chunk[i]));
      place.chunk[i] =
          frame.pixel[i].name.empty() ? axes[form.axes[hAxis + i].name] : along(frame.pixel[i]);
    }
    out.loop("own_vector", vectors, Unrolling::Unrolled, [&](const Expr &own) {
      Expr vector = axes[form.axes[vectorAxis].name] * vectors + own;
      out.when(less(vector, integer(frame.vectors())), [&] {
        place.vector = out.let("vector", vector, frame.vectors());
        place.number = number * vectors + own;
        place.product = [&](const std::array<Expr, 2> &pixel, const Expr &lane) {
          Expr columnTile = pixel[0] * tiling.columnTiles + pixel[1] * vectors + own;
          return sums->at(number, columnTile, lane);
        };
        body(place);
      });
    });
  });
}

void ProductEmitter::storePartialSums(const Progress &at, const Distances &unit,
                                      Builder &out) const {
  const std::string &table = context.outputs[0].tables[0];
  Shape shape = form.tableShape(schedule.splits);
  int64_t perTap = schedule.perUnit[channelAxis] / vectorLength, columns = form.extent(channelAxis);
  auto corner = [&](int axis) { return at.tile[axis] * schedule.tile(axis) + unit[axis]; };
  forEachRow(at, unit, out, [&](const Expr &row, const Expr &number) {
    out.loop("line", tiling.lines, Unrolling::Unrolled, [&](const Expr &line) {
      out.loop("j", tiling.columnTiles, Unrolling::Unrolled, [&](const Expr &j) {
        Expr column = corner(channelAxis) + j % perTap * vectorLength + sums->firstColumn();
        std::vector<Expr> indices{at.split};
        for (size_t axis = tileAxisCount; axis < form.axes.size(); ++axis)
          if (!form.summed[axis])
            indices.push_back(at.tile[axis]);
        indices.insert(indices.end(),
                       {row, corner(yAxis) + line, corner(xAxis) + j / perTap, column});
        Expr to = rowMajorIndex(indices, shape), tile = line * tiling.columnTiles + j;
        for (int i = 0; i < 1 + columns % 2; ++i)
          out.when(less(column + i, integer(columns)), [&] {
            if (columns % 2 == 0)
              out.intrinsic("store_vector",
                            {integer(2), load(table, {to}), sums->at(number, tile, integer(0))});
            else
              out.store(load(table, {to + i}), sums->at(number, tile, integer(i)));
          });
      });
    });
  });
}

void ProductEmitter::emitProducts(const Expr &block, const Expr &warp, Builder &out) {
  Digits digits(out, warp);
  warpInUnit = digits.next("warp_in_unit", schedule.warpsPerUnit());
  Distances unit;
  for (int axis = 0; axis < tileAxisCount; ++axis)
    unit[axis] =
        digits.next(form.axes[axis].name + "_unit", schedule.units[axis]) * schedule.perUnit[axis];
  std::optional<Patch> patch;
  if (!form.sumsVectors)
    patch.emplace(context, Size2D{1, 1});
  bool prefetches =
      patch && staysInCache(PatchLoad(*patch, context), tiling, context.threads, target);
  sums.emplace(tiling.instruction, schedule.stage, tiling.rowTiles, tiling.lines,
               tiling.columnTiles, laneIndex, out);
  if (patch && tiling.tilesInRun() > 1)
    carried = declareSums(context, tiling.chunks(), out);
  forEachTile(block, out, [&](Progress &at) {
    EarlyLoads early;
    if (patch) {
      early = declareEarlyLoads(*patch, context, tiling.chunks(), out);
      forEachChunk(*patch, at, unit, out, [&](const ChunkPlace &place) {
        emitEarlyLoads(*patch, context, place, early, out);
        if (prefetches)
          prefetchChunk(*patch, context, place, laneIndex % 4, 4, out);
      });
    }
    sums->clear();
    forEachStep(at, out, [&] {
      out.intrinsic("await_barrier", {load(ring.full, {at.slot}), at.parity});
      multiply(unit, at.slot, out);
      if (!schedule.warpgroups && !form.sumsVectors && target.arch >= 90 &&
          schedule.slots < tiling.turns())
        out.intrinsic("finish_reading"); // The next weights come in bulk.
      out.intrinsic("arrive_at_barrier", {load(ring.free, {at.slot})});
    });
    if (!patch)
      return storePartialSums(at, unit, out);
    out.comment("The epilogue.");
    forEachChunk(*patch, at, unit, out,
                 [&](const ChunkPlace &place) { emitChunk(*patch, context, place, early, out); });
  });
}

void ProductEmitter::emitPacking(const Expr &thread, Builder &out) const {
  int64_t count = tiling.packedTiles() * tiling.left.vectors();
  out.when(count < packedVectors() ? less(thread, integer(count)) : boolean(true),
           [&] { packVector(out.let("index", thread, count), out); });
}

/// Eight threads write the rows of a core matrix, and the next eight read their neighbours.
void ProductEmitter::packVector(const Expr &index, Builder &out) const {
  Digits digits(out, index);
  Bindings axes;
  std::vector<Expr> tile(form.axes.size());
  Distances within;
  within.fill(integer(0));
  int64_t terms = termsPerVector(schedule);
  Expr rowInMatrix = digits.next("matrix_row", vectorLength);
  for (int axis : packingOrder(form)) {
    int64_t step = axis == channelAxis ? terms
                   : axis == rowAxis   ? vectorLength
                                       : 1,
            size = tiling.tile(axis) / step;
    Expr digit = digits.next(form.axes[axis].name, tiling.count(axis) * size);
    axes[form.axes[axis].name] = digit * step;
    tile[axis] = digit / size;
    if (axis < tileAxisCount)
      within[axis] = digit % size * step;
  }
  axes[form.axes[rowAxis].name] = axes[form.axes[rowAxis].name] + rowInMatrix;
  within[rowAxis] = within[rowAxis] + rowInMatrix;
  std::string values = out.registers("values", terms);
  out.loop("k", terms, Unrolling::Unrolled, [&](const Expr &k) {
    using enum MatrixInstruction::Terms;
    auto order = form.isTransposed ? InOrder : tiling.instruction.order;
    Expr &term = axes[form.axes[channelAxis].name], &row = axes[form.axes[rowAxis].name];
    if (order == RowsInTurn) { // The vectors of rows g and g + 8 have four terms of both.
      term = term + row / 8 % 2 * 4 + k / 2;
      row = row / 16 * 16 + k % 2 * 8 + rowInMatrix;
    } else { // A thread that needs terms t and t + 4 may want them side by side.
      term = term + (order == FourApart ? k / 2 + k % 2 * 4 : k);
    }
    Expr wanted = form.left.inside;
    for (int axis : {rowAxis, channelAxis})
      wanted = both(wanted, less(variable(form.axes[axis].name), integer(form.extent(axis))));
    out.store(load(values, {k}),
              substitute(form.left.tensor.element(form.left.indices, wanted), axes));
  });
  Expr start = packedTile(tile) * tiling.leftVectors(), own = tiling.left.indexOf(within);
  Expr to = (start + own) * vectorLength;
  if (schedule.sparse) { // A word of metadata is for rows g and g + 8.
    Expr metadata = (start + tiling.left.vectors()) * vectorLength + own / 16 * 16 +
                    rowInMatrix * 2 + own / 8 % 2;
    return out.intrinsic(
        "store_sparse", {load(packed, {to}), load(packed, {metadata}), load(values, {integer(0)})});
  }
  if (isHalf(type))
    return out.intrinsic("store_halves",
                         {integer(vectorLength), load(packed, {to}), load(values, {integer(0)})});
  if (tiling.instruction.takesPieces())
    return out.intrinsic("store_pieces", {load(packed, {start * vectorLength +
                                                        own / vectorLength * (3 * pieceLength) +
                                                        own % vectorLength * 4}),
                                          load(values, {integer(0)})});
  for (int64_t first : {0, 4})
    out.intrinsic("store_vector",
                  {integer(4),
                   load(packed, {to + (schedule.warpgroups ? swizzled(own, integer(first))
                                                           : integer(first))}),
                   load(values, {integer(first)})});
}

} // namespace fusec::tiling
