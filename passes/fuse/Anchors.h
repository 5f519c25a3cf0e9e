// Store or recompute. An anchor is a stage that one group owns; any other stage is recomputed in
// every group that needs it.
#pragma once

#include "passes/fuse/Mapper.h"

namespace fusec::planning {

class Anchors {
public:
  explicit Anchors(const Mapper &mapper);

  [[nodiscard]] Need needOf(int tensor) const { return needs[tensor]; }
  [[nodiscard]] bool contains(int tensor) const { return anchored[tensor]; }
  /// Per stage: whether another mapper reads it, also through stages that are no anchors.
  [[nodiscard]] std::vector<bool> readByOtherMapper() const;
  /// What a stage would bring into a group, given the anchors.
  [[nodiscard]] Anchor trace(int stage) const;
  /// In an order in which they can run, the updates last.
  [[nodiscard]] std::vector<Anchor> inOrder() const;
  /// Makes `later` an anchor, and `stage` none unless it needs an owner.
  void move(int stage, int later);

private:
  [[nodiscard]] bool paysToStore(const Anchor &candidate) const;
  void finishBucketsEarly(std::vector<Anchor> &anchors) const;

  const Mapper &mapper;
  const Dataflow &dataflow;
  std::vector<Need> needs; ///< Per tensor, as is the next.
  std::vector<bool> anchored;
};

} // namespace fusec::planning
