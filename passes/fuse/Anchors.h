// What fusion may and may not move. An anchor is a stage that one kernel owns; any other stage is
// recomputed in every kernel that needs it.
#pragma once

#include "passes/Planner.h"
#include "passes/fuse/Digest.h"

namespace fusec::planning {

struct Anchor {
  int stage;
  std::vector<int> recomputed; ///< The stages between it and its inputs.
  std::vector<int> inputs;     ///< Anchors and sources, read directly or through those.
  /// It only serves the update of parameters and statistics, which comes after all their readers.
  bool late = false;
  /// Anchors may share a kernel only if their labels are equal.
  int label = 0;
};

/// Whether a product, such as a first convolution, makes so much out of so little that computing it
/// again may cost less than reading it.
bool isCheapProduct(const Digest &digest, int stage);

/// In an order in which they can run, the late ones last.
std::vector<Anchor> findAnchors(const StageProgram &program, const Digest &digest, FuseLevel level,
                                bool recomputeProducts);

/// The label of a stage that is not late.
int fusionLabel(const StageProgram &program, const Origin &origin, FuseLevel level);

inline bool outlivesStep(const Stage &stage) {
  return stage.role != Role::Temporary || !stage.updates.empty();
}

} // namespace fusec::planning
