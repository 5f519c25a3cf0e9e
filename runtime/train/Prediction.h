// The outputs of a trained model of any task.
#pragma once

#include "runtime/files/Safetensors.h"
#include "runtime/train/Compile.h"
#include "runtime/train/Evaluation.h"

namespace fusec {

struct Predictions {
  /// In the model's order, each with the samples as its first axis. A classifier's output is its
  /// scores before softmax.
  std::vector<std::pair<std::string, SavedTensor>> outputs;
  std::optional<Evaluation> figures; ///< If the samples have all their targets.
  std::vector<std::string> unused;   ///< Of the weights.
};

/// `path` is what messages call the weights.
Predictions predictOutputs(Device &device, const Graph &model, const PlanOptions &options,
                           const SavedTensors &weights, const std::string &path,
                           const Samples &samples);

/// Throws an Error if the outputs depend on a target that the samples lack.
void checkPredictable(const Graph &model, const Samples &samples);

} // namespace fusec
