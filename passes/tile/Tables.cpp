#include "passes/tile/Tables.h"

#include "passes/fuse/PartialSums.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

Runs runsOfProduct(const PartContext &context, const StageSchedule &output) {
  ProductForm form = *formOf(context, context.product.gathersTaps);
  Shape shape = form.tableShape(context.product.splits);
  form.fromResult[shape[0].name] = variable(shape[0].name);
  Runs runs{Combiner::Sum, output.tables, {}, {shape[0]}};
  for (const Axis &axis : shape)
    runs.indices.push_back(form.fromResult.at(axis.name));
  return runs;
}

Runs runsOfChunks(const PartContext &context, const StageSchedule &output) {
  const Stage &stage = context.stage(output.name);
  const ThreadSchedule &threads = context.threads;
  PixelSum sum = *asPixelSum(stage, context.dataflow);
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
  llvm::transform(frame.outer, std::back_inserter(outer), indexOf);
  return {stage.combiner, output.tables, indices, summed,
          sum.termsIn({variable("chunk_h"), variable("chunk_w")},
                      {grid.summedLength(frame, 0, threads), grid.summedLength(frame, 1, threads)},
                      threads.interleaved, outer, slab)};
}

} // namespace

Shape tableShape(const PartContext &context, const StageSchedule &output) {
  if (output.name == context.product.stage)
    return formOf(context, context.product.gathersTaps)->tableShape(context.product.splits);
  return Grid(context, context.threads.patch)
      .tableShape(*asPixelSum(context.stage(output.name), context.dataflow), context.threads);
}

void readTables(const PartContext &context, const std::map<std::string, FinalSum> &finalSums,
                StageProgram &program) {
  for (const StageSchedule &output : context.outputs) {
    if (output.tables.empty())
      continue;
    for (const std::string &table : output.tables)
      program.sources.push_back({table, tableShape(context, output), Role::Temporary});
    Runs runs = output.name == context.product.stage ? runsOfProduct(context, output)
                                                     : runsOfChunks(context, output);
    for (int reader : context.dataflow[context.dataflow.ids.at(output.name)].readers)
      combineRuns(program.stages[reader], runs,
                  finalSums.at(program.stages[reader].name).reference);
  }
}

} // namespace fusec::tiling
