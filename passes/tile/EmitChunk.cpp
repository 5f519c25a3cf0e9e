#include "passes/tile/EmitChunk.h"

#include "passes/tile/Prologue.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

namespace fusec::tiling {
namespace {

using Loop = Statement::Loop;
using ValueKind = Patch::Value::Kind;
using Position = std::array<Expr, 2>;

std::string identifier(std::string name) {
  std::ranges::replace_if(
      name, [](char c) { return !llvm::isAlnum(c); }, '_');
  return name + "_value";
}

Bindings bindPlace(const ChunkPlace &place) {
  Bindings bindings{{Patch::vector->name, place.vector}, {Patch::c->name, place.channel}};
  for (size_t axis = 0; axis < place.outer.size(); ++axis)
    bindings[Patch::outer(axis)->name] = place.outer[axis];
  return bindings;
}

/// The elements that a fetch holds for one unrolled loop, or a lookup for one chunk.
int64_t heldOf(const Patch::Value &value, const ThreadSchedule &threads) {
  if (value.kind == ValueKind::Fetch)
    return threads.unroll[0] * threads.unroll[1] * (value.isSign ? 1 : threads.lanes);
  return Patch::differsByLane(value.expr) ? threads.lanes : 1;
}

ElementType heldAs(const Patch::Value &value, const PartContext &context) {
  return value.kind == ValueKind::Fetch && !value.isSign ? context.typeOf(value.tensor)
                                                         : ElementType::F32;
}

/// The registers of one value that a sum carries.
int64_t heldOf(const PixelSum &sum, const ThreadSchedule &threads) {
  return sum.sumsVectors ? elementCount(sum.window) : threads.lanes;
}

class ChunkEmitter {
public:
  ChunkEmitter(const Patch &patch, const PartContext &context, const ChunkPlace &place,
               const EarlyLoads &early, Builder &out)
      : patch(patch), context(context), outputs(context.outputs), threads(context.threads),
        place(place), out(out), bindings(bindPlace(place)), early(early), arrays(early),
        sums(outputs.size()) {}

  void emitEarly() {
    if (llvm::all_of(early, [](const std::string &array) { return array.empty(); }))
      return;
    nameLaneOrigin();
    lookUp(Time::Early);
    fetch(Time::Early, {integer(0), integer(0)});
  }

  void emit() {
    std::vector<std::string> earlier;
    if (!context.product.prologue.empty())
      for (const StageSchedule &computed : passOfPrologue(context).stages)
        earlier.push_back(computed.name);
    for (const StageSchedule &computed : context.part.stages)
      if (computed.name != context.product.stage && !llvm::is_contained(earlier, computed.name))
        out.comment(printFormula(context.stage(computed.name)));
    nameLaneOrigin();
    lookUp(Time::Late);
    startSums();
    Size2D unrolls{threads.chunk[0] / threads.unroll[0], threads.chunk[1] / threads.unroll[1]};
    loopOver("unroll", unrolls, place.product || place.inSlot ? Loop::Unrolled : Loop::Serial,
             [&](const Position &unroll) {
               fetch(Time::Late, unroll);
               forEachPatch(unroll, [&](const Position &inChunk, const Expr &inUnroll) {
                 out.when(slot ? slot->isWanted : boolean(true),
                          [&] { compute(inChunk, inUnroll); });
               });
             });
    out.when(equal(place.inRun, integer(patch.grid.run[0] * patch.grid.run[1] - 1)), [&] {
      for (size_t output = 0; output < outputs.size(); ++output)
        for (int64_t channel = 0; channel < std::ssize(sums[output]); ++channel)
          storeSums(output, channel);
    });
  }

private:
  struct Sums {
    PixelSum of;
    Combiner combiner;
    Expr first = integer(0);
    std::vector<std::string> carried = {}; ///< The registers of each value.

    [[nodiscard]] Reduction::Values at(const Expr &index) const {
      Reduction::Values values;
      for (const std::string &array : carried)
        values.push_back(load(array, {first + index}));
      return values;
    }
  };

  enum class Time { Early, Late };

  [[nodiscard]] std::vector<size_t> valuesOf(ValueKind kind, Time time) const {
    std::vector<size_t> found;
    for (size_t i = 0; i < patch.values.size(); ++i)
      if (patch.values[i].kind == kind && early[i].empty() == (time == Time::Late))
        found.push_back(i);
    return found;
  }

