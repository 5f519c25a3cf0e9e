// The role of the warps that fill a product's slots.
#include "passes/tile/EmitProduct.h"
#include "passes/tile/Prologue.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/Sequence.h>

namespace fusec::tiling {
namespace {

/// A thread's vectors of a box, of which it has 16 bytes each. It is at one of them at a time.
class BoxShare {
public:
  BoxShare(const Box &box, const Tiling &tiling, const std::vector<Expr> &tile, ElementType type,
           Builder &out, llvm::function_ref<bool(int axis)> choosesSlice = nullptr)
      : box(box), tiling(tiling), tile(tile), out(out), own(box.dimensions.size()),
        positions(own.size(), integer(0)) {
    int64_t length = copyBytes / elementBytes(type), pieces = vectorLength / length;
    ways = box.spread(copyingThreads / pieces, choosesSlice);
    Digits digits(out, threadIndex);
    firstLane = digits.next("piece", pieces) * length;
    for (bool channels : {true, false}) // Neighbouring channels are neighbours in memory.
      for (size_t d = ways.size(); d-- > 0;)
        if ((box.dimensions[d].axis == box.dimensions.back().axis) == channels)
          own[d] = digits.next("own_" + nameOf(d), ways[d]);
  }

  using Dimensions = llvm::SmallVector<size_t, 8>;
  [[nodiscard]] Dimensions all() const {
    return llvm::to_vector<8>(llvm::seq<size_t>(0, ways.size()));
  }
  [[nodiscard]] Dimensions along(llvm::function_ref<bool(int axis)> isWanted) const {
    Dimensions found = all();
    llvm::erase_if(found, [&](size_t d) { return !isWanted(box.dimensions[d].axis); });
    return found;
  }
  /// Those along which a prologue's lookups differ, or the others.
  [[nodiscard]] Dimensions withLookups(bool differ) const {
    return along([&](int axis) { return tiling.form.prologue.varies[axis] == differ; });
  }

  void forEach(llvm::ArrayRef<size_t> dimensions, Builder::Body body) {
    if (dimensions.empty())
      return body();
    size_t d = dimensions[0];
    out.loop(nameOf(d) + "_round", rounds(d), Builder::Loop::Unrolled, [&](const Expr &round) {
      out.when(moveTo(d, round), [&] { forEach(dimensions.drop_front(), body); });
    });
  }

  [[nodiscard]] int64_t rounds(size_t d) const {
    return ceilDiv(box.dimensions[d].extent, ways[d]);
  }

  /// Returns whether that is within the box.
  Expr moveTo(size_t d, const Expr &round) {
    positions[d] = round * ways[d] + own[d];
    return less(positions[d], integer(box.dimensions[d].extent));
  }

  [[nodiscard]] Expr placeAlong(llvm::ArrayRef<size_t> dimensions) const {
    Expr index = integer(0);
    for (size_t d : dimensions)
      index = index * box.dimensions[d].extent + positions[d];
    return index;
  }
  /// Within the box.
  [[nodiscard]] Expr vector() const { return placeAlong(all()); }

  [[nodiscard]] Expr isFirstAlong(llvm::ArrayRef<size_t> dimensions) const {
    Expr first = boolean(true);
    for (size_t d : dimensions)
      first = both(first, equal(own[d], integer(0)));
    return first;
  }

  /// `e` is in terms of the form's axes.
  [[nodiscard]] Expr here(const Expr &e) const {
    const Shape &axes = tiling.form.axes;
    Bindings at;
    for (int axis = 0; axis < std::ssize(axes); ++axis)
      at[axes[axis].name] = tile[axis] * tiling.tile(axis);
    for (size_t d = 0; d < ways.size(); ++d)
      at[nameOf(d)] = at[nameOf(d)] + positions[d] * box.dimensions[d].step;
    return substitute(e, at);
  }

  /// In terms of the form's axes: whether the slot needs a vector of the tensor, and not zeros.
  [[nodiscard]] Expr wants(const Operand &operand) const {
    Expr wanted = both(operand.inside, operand.tensor.hasVector(operand.indices));
    for (const Box::Dimension &dimension : box.dimensions)
      if (llvm::none_of(box.overlaps, [&](const Box::Overlap &overlap) {
            return overlap.from == dimension.axis || overlap.to == dimension.axis;
          })) {
        const Axis &axis = tiling.form.axes[dimension.axis];
        wanted = both(wanted, less(variable(axis.name), integer(axis.size)));
      }
    return wanted;
  }

  [[nodiscard]] Expr holdsHere(const Expr &condition) const {
    return withoutRepeats(out.simplified(here(condition)));
  }

