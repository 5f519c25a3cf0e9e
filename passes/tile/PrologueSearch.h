// Which passes become the prologues of products.
#pragma once

#include "passes/schedule/Interleave.h"
#include "passes/tile/Classify.h"
#include "passes/tile/TileSearch.h"

namespace fusec::tiling {

/// Moves a pass into the first product that reads its result, where that is possible, and `asked`
/// for or estimated to be faster. `groups` and `kernels` are the same kernels, without tile sizes.
void takePrologues(std::vector<KernelGroups> &groups, std::vector<FixedKernel> &kernels,
                   const Classified &classified, const Dataflow &dataflow,
                   const PlanOptions &options, TileSearch &search, std::optional<bool> asked);

} // namespace fusec::tiling
