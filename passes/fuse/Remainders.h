// Takes the stuffed zeros out of products.
#pragma once

#include "ir/stage/Stage.h"

namespace fusec::planning {

/// A strided input gradient, or a transposed convolution, multiplies a copy with zeros between its
/// elements. Which taps meet an element depends only on the result's position modulo the stride.
/// So each such product becomes a few with only those taps, and a stage that interleaves them.
void splitByRemainder(StageProgram &program);

} // namespace fusec::planning
