// Kernels of a forward pass that run again in the backward pass, so that less is saved for it.
#pragma once

#include "passes/Planner.h"
#include "runtime/train/OperatorMemory.h"

namespace fusec {

/// Padding, halos and copies of the caller's tensors take room that plain floats would not. If that
/// raises the peak, the cheapest of the first `forward` launches are repeated where their results
/// are needed, until it no longer does. What they write there is added to the module's buffers.
void recomputeForSurplus(Plan &plan, std::vector<Launch> &launches, int forward);

} // namespace fusec
