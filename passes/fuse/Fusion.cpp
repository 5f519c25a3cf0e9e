#include "passes/fuse/Fusion.h"

#include "passes/cost/Estimate.h"
#include "passes/fuse/Anchors.h"
#include "passes/fuse/Inline.h"

#include <llvm/ADT/STLExtras.h>

#include <optional>
#include <set>

namespace fusec::planning {
namespace {

/// Larger kernels take long to compile and gain little.
constexpr size_t mostStagesPerGroup = 120;
constexpr size_t mostGroupsPerKernel = 32;
/// A `fuse` rule is followed unless it leaves so few owners that it is this many times slower.
constexpr double worstSlowdownOfRule = 4;
constexpr double closeCallRatio = 1.35;

/// Sharing a kernel saves a launch, but fixes the size of the blocks and rules out clusters.
bool needsOwnKernel(const Group &group) {
  return group.partition.cluster() > 1 || group.partition.cycles > 8 * cyclesPerMicrosecond;
}

bool spreadsBatchOverCluster(const Group &group) {
  return llvm::any_of(group.partition.splits,
                      [](const auto &split) { return split->cluster && split->axisName == "n"; });
}

bool ownsBySample(const Group &group) {
  return llvm::any_of(group.partition.splits,
                      [](const auto &split) { return !split->cluster && split->axisName == "n"; });
}

double totalCycles(const Fusion &fusion) {
  double cycles = 0;
  for (const KernelGroups &groups : fusion.kernels) {
    cycles += launchCycles;
    for (const Group &group : groups)
      cycles += group.isUpdate ? 0 : group.partition.cycles - launchCycles;
  }
  return cycles;
}

/// A group while it grows.
struct Draft {
  std::vector<const Anchor *> anchors;
  Group group;
  [[nodiscard]] const Anchor &first() const { return *anchors.front(); }
};

class Fuser {
public:
  Fuser(const StageProgram &program, const Dataflow &dataflow, FuseLevel level,
        const Target &target, bool recomputeProducts, bool eager)
      : program(program), dataflow(dataflow), level(level), target(target), eager(eager),
        anchors(findAnchors(program, dataflow, level, recomputeProducts)),
        owner(dataflow.size(), -1), users(dataflow.size()) {
    for (const Anchor &anchor : anchors)
      for (int input : anchor.inputs)
        users[input].push_back(anchor.stage);
  }

  Fusion run() {
    for (const Anchor &anchor : anchors)
      place(anchor);
    pack();
    return std::move(result);
  }

  bool sawCloseCall = false;

private:
  [[nodiscard]] Draft draft(std::vector<const Anchor *> members) const {
    std::map<int, Ownership> ownership;
    for (const Anchor *anchor : members) {
      ownership[anchor->stage] = Ownership::Owned;
      for (int stage : anchor->recomputed)
        ownership[stage] = Ownership::Recomputed;
    }
    for (const Anchor *anchor : members)
      if (outlivesStep(*dataflow[anchor->stage].stage) ||
          llvm::any_of(users[anchor->stage], [&](int user) { return !ownership.contains(user); }))
        ownership[anchor->stage] = Ownership::Stored;
    Draft made{std::move(members)};
    made.group.isUpdate = made.first().isUpdate;
    for (auto [stage, kind] : ownership) {
      made.group.stages.push_back(stage);
      made.group.ownership.push_back(kind);
    }
    made.group.partition =
        findPartitions(Subgraph(dataflow, made.group.stages), made.group.ownership, target).front();
    return made;
  }

  [[nodiscard]] Draft joined(const Draft &to, const Anchor &anchor) const {
    auto members = to.anchors;
    members.push_back(&anchor);
    Draft made = draft(std::move(members));
    made.group.cut = to.group.cut;
    return made;
  }

  /// The groups that must not come after this anchor: those of its inputs and, if it overwrites a
  /// tensor, those that read the old value.
  [[nodiscard]] std::set<int> predecessors(const Anchor &anchor) const {
    std::set<int> groups;
    for (int input : anchor.inputs)
      groups.insert(owner[input]);
    if (const std::string &updated = dataflow[anchor.stage].stage->updates; !updated.empty())
      for (int user : users[dataflow.ids.at(updated)])
        groups.insert(owner[user]);
    groups.erase(-1);
    return groups;
  }

