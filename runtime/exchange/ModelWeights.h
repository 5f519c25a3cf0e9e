// The weights that go with a model when it leaves for another tool, or comes from one.
#pragma once

#include "ir/graph/Graph.h"
#include "ir/kernel/Kernel.h"
#include "runtime/files/Safetensors.h"
#include "runtime/report/Observer.h"

namespace fusec {

/// A module with the model's saved tensors, and no kernels.
Module savedBuffers(const Graph &model);

/// The parameters and statistics of a model, taken from `saved`, which `path` names in messages.
SavedTensors weightsFor(const Graph &model, const SavedTensors &saved, const std::string &path,
                        const Observer &observer);

} // namespace fusec
