#include "passes/schedule/Phases.h"

#include "ir/support/Feed.h"
#include "ir/support/Index.h"
#include "passes/cost/Estimate.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {
namespace {

/// A tensor of one part of a phase.
struct Use {
  ScheduledPart *in;
  int tensor;
  size_t phase;
  int64_t firstBlock;

  [[nodiscard]] TensorSchedule &plan() const { return in->schedule.tensors[tensor]; }
  [[nodiscard]] const TensorInfo &info() const { return (*in->part)[tensor]; }
};

/// A stored stage, and those who would find it on chip.
struct Handover {
  Use writer;
  std::vector<Use> readers;
  bool acrossSteps = false, hasOtherReaders = false;

  [[nodiscard]] int64_t floats() const {
    return roundUp(readers[0].plan().floats, 4) * (acrossSteps ? 2 : 1);
  }
};

/// The first index and the extent, axis by axis, of what a block holds.
Sizes shareOf(const Use &use, int64_t block) {
  const Partition &partition = use.in->schedule.partition;
  int rank = use.info().rank;
  Sizes share(rank);
  for (size_t i = 0; i < partition.splits.size(); ++i)
    if (const Slice &slice = partition.splits[i]->slices[use.tensor];
        slice.axis >= 0 && slice.axis < rank)
      share[slice.axis] =
          block / partition.blockStride(i) % partition.splits[i]->count * slice.step + slice.offset;
  share.append(use.plan().extents.begin(), use.plan().extents.begin() + rank);
  return share;
}

bool holdSameShares(const Use &a, const Use &b) {
  int64_t blocks = a.in->schedule.partition.blocks();
  if (a.firstBlock != b.firstBlock || blocks != b.in->schedule.partition.blocks())
    return false;
  for (int64_t block = 0; block < blocks; ++block)
    if (shareOf(a, block) != shareOf(b, block))
      return false;
  return true;
}

std::vector<Handover> findHandovers(std::vector<ScheduledKernel> &phases) {
  std::vector<Use> writers;
  std::map<std::string, std::vector<Use>> readers;
  for (size_t phase = 0; phase < phases.size(); ++phase)
    for (int64_t firstBlock = 0; ScheduledPart & in : phases[phase]) {
      for (int i = 0; i < in.part->size(); ++i)
        if (in.part->isInput(i) || in.part->isStored(i))
          (in.part->isInput(i) ? readers[in.part->buffer(i)] : writers)
              .push_back({&in, i, phase, firstBlock});
      firstBlock += in.schedule.partition.blocks();
    }

  std::vector<Handover> handovers;
  for (const Use &writer : writers) {
    const Stage &stage = *writer.info().stage;
    Handover handover{writer,
                      {},
                      !stage.updates.empty(),
                      !stage.updates.empty() || stage.role != Role::Temporary};
    for (const Use &reader : readers[writer.in->part->buffer(writer.tensor)]) {
      bool follows = handover.acrossSteps ? reader.in == writer.in : reader.phase > writer.phase;
      if (follows && reader.plan().place == Place::Shared && holdSameShares(writer, reader))
        handover.readers.push_back(reader);
      else
        handover.hasOtherReaders = true;
    }
    if (!handover.readers.empty())
      handovers.push_back(std::move(handover));
  }
  return handovers;
}

bool fitsInSharedMemory(int64_t floats, const Target &target) {
  return 4 * floats + int64_t{sizeof(Feed)} <= target.sharedBytes;
}

/// Returns the most shared memory that any part needs.
int64_t layOutAll(std::vector<ScheduledKernel> &phases, const Target &target, int64_t keptFloats) {
  int64_t most = 0;
  for (ScheduledKernel &phase : phases)
    for (ScheduledPart &in : phase) {
      in.schedule.keptFloats = roundUp(keptFloats, warpSize);
      layOutSharedMemory(*in.part, target, in.schedule);
      most = std::max(most, in.schedule.sharedFloats);
    }
  return most;
}

} // namespace

std::optional<Partition> partitionLike(const ScheduledPart &leader, const Part &part,
                                       const Target &target) {
  auto splits = leader.schedule.partition.splits;
  std::stable_partition(splits.begin(), splits.end(),
                        [](const auto &split) { return !split->cluster; });
  Partition partition;
  for (const auto &model : splits) {
    std::shared_ptr<Split> split;
    for (int i = 0; i < leader.part->size() && !split; ++i) {
      int local = part.find((*leader.part)[i].name), axis = model->slices[i].axis;
      if (local < 0 || axis < 0 || axis >= (*leader.part)[i].rank)
        continue;
      split = std::make_shared<Split>(splitAlong(
          part.subgraph, part.ownership, part.subgraph.classes[local][axis], model->count, false));
    }
    if (!split || whyNotSplit(part.subgraph, partition, *split, target))
      return {};
    split->axisName = model->axisName;
    split->even = model->even;
    partition.splits.push_back(split);
  }
  Estimator(part.subgraph, part.ownership, target, coefficientsFor(target)).estimate(partition);
  return partition;
}

int64_t keepOnChip(std::vector<ScheduledKernel> &phases, const Target &target) {
  std::vector<Handover> handovers = findHandovers(phases);
  std::ranges::stable_sort(handovers, std::greater(), &Handover::floats);
  int64_t used = 0;
  for (const Handover &handover : handovers) {
    Kept kept{used, handover.floats(), handover.readers[0].plan().strides, handover.acrossSteps,
              handover.hasOtherReaders};
    for (const Use &reader : handover.readers)
      reader.plan().kept = kept;
    bool fits = fitsInSharedMemory(layOutAll(phases, target, used + kept.floats), target);
    for (const Use &reader : handover.readers)
      if (fits)
        reader.plan().strides = kept.strides;
      else
        reader.plan().kept.reset();
    if (fits) {
      handover.writer.plan().kept = kept;
      used += kept.floats;
    }
  }
  layOutAll(phases, target, used);
  return used;
}

} // namespace fusec::planning