  Expr firstLane;

private:
  [[nodiscard]] const std::string &nameOf(size_t d) const {
    return tiling.form.axes[box.dimensions[d].axis].name;
  }

  const Box &box;
  const Tiling &tiling;
  const std::vector<Expr> &tile;
  Builder &out;
  llvm::SmallVector<int64_t, 8> ways;
  std::vector<Expr> own, positions;
};

/// A thread's part in a prologue. Pixels are its inner loop, so that lookups stay in its registers.
class PrologueEmitter {
public:
  /// `first` is where the slot's right box starts.
  PrologueEmitter(const PartContext &product, const Tiling &tiling, const std::vector<Expr> &tile,
                  Expr first, Builder &out)
      : tiling(tiling), pass(passOfPrologue(product)), context(pass, product.dataflow),
        patch(context, {1, 1}), type(context.typeOf(product.product.prologue)),
        share(tiling.right, tiling, tile, type, out), variables(patchVariables(tiling.form.right)),
        first(std::move(first)), out(out) {}

  void copyLookups() {
    out.when(share.isFirstAlong(share.withLookups(false)), [&] {
      forEachPlace([&](const ChunkPlace &place) {
        forEachLookup(patch, context, place,
                      [&](size_t, int64_t, int64_t number, const Expr &read) {
                        if (!isLoadOrGuarded(read)) // Its guard never holds in this lane.
                          return;
                        bool isGuarded = read->prim == Prim::Select;
                        out.intrinsic("copy_float_or_clear",
                                      {lookupAt(number), isGuarded ? read->args[1] : read,
                                       isGuarded ? read->args[0] : boolean(true)});
                      });
      });
    });
  }

  /// `stores` is in terms of the form's axes.
  void compute(const Expr &stores) {
    constexpr int64_t vectorsInFlight = 4;
    ThreadSchedule &threads = pass.tiles->threads;
    for (size_t d : share.withLookups(false))
      threads.chunk[1] *= share.rounds(d);
    threads.unroll[1] = ceilDiv(vectorsInFlight, tiling.form.prologue.inputs);
    threads.chunk[1] = roundUp(threads.chunk[1], threads.unroll[1]);
    forEachPlace([&](ChunkPlace place) {
      auto isLookup = [](const Patch::Value &value) {
        return value.kind == Patch::Value::Kind::Lookup;
      };
      EarlyLoads held = declareLoads(patch, context, 1, isLookup, out);
      forEachLookup(patch, context, place,
                    [&](size_t value, int64_t lane, int64_t number, const Expr &read) {
                      Expr to = load(held[value], {integer(lane)});
                      if (isLoadOrGuarded(read))
                        out.intrinsic("load_float_from_slot", {to, lookupAt(number)});
                      else
                        out.store(to, read);
                    });
      place.inSlot = [&](const Expr &number) { return vectorAt(number, stores); };
      emitChunk(patch, context, place, held, out);
    });
  }

private:
  [[nodiscard]] Expr inSlot(const Expr &element) const {
    return load(first->name, {first->args[0] + element});
  }

  [[nodiscard]] Expr lookupAt(int64_t number) const {
    int64_t lanes = context.threads.lanes, pieces = vectorLength / lanes;
    Expr word =
        (share.placeAlong(share.withLookups(true)) + number * tiling.lookupPlaces) * pieces +
        share.firstLane / lanes;
    return inSlot(word * (4 / elementBytes(type)) + tiling.rightVectors() * vectorLength);
  }

  /// Leaves out those beyond the operand, for which the slot has zeros.
  void forEachPlace(llvm::function_ref<void(const ChunkPlace &)> body) {
    const Frame &frame = patch.grid.frame;
    Shape axes{{"vector", frame.vectors()}, {"c", frame.channel.size}};
    std::vector<Expr> indices{variables.at(Patch::vector->name), variables.at(Patch::c->name)};
    for (const Axis &axis : frame.outer) {
      indices.push_back(variables.at(Patch::outer(axes.size() - 2)->name));
      axes.push_back({"outer", axis.size});
    }
    share.forEach(share.withLookups(true), [&] {
      out.when(share.holdsHere(withinShape(indices, axes)), [&] {
        std::vector<Expr> own;
        for (auto [index, axis] : llvm::zip(indices, axes))
          own.push_back(out.let(axis.name, share.here(index), axis.size));
        body({own[0], share.firstLane, own[1], {own.begin() + 2, own.end()}});
      });
    });
  }

