#include "passes/fuse/Fusion.h"

#include "passes/cost/Coefficients.h"
#include "passes/fuse/Anchors.h"
#include "passes/fuse/Inline.h"
#include "passes/fuse/Signature.h"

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

bool spreadsBatchOverCluster(const Group &group) {
  return llvm::any_of(group.partition.splits,
                      [](const auto &split) { return split->cluster && split->axisName == "n"; });
}

bool ownsBySample(const Group &group) {
  return llvm::any_of(group.partition.splits,
                      [](const auto &split) { return !split->cluster && split->axisName == "n"; });
}

double totalCycles(const Fusion &fusion, double launchCycles, double cutCycles) {
  double cycles = 0;
  for (const KernelGroups &groups : fusion.kernels) {
    cycles += launchCycles + cutCycles;
    for (const Group &group : groups)
      cycles += group.isUpdate ? 0 : group.partition.cycles - launchCycles;
  }
  return cycles;
}

/// The best partition of a group, which is searched for once for all that are equal but for names.
class Partitioner {
public:
  Partitioner(const Dataflow &dataflow, const Target &target)
      : dataflow(dataflow), target(target), signatures(dataflow) {}

  [[nodiscard]] double launchCycles() const { return coefficientsFor(target).launch; }
  [[nodiscard]] double cutCycles() const { return coefficientsFor(target).cut; }

  const Partition &bestFor(const Group &group, bool withClusters = true) {
    Subgraph subgraph(dataflow, group.stages);
    Target allowed = target;
    allowed.maxCluster = withClusters ? target.maxCluster : 1;
    auto [known, added] =
        best.try_emplace({signatures.of(subgraph, group.ownership), withClusters});
    if (added)
      known->second = findPartitions(subgraph, group.ownership, allowed).front();
    return known->second;
  }

private:
  const Dataflow &dataflow;
  const Target &target;
  Signatures signatures;
  std::map<std::pair<Signature, bool>, Partition> best;
};

/// A group while it grows.
struct Draft {
  std::vector<const Anchor *> anchors;
  Group group;
  [[nodiscard]] const Anchor &first() const { return *anchors.front(); }
};

