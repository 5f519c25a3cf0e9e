#include "passes/fuse/Anchors.h"

#include "passes/cost/Coefficients.h"

#include <llvm/ADT/STLExtras.h>

#include <llvm/ADT/SetVector.h>
#include <map>

namespace fusec::planning {

Anchors::Anchors(const Mapper &mapper)
    : mapper(mapper), dataflow(mapper.dataflow), needs(dataflow.size(), Need::Input),
      anchored(dataflow.size()) {
  for (int stage = 0; stage < dataflow.stageCount; ++stage) {
    Anchor candidate = trace(stage);
    Need need = needs[stage] = mapper.needOf(candidate);
    anchored[stage] = need == Need::Stored || need == Need::Owner ||
                      (need == Need::Either && paysToStore(candidate));
  }
}

std::vector<bool> Anchors::readByOtherMapper() const {
  std::vector<bool> isRead(dataflow.stageCount);
  for (int stage = dataflow.stageCount - 1; stage >= 0; --stage)
    isRead[stage] = llvm::any_of(dataflow[stage].readers, [&](int reader) {
      return needs[reader] == Need::Input || (!anchored[reader] && isRead[reader]);
    });
  return isRead;
}

Anchor Anchors::trace(int stage) const {
  Anchor anchor{stage};
  llvm::SetVector<int> computed;
  computed.insert(stage);
  for (size_t i = 0; i < computed.size(); ++i)
    for (const Access &access : dataflow[computed[i]].accesses)
      if (anchored[access.tensor] || needs[access.tensor] == Need::Input)
        anchor.inputs.push_back(access.tensor);
      else
        computed.insert(access.tensor);
  anchor.recomputed.assign(computed.begin() + 1, computed.end());
  sortUnique(anchor.recomputed);
  sortUnique(anchor.inputs);
  return anchor;
}

/// Stored, it is computed and written once, and read wherever its inputs would have been.
bool Anchors::paysToStore(const Anchor &candidate) const {
  const Coefficients &cost = coefficientsFor(mapper.target);
  const TensorInfo &tensor = dataflow[candidate.stage];
  double read = 0, instructions = tensor.bodyCost;
  for (int input : candidate.inputs) {
    const TensorInfo &from = dataflow[input];
    if (tensor.layout().isBlocked() == from.layout().isBlocked())
      read += static_cast<double>(from.elements);
    else if (tensor.layout().isBlocked() && from.rank > 2) // It is read lane by lane.
      instructions += cost.vectorAccess;
  }
  for (int stage : candidate.recomputed) // What is smaller is computed ahead.
    instructions += dataflow[stage].elements >= tensor.elements ? dataflow[stage].bodyCost : 0;
  auto [loads, computations] = mapper.reuseOf(candidate.stage);
  return (loads - 1) * read >= (loads + 1) * static_cast<double>(tensor.elements) ||
         computations * instructions > 2 * elementBytes(tensor.type()) * cost.keptByte;
}

/// Moves the final sums of each bucket to where the last of them has its inputs.
void Anchors::finishBucketsEarly(std::vector<Anchor> &anchors) const {
  std::vector<int> times(dataflow.size());
  std::map<int, int> bucketTimes = {{-1, 2 * dataflow.stageCount}};
  // The first round finds the buckets' times, which are odd and so follow the stage they wait for.
  for (bool waits : {false, true})
    for (int id = 0; id < dataflow.stageCount; ++id) {
      for (const Access &access : dataflow[id].accesses)
        times[id] = std::max(times[id], times[access.tensor]);
      if (!anchored[id])
        continue;
      Turn turn = mapper.turnOf(id);
      int bucket = turn == Turn::FinalSum ? mapper.options.bucketOf(*dataflow[id].stage) : -1;
      if (turn == Turn::Step)
        times[id] = std::max(times[id], 2 * id);
      else if (waits)
        times[id] = std::max(times[id], bucketTimes[bucket] + (turn == Turn::Update));
      else
        bucketTimes[bucket] = std::max(bucketTimes[bucket], times[id] | 1);
    }
  std::ranges::stable_sort(anchors, {}, [&](const Anchor &anchor) { return times[anchor.stage]; });
}

std::vector<Anchor> Anchors::inOrder() const {
  std::vector<Anchor> anchors;
  for (Turn turn : {Turn::Step, Turn::FinalSum, Turn::Update})
    for (int stage = 0; stage < dataflow.stageCount; ++stage)
      if (anchored[stage] && mapper.turnOf(stage) == turn)
        anchors.push_back(trace(stage));
  if (!mapper.options.buckets.empty())
    finishBucketsEarly(anchors);
  // Of an operator's gradients the product goes first, so that the bias's can join it.
  for (size_t i = 1; i < anchors.size(); ++i) {
    const TensorInfo &first = dataflow[anchors[i - 1].stage], &second = dataflow[anchors[i].stage];
    if (mapper.turnOf(anchors[i].stage) != Turn::Update && second.isMatrixProduct() &&
        !first.contraction && first.reduces() && first.stage->origin == second.stage->origin &&
        !second.layout().isBlocked() &&
        !llvm::is_contained(anchors[i].inputs, anchors[i - 1].stage))
      std::swap(anchors[i - 1], anchors[i]);
  }
  return anchors;
}

void Anchors::move(int stage, int later) {
  anchored[later] = true;
  anchored[stage] = needs[stage] == Need::Owner;
}

} // namespace fusec::planning
