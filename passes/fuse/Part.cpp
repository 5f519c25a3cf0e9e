#include "passes/fuse/Part.h"

#include "passes/cost/Estimate.h"
#include "passes/fuse/Inline.h"
#include "passes/schedule/Schedule.h"

#include <llvm/ADT/STLExtras.h>

#include <numeric>

namespace fusec::planning {
namespace {

Duty dutyOf(const Digest &whole, const Group &group, const std::string &stage) {
  return group.duties[llvm::lower_bound(group.stages, whole.ids.at(stage)) - group.stages.begin()];
}

bool dividesIndices(const Stage &stage) {
  bool found = false;
  visit(stage.body, [&](const Expr &e) { found |= e->prim == Prim::Div && e->type == Type::Int; });
  return found;
}

bool hasRegistersToSpare(const Neighbourhood &hood, const Partition &partition) {
  int64_t largest = 0;
  for (int i = 0; i < hood.stageCount; ++i)
    if (!hood[i].reduces())
      largest = std::max(largest, volume(partition.extents(hood, i)));
  return largest * partition.resident <= elementsInRegisters;
}

StageProgram extract(const Digest &whole, const Group &group, const Target &target) {
  Neighbourhood hood(whole, group.stages);
  StageProgram program;
  for (int i = 0; i < hood.size(); ++i) {
    const TensorDigest &tensor = hood[i];
    if (i < hood.stageCount)
      program.stages.push_back(*tensor.stage);
    else
      program.sources.push_back(
          {tensor.name, Shape(tensor.axes.begin(), tensor.axes.begin() + tensor.rank)});
  }
  // On a CPU, a stage such as a pooling's gradient would make its readers go row by short row.
  auto mayVanish = [&](const Stage &stage) {
    return dutyOf(whole, group, stage.name) != Duty::Stored &&
           (target.cuda || !dividesIndices(stage));
  };
  bool roomy = target.cuda && hasRegistersToSpare(hood, group.partition);
  inlineStages(program, mayVanish, roomy ? Repeat::Arithmetic : Repeat::AlsoQuotients);
  if (target.cuda) {
    foldEpilogues(program, [&](const Stage &stage) {
      return dutyOf(whole, group, stage.name) == Duty::Owned &&
             whole[whole.ids.at(stage.name)].isMatrixProduct();
    });
  }
  return program;
}

std::vector<int> firstIntegers(int count) {
  std::vector<int> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

} // namespace

Part::Part(const Digest &whole, const Group &group, const Target &target)
    : whole(whole), program(extract(whole, group, target)), digest(program),
      hood(digest, firstIntegers(digest.stageCount)) {
  for (const Stage &stage : program.stages) {
    Duty duty = dutyOf(whole, group, stage.name);
    bool tookReduction = stage.combiner != whole[whole.ids.at(stage.name)].stage->combiner;
    duties.push_back(duty == Duty::Recomputed && tookReduction ? Duty::Owned : duty);
  }
}

bool Part::isLog(int tensor) const {
  const Stage *stage = whole[whole.ids.at(hood[tensor].name)].stage;
  return stage && stage->role == Role::Log;
}

std::string Part::buffer(int tensor) const {
  const TensorDigest &original = whole[whole.ids.at(hood[tensor].name)];
  return original.stage && !original.stage->updates.empty() ? original.stage->updates
                                                            : original.name;
}

} // namespace fusec::planning
