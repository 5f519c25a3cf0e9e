#include "passes/rows/LongReductions.h"

#include "ir/stage/Keys.h"
#include "ir/stage/SubscriptChecks.h"
#include "passes/fuse/Rewriting.h"
#include "passes/rows/InverseIndex.h"
#include "passes/rows/TallProduct.h"

#include <llvm/ADT/STLExtras.h>

#include <bit>

namespace fusec::planning {
namespace {

/// A shorter axis is no list of nodes or edges. A chunk has work for a block.
constexpr int64_t shortestLongAxis = 2048, leastTermsOfChunk = 64, leastWorkOfChunk = 2048;
constexpr int64_t chunksPerProcessor = 8, mostPartialSums = 1 << 20, termsOfMaximum = 256;

/// The sizes of the axes that the indices have.
std::set<int64_t> lengthsOfLists(const StageProgram &program, const std::set<std::string> &keyed) {
  std::set<int64_t> lengths;
  for (const Stage &stage : program.stages)
    if (Bindings names; keyed.contains(stage.name)) {
      InverseIndex index = inverseIndexOf(stage, names);
      for (const Axis &axis : llvm::concat<Axis>(index.rows, index.entries))
        lengths.insert(axis.size);
    }
  return lengths;
}

/// Such as the tokens of a network around a small table. Tiles take their sums whole.
bool isAxisOfMaps(const TensorInfo &tensor, const Axis &axis, const std::set<int64_t> &lists) {
  int batch = findAxis(tensor.axes, batchAxis);
  return batch >= 0 && tensor.axes[batch].size > 1 && axis.name != batchAxis &&
         !lists.contains(axis.size);
}

/// How many indices of the axis a chunk takes, or 0 to leave the stage whole.
int64_t chunkOf(const TensorInfo &tensor, const Axis &axis, const Target &target) {
  const Stage &stage = *tensor.stage;
  int64_t results = elementCount(stage.shape), terms = elementCount(stage.reduction);
  if (axis.size < shortestLongAxis ||
      (stage.combiner != Combiner::Sum && stage.combiner != Combiner::Max))
    return 0;
  if (stage.combiner == Combiner::Max) // One thread takes all the terms of a maximum.
    return results < mostPartialSums / leastWorkOfChunk ? termsOfMaximum : 0;
  if (int64_t chunk = tensor.isMatrixProduct() ? TallProduct::chunkFor(stage, target) : 0;
      chunk > 0)
    return chunk < axis.size ? chunk : 0;
  int64_t chunks = std::min({chunksPerProcessor * target.processors, mostPartialSums / results,
                             terms / leastTermsOfChunk, terms * results / leastWorkOfChunk});
  // A cluster could take a few chunks, but would share its launch with no other stage.
  if (chunks < 2)
    return 0;
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(ceilDiv(axis.size, chunks))));
}

/// A product keeps the form of two loads, so its factors are padded as a convolution's are. Returns
/// the load of that copy, which has the product's axes that the factor uses.
Expr padFactor(const Expr &factor, const Stage &product, const Axis &cut, int64_t length,
               std::string name, std::vector<Stage> &stages) {
  Stage copy{std::move(name)};
  copy.origin = product.origin;
  copy.body = uses(factor, cut.name)
                  ? select(less(variable(cut.name), integer(cut.size)), factor, real(0))
                  : factor;
  Extents sizes = extentsOf(product);
  visit(factor, [&](const Expr &e) {
    if (e->prim == Prim::Var && findAxis(copy.shape, e->name) < 0)
      copy.shape.push_back({e->name, e->name == cut.name ? length : sizes.at(e->name)});
  });
  Expr read = load(copy.name, ownIndices(copy.shape));
  if (int at = findAxis(copy.shape, cut.name); at >= 0 && cut.name == batchAxis) {
    copy.shape[at].name = freshAxis("k", copy.shape);
    copy.body = substitute(copy.body, {{cut.name, variable(copy.shape[at].name)}});
  }
  stages.push_back(std::move(copy));
  return read;
}

/// The products and the stages with keys, and what is made from them other than by gathering.
std::set<std::string> findDense(const Dataflow &dataflow, const std::set<std::string> &keyed) {
  std::set<std::string> dense = keyed;
  for (int id = 0; id < dataflow.stageCount; ++id)
    if (dataflow[id].isMatrixProduct() ||
        llvm::any_of(dataflow[id].accesses, [&](const Access &access) {
          return dense.contains(access.load->name) && llvm::none_of(access.load->args, readsData);
        }))
      dense.insert(dataflow[id].name);
  return dense;
}

