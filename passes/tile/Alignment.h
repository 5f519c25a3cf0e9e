// A part's stages need one frame. These rewrites give it to those that a reshape only seems to
// part.
#pragma once

#include "passes/tile/LayoutPass.h"

namespace fusec::tiling {

/// Tokens that are a flattened map get their two axes back, and the stages of a map all have those
/// in one order. A sum over samples that lie among the pixels joins the sum over those.
void alignFrames(StageProgram &program, const Target &target, const LayoutOptions &options);

} // namespace fusec::tiling
