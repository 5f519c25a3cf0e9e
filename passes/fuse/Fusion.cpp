#include "passes/fuse/Fusion.h"

#include "passes/fuse/Anchors.h"
#include "passes/fuse/Inline.h"

#include <llvm/ADT/STLExtras.h>

#include <optional>
#include <set>

namespace fusec::planning {
namespace {

/// A group while it grows.
struct Draft {
  std::vector<int> anchors;
  Group group;
};

class Fuser {
public:
  explicit Fuser(Mapper &mapper)
      : mapper(mapper), dataflow(mapper.dataflow), anchors(mapper), owner(dataflow.size(), -1),
        lastNeeded(dataflow.size()) {}

  Fusion run() {
    for (int stage : traceAnchors())
      place(traced.at(stage));
    while (storeLater()) {
      traceAnchors();
      for (Draft &made : drafts)
        made = draft(made.anchors, made.group.cut);
    }
    pack();
    return std::move(result);
  }

private:
  std::vector<int> traceAnchors() {
    std::vector<int> order;
    users.assign(dataflow.size(), {});
    readByOtherMapper = anchors.readByOtherMapper();
    for (Anchor &anchor : anchors.inOrder()) {
      for (int input : anchor.inputs)
        users[input].push_back(anchor.stage);
      traced[order.emplace_back(anchor.stage)] = anchor;
    }
    return order;
  }

  [[nodiscard]] bool isUpdate(int stage) const { return mapper.turnOf(stage) == Turn::Update; }

  [[nodiscard]] Draft draft(std::vector<int> members, std::string cut = {}) const {
    std::map<int, Ownership> ownership;
    for (int member : members) {
      ownership[member] = Ownership::Owned;
      for (int stage : traced.at(member).recomputed)
        ownership[stage] = Ownership::Recomputed;
    }
    for (int member : members)
      if (outlivesStep(*dataflow[member].stage) || readByOtherMapper[member] ||
          llvm::any_of(users[member], [&](int user) { return !ownership.contains(user); }))
        ownership[member] = Ownership::Stored;
    Draft made{std::move(members), groupOf(ownership)};
    made.group.isUpdate = isUpdate(made.anchors[0]);
    made.group.cut = std::move(cut);
    mapper.prepare(made.group);
    return made;
  }

  /// The last group that a tensor depends on, or -1.
  int lastGroupFor(int tensor) {
    if (anchors.contains(tensor))
      return owner[tensor];
    if (!lastNeeded[tensor]) {
      int last = -1;
      for (const Access &access : dataflow[tensor].accesses)
        last = std::max(last, lastGroupFor(access.tensor));
      lastNeeded[tensor] = last;
    }
    return *lastNeeded[tensor];
  }

  /// The groups that must not come after this anchor: those of its inputs and, if it overwrites a
  /// tensor, those that read the old value.
  std::set<int> predecessors(const Anchor &anchor) {
    std::set<int> groups;
    for (int input : anchor.inputs)
      groups.insert(lastGroupFor(input));
    if (const std::string &updated = dataflow[anchor.stage].stage->updates; !updated.empty())
      for (int user : users[dataflow.ids.at(updated)])
        groups.insert(owner[user]);
    groups.erase(-1);
    return groups;
  }

  /// The first group that could take an anchor. If that is because another mapper's stage has to
  /// run in between, also that stage.
  std::pair<int, int> earliestGroup(const Anchor &anchor) {
    std::set<int> before = predecessors(anchor);
    int last = before.empty() ? 0 : *before.rbegin();
    for (int input : anchor.inputs)
      if (!anchors.contains(input) && lastGroupFor(input) == last)
        return {last + 1, input};
    return {last, -1};
  }

  [[nodiscard]] std::string ruleOf(const Anchor &anchor) const {
    int op = dataflow[anchor.stage].stage->origin.op;
    return mapper.level == FuseLevel::Rules && op >= 0 && !isUpdate(anchor.stage)
               ? mapper.program.operators[op].rule
               : "";
  }

