#include "passes/tile/Patch.h"

#include "passes/tile/Prologue.h"
#include "passes/tile/Rectifiers.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/Sequence.h>

#include <numeric>

namespace fusec::tiling {
namespace {

void widen(Halos &halos, const Stored &tensor, const std::vector<Expr> &indices,
           const Extents &extents) {
  const Layout &layout = tensor.layout;
  if (layout.cut < 0)
    return;
  IndexRange rows = rangeOf(indices[layout.cut], extents);
  std::array<double, 2> beyond{-rows.low,
                               rows.high + 1 - static_cast<double>(layout.rows(tensor.shape))};
  for (int side : {0, 1}) { // Further out, no slab has a neighbour.
    int64_t &halo = halos[tensor.name][side];
    halo = std::max(
        halo, std::min(static_cast<int64_t>(beyond[side]), (layout.slabs - 1) * layout.pitch));
  }
}

} // namespace

void forEachIndex(const Shape &shape, llvm::function_ref<void(const std::vector<Expr> &)> visitor) {
  std::vector<Expr> indices(shape.size());
  for (int64_t element = 0; element < elementCount(shape); ++element) {
    int64_t rest = element;
    for (size_t axis = shape.size(); axis-- > 0; rest /= shape[axis].size)
      indices[axis] = integer(rest % shape[axis].size);
    visitor(indices);
  }
}

PartContext::PartContext(const PartSchedule &part, const Dataflow &dataflow, CacheUse cache)
    : part(part), product(part.tiles->product), threads(part.tiles->threads), dataflow(dataflow),
      isStored([&part](const std::string &name) {
        return std::ranges::count(part.stages, name, &StageSchedule::name) == 0 ||
               name == part.tiles->product.prologue;
      }),
      cache(std::move(cache)) {
  llvm::copy_if(part.stages, std::back_inserter(outputs), [&](const StageSchedule &stage) {
    return stage.ownership == Ownership::Stored && stage.name != product.prologue;
  });
}

Frame PartContext::frameOf(const StageSchedule &output) const {
  const Stage &of = stage(output.name);
  return output.tables.empty() ? *frameOfStage(of, dataflow) : asPixelSum(of, dataflow)->frame;
}

bool PartContext::isChannelSum(const StageSchedule &computed) const {
  return stage(computed.name).combiner != Combiner::None && !isBlocked(computed.name) &&
         computed.tables.empty() && computed.name != product.stage;
}

bool PartContext::sumsChannels() const {
  return llvm::any_of(part.stages, [&](const StageSchedule &entry) { return isChannelSum(entry); });
}

Grid::Grid(const PartContext &context, Size2D patch)
    : frame(context.frameOf(context.outputs[0])), patch(patch), run(context.product.run),
      isPass(!context.part.multiplies()), sumsChannels(context.sumsChannels()),
      channelsEach(sumsChannels ? channelsPerThread(frame.channel.size) : 1) {
  std::vector<Frame> frames;
  for (const StageSchedule &output : context.outputs)
    frames.push_back(context.frameOf(output));
  for (int axis : {0, 1}) {
    smallest[axis] = context.part.multiplies()
                         ? Frame(context.stage(context.product.stage)).pixel[axis].size
                         : INT64_MAX;
    for (const Frame &of : frames)
      smallest[axis] = std::min(smallest[axis], of.pixel[axis].size);
    for (const Frame &of : frames)
      patches[axis] = std::max(patches[axis], ceilDiv(of.pixel[axis].size, scale(of, axis)));
  }
}

Shape Grid::tableShape(const PixelSum &sum, const ThreadSchedule &threads) const {
  Shape chunks, channels;
  for (int axis : {0, 1})
    chunks.push_back({axis == 0 ? "chunk_h" : "chunk_w",
                      ceilDiv(sum.frame.pixel[axis].size, summedLength(sum.frame, axis, threads))});
  for (const Axis &axis : sum.frame.outer)
    channels.push_back({formatted("outer{}", channels.size()), axis.size});
  channels.push_back({"c", sum.frame.channel.size});
  if (!sum.sumsVectors) { // A thread writes its lanes together, and a block reads one channel.
    channels.append(chunks);
    channels.push_back({"n", sum.frame.vector.size});
    if (sum.frame.slabs > 1)
      channels.push_back({"slab", sum.frame.slabs});
    return channels;
  }
  chunks.insert(chunks.begin(),
                {"chunk_n", sum.frame.vectors() * vectorLength / lanesPerPartialSum(threads)});
  for (const Axis &axis : sum.window)
    chunks.push_back({formatted("window{}", chunks.size() - 3), axis.size});
  chunks.append(channels);
  return chunks;
}

const char *whyMisfit(const PartContext &context, Size2D patch, int64_t mostSide) {
  Grid grid(context, patch);
  std::vector<Frame> frames;
  for (const StageSchedule &output : context.outputs)
    frames.push_back(context.frameOf(output));
  if (context.part.multiplies()) {
    const Stage &product = context.stage(context.product.stage);
    const Frame &frame = frames.emplace_back(product);
    auto form = productForm(product, context.dataflow, context.isStored, false);
    for (int axis : {0, 1}) {
      if (form->extent(hAxis + axis) == frame.pixel[axis].size)
        continue;
      // The pixels are a loop around the product, as in a linear layer's input gradient.
      if (grid.scale(frame, axis) > 1)
        return "a thread has only one pixel of the product";
      if (grid.patches[axis] > frame.pixel[axis].size)
        return "an output has pixels beyond those of the product";
    }
  }
  for (const Frame &frame : frames) {
    if (frame.vector.size != grid.frame.vector.size || frame.slabs != grid.frame.slabs ||
        frame.channel.size != grid.frame.channel.size ||
        !std::ranges::equal(frame.outer, grid.frame.outer, {}, &Axis::size, &Axis::size))
      return "the outputs of a part may differ only in their pixels";
    if (std::max(grid.scale(frame, 0), grid.scale(frame, 1)) > mostSide)
      return "a patch has too many pixels";
  }
  return nullptr;
}

bool sumsInnermost(const PartContext &context) {
  const std::vector<StageSchedule> &outputs = context.outputs;
  return !context.part.multiplies() && !context.sumsChannels() &&
         llvm::all_of(outputs, [&](const StageSchedule &output) {
           auto sum = asPixelSum(context.stage(output.name), context.dataflow);
           return !output.tables.empty() && sum->sumsChannels &&
                  sum->frame.pixel[1].size == context.frameOf(outputs[0]).pixel[1].size;
         });
}

std::optional<ProductForm> formOf(const PartContext &context, bool gathersTaps) {
  const Stage &product = context.stage(context.product.stage);
  auto form = productForm(product, context.dataflow, context.isStored, gathersTaps);
  if (!form || form->sumsVectors)
    return form;
  if (!context.product.prologue.empty())
    form->prologue = loadOfPrologue(context, *form);
  Grid grid(context, {1, 1});
  Frame frame(product);
  for (int axis : {0, 1})
    if (form->extent(hAxis + axis) == frame.pixel[axis].size)
      form->axes[hAxis + axis].size = grid.patches[axis] * grid.scale(frame, axis);
  return form;
}

void addHalos(const PartContext &context, Halos &halos) {
  std::optional<ProductForm> form =
      context.part.multiplies() ? formOf(context, false) : std::nullopt;
  if (form) {
    for (const Operand &slice : form->slicesInSlots())
      widen(halos, slice.tensor, slice.indices, extentsOf(form->axes));
    if (form->sumsVectors)
      return;
  }
  if (!context.product.prologue.empty())
    addHalos({passOfPrologue(context), context.dataflow}, halos);
  if (context.frameOf(context.outputs[0]).slabs > 1)
    for (const auto &[tensor, halo] : Patch(context, {1, 1}).halos)
      for (int side : {0, 1})
        halos[tensor][side] = std::max(halos[tensor][side], halo[side]);
}

Patch::Patch(const PartContext &context, Size2D patch) : grid(context, patch), context(context) {
  extents = {{vector->name, grid.frame.vectors()},
             {n->name, grid.frame.vectors() * vectorLength / grid.frame.slabs},
             {slabVariable->name, grid.frame.slabs},
             {c->name, grid.channelThreads()},
             // How far the last chunks overhang is not known yet.
             {position[0]->name, maxTensorElements},
             {position[1]->name, maxTensorElements}};
  for (size_t axis = 0; axis < grid.frame.outer.size(); ++axis)
    extents[outer(axis)->name] = grid.frame.outer[axis].size;
  storesHalves = llvm::any_of(context.outputs, [&](const StageSchedule &output) {
    return isHalf(context.typeOf(output.name));
  });
  own = simplify(grid.frame.slabs == vectorLength ? vector : n, extents);
  for (size_t output = 0; output < context.outputs.size(); ++output)
    for (int64_t channel = 0;
         channel < (context.isChannelSum(context.outputs[output]) ? 1 : grid.channelsEach);
         ++channel)
      traceOutput(output, channel);
}

Expr Patch::ownChannel(int64_t number) const {
  return simplify(c + number * grid.channelThreads(), extents);
}

void Patch::traceOutput(size_t index, int64_t channel) {
  const StageSchedule &output = context.outputs[index];
  const Stage &stage = context.stage(output.name);
  Frame frame = context.frameOf(output);
  Bindings at;
  for (const auto &[name, extent] : extentsOf(stage))
    at[name] = integer(0);
  at[frame.vector.name] = own;
  at[frame.channel.name] = ownChannel(channel);
  for (size_t axis = 0; axis < frame.outer.size(); ++axis)
    at[frame.outer[axis].name] = outer(axis);

  std::optional<PixelSum> sum =
      output.tables.empty() ? std::nullopt : asPixelSum(stage, context.dataflow);
  Shape pixels{{"", grid.scale(frame, 0)}, {"", grid.scale(frame, 1)}};
  forEachIndex(pixels, [&](const std::vector<Expr> &pixel) {
    Expr inside = boolean(true);
    for (int axis : {0, 1}) {
      Expr along = position[axis] * pixels[axis].size + pixel[axis];
      at[frame.pixel[axis].name] = along;
      inside = both(inside, less(along, integer(frame.pixel[axis].size)));
    }
    // A sum for each lane is only stored for those that have an element.
    Expr inLane = sum && !sum->sumsVectors ? boolean(true) : less(own, integer(frame.vector.size));
    Bindings place = at;
    if (frame.slabs > 1) {
      const Expr &row = at[frame.cut.name];
      place[frame.cut.name] = frame.alongCut(row);
      if (frame.cut.size < frame.slabs * frame.pitch)
        inLane = both(inLane, less(frame.alongCut(row), integer(frame.cut.size)));
      if (frame.slabsOverlap() && !sum && !stage.layout.isBlocked()) // One lane stores it.
        inLane = both(inLane, either(less(row, integer(frame.pitch)),
                                     equal(slabVariable, integer(frame.slabs - 1))));
    }
    if (context.isChannelSum(output))
      inside = both(inside, equal(c, integer(0)));
    if (!sum) {
      std::vector<Expr> indices, ofVector;
      for (const Axis &axis : stage.shape) {
        indices.push_back(place[axis.name]);
        ofVector.push_back(axis.name == frame.vector.name ? vector : at[axis.name]);
      }
      results.push_back({index, stage.layout.isBlocked() ? ofVector : indices, inside,
                         element(stage.name, indices), inLane, channel});
      return;
    }
    forEachIndex(sum->window, [&](const std::vector<Expr> &tap) {
      for (size_t axis = 0; axis < tap.size(); ++axis)
        place[sum->window[axis].name] = tap[axis];
      results.push_back({index, tap, inside, evaluate(stage.body, place), inLane, channel});
      multiplyAdds += !tap.empty() && results.back().value->prim == Prim::Mul ? 1 : 0;
    });
  });
}

bool Patch::isOwn(const std::string &tensor) const {
  return tensor == context.product.stage ||
         llvm::any_of(context.outputs,
                      [&](const StageSchedule &output) { return output.name == tensor; });
}

bool Patch::isFetched(const std::string &tensor) const {
  return !isOwn(tensor) && context.isStored(tensor) && context.isBlocked(tensor);
}

std::vector<Expr> Patch::evaluateIndices(const Expr &load, const Bindings &bindings) {
  std::vector<Expr> indices;
  for (const Expr &index : load->args) {
    indices.push_back(simplify(evaluate(index, bindings), extents));
    visit(indices.back(), [&](const Expr &e) {
      for (int axis : {0, 1})
        if ((e->prim == Prim::Div || e->prim == Prim::Mod) && e->args[1]->prim == Prim::Int &&
            uses(e, position[axis]->name))
          divisors[axis] = std::max(divisors[axis], e->args[1]->integer);
    });
  }
  return indices;
}

Expr Patch::evaluate(const Expr &e, const Bindings &bindings) {
  if (e->prim == Prim::Var)
    return bindings.at(e->name);
  if (e->prim == Prim::Load)
    return element(e->name, evaluateIndices(e, bindings));
  if (e->prim == Prim::Select) {
    Expr condition = simplify(evaluate(e->args[0], bindings), extents);
    if (condition->prim == Prim::Int)
      return evaluate(e->args[condition->integer != 0 ? 1 : 2], bindings);
    const Expr &taken = e->args[1];
    if (taken->prim == Prim::Load && isFetched(taken->name) && sameExpr(e->args[2], real(0)) &&
        !readsData(e->args[0]))
      if (Expr fetched = fetch(taken->name, evaluateIndices(taken, bindings), condition))
        return fetched;
    Expr ifTrue = evaluate(taken, bindings);
    return select(condition, ifTrue, evaluate(e->args[2], bindings));
  }
  if (Expr tested = testedBy(e); tested && isFetched(tested->name) &&
                                 !context.part.tiles->isPrologue &&
                                 Stored(tested->name, context.dataflow).layout.hasSigns)
    if (Expr sign = fetch(tested->name, evaluateIndices(tested, bindings), boolean(true), true))
      return lessEqual(sign, real(0));
  if (e->args.empty())
    return e;
  std::vector<Expr> args;
  for (const Expr &arg : e->args)
    args.push_back(evaluate(arg, bindings));
  if (e->prim == Prim::Call && e->name == "erf" && storesHalves)
    return call("coarse_erf", std::move(args));
  return withArguments(e, std::move(args));
}

void Patch::forEachUse(const Expr &e, llvm::function_ref<void(size_t)> visitor) {
  visit(e, [&](const Expr &used) {
    if (used->prim == Prim::Var && used->type == Type::Float)
      visitor(std::stoul(used->name.substr(1)));
  });
}

Expr Patch::add(Value value) {
  if (value.kind == Value::Kind::Formula && value.expr->args.empty())
    return value.expr;
  if (value.expr)
    forEachUse(value.expr,
               [&](size_t used) { value.round = std::max(value.round, values[used].round); });
  value.round += value.kind == Value::Kind::Total ? 1 : 0;
  values.push_back(std::move(value));
  return valueNumber(values.size() - 1);
}

/// Null if the lanes do not read one vector, under one condition.
Expr Patch::fetch(const std::string &tensor, std::vector<Expr> indices, Expr guard, bool isSign) {
  Stored stored(tensor, context.dataflow);
  if (int cut = stored.layout.cut; cut >= 0) // The halo has zeros there.
    guard = withoutBounds(guard, indices[cut], stored.shape[cut].size);
  auto at = stored.vectorAt(std::move(indices), grid.frame, own, extents);
  if (!at || differsByLane(guard))
    return {};
  (*at)[stored.layout.vector] = vector;
  if (stored.layout.cut >= 0) {
    Extents within = extents;
    for (int axis : {0, 1})
      within[position[axis]->name] = grid.patches[axis];
    widen(halos, stored, *at, within);
  }
  Expr wanted = withoutRepeats(both(guard, simplify(stored.hasVector(*at), extents)));
  if (isInteger(wanted, 0))
    return real(0);
  Expr index = simplify(stored.vectorIndex(*at), extents);
  Expr &value =
      known[formatted("{}[{}] if {} {}", tensor, printExpr(index), printExpr(wanted), isSign)];
  if (!value)
    value = add({.kind = Value::Kind::Fetch,
                 .tensor = tensor,
                 .expr = index,
                 .wanted = wanted,
                 .isSign = isSign});
  return value;
}

Expr Patch::element(const std::string &tensor, std::vector<Expr> indices) {
  for (Expr &index : indices)
    index = simplify(index, extents);
  if (Expr fetched = isFetched(tensor) ? fetch(tensor, indices, boolean(true)) : Expr())
    return fetched;
  std::string key = printExpr(load(tensor, indices));
  if (auto found = known.find(key); found != known.end())
    return found->second;
  const TensorInfo &info = context.dataflow[context.dataflow.ids.at(tensor)];
  if (isOwn(tensor) || !context.isStored(tensor))
    return known[key] = compute(*info.stage, indices);

  // All values are computed before the choices between them, so each load has a guard of its own.
  Stored stored(tensor, context.dataflow);
  Expr read = simplify(stored.element(indices, withinShape(indices, stored.shape)), extents);
  bool varies = uses(read, position[0]->name) || uses(read, position[1]->name);
  visit(read, [&](const Expr &e) { varies |= e->prim == Prim::Var && e->type == Type::Float; });
  if (varies && stored.layout.isBlocked())
    noteGather(stored, indices[stored.layout.vector]);
  return known[key] = add({varies ? Value::Kind::Formula : Value::Kind::Lookup, tensor, read});
}

/// `along` is the subscript of the tensor's vector axis.
void Patch::noteGather(const Stored &tensor, const Expr &along) {
  gatheredBytes += vectorLength * elementBytes(tensor.type);
  Bindings at;
  for (const std::string &name : llvm::make_first_range(extents))
    at[name] = integer(0);
  for (int axis : {0, 1}) {
    std::map<int64_t, std::set<int64_t>> lanes; // By vector.
    for (int64_t i = 0; i < vectorLength; ++i) {
      at[position[axis]->name] = integer(i);
      if (Expr index = simplify(substitute(along, at), {}); index->prim == Prim::Int)
        lanes[index->integer / vectorLength].insert(index->integer);
    }
    at[position[axis]->name] = integer(0);
    int64_t most = 1;
    for (const std::set<int64_t> &used : llvm::make_second_range(lanes))
      most = std::max(most, std::ssize(used));
    sharing[axis] = std::min(sharing[axis], most);
  }
}

Size2D Patch::pixelInPatch(const Stage &stage, const std::vector<Expr> &indices) {
  Frame frame = *frameOfStage(stage, context.dataflow);
  Bindings at = bindAxes(stage.shape, indices);
  at.try_emplace(frame.channel.name, ownChannel(0));
  if (frame.slabs > 1)
    at[frame.cut.name] = simplify(at[frame.cut.name] - frame.alongCut(integer(0)), extents);
  auto equals = [&](const Axis &axis, const Expr &index) {
    return (axis.size == 1 && (frame.slabs == 1 || axis.name != frame.cut.name)) ||
           sameExpr(at[axis.name], simplify(index, extents));
  };
  isLocal &=
      equals(frame.vector, own) &&
      llvm::any_of(llvm::seq<int64_t>(0, grid.channelsEach),
                   [&](int64_t number) { return equals(frame.channel, ownChannel(number)); }) &&
      frame.outer.size() == grid.frame.outer.size();
  for (size_t axis = 0; axis < frame.outer.size(); ++axis)
    isLocal &= equals(frame.outer[axis], outer(axis));
  Size2D pixel{};
  for (int axis : {0, 1}) {
    int64_t scale = grid.scale(frame, axis);
    if (frame.pixel[axis].name.empty())
      continue;
    Expr along = at[frame.pixel[axis].name];
    Expr within = grid.patches[axis] == 1 ? substitute(along, {{position[axis]->name, integer(0)}})
                                          : along - position[axis] * scale;
    within = simplify(within, extents);
    isLocal &= within->prim == Prim::Int && within->integer >= 0 && within->integer < scale;
    pixel[axis] = within->integer;
  }
  return pixel;
}

Expr Patch::compute(const Stage &stage, const std::vector<Expr> &indices) {
  Bindings bindings = bindAxes(stage.shape, indices);
  Size2D pixel = isOwn(stage.name) ? pixelInPatch(stage, indices) : Size2D{};
  Expr value = stage.name == context.product.stage
                   ? add({Value::Kind::Product, stage.name, {}, {}, pixel})
                   : reduce(stage, bindings);
  if (stage.finish) {
    bindings[combinedName] = value;
    value = evaluate(stage.finish, bindings);
  }
  if (readsSamples(stage.body))
    value = select(simplify(withinShape(indices, stage.shape), extents), value, real(0));
  return add({Value::Kind::Formula, stage.name, value});
}

Expr Patch::reduce(const Stage &stage, Bindings bindings) {
  if (stage.combiner == Combiner::None)
    return evaluate(stage.body, bindings);
  if (!stage.layout.isBlocked())
    return addUpChannels(stage, std::move(bindings));
  const Reduction &reduction = reductionOf(stage.combiner);
  auto let = [&](const char *name, const Expr &value) {
    return add({Value::Kind::Formula, name, value});
  };
  Reduction::Values carried;
  for (const Reduction::Carried &value : reduction.carried)
    carried.push_back(real(value.start));
  double position = 0;
  forEachIndex(stage.reduction, [&](const std::vector<Expr> &indices) {
    for (size_t axis = 0; axis < indices.size(); ++axis)
      bindings[stage.reduction[axis].name] = indices[axis];
    for (Expr &value : llvm::drop_begin(carried)) // The first reads them too.
      value = let("best", value);
    Expr term = evaluate(stage.body, bindings);
    multiplyAdds += stage.combiner == Combiner::Sum && term->prim == Prim::Mul ? 1 : 0;
    carried = reduction.add(carried, {.value = term, .position = real(position++)}, let);
  });
  return carried[0];
}

Expr Patch::addUpChannels(const Stage &stage, Bindings bindings) {
  Axis channel = frameOfChannelSum(stage, context.dataflow)->channel;
  isLocal &= channel.size == grid.frame.channel.size && llvm::none_of(bindings, [](const auto &at) {
               return uses(at.second, c->name) || usesFloats(at.second);
             });
  Expr sum;
  for (int64_t number = 0; number < grid.channelsEach; ++number) {
    for (const Axis &axis : stage.reduction)
      bindings[axis.name] = axis == channel ? ownChannel(number) : integer(0);
    Expr term = evaluate(stage.body, bindings);
    sum = sum ? sum + term : term;
  }
  return add({Value::Kind::Total, stage.name, sum});
}

int64_t Patch::count(Value::Kind kind) const {
  return std::ranges::count(values, kind, &Value::kind);
}

int64_t Patch::cost() const {
  constexpr int64_t exchanging = 4; // A shuffle each way, and the choices and the sum between.
  int64_t total = count(Value::Kind::Fetch) + exchanging * count(Value::Kind::Total) - multiplyAdds;
  for (const Value &value : values)
    if (value.kind == Value::Kind::Formula || value.kind == Value::Kind::Total)
      total += arithmeticCost(value.expr);
  for (const Result &result : results)
    total += arithmeticCost(result.value) +
             (isPair(context.stage(context.outputs[result.output].name).combiner) ? 3 : 1);
  return total;
}

} // namespace fusec::tiling
