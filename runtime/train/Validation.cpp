#include "runtime/train/Validation.h"

#include "runtime/train/Random.h"

#include <cmath>

namespace fusec {

int64_t validationCount(const Recipe &recipe, int64_t samples) {
  if (recipe.validation == 0 && recipe.patience > 0)
    fail("'patience' needs a validation split, such as validation=0.1");
  int64_t count = std::llround(recipe.validation * static_cast<double>(samples));
  if (recipe.validation != 0 && (count < 1 || count >= samples))
    fail("a validation split of {} leaves none of the {} training samples for {}",
         recipe.validation, samples, count < 1 ? "validation" : "training");
  return count;
}

std::vector<int> drawValidation(std::vector<int> &samples, int64_t count) {
  Random random(0, "validation");
  std::vector<int> held, kept;
  for (int64_t i = 0; i < std::ssize(samples); ++i) {
    bool holds = static_cast<int64_t>(random.below(std::ssize(samples) - i)) < count - ssize(held);
    (holds ? held : kept).push_back(samples[i]);
  }
  samples = std::move(kept);
  return held;
}

} // namespace fusec
