// The gradient of a tensor that is cut into slices is a sum of padded ones. Where those do not
// overlap, it is their concatenation, which a product can read without a copy.
#pragma once

#include "ir/stage/Stage.h"

namespace fusec::planning {

void findConcatenations(StageProgram &program);

} // namespace fusec::planning