class Fuser {
public:
  Fuser(const StageProgram &program, const Dataflow &dataflow, FuseLevel level,
        const std::vector<Anchor> &anchors, Partitioner &partitioner, bool eager)
      : program(program), dataflow(dataflow), level(level), anchors(anchors),
        partitioner(partitioner), eager(eager), owner(dataflow.size(), -1), users(dataflow.size()) {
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
    Draft made{std::move(members), groupOf(ownership)};
    made.group.isUpdate = made.first().isUpdate;
    made.group.partition = partitioner.bestFor(made.group);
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

  /// The cycles of `to` and `alone` as two kernels, for comparison with `merged`.
  [[nodiscard]] double cyclesApart(const Group &to, const Group &alone, const Group &merged) const {
    // The layers that follow will want their owners by sample again, so the launch is not saved.
    bool savesLaunch =
        alone.isUpdate || !spreadsBatchOverCluster(merged) || spreadsBatchOverCluster(to);
    return to.partition.cycles + alone.partition.cycles +
           (savesLaunch ? partitioner.cutCycles() : -partitioner.launchCycles());
  }

  /// The cycles that a merge saves. `reads` says that the anchor needs the group's results.
  double gainOf(const Anchor &anchor, const Group &merged, double apart, bool reads) {
    bool ruled = reads && !ruleOf(anchor).empty();
    double gain = apart * (ruled ? worstSlowdownOfRule : 1) - merged.partition.cycles;
    bool closeCall = gain <= 0 && merged.partition.cycles < closeCallRatio * apart && reads &&
                     ownsBySample(merged) && !anchor.isUpdate;
    sawCloseCall |= closeCall;
    return closeCall && eager ? 1 : gain;
  }

  /// The first group that an anchor may join, which holds what it reads, and the last two.
  [[nodiscard]] std::set<int> groupsToTry(int earliest) const {
    int count = static_cast<int>(drafts.size());
    std::set<int> indices{earliest, count - 2, count - 1};
    std::erase_if(indices, [&](int index) { return index < earliest || index >= count; });
    return indices;
  }

  /// Adds an anchor to the group where it saves the most time, or starts a group with it.
  void place(const Anchor &anchor) {
    Draft alone = draft({&anchor});
    std::set<int> before = predecessors(anchor);
    int earliest = before.empty() ? 0 : *before.rbegin();
    std::optional<Draft> best;
    double bestGain = 0;
    for (int index : groupsToTry(earliest)) {
      const Draft &to = drafts[index];
      if (std::string reason = refusal(to, anchor); !reason.empty()) {
        if (index == earliest)
          alone.group.cut = reason;
        continue;
      }
      Draft merged = joined(to, anchor);
      double apart = cyclesApart(to.group, alone.group, merged.group);
      bool reads = before.contains(index);
      if (double gain = gainOf(anchor, merged.group, apart, reads); gain > bestGain) {
        bestGain = gain;
        best = std::move(merged);
        owner[anchor.stage] = index;
      } else if (index == earliest) {
        alone.group.cut = explainCut(to, merged, apart);
        if (std::string rule = ruleOf(anchor); reads && !rule.empty())
          result.refusedRules.push_back(
              formatted("rule '{}' cannot make one kernel: {}", rule, alone.group.cut));
      }
    }
    if (best) {
      drafts[owner[anchor.stage]] = std::move(*best);
    } else {
      owner[anchor.stage] = static_cast<int>(drafts.size());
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
    for (const Anchor *member : to.anchors)
      if (member->isTooLarge && llvm::is_contained(anchor.inputs, member->stage))
        return formatted("a block's share of {} would not fit on chip",
                         dataflow[member->stage].name);
    bool related = llvm::any_of(to.anchors, [&](const Anchor *member) {
      return llvm::is_contained(anchor.inputs, member->stage) ||
             (!anchor.isUpdate && llvm::any_of(anchor.inputs, [&](int input) {
               return llvm::is_contained(member->inputs, input);
             }));
    });
    return related ? "" : "they have no tensor in common";
  }

  /// The first kernel that comes after all that a group needs. Only an update goes back further
  /// than to the last kernel so far.
  [[nodiscard]] size_t earliestKernel(size_t index, const std::vector<size_t> &kernelOf) const {
    const Draft &made = drafts[index];
    size_t kernel = made.group.isUpdate || result.kernels.empty() ? 0 : result.kernels.size() - 1;
    for (const Anchor *anchor : made.anchors)
      for (size_t predecessor : predecessors(*anchor))
        if (predecessor < index)
          kernel = std::max(kernel, kernelOf[predecessor] + 1);
    return kernel;
  }

  /// Sharing a kernel saves a launch, but fixes the size of the blocks and rules out clusters.
  [[nodiscard]] bool needsOwnKernel(const Group &group) const {
    const Partition &own = group.partition;
    return own.cycles > 8 * cyclesPerMicrosecond ||
           (own.cluster() > 1 &&
            partitioner.bestFor(group, false).cycles > own.cycles + partitioner.launchCycles());
  }

  [[nodiscard]] bool mayRunBeside(const Group &group, const KernelGroups &others) const {
    return group.isUpdate == others[0].isUpdate && others.size() < mostGroupsPerKernel &&
           (group.isUpdate || (!needsOwnKernel(group) && !needsOwnKernel(others[0])));
  }

  /// Puts each group in the first kernel where it can run beside the others.
  void pack() {
    std::vector<size_t> kernelOf(drafts.size());
    std::vector<int> labels; // Per kernel.
    for (size_t index = 0; index < drafts.size(); ++index) {
      Draft &made = drafts[index];
      size_t kernel = earliestKernel(index, kernelOf);
      while (kernel < labels.size() && !(labels[kernel] == made.first().label &&
                                         mayRunBeside(made.group, result.kernels[kernel])))
        ++kernel;
      if (kernel == labels.size()) {
        labels.push_back(made.first().label);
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
  const std::vector<Anchor> &anchors;
  Partitioner &partitioner;
  bool eager;                          ///< It takes the merges that lose only a little.
  std::vector<int> owner;              ///< Per anchor's stage: its draft.
  std::vector<std::vector<int>> users; ///< Per tensor: the anchors that have it as an input.
  std::vector<Draft> drafts;
  Fusion result;
};

Fusion fuseAnchors(const StageProgram &program, const Dataflow &dataflow, FuseLevel level,
                   const std::vector<Anchor> &anchors, Partitioner &partitioner) {
  Fuser greedy(program, dataflow, level, anchors, partitioner, false);
  Fusion fusion = greedy.run();
  if (!greedy.sawCloseCall)
    return fusion;
  // A merge that loses a little may keep on chip what later stages would have to read again.
  Fusion eager = Fuser(program, dataflow, level, anchors, partitioner, true).run();
  double launch = partitioner.launchCycles(), cut = partitioner.cutCycles();
  return totalCycles(eager, launch, cut) < totalCycles(fusion, launch, cut) ? eager : fusion;
}

/// Adds the factors that each block would recompute into scratch memory of its own, which in all
/// would take several times the room of the tensor. Returns whether it has found a new one.
bool findOversizedFactors(const Dataflow &dataflow, const Group &group, const Target &target,
                          std::set<int> &found) {
  Subgraph subgraph(dataflow, group.stages);
  // On the CPU, only the tasks that are running have scratch memory.
  auto copies = static_cast<double>(
      target.cuda ? group.partition.blocks()
                  : std::min<int64_t>(group.partition.blocks(), target.processors));
  // Updates run side by side, which rules out clusters. One block then takes a cluster's shares.
  int together = group.isUpdate ? group.partition.cluster() : 1;
  size_t before = found.size();
  for (int i = 0; i < subgraph.stageCount; ++i)
    for (int a = 0; a < 2 && subgraph[i].isMatrixProduct(); ++a) {
      int factor = subgraph.operands[i][a];
      if (factor >= subgraph.stageCount || group.ownership[factor] == Ownership::Stored)
        continue;
      int64_t share = volume(llvm::ArrayRef<int64_t>(group.partition.extents(subgraph, factor))
                                 .take_front(subgraph[factor].rank));
      if (4 * share * together > target.sharedBytes &&
          copies * static_cast<double>(share) > 2 * static_cast<double>(subgraph[factor].elements))
        found.insert(subgraph.tensors[factor]);
    }
  return found.size() > before;
}

} // namespace

Group groupOf(const std::map<int, Ownership> &stages) {
  Group group;
  for (auto [stage, ownership] : stages) {
    group.stages.push_back(stage);
    group.ownership.push_back(ownership);
  }
  return group;
}

void inlineWithinOperators(StageProgram &program) {
  // Operators' results stay for now: they may become anchors, and reports name them.
  inlineStages(
      program, [](const Stage &stage) { return !stage.boundary && !outlivesStep(stage); },
      Repeat::Nothing);
}

Fusion fuseStages(const StageProgram &program, const Dataflow &dataflow, FuseLevel level,
                  const Target &target, bool recomputeProducts) {
  Partitioner partitioner(dataflow, target);
  std::set<int> tooLarge;
  while (true) {
    Fusion fusion = fuseAnchors(program, dataflow, level,
                                findAnchors(program, dataflow, level, recomputeProducts, tooLarge),
                                partitioner);
    bool again = false;
    for (const KernelGroups &groups : fusion.kernels)
      for (const Group &group : groups)
        again |= findOversizedFactors(dataflow, group, target, tooLarge);
    if (!again)
      return fusion;
  }
}

} // namespace fusec::planning
