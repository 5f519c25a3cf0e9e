#include "runtime/train/Evaluation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fusec {

int Scores::best(int64_t sample) const {
  const float *row = &logits[sample * classes];
  return static_cast<int>(std::max_element(row, row + classes) - row);
}

double Scores::logProbability(int64_t sample, int label) const {
  std::span row(&logits[sample * classes], classes);
  double highest = row[best(sample)], sum = 0;
  for (double logit : row)
    sum += std::exp(logit - highest);
  return row[label] - highest - std::log(sum);
}

Scores classify(LoadedStep &step, Feeder &feeder, int batch, int64_t classes) {
  int64_t total = feeder.samples.count, perPass = int64_t{step.longestPass()} * batch;
  Scores scores{classes, std::vector<float>(total * classes)};
  for (int64_t first = 0; first < total; first += perPass) {
    int64_t count = std::min(perPass, total - first);
    DataPass pass{.order = std::vector<int>(count), .batch = batch};
    std::iota(pass.order.begin(), pass.order.end(), first);
    feeder.run(step, pass, 0, pass.steps());
    step.read("logits", 0, std::span(scores.logits).subspan(first * classes, count * classes));
  }
  return scores;
}

Evaluation evaluateScores(const Scores &scores, const std::vector<int32_t> &labels) {
  double loss = 0, right = 0;
  for (int64_t sample = 0; sample < std::ssize(labels); ++sample) {
    loss -= scores.logProbability(sample, labels[sample]);
    right += scores.best(sample) == labels[sample];
  }
  auto count = static_cast<double>(labels.size());
  return {loss / count, right / count};
}

} // namespace fusec