  [[nodiscard]] Expr bound(const Expr &e) const { return substitute(e, bindings); }

  void nameLaneOrigin() {
    if (!laneOrigin)
      laneOrigin = out.let("first_lane", place.vector * vectorLength + place.firstLane,
                           patch.grid.frame.vectors() * vectorLength - threads.lanes + 1);
  }

  /// Early loads have registers for each of the thread's chunks.
  [[nodiscard]] Expr registerOf(size_t i, const Expr &element) const {
    int64_t stride = early[i].empty() ? 0 : heldOf(patch.values[i], threads);
    return load(arrays[i], {place.number * stride + element});
  }

  void loopOver(const std::string &name, Size2D counts, Loop kind,
                llvm::function_ref<void(const Position &)> body) {
    out.loop(name + "_h", counts[0], kind, [&](const Expr &h) {
      out.loop(name + "_w", counts[1], kind, [&](const Expr &w) { body({h, w}); });
    });
  }

  void forEachPatch(const Position &unroll,
                    llvm::function_ref<void(const Position &, const Expr &)> body) {
    loopOver("patch", threads.unroll, Loop::Unrolled, [&](const Position &inUnroll) {
      Position inChunk;
      for (int axis : {0, 1})
        inChunk[axis] = unroll[axis] * threads.unroll[axis] + inUnroll[axis];
      if (place.inSlot)
        slot = place.inSlot(inChunk[1]);
      for (int axis : {0, 1}) {
        bindings[Patch::position[axis]->name] =
            slot ? slot->pixel[axis]
                 : out.let(axis == 0 ? "h" : "w",
                           axis == 1 && threads.interleaved
                               ? inChunk[axis] * place.chunks[axis] + place.chunk[axis]
                               : place.chunk[axis] * threads.chunk[axis] + inChunk[axis],
                           place.chunks[axis] * threads.chunk[axis]);
      }
      body(inChunk, inUnroll[0] * threads.unroll[1] + inUnroll[1]);
    });
  }

  void forEachLane(llvm::function_ref<void(const Expr &)> body) {
    out.loop("lane", threads.lanes, Loop::Unrolled, [&](const Expr &lane) {
      int64_t slabs = patch.grid.frame.slabs;
      Expr number =
          slabs == 1 ? laneOrigin + lane : place.vector * vectorLength + place.firstLane + lane;
      bindings[Patch::n->name] = number / slabs;
      bindings[slabVariable->name] = number % slabs;
      body(lane);
    });
  }

  [[nodiscard]] Expr isRealLane() const {
    return less(bound(Patch::n), integer(patch.grid.frame.vector.size));
  }

  void lookUp(Time time) {
    for (size_t i : valuesOf(ValueKind::Lookup, time)) {
      const Patch::Value &value = patch.values[i];
      if (Patch::differsByLane(value.expr)) {
        if (early[i].empty())
          arrays[i] = out.registers(value.tensor + ".held", threads.lanes);
        forEachLane([&](const Expr &lane) { out.store(registerOf(i, lane), bound(value.expr)); });
      } else if (early[i].empty()) {
        bindings[Patch::valueNumber(i)->name] =
            out.let(identifier(value.tensor), bound(value.expr));
      } else {
        out.store(registerOf(i, integer(0)), bound(value.expr));
      }
    }
  }

  void startSums() {
    for (size_t i = 0; i < outputs.size(); ++i)
      while (!outputs[i].tables.empty() && std::ssize(sums[i]) < patch.grid.channelsEach) {
        const Stage &stage = context.stage(outputs[i].name);
        Sums &made =
            sums[i].emplace_back(Sums{*asPixelSum(stage, context.dataflow), stage.combiner});
        int64_t count = heldOf(made.of, threads);
        if (!place.carried.empty())
          made.first = place.number * count;
        for (const auto &[name, start] : reductionOf(stage.combiner).carried) {
          made.carried.push_back(place.carried.empty()
                                     ? out.registers(formatted("{}.{}", stage.name, name), count)
                                     : place.carried[i][made.carried.size()]);
          out.loop("i", count, Loop::Unrolled, [&, value = real(start)](const Expr &k) {
            Expr own = made.at(k).back();
            out.store(own, select(out.simplified(startsRun()), value, own));
          });
        }
      }
  }

  [[nodiscard]] Expr startsRun() const { return equal(place.inRun, integer(0)); }

