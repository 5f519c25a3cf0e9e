// Chooses the tensor that a rectifier's gradient tests, so that the backward pass reads less.
#pragma once

#include "passes/schedule/Interleave.h"

#include <set>

namespace fusec::tiling {

/// Behind a max pooling, the window's maximum is the element itself wherever the gradient is not
/// zero. So a window whose maximum fails the test gets no position, unless the tested map is read
/// anyway. None is beside the gradients that are `folded`.
void maskBeforeSpreading(StageProgram &program, const std::set<std::string> &folded);

/// Gives signs to each large tensor that a pass or a prologue stores, and another part only tests.
void addSigns(const std::vector<planning::FixedKernel> &kernels, const planning::Dataflow &dataflow,
              const Target &target, StageProgram &program);

/// The load in `load <= 0`, or null.
Expr testedBy(const Expr &e);
/// Whether a stage is the rectified value of `tested`.
bool rectifies(const Stage &stage, const Stage &tested);

} // namespace fusec::tiling
