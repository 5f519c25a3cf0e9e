// To and from ONNX. The work is done by the built-in scripts of python/onnx-scripts, on the
// official Python package, so the program itself needs neither libonnx nor protobuf.
#pragma once

#include "ir/graph/Graph.h"
#include "runtime/files/Safetensors.h"
#include "runtime/report/Observer.h"

namespace fusec {

/// The bytes of an ONNX file that evaluates the model.
std::string exportOnnx(const Graph &model, const SavedTensors &weights);

struct ImportRequest {
  std::string path;
  std::string weightsPath;  ///< Only to be named in the model's text.
  std::string sizes;        ///< Of a sample, between blanks, if the file leaves them open.
  bool givesValues = false; ///< The output is numbers to predict, and not scores of classes.
  bool checks = true;       ///< Against ONNX Runtime.
};

struct ImportedModel {
  std::string text;
  SavedTensors weights;
};

ImportedModel importOnnx(const ImportRequest &request, const Observer &observer);

} // namespace fusec