  SlotPlace vectorAt(Expr number, const Expr &stores) {
    SlotPlace slot{.exists = boolean(true)};
    BoxShare::Dimensions pixels = share.withLookups(false);
    for (size_t d : llvm::reverse(pixels)) {
      slot.exists = both(slot.exists, share.moveTo(d, number % share.rounds(d)));
      number = number / share.rounds(d);
    }
    slot.exists = both(slot.exists, equal(number, integer(0)));
    for (int i : {0, 1})
      slot.pixel[i] = share.here(variables.at(Patch::position[i]->name));
    slot.isWanted = both(slot.exists, share.holdsHere(share.wants(tiling.form.right)));
    slot.isStored = share.holdsHere(stores);
    for (int64_t i = 0; i < tiling.form.prologue.inputs; ++i)
      slot.inputs.push_back(inSlot(tiling.placeOfLane(share.vector(), share.firstLane, i)));
    return slot;
  }

  const Tiling &tiling;
  PartSchedule pass;
  PartContext context;
  Patch patch;
  ElementType type;
  BoxShare share;
  Bindings variables;
  Expr first;
  Builder &out;
};

} // namespace

Expr ProductEmitter::rightBoxIn(const Expr &slot) const {
  return load(ring.slots, {inSlot(slot, integer(tiling.leftVectors()))});
}

void ProductEmitter::copyBox(const Box &box, const Operand &operand, llvm::ArrayRef<Input> inputs,
                             const Progress &at, int64_t firstVector, Builder &out) const {
  auto choosesSlice = [&](int axis) {
    return llvm::any_of(operand.others, [&](const Operand &slice) {
      return uses(slice.inside, form.axes[axis].name);
    });
  };
  BoxShare share(box, tiling, at.tile, type, out, choosesSlice);
  auto copy = [&](const Operand &slice, llvm::ArrayRef<Input> from) {
    Expr samples = slice.isMasked ? out.let("samples", call("batch_size", {})) : Expr();
    share.forEach(share.along(std::not_fn(choosesSlice)), [&] {
      for (int64_t number = 0; const Input &input : from) {
        Expr to = inSlot(at.slot, integer(firstVector)) +
                  tiling.placeOfLane(share.vector(), share.firstLane, number++);
        std::vector<Expr> arguments{
            load(ring.slots, {to}),
            load(input.tensor, {share.here(input.vector) * vectorLength + share.firstLane}),
            share.holdsHere(both(share.wants(slice), input.wanted))};
        if (slice.isMasked)
          arguments.push_back(samples - share.firstLane -
                              share.here(slice.indices[slice.tensor.layout.vector]) * vectorLength);
        out.intrinsic(slice.isMasked ? "copy_first_or_clear" : "copy_or_clear", arguments);
      }
    });
  };
  share.forEach(share.along(choosesSlice), [&] {
    Expr chosen = integer(0); // The first slice also clears what none has.
    for (int64_t k = 0; const Operand &slice : operand.others)
      chosen = select(share.holdsHere(slice.inside), integer(++k), chosen);
    chosen = out.let("slice", chosen, std::ssize(operand.others) + 1);
    out.when(equal(chosen, integer(0)), [&] { copy(operand, inputs); });
    for (int64_t k = 0; const Operand &slice : operand.others)
      out.when(equal(chosen, integer(++k)), [&] { copy(slice, inputOf(slice)); });
  });
}

ProductEmitter::Input ProductEmitter::inputOf(const Operand &operand) {
  return {operand.tensor.name, operand.tensor.vectorIndex(operand.indices), boolean(true)};
}

void ProductEmitter::copyWeightsInBulk(const Progress &at, Builder &out) const {
  int64_t count = tiling.leftVectors() * vectorLength;
  out.intrinsic("copy_to_slot",
                {integer(count), load(ring.slots, {inSlot(at.slot, integer(0))}),
                 load(packed, {packedTile(at.tile) * count}), load(ring.full, {at.slot})});
}

void ProductEmitter::copyWeights(const Progress &at, Builder &out) const {
  if (target.arch >= 90)
    return out.when(equal(threadIndex, integer(0)), [&] { copyWeightsInBulk(at, out); });
  int64_t count = tiling.leftVectors() * vectorLength, length = copyBytes / elementBytes(type);
  Expr to = inSlot(at.slot, integer(0)), from = packedTile(at.tile) * count;
  out.loop("round", ceilDiv(count / length, copyingThreads), Builder::Loop::Unrolled,
           [&](const Expr &round) {
             Expr first = (round * copyingThreads + threadIndex % copyingThreads) * length;
             out.when(less(first, integer(count)), [&] {
               out.intrinsic("copy_or_clear", {load(ring.slots, {to + first}),
                                               load(packed, {from + first}), boolean(true)});
             });
           });
}

Expr ProductEmitter::lacksWeights(const Expr &turn) const {
  Expr isFirst = less(turn, integer(schedule.slots));
  if (tiling.keepsWeights())
    return hasFirstWeights ? boolean(false) : isFirst;
  return hasFirstWeights ? lessEqual(integer(schedule.slots), turn) : boolean(true);
}

void ProductEmitter::startCopies(const Progress &at, Builder &out) const {
  std::vector<Input> inputs;
  if (schedule.prologue.empty()) {
    inputs.push_back(inputOf(form.right));
  } else {
    PartSchedule pass = passOfPrologue(context);
    PartContext own(pass, context.dataflow);
    Bindings variables = patchVariables(form.right);
    for (Patch patch(own, {1, 1}); const Patch::Value &value : patch.values)
      if (value.kind == Patch::Value::Kind::Fetch)
        inputs.push_back(
            {value.tensor, substitute(value.expr, variables), substitute(value.wanted, variables)});
  }
  out.intrinsic("await_barrier", {load(ring.free, {at.slot}), integer(1) - at.parity});
  if (form.sumsVectors)
    copyBox(tiling.left, form.left, inputOf(form.left), at, 0, out);
  else
    out.when(lacksWeights(at.turn), [&] { copyWeights(at, out); });
  copyBox(tiling.right, form.right, inputs, at, tiling.leftVectors(), out);
  if (form.prologue.lookups > 0)
    PrologueEmitter(context, tiling, at.tile, rightBoxIn(at.slot), out).copyLookups();
  out.intrinsic("arrive_after_copies",
                {load(tiling.reworksSlots() ? ring.copied : ring.full, {at.slot})});
}

/// In terms of the form's axes. Tiles that differ only in their rows take the steps in turn.
Expr ProductEmitter::storesOperand(const Progress &at) const {
  if (!form.prologue.stores)
    return boolean(false);
  Expr stores = equal(at.term % tiling.count(rowAxis), at.tile[rowAxis]);
  for (size_t axis = tileAxisCount; axis < form.axes.size(); ++axis)
    if (llvm::none_of(form.right.indices,
                      [&](const Expr &index) { return uses(index, form.axes[axis].name); }))
      stores = both(stores, equal(at.tile[axis], integer(0)));
  Size2D tap = *centreTap(form);
  for (int i : {0, 1}) {
    int64_t size = tiling.tile(hAxis + i);
    if (tiling.tile(yAxis + i) == 1) {
      stores = both(stores, equal(at.tile[yAxis + i], integer(tap[i])));
      continue;
    }
    Expr within = variable(form.axes[hAxis + i].name) - at.tile[hAxis + i] * size -
                  tap[i] * form.windows[i].dilation;
    stores = both(stores, both(lessEqual(integer(0), within), less(within, integer(size))));
  }
  return stores;
}

void ProductEmitter::reworkSlot(const Progress &at, Builder &out) const {
  out.intrinsic("await_barrier", {load(ring.copied, {at.slot}), at.parity});
  if (!schedule.prologue.empty()) {
    out.comment("The prologue.");
    PrologueEmitter(context, tiling, at.tile, rightBoxIn(at.slot), out).compute(storesOperand(at));
  }
  if (tiling.reformsFloats() && !schedule.prologue.empty()) {
    out.intrinsic("arrive_at_barrier", {load(ring.computed, {at.slot})});
    out.intrinsic("await_barrier", {load(ring.computed, {at.slot}), at.parity});
  }
  if (tiling.transposes())
    out.intrinsic("transpose_floats",
                  {integer(tiling.right.vectors() * vectorLength), rightBoxIn(at.slot)});
  else if (tiling.instruction.takesPieces() && form.sumsVectors)
    out.intrinsic("split_floats", {integer(tiling.left.vectors() + tiling.right.vectors()),
                                   load(ring.slots, {inSlot(at.slot, integer(0))})});
  else if (tiling.instruction.takesPieces())
    out.intrinsic("split_floats", {integer(tiling.right.vectors()), rightBoxIn(at.slot)});
  out.intrinsic("arrive_at_barrier", {load(ring.full, {at.slot})});
}

void ProductEmitter::emitCopies(const Expr &block, Builder &out) {
  if (!tiling.reworksSlots())
    return forEachTile(block, out,
                       [&](Progress &at) { forEachStep(at, out, [&] { startCopies(at, out); }); });
  int64_t lead = tiling.copiesAhead();
  out.loop("i", tiling.turns() + lead, Builder::Loop::Serial, [&](const Expr &i) {
    out.when(lessEqual(integer(lead), i),
             [&] { inTurn(i - lead, block, out, [&](Progress &at) { reworkSlot(at, out); }); });
    out.when(less(i, integer(tiling.turns())),
             [&] { inTurn(i, block, out, [&](Progress &at) { startCopies(at, out); }); });
  });
}

} // namespace fusec::tiling