  /// The first group that an anchor may join, which holds what it reads, the last two, and those
  /// that compute one of its products again too.
  [[nodiscard]] std::set<int> groupsToTry(const Anchor &anchor, int earliest) const {
    int count = static_cast<int>(drafts.size());
    std::set<int> indices{earliest, count - 2, count - 1};
    for (int stage : anchor.recomputed)
      for (int index = earliest; index < count && dataflow[stage].isMatrixProduct(); ++index)
        if (llvm::is_contained(drafts[index].group.stages, stage))
          indices.insert(index);
    std::erase_if(indices, [&](int index) { return index < earliest || index >= count; });
    return indices;
  }

  /// Adds an anchor to the group where it saves the most time, or starts a group with it.
  void place(const Anchor &anchor) {
    Draft alone = draft({anchor.stage});
    std::set<int> before = predecessors(anchor);
    auto [earliest, awaited] = earliestGroup(anchor);
    std::optional<Draft> best;
    double bestGain = 0;
    for (int index : groupsToTry(anchor, earliest)) {
      const Draft &to = drafts[index];
      if (std::string reason = refusal(to, anchor); !reason.empty()) {
        if (index == earliest)
          alone.group.cut = reason;
        continue;
      }
      std::vector<int> members = to.anchors;
      members.push_back(anchor.stage);
      Draft merged = draft(std::move(members), to.group.cut);
      bool reads = before.contains(index);
      Merge merge{to.group, alone.group, merged.group,
                  anchor,   reads,       reads && !ruleOf(anchor).empty()};
      if (double gain = mapper.gainOf(merge); gain > bestGain) {
        bestGain = gain;
        best = std::move(merged);
        owner[anchor.stage] = index;
      } else if (index == earliest) {
        alone.group.cut = mapper.whyNoGain(merge);
        if (merge.isRuled)
          result.refusedRules.push_back(
              formatted("rule '{}' cannot make one kernel: {}", ruleOf(anchor), alone.group.cut));
      }
    }
    if (best) {
      drafts[owner[anchor.stage]] = std::move(*best);
      return;
    }
    if (awaited >= 0)
      alone.group.cut = formatted("it needs {}, which is a sum over what several blocks compute",
                                  dataflow[awaited].name);
    owner[anchor.stage] = static_cast<int>(drafts.size());
    drafts.push_back(std::move(alone));
  }

  /// Why an anchor may not join a group whatever the cost, or "".
  [[nodiscard]] std::string refusal(const Draft &to, const Anchor &anchor) const {
    if (to.group.isUpdate != isUpdate(anchor.stage))
      return formatted("the update of `{}` takes sums over the batch, and overwrites what the step "
                       "reads",
                       operatorName(mapper.program, dataflow[anchor.stage]));
    if (mapper.labelOf(to.anchors[0]) != mapper.labelOf(anchor.stage))
      return mapper.level == FuseLevel::None ? "each operator has its own kernel"
                                             : "no `fuse` rule joins them";
    if (std::string reason = mapper.refusal(to.group, anchor); !reason.empty())
      return reason;
    bool related = llvm::any_of(to.anchors, [&](int member) {
      return llvm::is_contained(anchor.inputs, member) ||
             (!to.group.isUpdate && llvm::any_of(anchor.inputs, [&](int input) {
               return llvm::is_contained(traced.at(member).inputs, input);
             }));
    });
    return related || mapper.areRelated(to.group, anchor) ? "" : "they have no tensor in common";
  }

  /// The one stage that other groups make from an anchor, or else the anchor. On the way there may
  /// be several that read no other, as in the slope of GELU. `computers` has the groups per stage.
  int onlyUseElsewhere(int anchor, const std::vector<std::set<int>> &computers) {
    auto readersElsewhere = [&](int stage) {
      std::vector<int> readers;
      llvm::copy_if(dataflow[stage].readers, std::back_inserter(readers), [&](int reader) {
        return llvm::any_of(computers[reader], [&](int group) { return group != owner[anchor]; });
      });
      return readers;
    };
    if (std::vector<int> direct = readersElsewhere(anchor); direct.size() == 1)
      return direct[0];
    std::set<int> follow{anchor}, needed;
    for (int stage : follow)
      for (int reader : readersElsewhere(stage)) {
        Anchor made = anchors.trace(reader);
        if (!anchors.contains(reader) && !dataflow[reader].reduces() &&
            earliestGroup(made).first <= owner[anchor] && llvm::all_of(made.inputs, [&](int input) {
              return input == anchor || !anchors.contains(input);
            }))
          follow.insert(reader);
        else
          needed.insert(stage);
      }
    return needed.size() == 1 ? *needed.begin() : anchor;
  }

