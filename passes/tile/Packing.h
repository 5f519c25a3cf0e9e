// Decides when the weights of tiled products are packed.
#pragma once

#include "passes/schedule/Interleave.h"
#include "passes/tile/Classify.h"

namespace fusec::tiling {

/// Adds the kernels that do it. Weights that do not depend on the samples share one, at the start.
/// Floats are no smaller packed, so where they exceed the cache, a few are packed at a time.
void addPacking(std::vector<FixedKernel> &kernels, const Classified &classified,
                const Dataflow &dataflow, const Target &target);

} // namespace fusec::tiling
