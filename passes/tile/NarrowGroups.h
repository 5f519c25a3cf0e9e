// Grouped products whose groups are too narrow for tensor cores.
#pragma once

#include "ir/stage/Stage.h"

namespace fusec::tiling {

/// Joins neighbouring groups until they fill a tensor core's 16 channels. Weights get zeros between
/// the groups, and a gradient of weights is computed whole and then picked from its diagonal.
void joinNarrowGroups(StageProgram &program);

} // namespace fusec::tiling