  /// Where other groups need a value only to make one more from it, as a gradient is multiplied by
  /// an activation's slope, its own group stores that one instead. Returns whether any did.
  bool storeLater() {
    std::vector<std::set<int>> computers(dataflow.size());
    for (int index = 0; index < std::ssize(drafts); ++index)
      for (int stage : drafts[index].group.stages)
        computers[stage].insert(index);
    bool changed = false;
    for (int stage = dataflow.stageCount - 1; stage >= 0; --stage) {
      if (!anchors.contains(stage) || anchors.needOf(stage) == Need::Stored)
        continue;
      int later = onlyUseElsewhere(stage, computers);
      if (anchors.contains(later) || dataflow[later].reduces() ||
          dataflow[later].elements > dataflow[stage].elements)
        continue;
      Draft &own = drafts[owner[stage]];
      Anchor made = anchors.trace(later);
      if (earliestGroup(made).first > owner[stage] ||
          mapper.labelOf(later) != mapper.labelOf(stage) ||
          !mapper.mayStoreInstead(own.group, made))
        continue;
      changed = true;
      anchors.move(stage, later);
      owner[own.anchors.emplace_back(later)] = owner[stage];
      if (!anchors.contains(stage))
        std::erase(own.anchors, stage);
    }
    return changed;
  }

  /// The first kernel that comes after all that a group needs. Only an update goes back further
  /// than to the last kernel so far.
  size_t earliestKernel(size_t index, const std::vector<size_t> &kernelOf) {
    const Draft &made = drafts[index];
    size_t kernel = made.group.isUpdate || result.kernels.empty() ? 0 : result.kernels.size() - 1;
    for (int anchor : made.anchors)
      for (size_t predecessor : predecessors(traced.at(anchor)))
        if (predecessor < index)
          kernel = std::max(kernel, kernelOf[predecessor] + 1);
    return kernel;
  }

  /// Puts each group in the first kernel where it can run beside the others.
  void pack() {
    std::vector<size_t> kernelOf(drafts.size());
    std::vector<int> labels; // Per kernel.
    for (size_t index = 0; index < drafts.size(); ++index) {
      Draft &made = drafts[index];
      size_t kernel = earliestKernel(index, kernelOf);
      int label = mapper.labelOf(made.anchors[0]);
      while (kernel < labels.size() &&
             !(labels[kernel] == label &&
               result.kernels[kernel][0].isUpdate == made.group.isUpdate &&
               mapper.mayRunBeside(made.group, result.kernels[kernel])))
        ++kernel;
      if (kernel == labels.size()) {
        labels.push_back(label);
        result.kernels.emplace_back();
      }
      kernelOf[index] = kernel;
      result.kernels[kernel].push_back(std::move(made.group));
    }
    for (KernelGroups &groups : result.kernels) // The longest blocks start first.
      std::ranges::stable_sort(groups, std::greater(),
                               [](const Group &group) { return group.partition.cycles; });
  }

  Mapper &mapper;
  const Dataflow &dataflow;
  Anchors anchors;
  std::map<int, Anchor> traced;
  std::vector<int> owner;              ///< Per anchor: its draft.
  std::vector<std::vector<int>> users; ///< Per tensor: the anchors that have it as an input.
  std::vector<bool> readByOtherMapper;
  std::vector<std::optional<int>> lastNeeded; ///< See lastGroupFor().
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

Fusion fuseStages(Mapper &mapper) { return Fuser(mapper).run(); }

} // namespace fusec::planning
