#include "passes/fuse/Anchors.h"

#include "passes/fuse/Prepare.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {
namespace {

/// A sum over the batch that is this small is cheaper to repeat in every block than to launch.
constexpr int64_t smallSum = 65536;
constexpr size_t mostRecomputedStages = 48;

/// Whether recomputing an operator's result would cost its readers more than reading it.
bool paysToKeep(const Dataflow &dataflow, const Anchor &anchor) {
  const TensorInfo &tensor = dataflow[anchor.stage];
  int64_t read = 0;
  for (int input : anchor.inputs)
    read += dataflow[input].elements;
  int cost = tensor.bodyCost;
  for (int stage : anchor.recomputed)
    cost += dataflow[stage].elements >= tensor.elements ? dataflow[stage].bodyCost : 0;
  // A product would recompute its operand once for every tile of its result.
  bool multiplied =
      llvm::any_of(tensor.readers, [&](int r) { return dataflow[r].isMatrixProduct(); });
  return (multiplied || tensor.readers.size() > 1) && isPerSample(*tensor.stage) &&
         (2 * read > 3 * tensor.elements || cost > (multiplied ? 6 : 60));
}

} // namespace

int fusionLabel(const StageProgram &program, const Origin &origin, FuseLevel level) {
  if (level == FuseLevel::All)
    return 0;
  bool grouped =
      level == FuseLevel::Rules && origin.op >= 0 && origin.direction != Direction::Update;
  int unit = grouped ? program.operators[origin.op].group : origin.op;
  return 3 * unit + static_cast<int>(origin.direction);
}

bool isCheapProduct(const Dataflow &dataflow, int stage) {
  constexpr int64_t mostTerms = 12, leastGrowth = 4;
  const TensorInfo &tensor = dataflow[stage];
  return tensor.isMatrixProduct() && isPerSample(*tensor.stage) &&
         tensor.stage->origin.direction == Direction::Forward &&
         tensor.iterations <= mostTerms * tensor.elements &&
         llvm::all_of(tensor.accesses, [&](const Access &access) {
           return leastGrowth * dataflow[access.tensor].elements <= tensor.elements;
         });
}

std::vector<Anchor> findAnchors(const StageProgram &program, const Dataflow &dataflow,
                                FuseLevel level, bool recomputeProducts) {
  std::vector<Anchor> all(dataflow.stageCount);
  std::vector<bool> isUpdate = findUpdateStages(dataflow);
  for (int id = 0; id < dataflow.stageCount; ++id) {
    const Stage &stage = program.stages[id];
    all[id].stage = id;
    all[id].isUpdate = isUpdate[id];
    Origin origin = all[id].isUpdate ? Origin{stage.origin.op, Direction::Update} : stage.origin;
    all[id].label = fusionLabel(program, origin, level);
  }

  std::set<std::string> updated = updatedSources(program);
  std::vector<bool> anchored(dataflow.size(), true);
  std::vector<Anchor> anchors;
  for (Anchor &anchor : all) {
    const TensorInfo &tensor = dataflow[anchor.stage];
    for (const Access &access : tensor.accesses) {
      if (anchored[access.tensor]) {
        anchor.inputs.push_back(access.tensor);
        continue;
      }
      anchor.recomputed.push_back(access.tensor);
      llvm::append_range(anchor.recomputed, all[access.tensor].recomputed);
      llvm::append_range(anchor.inputs, all[access.tensor].inputs);
    }
    sortUnique(anchor.recomputed);
    sortUnique(anchor.inputs);

    const Stage &stage = *tensor.stage;
    bool repeatable = (!isPerSample(stage) && tensor.iterations <= smallSum) ||
                      (recomputeProducts && isCheapProduct(dataflow, anchor.stage));
    bool crosses = llvm::any_of(tensor.readers, [&](int reader) {
      // The backward pass of a fused group recomputes the values inside it.
      Origin asIfHere{dataflow[reader].stage->origin.op, stage.origin.direction};
      return fusionLabel(program, asIfHere, level) != anchor.label;
    });
    // An update cannot recompute a value from a parameter that is being overwritten beside it.
    bool perishes = !anchor.isUpdate &&
                    llvm::any_of(tensor.readers, [&](int reader) { return isUpdate[reader]; }) &&
                    llvm::any_of(anchor.inputs,
                                 [&](int input) { return updated.contains(dataflow[input].name); });
    anchored[anchor.stage] =
        outlivesStep(stage) || perishes || anchor.recomputed.size() > mostRecomputedStages ||
        (tensor.reduces() && (!repeatable || anchor.isUpdate)) ||
        (stage.boundary && ((crosses && isPerSample(stage)) || paysToKeep(dataflow, anchor)));
    if (anchored[anchor.stage])
      anchors.push_back(anchor);
  }
  // A final sum over the batch would tie its group to another partition, so it waits its turn.
  std::ranges::stable_sort(anchors, {}, [&](const Anchor &anchor) {
    const TensorInfo &tensor = dataflow[anchor.stage];
    return anchor.isUpdate ? 2
           : tensor.readers.empty() && !isPerSample(*tensor.stage) &&
                   tensor.stage->origin.direction == Direction::Backward
               ? 1
               : 0;
  });
  // Of an operator's gradients the product goes first, so that the bias's can join it.
  for (size_t i = 1; i < anchors.size(); ++i) {
    const TensorInfo &first = dataflow[anchors[i - 1].stage], &second = dataflow[anchors[i].stage];
    if (!anchors[i].isUpdate && second.isMatrixProduct() && !first.contraction && first.reduces() &&
        first.stage->origin == second.stage->origin &&
        !llvm::is_contained(anchors[i].inputs, anchors[i - 1].stage))
      std::swap(anchors[i - 1], anchors[i]);
  }
  return anchors;
}

} // namespace fusec::planning
