#include "passes/fuse/Anchors.h"

#include "passes/cost/Coefficients.h"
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

class AnchorFinder {
public:
  AnchorFinder(const StageProgram &program, const Dataflow &dataflow, FuseLevel level,
               bool recomputeProducts)
      : program(program), dataflow(dataflow), level(level), recomputeProducts(recomputeProducts),
        isUpdate(findUpdateStages(dataflow)), updated(updatedSources(program)),
        anchored(dataflow.size(), true) {}

  std::vector<Anchor> run(const std::set<int> &tooLarge) {
    std::vector<Anchor> anchors;
    for (int stage = 0; stage < dataflow.stageCount; ++stage) {
      candidates.push_back(asAnchor(stage));
      candidates.back().isTooLarge = tooLarge.contains(stage);
      anchored[stage] = needsAnOwner(candidates.back());
      if (anchored[stage])
        anchors.push_back(candidates.back());
    }
    return anchors;
  }

private:
  /// What a stage would bring into a kernel, given the anchors before it.
  [[nodiscard]] Anchor asAnchor(int stage) const {
    Anchor anchor{.stage = stage, .isUpdate = isUpdate[stage]};
    Origin origin = dataflow[stage].stage->origin;
    anchor.label = fusionLabel(
        program, anchor.isUpdate ? Origin{origin.op, Direction::Update} : origin, level);
    for (const Access &access : dataflow[stage].accesses) {
      if (anchored[access.tensor]) {
        anchor.inputs.push_back(access.tensor);
        continue;
      }
      anchor.recomputed.push_back(access.tensor);
      llvm::append_range(anchor.recomputed, candidates[access.tensor].recomputed);
      llvm::append_range(anchor.inputs, candidates[access.tensor].inputs);
    }
    sortUnique(anchor.recomputed);
    sortUnique(anchor.inputs);
    return anchor;
  }

  [[nodiscard]] bool needsAnOwner(const Anchor &anchor) const {
    const TensorInfo &tensor = dataflow[anchor.stage];
    const Stage &stage = *tensor.stage;
    if (outlivesStep(stage) || anchor.isTooLarge || losesItsInputs(anchor) ||
        anchor.recomputed.size() > mostRecomputedStages)
      return true;
    if (tensor.reduces() && !isRepeatableSum(anchor))
      return true;
    return stage.boundary &&
           ((isPerSample(stage) && leavesItsLabel(anchor)) || paysToKeep(dataflow, anchor));
  }

  [[nodiscard]] bool isRepeatableSum(const Anchor &anchor) const {
    const TensorInfo &tensor = dataflow[anchor.stage];
    return !anchor.isUpdate && ((!isPerSample(*tensor.stage) && tensor.iterations <= smallSum) ||
                                (recomputeProducts && isCheapProduct(dataflow, anchor.stage)));
  }

  /// Whether a reader may not share its kernel. The backward pass of a fused group does not count,
  /// because it recomputes the values inside the group.
  [[nodiscard]] bool leavesItsLabel(const Anchor &anchor) const {
    const TensorInfo &tensor = dataflow[anchor.stage];
    return llvm::any_of(tensor.readers, [&](int reader) {
      Origin asIfHere{dataflow[reader].stage->origin.op, tensor.stage->origin.direction};
      return fusionLabel(program, asIfHere, level) != anchor.label;
    });
  }

  /// An update cannot recompute a value from a parameter that is being overwritten beside it.
  [[nodiscard]] bool losesItsInputs(const Anchor &anchor) const {
    return !anchor.isUpdate && llvm::any_of(dataflow[anchor.stage].readers, [&](int reader) {
      return isUpdate[reader];
    }) && llvm::any_of(anchor.inputs, [&](int input) {
      return updated.contains(dataflow[input].name);
    });
  }

  const StageProgram &program;
  const Dataflow &dataflow;
  FuseLevel level;
  bool recomputeProducts;
  std::vector<bool> isUpdate;
  std::set<std::string> updated;
  std::vector<bool> anchored;     ///< Per tensor. A source counts as an anchor.
  std::vector<Anchor> candidates; ///< Per stage so far.
};

/// A final sum over the batch would tie its group to another partition, so it comes after the rest.
enum class Turn { Step, FinalSum, Update };

Turn turnOf(const Dataflow &dataflow, const Anchor &anchor) {
  const TensorInfo &tensor = dataflow[anchor.stage];
  if (anchor.isUpdate)
    return Turn::Update;
  bool isFinalSum = tensor.readers.empty() && !isPerSample(*tensor.stage) &&
                    tensor.stage->origin.direction == Direction::Backward;
  return isFinalSum ? Turn::FinalSum : Turn::Step;
}

/// Of an operator's gradients the product goes first, so that the bias's can join it.
void putProductsFirst(const Dataflow &dataflow, std::vector<Anchor> &anchors) {
  for (size_t i = 1; i < anchors.size(); ++i) {
    const TensorInfo &first = dataflow[anchors[i - 1].stage], &second = dataflow[anchors[i].stage];
    if (!anchors[i].isUpdate && second.isMatrixProduct() && !first.contraction && first.reduces() &&
        first.stage->origin == second.stage->origin &&
        !llvm::is_contained(anchors[i].inputs, anchors[i - 1].stage))
      std::swap(anchors[i - 1], anchors[i]);
  }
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
  // It is computed in the forward pass, for the statistics of what follows, and for the gradient.
  constexpr double repeats = 3, loadsPerTerm = 0.25;
  constexpr int64_t leastGrowth = 4;
  const Coefficients &cost = coefficientsFor({.cuda = true});
  double cyclesPerTerm = repeats * (1 + loadsPerTerm * cost.factorLoad) / cost.instructionsPerCycle;
  double cyclesToKeep = 2 * sizeof(float) / cost.memoryBytesPerCycle;
  const TensorInfo &tensor = dataflow[stage];
  return tensor.isMatrixProduct() && isPerSample(*tensor.stage) &&
         tensor.stage->origin.direction == Direction::Forward &&
         static_cast<double>(tensor.iterations) * cyclesPerTerm <=
             static_cast<double>(tensor.elements) * cyclesToKeep &&
         llvm::all_of(tensor.accesses, [&](const Access &access) {
           return leastGrowth * dataflow[access.tensor].elements <= tensor.elements;
         });
}

std::vector<Anchor> findAnchors(const StageProgram &program, const Dataflow &dataflow,
                                FuseLevel level, bool recomputeProducts,
                                const std::set<int> &tooLarge) {
  std::vector<Anchor> anchors =
      AnchorFinder(program, dataflow, level, recomputeProducts).run(tooLarge);
  std::ranges::stable_sort(anchors, {},
                           [&](const Anchor &anchor) { return turnOf(dataflow, anchor); });
  putProductsFirst(dataflow, anchors);
  return anchors;
}

} // namespace fusec::planning