  [[nodiscard]] Expr lanesIn(const std::string &tensor, const Expr &vector) const {
    return load(tensor, {vector * vectorLength + place.firstLane});
  }

  /// Where windows overlap, the threads beside this one read the same vectors.
  [[nodiscard]] bool isLastRead(const std::string &tensor) const {
    if (!context.cache.spent.contains(tensor))
      return false;
    Stored stored(tensor, context.dataflow);
    Frame frame(stored.shape, stored.layout);
    return std::ranges::count(patch.values, tensor, &Patch::Value::tensor) <=
           patch.grid.scale(frame, 0) * patch.grid.scale(frame, 1) * patch.grid.channelsEach;
  }

  void fetch(Time time, const Position &unroll) {
    std::vector<size_t> fetched = valuesOf(ValueKind::Fetch, time);
    if (fetched.empty())
      return;
    if (time == Time::Late)
      for (size_t i : fetched)
        arrays[i] =
            out.registers(patch.values[i].tensor + ".held", heldOf(patch.values[i], threads),
                          heldAs(patch.values[i], context));
    forEachPatch(unroll, [&](const Position &, const Expr &inUnroll) {
      for (size_t k = 0; size_t i : fetched) {
        const Patch::Value &value = patch.values[i];
        if (slot) {
          out.when(slot->exists, [&] {
            out.intrinsic(
                "load_from_slot",
                {integer(threads.lanes), registerOf(i, inUnroll * threads.lanes), slot->inputs[k]});
          });
          ++k;
          continue;
        }
        if (value.isSign) {
          out.intrinsic("load_signs_if",
                        {registerOf(i, inUnroll), Stored(value.tensor, context.dataflow).signs(),
                         bound(value.expr), bound(value.wanted)});
          continue;
        }
        out.intrinsic(formatted("load_{}{}_if", isLastRead(value.tensor) ? "last_" : "",
                                place.product ? "constant" : "vector"),
                      {integer(threads.lanes), registerOf(i, inUnroll * threads.lanes),
                       lanesIn(value.tensor, bound(value.expr)), bound(value.wanted)});
      }
    });
  }

  Expr valueOf(size_t i, const Position &inChunk, const Expr &inUnroll, const Expr &lane) {
    const Patch::Value &value = patch.values[i];
    switch (value.kind) {
    case ValueKind::Fetch:
      return out.let(identifier(value.tensor),
                     value.isSign
                         ? call("lane_sign", {registerOf(i, inUnroll), place.firstLane + lane})
                         : registerOf(i, inUnroll * threads.lanes + lane));
    case ValueKind::Lookup:
      return arrays[i].empty()
                 ? bound(Patch::valueNumber(i))
                 : registerOf(i, Patch::differsByLane(value.expr) ? lane : integer(0));
    case ValueKind::Total:
      return totals.at(i)(lane);
    case ValueKind::Product: {
      Frame frame(context.stage(value.tensor));
      Expr sum = place.product({inChunk[0] * patch.grid.scale(frame, 0) + value.pixel[0],
                                inChunk[1] * patch.grid.scale(frame, 1) + value.pixel[1]},
                               lane);
      return context.stage(value.tensor).finish ? sum : asStored(value.tensor, sum);
    }
    default:
      if (place.product && isLoadOrGuarded(value.expr) && !isHalf(context.typeOf(value.tensor)))
        return loadPastStores(value.tensor, bound(value.expr));
      return out.let(identifier(value.tensor), asStored(value.tensor, bound(value.expr)));
    }
  }

  /// An ordinary load would wait behind the stores of every chunk before it.
  Expr loadPastStores(const std::string &tensor, const Expr &read) {
    Expr held = load(out.registers(tensor + ".held", 1), {integer(0)});
    bool isGuarded = read->prim == Prim::Select;
    if (isLoadOrGuarded(read))
      out.intrinsic("load_constant_if", {integer(1), held, isGuarded ? read->args[1] : read,
                                         isGuarded ? read->args[0] : boolean(true)});
    else
      out.store(held, read);
    return held;
  }

  /// Statistics must be those of the values that are normalized later, or a channel that hardly
  /// varies would have its rounding errors magnified.
  Expr asStored(const std::string &tensor, const Expr &value) {
    bool isStored = false, isMeasured = false;
    for (const StageSchedule &output : outputs) {
      isStored |= output.name == tensor && context.isBlocked(output.name);
      isMeasured |= !context.isBlocked(output.name) &&
                    context.stage(output.name).origin.direction == Direction::Forward;
    }
    return isStored && isMeasured && isHalf(context.typeOf(tensor))
               ? out.let("rounded",
                         call(formatted("round_{}", typeName(context.typeOf(tensor))), {value}))
               : value;
  }

