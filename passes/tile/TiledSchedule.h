// Schedules a step around its products on tiles.
#pragma once

#include "passes/Planner.h"
#include "passes/fuse/Dataflow.h"
#include "passes/tile/Frame.h"

#include <optional>

namespace fusec::tiling {

/// The least that a step's products take without tiles.
double untiledProductCycles(const planning::Dataflow &dataflow, const Target &target);

/// What is not set is left to the estimates.
struct TileChoices {
  bool everyProduct = false; ///< However small it is.
  bool chains = true;
  std::optional<bool> slabs, sparse, prologues, folds;
};

/// Nothing if no product suits tiles. The stages between tiled kernels, such as a normalization's
/// sums over the batch, are ordinary parts.
std::optional<ScheduledProgram> scheduleTiles(StageProgram program, const PlanOptions &options,
                                              const TileChoices &choices = {});

} // namespace fusec::tiling
