#include "passes/chain/Scores.h"

#include "passes/chain/ChainSchedule.h"
#include "passes/fuse/Mapper.h"

#include <llvm/ADT/IntEqClasses.h>
#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// Whether each factor runs whole along one axis of the result, and the two are smaller than that.
bool expands(const TensorInfo &tensor, const Target &target) {
  if (!tensor.contraction || !tensor.contraction->windows.empty() ||
      piecesInChains(targetFor(tensor.stage->origin, target)) == 0)
    return false;
  auto subscriptsWith = [&](int side, int axis) {
    std::vector<Expr> found;
    llvm::copy_if(tensor.accesses[side].load->args, std::back_inserter(found),
                  [&](const Expr &index) { return uses(index, tensor.axes[axis].name); });
    return found;
  };
  // A layer's weights have no batch in common with its input, and are packed ahead.
  if (llvm::none_of(tensor.contraction->sides[Contraction::batchSide],
                    [&](int axis) { return !subscriptsWith(0, axis).empty(); }))
    return false;
  int summed = onlyLongAxis(tensor, tensor.contraction->summed);
  int64_t sides = 0;
  for (int side : {0, 1}) {
    int axis = onlyLongAxis(tensor, tensor.contraction->sides[side]);
    if (axis < 0 || subscriptsWith(side, axis).size() != 1 ||
        subscriptsWith(side, axis)[0]->prim != Prim::Var)
      return false;
    sides += tensor.axes[axis].size;
  }
  return summed >= 0 && tensor.axes[summed].size <= std::min(mostChainDepth, sides / 2);
}

class ScoreFinder {
public:
  ScoreFinder(StageProgram program, const Target &target, FuseLevel level)
      : program(std::move(program)), dataflow(this->program), target(target), level(level),
        isScore(dataflow.size()), families(dataflow.size()) {
    for (int id = 0; id < dataflow.stageCount; ++id) {
      const TensorInfo &tensor = dataflow[id];
      std::vector<int> read = scoresReadBy(id);
      isScore[id] =
          !outlivesStep(*tensor.stage) && tensor.stage->type == ElementType::F32 &&
          (read.empty() ? expands(tensor, target) && isMultiplied(id, tensor.elements)
                        : !tensor.reduces() && tensor.elements == dataflow[read[0]].elements);
      for (int score : read)
        families.join(id, score);
    }
  }

  Scores run(StageProgram &rewritten) {
    std::map<unsigned, std::vector<int>> members;
    for (int id = 0; id < dataflow.stageCount; ++id)
      members[families.findLeader(id)].push_back(id);
    for (const auto &[leader, family] : members)
      if (family.size() > 1 && isOneGroup(family))
        addFamily(family);
    if (!found.outputs.empty())
      rewritten.stages = reordered();
    return std::move(found);
  }

private:
  [[nodiscard]] std::vector<int> scoresReadBy(int id) const {
    std::vector<int> read;
    for (const Access &access : dataflow[id].accesses)
      if (isScore[access.tensor])
        read.push_back(access.tensor);
    return read;
  }

  /// Whether formulas of this size lead from a stage to a product.
  bool isMultiplied(int id, int64_t elements) {
    auto [known, added] = multiplied.try_emplace(id, false);
    if (added)
      known->second = llvm::any_of(dataflow[id].readers, [&](int reader) {
        const TensorInfo &tensor = dataflow[reader];
        return tensor.isMatrixProduct() ||
               (!tensor.reduces() && tensor.elements == elements && isMultiplied(reader, elements));
      });
    return known->second;
  }

  /// A layout with which a stage is the output of a chain by itself.
  std::optional<Layout> layoutAsOutput(int id) {
    const TensorInfo &tensor = dataflow[id];
    std::vector<Layout> tried;
    if (tensor.reduces() && !tensor.isMatrixProduct())
      tried.emplace_back();
    else if (!outlivesStep(*tensor.stage) || tensor.stage->role == Role::Result)
      for (int vector = tensor.rank - 1; vector >= 0; --vector)
        for (int channel = tensor.rank - 1; channel >= 0; --channel)
          if (tensor.reduces() ? vector != channel : vector < channel)
            tried.push_back({vector, channel});
    auto isComputed = [&](const std::string &name) { return bool(isScore[dataflow.ids.at(name)]); };
    for (const Layout &layout : tried) {
      program.stages[id].layout = layout;
      std::optional<Chain> chain = Chain::of(tensor.stage, dataflow, isComputed);
      program.stages[id].layout = {};
      if (chain && fitsRegisters(*chain, target) &&
          (layout.isBlocked() || !outlivesStep(*tensor.stage)))
        return layout;
    }
    return {};
  }