  /// The values that these need, but not the terms of totals.
  [[nodiscard]] std::set<size_t> neededBy(llvm::ArrayRef<Expr> formulas) const {
    std::set<size_t> needed;
    auto need = [&](const Expr &e) { Patch::forEachUse(e, [&](size_t i) { needed.insert(i); }); };
    llvm::for_each(formulas, need);
    for (size_t i = patch.values.size(); i-- > 0;)
      if (patch.values[i].kind == ValueKind::Formula && needed.contains(i))
        need(patch.values[i].expr);
    return needed;
  }

  /// Totals that do not need each other share their shuffles and their barrier.
  void addUpChannels(const Position &inChunk, const Expr &inUnroll) {
    int64_t shares = vectorLength / threads.lanes,
            warps = ceilDiv(patch.grid.channelThreads() * shares, warpSize);
    int64_t sharedFloats = 0;
    for (int round = 1;; ++round) {
      std::vector<size_t> numbers;
      std::vector<Expr> terms;
      for (size_t i : valuesOf(ValueKind::Total, Time::Late))
        if (patch.values[i].round == round)
          terms.push_back(patch.values[numbers.emplace_back(i)].expr);
      if (terms.empty()) {
        if (round == 2 && warps > 1 && threads.chunk != Size2D{1, 1})
          out.intrinsic("block_barrier"); // The next patch reuses the memory.
        return;
      }
      int64_t count = std::ssize(terms) * threads.lanes;
      std::string array = out.registers(patch.values[numbers[0]].tensor + ".totals", count);
      for (int64_t k = 0; size_t i : numbers)
        totals[i] = [array, first = threads.lanes * k++](const Expr &lane) {
          return load(array, {lane + first});
        };
      forEachLane([&](const Expr &lane) {
        for (size_t i : neededBy(terms))
          bindings[Patch::valueNumber(i)->name] = valueOf(i, inChunk, inUnroll, lane);
        for (auto [i, term] : llvm::zip(numbers, terms))
          out.store(totals[i](lane), select(place.isReal, bound(term), real(0)));
      });
      int64_t floats = ceilDiv(count * shares, warpSize) * warps * warpSize;
      std::string partials =
          out.shared("partials", floats, std::exchange(sharedFloats, sharedFloats + floats));
      out.intrinsic("block_sums", {integer(shares), integer(count), integer(warps),
                                   load(array, {integer(0)}), load(partials, {integer(0)})});
    }
  }

  void compute(const Position &inChunk, const Expr &inUnroll) {
    addUpChannels(inChunk, inUnroll);
    std::vector<Expr> formulas;
    for (const Patch::Result &result : patch.results)
      formulas.push_back(result.value);
    std::vector<std::string> held;
    for (const Patch::Result &result : patch.results)
      held.push_back(context.isBlocked(outputs[result.output].name)
                         ? out.registers(outputs[result.output].name + ".new", threads.lanes)
                         : "");
    forEachLane([&](const Expr &lane) {
      for (size_t i : neededBy(formulas))
        bindings[Patch::valueNumber(i)->name] = valueOf(i, inChunk, inUnroll, lane);
      for (size_t i = 0; i < patch.results.size(); ++i) {
        const Patch::Result &result = patch.results[i];
        bool isFirst = i == 0 || patch.results[i - 1].output != result.output ||
                       patch.results[i - 1].channel != result.channel;
        if (!held[i].empty())
          out.store(load(held[i], {lane}),
                    select(bound(result.inLane), bound(result.value), real(0)));
        else if (sums[result.output].empty())
          storeFloat(result);
        else if (sums[result.output][0].of.window.empty())
          add(result, lane,
              both(both(boolean(isFirst), equal(inChunk[0] + inChunk[1], integer(0))),
                   startsRun()));
        else
          i += addWindow(llvm::ArrayRef(patch.results).drop_front(i)) - 1;
      }
    });
    for (size_t i = 0; i < patch.results.size(); ++i)
      if (!held[i].empty())
        storeVector(patch.results[i], held[i]);
  }