  [[nodiscard]] std::string operatorName(int stage) const {
    int op = dataflow[stage].stage->origin.op;
    return op < 0 ? dataflow[stage].name : program.operators[op].name;
  }

  [[nodiscard]] std::string ruleOf(const Anchor &anchor) const {
    int op = dataflow[anchor.stage].stage->origin.op;
    return level == FuseLevel::Rules && op >= 0 && !anchor.isUpdate ? program.operators[op].rule
                                                                    : "";
  }

  /// Why `anchor` stays out of `from`, with which it would have made `merged`.
  [[nodiscard]] std::string explainCut(const Draft &from, const Draft &merged, double apart) const {
    std::string cost = formatted("one kernel would take about {:.1f} us, against {:.1f} us for two",
                                 merged.group.partition.cycles / cyclesPerMicrosecond,
                                 apart / cyclesPerMicrosecond);
    Subgraph before(dataflow, from.group.stages), after(dataflow, merged.group.stages);
    for (const auto &split : from.group.partition.splits)
      for (int i = 0; i < before.stageCount; ++i) {
        if (split->slices[i].axis < 0 || from.group.ownership[i] == Ownership::Recomputed)
          continue;
        auto same = llvm::find(after.tensors, before.tensors[i]) - after.tensors.begin();
        int axisClass = after.classes[same][split->slices[i].axis];
        int conflict =
            splitAlong(after, merged.group.ownership, axisClass, split->count, split->cluster)
                .conflict;
        if (conflict >= 0)
          return describeConflict(after, conflict, axisClass, split->axisName) + "; " + cost;
        break;
      }
    return cost;
  }

  [[nodiscard]] std::string describeConflict(const Subgraph &subgraph, int stage, int axisClass,
                                             const std::string &axis) const {
    std::string across = axis == "n" || axis == "chunk" ? "the batch"
                         : axis == "c"                  ? "the channels"
                                                        : "axis " + axis;
    bool reduces = subgraph.axisIn(stage, axisClass) >= subgraph[stage].rank;
    return formatted("`{}` {} {} ({}), which no one block holds",
                     operatorName(subgraph.tensors[stage]),
                     reduces ? "reduces over" : "reads across", across, subgraph[stage].name);
  }

  /// Adds an anchor to the group where it saves the most time, or starts a group with it.
  void place(const Anchor &anchor) {
    Draft alone = draft({&anchor});
    std::set<int> before = predecessors(anchor);
    int earliest = before.empty() ? 0 : *before.rbegin();
    int count = static_cast<int>(drafts.size());
    std::optional<Draft> best;
    double bestGain = 0;
    for (int index : std::set{earliest, count - 2, count - 1}) {
      if (index < earliest || index >= count)
        continue;
      const Draft &to = drafts[index];
      if (std::string reason = refusal(to, anchor); !reason.empty()) {
        if (index == earliest)
          alone.group.cut = reason;
        continue;
      }
      Draft merged = joined(to, anchor);
      double apart = to.group.partition.cycles + alone.group.partition.cycles;
      // The layers that follow will want their owners by sample again, so the launch is not saved.
      if (spreadsBatchOverCluster(merged.group) && !spreadsBatchOverCluster(to.group) &&
          !anchor.isUpdate)
        apart -= launchCycles;
      bool ordered = !ruleOf(anchor).empty() && before.contains(index);
      double gain = apart * (ordered ? worstSlowdownOfRule : 1) - merged.group.partition.cycles;
      bool closeCall = gain <= 0 && merged.group.partition.cycles < closeCallRatio * apart &&
                       before.contains(index) && ownsBySample(merged.group) && !anchor.isUpdate;
      sawCloseCall |= closeCall;
      if (closeCall && eager)
        gain = 1;
      if (gain > bestGain) {
        bestGain = gain;
        best = std::move(merged);
        owner[anchor.stage] = index;
      } else if (index == earliest) {
        alone.group.cut = explainCut(to, merged, apart);
        if (ordered)
          result.refusedRules.push_back(
              formatted("rule '{}' cannot make one kernel: {}", ruleOf(anchor), alone.group.cut));
      }
    }
    if (best) {
      drafts[owner[anchor.stage]] = std::move(*best);
    } else {
      owner[anchor.stage] = count;
      drafts.push_back(std::move(alone));
    }
  }

