#include "runtime/train/Evaluation.h"

#include "ir/graph/Task.h"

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

Logs runForward(LoadedStep &step, Feeder &feeder, int batch, int64_t views,
                std::span<const int> chosen) {
  std::vector<int> order(chosen.begin(), chosen.end());
  if (order.empty()) {
    order.resize(feeder.samples.count);
    std::iota(order.begin(), order.end(), 0);
  }
  int64_t total = std::ssize(order), perPass = int64_t{step.longestPass()} * batch;
  Logs logs;
  for (int64_t first = 0; first < total; first += perPass) {
    int64_t count = std::min(perPass, total - first);
    DataPass pass{.order = {order.begin() + first, order.begin() + first + count}, .batch = batch};
    pass.seed = static_cast<unsigned>(first);
    for (; pass.number < views; ++pass.number, pass.stepsBefore += pass.steps()) {
      feeder.run(step, pass, 0, pass.steps());
      for (const Buffer &buffer : step.module().buffers) {
        if (buffer.role != Role::Log)
          continue;
        int64_t width = buffer.elements / batch;
        std::vector<float> values(count * width), &means = logs[buffer.name];
        step.read(buffer.name, 0, values);
        means.resize(total * width);
        for (int64_t i = 0; i < std::ssize(values); ++i)
          means[first * width + i] += values[i] / static_cast<float>(views);
      }
    }
  }
  return logs;
}

Scores classify(LoadedStep &step, Feeder &feeder, int batch, int64_t classes, int64_t views) {
  Logs logs = runForward(step, feeder, batch, views);
  if (!logs.contains("logits"))
    fail("the model gives no scores of classes: its output is not softmax(...)");
  return {classes, std::move(logs["logits"])};
}

Evaluation evaluateScores(const Scores &scores, const std::vector<int32_t> &labels) {
  double loss = 0, right = 0;
  for (int64_t sample = 0; sample < std::ssize(labels); ++sample) {
    loss -= scores.logProbability(sample, labels[sample]);
    right += scores.best(sample) == labels[sample];
  }
  auto count = static_cast<double>(labels.size());
  return {loss / count, right / count, {{"accuracy", right / count}}};
}

Evaluation evaluateLogs(const Logs &logs, const std::vector<int32_t> &labels) {
  Evaluation result;
  if (auto found = logs.find("logits"); found != logs.end() && !labels.empty())
    result =
        evaluateScores({std::ssize(found->second) / std::ssize(labels), found->second}, labels);
  for (const auto &[name, values] : logs) {
    double mean =
        std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
    if (name == lossName)
      result.loss = mean;
    else if (name.starts_with(metricPrefix))
      result.metrics[name.substr(metricPrefix.size())] = mean;
  }
  result.accuracy = result.metrics.contains("accuracy") ? result.metrics["accuracy"] : NAN;
  return result;
}

} // namespace fusec