  void add(const Patch::Result &result, const Expr &lane, const Expr &startsChunk) {
    const Sums &to = sums[result.output][result.channel];
    out.accumulate(to.combiner, to.at(to.of.sumsVectors ? integer(0) : lane),
                   {.value = bound(result.value),
                    .counts = bound(both(result.inside, result.inLane)),
                    .isFirst = startsChunk});
  }

  /// Takes the first pixel's terms, and returns their number. Under one test, each stays a single
  /// multiply-add.
  size_t addWindow(llvm::ArrayRef<Patch::Result> terms) {
    const Sums &to = sums[terms[0].output][terms[0].channel];
    terms = terms.take_front(elementCount(to.of.window));
    out.when(bound(both(terms[0].inside, terms[0].inLane)), [&] {
      for (const Patch::Result &term : terms)
        out.accumulate(to.combiner, to.at(rowMajorIndex(term.indices, to.of.window)),
                       {.value = bound(term.value)});
    });
    return terms.size();
  }

  void storeFloat(const Patch::Result &result) {
    const Stage &stage = context.stage(outputs[result.output].name);
    out.when(both(place.isReal, bound(both(result.inside, result.inLane))), [&] {
      out.store(load(stage.name, {bound(rowMajorIndex(result.indices, stage.shape))}),
                bound(result.value));
    });
  }

  void storeLanesAt(const Stored &tensor, const std::vector<Expr> &indices,
                    const std::string &from) {
    out.intrinsic(isHalf(tensor.type) ? "store_halves" : "store_vector",
                  {integer(threads.lanes), lanesIn(tensor.name, bound(tensor.vectorIndex(indices))),
                   load(from, {integer(0)})});
  }

  void storeVector(const Patch::Result &result, const std::string &held) {
    Stored tensor(outputs[result.output].name, context.dataflow);
    const Layout &layout = tensor.layout;
    if (slot)
      out.intrinsic("store_in_slot",
                    {integer(threads.lanes), slot->inputs[0], load(held, {integer(0)})});
    out.when(slot ? slot->isStored : both(place.isReal, bound(result.inside)), [&] {
      storeLanesAt(tensor, result.indices, held);
      if (layout.hasSigns)
        out.intrinsic("store_signs",
                      {integer(threads.lanes), tensor.signs(),
                       bound(tensor.vectorIndex(result.indices)) * 2 + place.firstLane / 4,
                       load(held, {integer(0)})});
      for (int side : {0, 1})
        for (int64_t away = 1; (away - 1) * layout.pitch < layout.halo[side]; ++away) {
          int64_t shift = side == 0 ? away : -away, rows = layout.rows(tensor.shape);
          std::vector<Expr> indices = result.indices;
          Expr row = indices[layout.cut], to = indices[layout.cut] = row - shift * layout.pitch;
          out.when(bound(side == 0 ? both(less(row, integer(layout.pitch)),
                                          lessEqual(integer(-layout.halo[0]), to))
                                   : both(lessEqual(integer(rows - layout.pitch), row),
                                          less(to, integer(rows + layout.halo[1])))),
                   [&] { storeHalo(tensor, indices, held, shift); });
        }
    });
  }

  /// Each lane goes to the slab that is `shift` further. Those that pass the last or the first come
  /// round as the zeros of the slabs that have no such neighbour.
  void storeHalo(const Stored &tensor, const std::vector<Expr> &indices, const std::string &held,
                 int64_t shift) {
    int64_t slabs = tensor.layout.slabs;
    bool staysInThread = threads.lanes >= slabs;
    std::string moved = staysInThread ? out.registers(tensor.name + ".halo", threads.lanes) : "";
    out.loop("lane", threads.lanes, Loop::Unrolled, [&](const Expr &lane) {
      Expr from = staysInThread ? lane : place.firstLane + lane, slab = from % slabs + shift;
      Expr to = from / slabs * slabs + (slab + slabs * slabs) % slabs;
      Expr value = select(both(lessEqual(integer(0), slab), less(slab, integer(slabs))),
                          load(held, {lane}), real(0));
      if (staysInThread)
        return out.store(load(moved, {to}), value);
      out.store(load(tensor.name, {bound(tensor.vectorIndex(indices)) * vectorLength + to}), value);
    });
    if (staysInThread)
      storeLanesAt(tensor, indices, moved);
  }

  [[nodiscard]] Expr runOf(int axis) const { return place.chunk[axis] / patch.grid.run[axis]; }

