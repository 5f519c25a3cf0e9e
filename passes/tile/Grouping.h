// Decides which blocked tensors are stored, and which part computes each of them and each sum.
#pragma once

#include "passes/Planner.h"
#include "passes/tile/Classify.h"

namespace fusec::tiling {

/// Parts that do not depend on each other and share a kernel. They have no tile sizes yet.
struct Launch {
  std::vector<TiledPart> parts;
  std::vector<int> ordinaryInputs; ///< The stages that must have run before it.
  std::string cut;                 ///< Why it is not a part of the launch before it.
};

/// In an order in which they can run. `dataflow` is that of the classified program.
std::vector<Launch> groupStages(const Classified &classified, const Dataflow &dataflow,
                                const PlanOptions &options);

} // namespace fusec::tiling
