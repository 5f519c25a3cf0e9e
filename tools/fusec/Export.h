// The two commands that exchange models with other tools share these.
#pragma once

#include "ir/graph/Graph.h"
#include "runtime/files/Safetensors.h"

namespace fusec {

/// The bytes of an ONNX file that evaluates the model. Needs Python with the onnx package.
std::string exportOnnx(const Graph &model, const SavedTensors &weights);

/// The parameters and statistics of a model, taken from `saved`, which `path` names in messages.
SavedTensors weightsFor(const Graph &model, const SavedTensors &saved, const std::string &path);

} // namespace fusec
