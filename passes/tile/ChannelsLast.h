// The layout of the maps of floats that pass between tiled kernels and ordinary ones.
#pragma once

#include "passes/tile/Classify.h"

namespace fusec::tiling {

/// Makes the channel their last axis. A warp on tiles has neighbouring channels of one pixel, so in
/// PyTorch's order each of its lanes would touch a sector of its own.
void putChannelsLast(Classified &classified);

} // namespace fusec::tiling