  [[nodiscard]] bool hasOnePrecision(llvm::ArrayRef<int> family) const {
    std::set<Precision> precisions;
    for (int id : family)
      if (dataflow[id].isMatrixProduct())
        precisions.insert(targetFor(dataflow[id].stage->origin, target).precision);
    return precisions.size() == 1;
  }

  /// Below `--fuse all`, only operators that are fused with each other share a loop.
  [[nodiscard]] bool isOneGroup(llvm::ArrayRef<int> family) const {
    auto groupOf = [&](int id) {
      return fusionLabel(program, {dataflow[id].stage->origin.op, Direction::Forward}, level);
    };
    return llvm::all_of(family, [&](int id) { return groupOf(id) == groupOf(family[0]); });
  }

  /// Scores with all that reads them. It gains if a product takes them and at most one is stored.
  void addFamily(const std::vector<int> &family) {
    std::map<int, Layout> outputs;
    std::set<int> stored;
    for (int id : family) {
      if (isScore[id])
        continue;
      if (std::optional<Layout> layout = dataflow[id].reduces() ? layoutAsOutput(id) : std::nullopt)
        outputs[id] = *layout;
      else
        for (int score : scoresReadBy(id))
          stored.insert(score);
    }
    std::optional<Layout> ofCopy = stored.size() == 1 && !dataflow[*stored.begin()].reduces()
                                       ? layoutAsOutput(*stored.begin())
                                       : std::nullopt;
    if ((!stored.empty() && !ofCopy) || !hasOnePrecision(family) ||
        llvm::none_of(outputs, [](const auto &output) { return output.second.isBlocked(); }))
      return;
    for (int id : family)
      if (isScore[id])
        found.recomputed.insert(dataflow[id].name);
    for (const auto &[id, layout] : outputs)
      found.outputs[dataflow[id].name] = layout;
    if (ofCopy) {
      const std::string &name = dataflow[*stored.begin()].name;
      found.outputs[copies[name] = freshName(name + ".stored", dataflow)] = *ofCopy;
    }
  }

  [[nodiscard]] std::vector<Stage> reordered() const {
    std::multimap<int, Stage> placed; // Each stage has two places, of which it takes the second.
    for (int id = 0; id < dataflow.stageCount; ++id) {
      Stage stage = program.stages[id];
      const std::vector<int> &readers = dataflow[id].readers;
      bool isOutput = found.outputs.contains(stage.name);
      if (!isOutput && !found.recomputed.contains(stage.name))
        redirectLoads(stage, [&](const std::string &name) {
          return copies.contains(name) ? copies.at(name) : name;
        });
      bool waits =
          isOutput && dataflow[id].isMatrixProduct() && llvm::none_of(readers, [&](int reader) {
            return found.outputs.contains(dataflow[reader].name);
          });
      placed.emplace(!waits ? 2 * id + 1 : 2 * (readers.empty() ? dataflow.stageCount : readers[0]),
                     stage);
      if (auto copy = copies.find(stage.name); copy != copies.end())
        placed.emplace(2 * id + 1, copyOf(stage.name, stage.shape, copy->second, Role::Temporary,
                                          stage.origin));
    }
    std::vector<Stage> stages;
    for (auto &[place, stage] : placed)
      stages.push_back(std::move(stage));
    return stages;
  }

  StageProgram program;
  Dataflow dataflow;
  const Target &target;
  FuseLevel level;
  std::vector<bool> isScore;
  std::map<int, bool> multiplied;
  llvm::IntEqClasses families;
  std::map<std::string, std::string> copies; ///< By the score that is copied.
  Scores found;
};

} // namespace

Scores findScores(StageProgram &program, const PlanOptions &options) {
  return ScoreFinder(program, options.target, options.fuse).run(program);
}

} // namespace fusec::tiling
