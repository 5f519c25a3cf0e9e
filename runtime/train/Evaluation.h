// Running samples through a step of kind Evaluate, and the figures that come of it.
#pragma once

#include "runtime/train/Feeder.h"

namespace fusec {

/// By the name of each of a step's Logs, a row for each sample.
using Logs = std::map<std::string, std::vector<float>>;

/// Takes the `chosen` samples of the feeder, or else all, in as many passes as `step` needs. Each
/// value is the mean over the `views`.
Logs runForward(LoadedStep &step, Feeder &feeder, int batch, int64_t views = 1,
                std::span<const int> chosen = {});

/// The scores before softmax of each sample.
struct Scores {
  int64_t classes = 0;
  std::vector<float> logits; ///< [sample][class]

  /// The first class with the highest score.
  [[nodiscard]] int best(int64_t sample) const;
  [[nodiscard]] double logProbability(int64_t sample, int label) const;
};

Scores classify(LoadedStep &step, Feeder &feeder, int batch, int64_t classes, int64_t views = 1);

struct Evaluation {
  double loss = 0;     ///< The mean of the model's loss, or of cross-entropy without smoothing.
  double accuracy = 0; ///< From 0 to 1; NaN if the task has none.
  std::map<std::string, double> metrics; ///< With "accuracy", if there is one.
};

Evaluation evaluateScores(const Scores &scores, const std::vector<int32_t> &labels);
/// `labels` are those of the logs' rows, if the samples have any.
Evaluation evaluateLogs(const Logs &logs, const std::vector<int32_t> &labels);

} // namespace fusec
