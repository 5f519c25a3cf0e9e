// Chooses the tensor that a rectifier's gradient tests, so that the backward pass reads less.
#pragma once

#include "ir/stage/Stage.h"

#include <set>

namespace fusec::tiling {

/// Behind a max pooling, the window's maximum is the element itself wherever the gradient is not
/// zero. So a window whose maximum fails the test gets no position, unless the tested map is read
/// anyway. None is beside the gradients that are `folded`.
void maskBeforeSpreading(StageProgram &program, const std::set<std::string> &folded);

/// Whether a stage is the rectified value of `tested`.
bool rectifies(const Stage &stage, const Stage &tested);

} // namespace fusec::tiling