  void storeSums(size_t output, int64_t channel) {
    const Sums &from = sums[output][channel];
    const std::vector<std::string> &tables = outputs[output].tables;
    Shape shape = shapeOf(tables[0], context.dataflow);
    std::vector<Expr> channels = place.outer;
    channels.push_back(place.channel + channel * patch.grid.channelThreads());
    Expr exists = place.isReal;
    Size2D lengths{};
    for (int axis : {0, 1}) {
      lengths[axis] = patch.grid.summedLength(from.of.frame, axis, threads);
      exists =
          both(exists, less(runOf(axis) * lengths[axis], integer(from.of.frame.pixel[axis].size)));
    }
    if (from.of.sumsVectors)
      return storeOverLanes(from, tables[0], channels, exists);
    out.when(exists, [&] {
      if (isPair(from.combiner))
        makePartials(from, from.of.termsIn({runOf(0), runOf(1)}, lengths, threads.interleaved,
                                           place.outer, slabVariable));
      channels.insert(channels.end(), {runOf(0), runOf(1)});
      channels.resize(shape.size(), integer(0));
      for (size_t i = 0; i < tables.size(); ++i)
        storeLanes(tables[i], rowMajorIndex(channels, shape) + laneOrigin,
                   [&](const Expr &lane) { return from.at(lane)[i]; });
    });
  }

  /// The threads that share a partial sum first add up theirs, and each stores some of the totals.
  void storeOverLanes(const Sums &from, const std::string &table, const std::vector<Expr> &channels,
                      const Expr &exists) {
    int64_t lanes = patch.grid.lanesPerPartialSum(threads), sharing = lanes / threads.lanes;
    int64_t taps = elementCount(from.of.window);
    if (sharing > 1)
      out.intrinsic("lane_sums", {integer(sharing - 1), integer(taps), from.at(integer(0))[0]});
    Shape shape = shapeOf(table, context.dataflow);
    std::vector<Expr> at{laneOrigin / lanes, runOf(0), runOf(1)};
    at.resize(shape.size() - channels.size(), integer(0));
    llvm::append_range(at, channels);
    int64_t planes = elementCount(Shape(shape.end() - std::ssize(channels), shape.end()));
    out.loop("i", ceilDiv(taps, sharing), Loop::Unrolled, [&](const Expr &i) {
      Expr tap = i * sharing + place.firstLane / threads.lanes % sharing;
      out.when(both(exists, less(tap, integer(taps))), [&] {
        out.store(load(table, {rowMajorIndex(at, shape) + tap * planes}), from.at(i)[0]);
      });
    });
  }

  /// They take the place of the values that were carried.
  void makePartials(const Sums &of, const Expr &terms) {
    Expr count =
        Patch::differsByLane(terms) ? call("max", {terms, real(1)}) : out.let("count", terms);
    forEachLane([&](const Expr &lane) {
      auto let = [&](const char *name, const Expr &value) { return out.let(name, value); };
      Reduction::Values places = of.at(lane),
                        partials = reductionOf(of.combiner).partials(places, bound(count), let);
      for (Expr &partial : partials)
        partial = let("partial", partial);
      for (auto [partial, to] : llvm::zip(partials, places))
        out.store(to, partial);
    });
  }

  void storeLanes(const std::string &table, const Expr &first,
                  llvm::function_ref<Expr(const Expr &lane)> from) {
    int64_t width = std::min<int64_t>(threads.lanes, 4);
    if (patch.grid.frame.vector.size * patch.grid.frame.slabs % vectorLength == 0)
      return out.loop("part", threads.lanes / width, Loop::Unrolled, [&](const Expr &part) {
        out.intrinsic("store_vector",
                      {integer(width), load(table, {first + part * width}), from(part * width)});
      });
    forEachLane([&](const Expr &lane) {
      out.when(isRealLane(), [&] { out.store(load(table, {first + lane}), from(lane)); });
    });
  }

