#include "passes/tile/FinalSums.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// Adds the sum's term for each element of the tables, whose axes `axes` name.
void sumOver(Stage &stage, const Shape &axes, Expr term) {
  stage.reduction.clear();
  for (const Axis &axis : axes)
    if (axis.size == 1)
      term = substitute(term, {{axis.name, integer(0)}});
    else
      stage.reduction.push_back(axis);
  stage.body = simplify(term, extentsOf(stage));
  if (!stage.reduction.empty())
    return;
  stage.combiner = Combiner::None;
  if (stage.finish)
    stage.body = substitute(std::exchange(stage.finish, {}), {{combinedName, stage.body}});
}

void addProducts(Stage &stage, const PartContext &context, const std::string &table) {
  ProductForm form = *formOf(context, context.part.product.gathersTaps);
  Shape shape = form.tableShape(context.part.product.splits);
  form.fromResult[shape[0].name] = variable(shape[0].name);
  sumOver(stage, {shape[0]}, substitute(load(table, ownIndices(shape)), form.fromResult));
}

void addChunks(Stage &stage, const PartContext &context, const TiledOutput &output,
               const Expr &centre) {
  const ThreadSchedule &threads = context.part.threads;
  PixelSum sum = *asPixelSum(context.stage(output.stage), context.dataflow);
  Grid grid(context, threads.patch);
  const Frame &frame = sum.frame;
  Shape shape = grid.tableShape(sum, threads), summed;
  Shape own = sum.window;
  own.append(frame.outer);
  own.append({frame.channel, frame.vector, {"chunk_slab", frame.slabs}});
  // Where the cut axis is kept, it says which slab and row to read.
  bool keepsCut = frame.slabs > 1 && findAxis(stage.shape, frame.cut.name) >= 0;
  Expr slab = keepsCut ? slabOf(variable(frame.cut.name), frame.slabs, frame.pitch)
                       : variable(own.back().name);
  auto indexOf = [&](const Axis &axis) {
    return axis.name.empty()                         ? integer(0)
           : axis == own.back()                      ? slab
           : keepsCut && axis.name == frame.cut.name ? variable(axis.name) - slab * frame.pitch
                                                     : variable(axis.name);
  };
  std::vector<Expr> indices, outer;
  const auto *next = own.begin();
  for (const Axis &axis : shape) {
    bool isChunk = axis.name.starts_with("chunk_");
    const Axis &read = isChunk ? axis : *next++;
    indices.push_back(indexOf(read));
    if (isChunk || findAxis(stage.reduction, read.name) >= 0 || (read == own.back() && !keepsCut))
      summed.push_back(read);
  }
  Expr term = load(output.tables[0], indices);
  if (output.kind == TiledOutput::Kind::Moments) {
    llvm::transform(frame.outer, std::back_inserter(outer), indexOf);
    Expr count = sum.termsIn(
        {variable("chunk_h"), variable("chunk_w")},
        {threads.chunk[0] * grid.scale(frame, 0), threads.chunk[1] * grid.scale(frame, 1)},
        threads.interleaved, outer, slab);
    // The squared distances from another centre, by the parallel axis theorem.
    term = centre ? load(output.tables[1], indices) + (term - centre) * (term - centre) * count
                  : term * count;
  }
  sumOver(stage, summed, term);
}

bool addsUpSamples(const TensorInfo &tensor) {
  const Stage &stage = *tensor.stage;
  return stage.combiner == Combiner::Sum && stage.body->prim == Prim::Load &&
         tensor.accesses.size() == 1 && findAxis(stage.reduction, "n") >= 0;
}

} // namespace

Shape tableShape(const PartContext &context, const TiledOutput &output) {
  const TiledPart &part = context.part;
  if (output.stage == part.product.stage)
    return formOf(context, part.product.gathersTaps)->tableShape(part.product.splits);
  return Grid(context, part.threads.patch)
      .tableShape(*asPixelSum(context.stage(output.stage), context.dataflow), part.threads);
}

void readTables(const TiledPart &part, const Dataflow &dataflow, Classified &classified) {
  PartContext context{part, dataflow, [](const std::string &) { return true; }};
  StageProgram &program = classified.program;
  for (const TiledOutput &output : part.outputs) {
    if (output.tables.empty())
      continue;
    for (const std::string &table : output.tables)
      program.sources.push_back({table, tableShape(context, output), Role::Temporary});
    for (int reader : dataflow[dataflow.ids.at(output.stage)].readers) {
      Stage &stage = program.stages[reader];
      if (output.stage == part.product.stage)
        addProducts(stage, context, output.tables[0]);
      else
        addChunks(stage, context, output, classified.finalSums.at(stage.name).centre);
    }
  }
}

void joinFinalSums(Classified &classified, int64_t mostTerms) {
  std::vector<Stage> &stages = classified.program.stages;
  Dataflow dataflow(classified.program);
  std::set<std::string> joined;
  for (int id = 0; id < dataflow.stageCount; ++id) {
    const Stage &inner = stages[id];
    if (!classified.finalSums.contains(inner.name) || inner.finish || outlivesStep(inner) ||
        dataflow[id].readers.size() != 1)
      continue;
    Stage &outer = stages[dataflow[id].readers[0]];
    auto isTaken = [&](const Axis &axis) { return extentsOf(outer).contains(axis.name); };
    if (!addsUpSamples(dataflow[dataflow[id].readers[0]]) ||
        llvm::any_of(inner.reduction, isTaken) ||
        elementCount(inner.reduction) * elementCount(outer.reduction) > mostTerms)
      continue;
    outer.body = substitute(inner.body, bindAxes(inner.shape, outer.body->args));
    Shape samples = std::exchange(outer.reduction, inner.reduction);
    outer.reduction.append(samples);
    joined.insert(inner.name);
  }
  std::erase_if(stages, [&](const Stage &stage) { return joined.contains(stage.name); });
}

} // namespace fusec::tiling
