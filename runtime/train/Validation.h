// Training samples that are held out, and the early end of a run that stops improving on them.
#pragma once

#include "ir/graph/Recipe.h"
#include "runtime/files/Safetensors.h"

namespace fusec {

/// How many of `samples` the recipe holds out. Throws an Error if that leaves none on either side.
int64_t validationCount(const Recipe &recipe, int64_t samples);

/// Moves `count` of the samples to the result. The choice does not depend on a run's seed, so that
/// runs can be compared.
std::vector<int> drawValidation(std::vector<int> &samples, int64_t count);

/// The whole epoch with the lowest validation loss.
struct BestEpoch {
  int64_t epoch = 0; ///< From 1; 0 before the first.
  double loss = 0;
  SavedTensors weights;
};

} // namespace fusec
