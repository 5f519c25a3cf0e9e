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
};

/// A model's forward pass, compiled once for any number of weights and samples.
class Predictor {
public:
  /// With `judges`, it also computes the loss and the metrics, so the samples need their targets.
  /// The device must outlive this.
  Predictor(Device &device, const Graph &model, const PlanOptions &options, bool judges);

  /// Returns the names of the tensors that the model has no use for. `path` is for messages.
  std::vector<std::string> load(const SavedTensors &weights, const std::string &path);
  /// Hands over the Logs of a few samples at a time.
  void run(const Samples &samples, const LogReader &read);
  Predictions predict(const Samples &samples);

private:
  Device &device;
  Graph model;
  bool judges;
  std::unique_ptr<LoadedStep> step;
};

/// Whether the samples have all of the model's targets.
bool hasTargets(const Graph &model, const Samples &samples);

/// Throws an Error if the outputs depend on a target that the samples lack.
void checkPredictable(const Graph &model, const Samples &samples);

} // namespace fusec
