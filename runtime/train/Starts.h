// First values that come from the data: the model's calls of start_from().
#pragma once

#include "runtime/train/Compile.h"
#include "runtime/train/Feeder.h"

#include <set>

namespace fusec {

/// The rows are the eigenvectors of a symmetric matrix, from the largest eigenvalue down. The
/// largest element of each is positive.
std::vector<float> eigenvectors(std::span<const float> matrix, int64_t size);

/// A value may need others, or eigenvectors, which the host computes. So they come in rounds, each
/// a step of kind Evaluate.
class Starts {
public:
  explicit Starts(const Graph &model);

  /// The rounds are compiled side by side. They share the model's `persistent` buffers.
  void load(Device &device, PersistentBuffers &persistent,
            const std::function<CompiledStep(const Graph &)> &compileRound);
  /// Writes each tensor that is not `kept`, from the first batch of the pass.
  void run(LoadedStep &training, Feeder &feeder, DataPass pass, const std::set<std::string> &kept);
  [[nodiscard]] bool empty() const { return rounds.empty(); }

private:
  struct Result {
    std::string name;   ///< Of the round's output, and of the Argument that later rounds read.
    std::string tensor; ///< That starts from it; empty for a matrix that is to be decomposed.
    Location location;
  };
  struct Round {
    Graph graph;
    std::vector<Result> results;
    std::unique_ptr<LoadedStep> step;
  };
  std::vector<Round> rounds;
};

} // namespace fusec
