#include "passes/fuse/Prepare.h"

#include "ir/support/Index.h"
#include "passes/fuse/Rewriting.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>
#include <optional>
#include <set>

namespace fusec::planning {
namespace {

const std::string chunkAxis = "chunk";

/// Partial sums of a parameter's gradient may take this many floats, which stay in cache.
constexpr int64_t partialSumBudget = 1'300'000;

struct SumSplit {
  int axis;      ///< Among the reduction axes.
  int64_t chunk; ///< How many of its indices one partial sum takes.
};

int64_t divisorAtLeast(int64_t size, int64_t least) {
  for (int64_t divisor = std::max<int64_t>(least, 1); divisor < size; ++divisor)
    if (size % divisor == 0)
      return divisor;
  return size;
}

/// One thread takes all the terms of a maximum. So a long one with few results is found in stages,
/// for each of which the wait for so many loads is about that for a launch.
std::optional<SumSplit> splitOfMaximum(const Stage &stage, const Target &target) {
  constexpr int64_t longestRun = 256, busyThreads = 256;
  int64_t length = elementCount(stage.reduction);
  if (!target.cuda || stage.combiner != Combiner::Max || length <= longestRun ||
      elementCount(stage.shape) >= target.processors * busyThreads)
    return {};
  const Axis *axis = llvm::find_if(stage.reduction, [](const Axis &a) { return a.size > 1; });
  auto even = static_cast<int64_t>(std::sqrt(length));
  int64_t chunk = axis->name == "n" ? 1 : divisorAtLeast(axis->size, even * axis->size / length);
  if (chunk == axis->size || (chunk == 1 && length == axis->size))
    return {};
  return {{static_cast<int>(axis - stage.reduction.begin()), chunk}};
}

std::optional<SumSplit> chooseSplit(const TensorInfo &tensor, const Target &target) {
  const Stage &stage = *tensor.stage;
  if (stage.combiner != Combiner::Sum || stage.reduction.empty())
    return {};
  int64_t length = tensor.iterations / tensor.elements;
  if (int axis = findAxis(stage.reduction, "n"); axis >= 0) {
    int64_t samples = stage.reduction[axis].size;
    if (length > samples) // Such as a filter's gradient.
      return {
          {axis, divisorAtLeast(samples, ceilDiv(samples * tensor.elements, partialSumBudget))}};
    if (!tensor.isMatrixProduct() && tensor.iterations > 2 * partialSumBudget)
      return {{axis, divisorAtLeast(samples, 16)}};
    return {};
  }
  // A wide linear layer on a small batch has too few output tiles for a GPU.
  if (target.cuda && tensor.isMatrixProduct() && tensor.rank == 2 && stage.shape[1].size >= 32 &&
      length >= 512 && tensor.iterations > 12'000'000) {
    int64_t parts = std::min(target.processors * int64_t{2048} / tensor.elements, length / 128);
    int64_t size = stage.reduction[0].size;
    if (parts > 1)
      return {{0, divisorAtLeast(size, ceilDiv(size, parts))}};
  }
  return {};
}

/// Turns `stage` into the sum of the partial sums that it returns.
Stage takePartialSums(Stage &stage, SumSplit split, std::string name) {
  Stage partial{std::move(name), stage.shape, stage.reduction, stage.combiner, stage.body};
  partial.origin = stage.origin;
  Axis &axis = partial.reduction[split.axis];
  Axis chunks{axis.name != "n"   ? "piece"
              : split.chunk == 1 ? "n"
                                 : chunkAxis,
              axis.size / split.chunk};
  while (chunks.name != axis.name && extentsOf(stage).contains(chunks.name))
    chunks.name += "_";
  Expr within = split.chunk == 1 ? integer(0) : variable(axis.name);
  partial.body =
      substitute(stage.body, {{axis.name, variable(chunks.name) * split.chunk + within}});
  axis.size = split.chunk;
  if (split.chunk == 1 && partial.reduction.size() > 1)
    partial.reduction.erase(&axis);
  partial.shape.insert(partial.shape.begin(), chunks);
  stage.reduction = {chunks};
  stage.body = load(partial.name, ownIndices(partial.shape));
  return partial;
}

void appendMaximum(Stage stage, const Target &target, const Dataflow &dataflow,
                   std::vector<Stage> &stages) {
  for (int count = 1; auto split = splitOfMaximum(stage, target); ++count) {
    std::string name = freshName(formatted("{}.part{}", stage.name, count), dataflow);
    appendMaximum(takePartialSums(stage, *split, name), target, dataflow, stages);
  }
  stages.push_back(std::move(stage));
}

} // namespace

bool isPerSample(const Stage &stage) {
  return findAxis(stage.shape, "n") >= 0 || findAxis(stage.shape, chunkAxis) >= 0;
}

void splitSums(StageProgram &program, const Target &target,
               llvm::function_ref<bool(const Stage &)> maySplit) {
  Dataflow dataflow(program);
  std::vector<Stage> stages;
  for (int id = 0; id < dataflow.stageCount; ++id) {
    Stage stage = program.stages[id];
    if (maySplit && !maySplit(stage)) {
      stages.push_back(std::move(stage));
      continue;
    }
    auto split = chooseSplit(dataflow[id], target);
    if (split && split->chunk < stage.reduction[split->axis].size)
      stages.push_back(takePartialSums(stage, *split, freshName(stage.name + ".part", dataflow)));
    appendMaximum(std::move(stage), target, dataflow, stages);
  }
  program.stages = std::move(stages);
}

std::vector<bool> findUpdateStages(const Dataflow &dataflow) {
  std::vector<bool> isUpdate(dataflow.stageCount);
  for (int id = dataflow.stageCount - 1; id >= 0; --id) {
    const Stage &stage = *dataflow[id].stage;
    isUpdate[id] =
        !stage.updates.empty() ||
        (!isPerSample(stage) && stage.role == Role::Temporary && !dataflow[id].readers.empty() &&
         llvm::all_of(dataflow[id].readers, [&](int reader) { return isUpdate[reader]; }));
  }
  return isUpdate;
}

std::set<std::string> updatedSources(const StageProgram &program) {
  std::set<std::string> updated;
  for (const Stage &stage : program.stages)
    updated.insert(stage.updates);
  return updated;
}

static bool readsOwnElement(const TensorInfo &reader, int tensor) {
  return !reader.reduces() && llvm::all_of(reader.accesses, [&](const Access &access) {
    return access.tensor != tensor ||
           std::ranges::equal(access.load->args, reader.axes, [](const Expr &at, const Axis &axis) {
             return axis.size == 1 || sameExpr(at, variable(axis.name));
           });
  });
}

static bool isNeededFor(const Dataflow &dataflow, int stage, const std::string &updated) {
  std::set<int> later = {stage};
  for (int id : later) {
    if (dataflow[id].stage->updates == updated)
      return true;
    later.insert(dataflow[id].readers.begin(), dataflow[id].readers.end());
  }
  return false;
}

/// Whether a stage of an optimizer, wherever it is inlined, reads an element of a source before
/// that is overwritten: it goes element by element into the source's update, or into earlier ones.
static bool readsBeforeUpdate(const Dataflow &dataflow, int stage, const std::string &source) {
  std::set<std::pair<int, int>> reads = {{stage, dataflow.ids.at(source)}};
  for (auto [id, tensor] : reads) {
    bool updates = !dataflow[id].stage->updates.empty();
    if (!readsOwnElement(dataflow[id], tensor) || (updates && !isNeededFor(dataflow, id, source)))
      return false;
    for (int reader : updates ? std::vector<int>() : dataflow[id].readers)
      reads.emplace(reader, id);
  }
  return true;
}

void snapshotOldValues(StageProgram &program) {
  Dataflow dataflow(program);
  std::vector<bool> isUpdate = findUpdateStages(dataflow);
  std::set<std::string> updated = updatedSources(program);
  std::vector<Stage> stages;
  std::map<std::string, std::string> snapshots;
  for (int id = 0; id < dataflow.stageCount; ++id) {
    Stage stage = program.stages[id];
    auto snapshotOf = [&](const std::string &name) {
      if (!updated.contains(name) ||
          (stage.origin.direction == Direction::Update ? readsBeforeUpdate(dataflow, id, name)
                                                       : name == stage.updates))
        return name;
      auto [snapshot, added] = snapshots.try_emplace(name, freshName(name + ".old", dataflow));
      if (added) { // A result is stored by a kernel before the updates.
        const Shape &shape = dataflow[dataflow.ids.at(name)].axes;
        stages.push_back(copyOf(name, shape, snapshot->second, Role::Result, stage.origin));
      }
      return snapshot->second;
    };
    if (isUpdate[id])
      redirectLoads(stage, snapshotOf);
    stages.push_back(std::move(stage));
  }
  program.stages = std::move(stages);
}

void isolateUpdates(StageProgram &program) {
  Dataflow dataflow(program);
  std::vector<Stage> copies;
  for (int id = 0; id < dataflow.stageCount; ++id) {
    Stage &stage = program.stages[id];
    if (stage.role == Role::Result && !isPerSample(stage) && !dataflow[id].readers.empty()) {
      std::string result = std::exchange(stage.name, freshName(stage.name + ".value", dataflow));
      stage.role = Role::Temporary;
      for (int reader : dataflow[id].readers)
        redirectLoads(program.stages[reader],
                      [&](const std::string &name) { return name == result ? stage.name : name; });
      copies.push_back(copyOf(stage.name, stage.shape, result, Role::Result, stage.origin));
    }
    if (stage.updates.empty() || llvm::all_of(dataflow[id].readers, [&](int reader) {
          return dataflow[reader].stage->origin.direction == Direction::Update;
        }))
      continue;
    copies.push_back(copyOf(stage.name, stage.shape, freshName(stage.name + ".stored", dataflow),
                            Role::Temporary, {stage.origin.op, Direction::Update}));
    copies.back().updates = std::exchange(stage.updates, {});
  }
  program.stages.insert(program.stages.end(), copies.begin(), copies.end());
}

} // namespace fusec::planning
