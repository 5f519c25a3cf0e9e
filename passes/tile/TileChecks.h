// Whether a tiled part of a schedule, which a user may have edited, can be lowered.
#pragma once

#include "passes/tile/Patch.h"

namespace fusec::tiling {

/// Throws an Error at the part. `isPacked` says whether a kernel before it packs its weights.
void checkPart(const PartContext &context, const Target &target, bool isPacked);

} // namespace fusec::tiling