  const Patch &patch;
  const PartContext &context;
  const std::vector<StageSchedule> &outputs;
  const ThreadSchedule &threads;
  const ChunkPlace &place;
  Builder &out;
  Bindings bindings;
  Expr laneOrigin;
  std::optional<SlotPlace> slot; ///< Of the patch at hand, in a prologue.
  const EarlyLoads &early;
  std::vector<std::string> arrays;     ///< Per value that has registers.
  std::vector<std::vector<Sums>> sums; ///< Per output and channel of the thread.
  std::map<size_t, std::function<Expr(const Expr &lane)>> totals; ///< The register of each.
};

} // namespace

EarlyLoads declareLoads(const Patch &patch, const PartContext &context, int64_t chunks,
                        llvm::function_ref<bool(const Patch::Value &)> isEarly, Builder &out) {
  EarlyLoads early;
  for (const Patch::Value &value : patch.values)
    early.push_back(isEarly(value) ? out.registers(value.tensor + ".early",
                                                   chunks * heldOf(value, context.threads),
                                                   heldAs(value, context))
                                   : "");
  return early;
}

EarlyLoads declareEarlyLoads(const Patch &patch, const PartContext &context, int64_t chunks,
                             Builder &out) {
  const ThreadSchedule &threads = context.threads;
  auto isEarly = [&](const Patch::Value &value) {
    return (value.kind == ValueKind::Lookup && threads.earlyLookups) ||
           (value.kind == ValueKind::Fetch && threads.earlyFetches);
  };
  return declareLoads(patch, context, chunks, isEarly, out);
}

void forEachLookup(const Patch &patch, const PartContext &context, const ChunkPlace &place,
                   LookupVisitor visitor) {
  Bindings bindings = bindPlace(place);
  int64_t number = 0, slabs = patch.grid.frame.slabs;
  for (size_t i = 0; i < patch.values.size(); ++i)
    for (int64_t lane = 0; patch.values[i].kind == ValueKind::Lookup &&
                           lane < heldOf(patch.values[i], context.threads);
         ++lane) {
      Expr own = place.vector * vectorLength + place.firstLane + lane;
      bindings[Patch::n->name] = own / slabs;
      bindings[slabVariable->name] = own % slabs;
      visitor(i, lane, number++, substitute(patch.values[i].expr, bindings));
    }
}

CarriedSums declareSums(const PartContext &context, int64_t chunks, Builder &out) {
  CarriedSums sums;
  for (const StageSchedule &output : context.outputs) {
    const Stage &stage = context.stage(output.name);
    std::vector<std::string> &arrays = sums.emplace_back();
    if (output.tables.empty())
      continue;
    int64_t count = chunks * heldOf(*asPixelSum(stage, context.dataflow), context.threads);
    for (const Reduction::Carried &value : reductionOf(stage.combiner).carried) {
      arrays.push_back(out.registers(formatted("{}.{}", stage.name, value.name), count));
      out.loop("i", count, Loop::Unrolled,
               [&](const Expr &i) { out.store(load(arrays.back(), {i}), real(value.start)); });
    }
  }
  return sums;
}

void emitEarlyLoads(const Patch &patch, const PartContext &context, const ChunkPlace &place,
                    const EarlyLoads &early, Builder &out) {
  ChunkEmitter(patch, context, place, early, out).emitEarly();
}

void emitChunk(const Patch &patch, const PartContext &context, const ChunkPlace &place,
               const EarlyLoads &early, Builder &out) {
  ChunkEmitter(patch, context, place, early, out).emit();
}

void prefetchChunk(const Patch &patch, const PartContext &context, const ChunkPlace &place,
                   const Expr &turn, int64_t ways, Builder &out) {
  const Size2D &size = context.threads.chunk;
  Bindings bindings = bindPlace(place);
  if (patch.count(ValueKind::Fetch) == 0 || context.threads.earlyFetches)
    return;
  out.stridedLoop("patch", turn, size[0] * size[1], ways, [&](const Expr &index) {
    Position inChunk{index / size[1], index % size[1]};
    for (int axis : {0, 1})
      bindings[Patch::position[axis]->name] =
          out.let(axis == 0 ? "h" : "w", place.chunk[axis] * size[axis] + inChunk[axis],
                  place.chunks[axis] * size[axis]);
    for (const Patch::Value &value : patch.values)
      if (value.kind == ValueKind::Fetch)
        out.when(substitute(value.wanted, bindings), [&] {
          Expr vector = substitute(value.expr, bindings),
               signs = Stored(value.tensor, context.dataflow).signs()->args[0];
          out.intrinsic(
              "prefetch",
              {load(value.tensor,
                    {value.isSign ? signs + vector * 2 / elementBytes(context.typeOf(value.tensor))
                                  : vector * vectorLength})});
        });
  });
}

} // namespace fusec::tiling
