// What fusion may and may not move. An anchor is a stage that one kernel owns; any other stage is
// recomputed in every kernel that needs it.
#pragma once

#include "passes/Planner.h"
#include "passes/fuse/Dataflow.h"

#include <set>

namespace fusec::planning {

struct Anchor {
  int stage;
  std::vector<int> recomputed; ///< The stages between it and its inputs.
  std::vector<int> inputs;     ///< Anchors and sources, read directly or through those.
  /// It only serves the update of parameters and statistics, which comes after all their readers.
  bool isUpdate = false;
  /// Anchors may share a kernel only if their labels are equal.
  int label = 0;
  bool isTooLarge =
      false; ///< For a block to hold what its readers need, so they find it in memory.
};

/// Whether a product, such as a first convolution, makes so much out of so little that a GPU
/// computes it again faster than it gets it from memory.
bool isCheapProduct(const Dataflow &dataflow, int stage);

/// In an order in which they can run, the updates last. They include the stages in `tooLarge`.
std::vector<Anchor> findAnchors(const StageProgram &program, const Dataflow &dataflow,
                                FuseLevel level, bool recomputeProducts,
                                const std::set<int> &tooLarge);

/// The label of a stage that is no part of the update.
int fusionLabel(const StageProgram &program, const Origin &origin, FuseLevel level);

} // namespace fusec::planning
