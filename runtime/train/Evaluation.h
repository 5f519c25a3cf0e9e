// Classifying samples with a step of kind Evaluate.
#pragma once

#include "runtime/train/Feeder.h"

namespace fusec {

/// The scores before softmax of each sample.
struct Scores {
  int64_t classes = 0;
  std::vector<float> logits; ///< [sample][class]

  /// The first class with the highest score.
  [[nodiscard]] int best(int64_t sample) const;
  [[nodiscard]] double logProbability(int64_t sample, int label) const;
};

/// Takes all of the feeder's samples, in as many passes as `step` needs.
Scores classify(LoadedStep &step, Feeder &feeder, int batch, int64_t classes);

struct Evaluation {
  double loss = 0;     ///< Mean cross-entropy, with no label smoothing.
  double accuracy = 0; ///< From 0 to 1.
};

Evaluation evaluateScores(const Scores &scores, const std::vector<int32_t> &labels);

} // namespace fusec