/// The sum of `total` for each row of the index of `keyed`, if it has those entries and few
/// results.
std::optional<Stage> sumByRows(const Stage &total, const Stage &keyed, std::string name) {
  constexpr int64_t mostResults = 4;
  Bindings names, own;
  InverseIndex index = inverseIndexOf(keyed, names);
  Stage rows{std::move(name), total.shape, {}, Combiner::Sum};
  rows.origin = total.origin;
  Shape others = total.reduction;
  for (const Axis &entry : llvm::drop_begin(index.entries, index.sharedAxes())) {
    auto *same = std::ranges::find(others, entry.size, &Axis::size);
    if (same == others.end())
      return {};
    own[entry.name] = variable(rows.reduction.emplace_back(*same).name);
    others.erase(same);
  }
  llvm::copy_if(others, std::back_inserter(rows.shape),
                [](const Axis &axis) { return axis.size > 1; });
  for (const Axis &axis :
       llvm::make_filter_range(others, [](auto &axis) { return axis.size == 1; }))
    own[axis.name] = integer(0);
  int64_t results = elementCount(rows.shape);
  if (index.sharedAxes() > 0) { // Only a batch of graphs is easy to tell.
    int at = findAxis(rows.shape, batchAxis);
    if (at != 0 || index.sharedAxes() > 1 || rows.shape[0].size != index.rows[0].size)
      return {};
    own[index.rows[0].name] = variable(batchAxis);
    results /= index.rows[0].size;
  }
  if (results > mostResults || 2 * elementCount(index.rows) > elementCount(index.entries))
    return {};
  Guards keys;
  for (auto [key, axis] : llvm::zip(index.keys, llvm::drop_begin(index.rows, index.sharedAxes()))) {
    Shape taken = rows.shape;
    taken.append(total.reduction);
    rows.shape.push_back({freshAxis("row", taken), axis.size});
    keys.push_back(equal(substitute(key, own), variable(rows.shape.back().name)));
  }
  rows.body = guarded(keys, substitute(total.body, own));
  return keyedForm(rows).keys.size() == keys.size() ? std::optional(std::move(rows)) : std::nullopt;
}

} // namespace

void takeTotalsByRows(StageProgram &program, std::set<std::string> &keyed) {
  std::vector<Stage> &stages = program.stages;
  Dataflow dataflow(program); // Only its names outlast the changes.
  std::set<std::string> dense = findDense(dataflow, keyed);
  for (size_t i = stages.size(); i-- > 0;) {
    if (stages[i].combiner != Combiner::Sum || dense.contains(stages[i].name) ||
        !keyedForm(stages[i]).keys.empty())
      continue;
    std::set<std::string> later = {stages[i].name}; // It and what reads it.
    for (size_t k = i + 1; k < stages.size(); ++k) {
      visitLoads(stages[k], [&](const Expr &e) {
        if (later.contains(e->name))
          later.insert(stages[k].name);
      });
      if (!keyed.contains(stages[k].name) || later.contains(stages[k].name) ||
          stages[k].origin.direction != stages[i].origin.direction)
        continue;
      std::string name = freshName(formatted("total{}.rows", keyed.size()), dataflow);
      std::optional<Stage> rows = sumByRows(stages[i], stages[k], name);
      if (!rows)
        continue;
      keyed.insert(name);
      stages[i].reduction.assign(rows->shape.begin() + std::ssize(stages[i].shape),
                                 rows->shape.end());
      stages[i].body = load(name, ownIndices(rows->shape));
      auto total =
          std::stable_partition(stages.begin() + i, stages.begin() + k + 1,
                                [&](const Stage &stage) { return !later.contains(stage.name); });
      stages.insert(total, std::move(*rows));
      break;
    }
  }
}

std::set<std::string> cutLongReductions(StageProgram &program, const std::set<std::string> &keyed,
                                        const Target &target) {
  std::set<int64_t> lists = lengthsOfLists(program, keyed);
  Dataflow dataflow(program);
  std::vector<Stage> stages;
  std::set<std::string> joins;
  for (Stage stage : program.stages) {
    auto at = std::ranges::max_element(stage.reduction, {}, &Axis::size) - stage.reduction.begin();
    const TensorInfo &tensor = dataflow[dataflow.ids.at(stage.name)];
    int64_t chunk = stage.reduction.empty() || !keyedForm(stage).keys.empty() ||
                            isAxisOfMaps(tensor, stage.reduction[at], lists)
                        ? 0
                        : chunkOf(tensor, stage.reduction[at], target);
    if (chunk == 0) {
      stages.push_back(std::move(stage));
      continue;
    }
    Axis axis = stage.reduction[at], chunks{"chunk", ceilDiv(axis.size, chunk)};
    // A check is known by its name, which its chunks must not have.
    std::string name =
        subscriptProblem(stage.name) ? formatted("check{}", joins.size()) : stage.name;
    Stage piece{freshName(name + ".chunks", dataflow), stage.shape, stage.reduction,
                stage.combiner};
    piece.origin = stage.origin;
    piece.shape.insert(piece.shape.begin(), chunks);
    Shape taken = stage.shape;
    taken.append(stage.reduction);
    piece.reduction[at] = {freshAxis("k", taken),
                           chunk}; // The axis may be the batch, and this is not.
    Expr position = variable(chunks.name) * chunk + variable(piece.reduction[at].name);
    if (axis.size % chunk == 0) {
      piece.body = stage.body;
    } else if (tensor.isMatrixProduct()) {
      piece.body = real(1);
      for (int side : {0, 1})
        piece.body =
            piece.body * padFactor(stage.body->args[side], stage, axis, chunks.size * chunk,
                                   freshName(stage.name + (side ? ".right" : ".left"), dataflow),
                                   stages);
    } else {
      piece.body = select(less(variable(axis.name), integer(axis.size)), stage.body,
                          real(identityOf(stage.combiner)));
    }
    piece.body = substitute(piece.body, {{axis.name, position}});
    stage.reduction = {chunks};
    stage.body = load(piece.name, ownIndices(piece.shape));
    stages.push_back(std::move(piece));
    joins.insert(stage.name);
    stages.push_back(std::move(stage));
  }
  program.stages = std::move(stages);
  return joins;
}

} // namespace fusec::planning