  /// Why an anchor may not join a group whatever the cost, or "".
  [[nodiscard]] std::string refusal(const Draft &to, const Anchor &anchor) const {
    if (to.first().isUpdate != anchor.isUpdate)
      return formatted("the update of `{}` takes sums over the batch, and overwrites what the step "
                       "reads",
                       operatorName(anchor.stage));
    if (to.first().label != anchor.label)
      return level == FuseLevel::None ? "each operator has its own kernel"
                                      : "no `fuse` rule joins them";
    if (to.group.stages.size() + anchor.recomputed.size() >= mostStagesPerGroup)
      return formatted("a kernel holds at most {} stages", mostStagesPerGroup);
    bool related = llvm::any_of(to.anchors, [&](const Anchor *member) {
      return llvm::is_contained(anchor.inputs, member->stage) ||
             (!anchor.isUpdate && llvm::any_of(anchor.inputs, [&](int input) {
               return llvm::is_contained(member->inputs, input);
             }));
    });
    return related ? "" : "they have no tensor in common";
  }

  /// Puts each group in the first kernel where it can run beside the others.
  void pack() {
    std::vector<int> kernelOf(drafts.size());
    std::vector<const Anchor *> leaders;
    for (int index = 0; index < static_cast<int>(drafts.size()); ++index) {
      Draft &made = drafts[index];
      int count = static_cast<int>(leaders.size());
      int kernel = made.first().isUpdate ? 0 : std::max(count - 1, 0);
      for (const Anchor *anchor : made.anchors)
        for (int predecessor : predecessors(*anchor))
          if (predecessor < index)
            kernel = std::max(kernel, kernelOf[predecessor] + 1);
      auto fits = [&](int k) {
        const KernelGroups &groups = result.kernels[k];
        bool loner = needsOwnKernel(made.group) || needsOwnKernel(groups[0]);
        return leaders[k]->label == made.first().label &&
               leaders[k]->isUpdate == made.first().isUpdate &&
               groups.size() < mostGroupsPerKernel && (made.first().isUpdate || !loner);
      };
      while (kernel < count && !fits(kernel))
        ++kernel;
      if (kernel == count) {
        leaders.push_back(&made.first());
        result.kernels.emplace_back();
      }
      kernelOf[index] = kernel;
      result.kernels[kernel].push_back(std::move(made.group));
    }
    for (KernelGroups &groups : result.kernels) // The longest blocks start first.
      std::ranges::stable_sort(groups, std::greater(),
                               [](const Group &group) { return group.partition.cycles; });
  }

  const StageProgram &program;
  const Dataflow &dataflow;
  FuseLevel level;
  const Target &target;
  bool eager; ///< It takes the merges that lose only a little.
  std::vector<Anchor> anchors;
  std::vector<int> owner;              ///< Per anchor's stage: its draft.
  std::vector<std::vector<int>> users; ///< Per tensor: the anchors that have it as an input.
  std::vector<Draft> drafts;
  Fusion result;
};

} // namespace

void inlineWithinOperators(StageProgram &program) {
  // Operators' results stay for now: they may become anchors, and reports name them.
  inlineStages(
      program, [](const Stage &stage) { return !stage.boundary && !outlivesStep(stage); },
      Repeat::Nothing);
}

Fusion fuseStages(const StageProgram &program, const Dataflow &dataflow, FuseLevel level,
                  const Target &target, bool recomputeProducts) {
  Fuser greedy(program, dataflow, level, target, recomputeProducts, false);
  Fusion fusion = greedy.run();
  if (!greedy.sawCloseCall || level != FuseLevel::All)
    return fusion;
  // A merge that loses a little may keep on chip what the backward pass would have to read again.
  Fusion eager = Fuser(program, dataflow, level, target, recomputeProducts, true).run();
  return totalCycles(eager) < totalCycles(fusion) ? eager : fusion;
}

} // namespace fusec::planning
