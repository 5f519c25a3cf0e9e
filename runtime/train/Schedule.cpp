#include "runtime/train/Schedule.h"

#include "runtime/train/Random.h"

#include <cmath>
#include <numbers>
#include <numeric>

namespace fusec {

static double anneal(double from, double to, double progress) {
  return to + (from - to) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

double learningRateAt(const Recipe &recipe, int64_t step, int64_t totalSteps) {
  auto now = static_cast<double>(step), total = static_cast<double>(totalSteps);
  if (recipe.schedule == Recipe::Schedule::Constant || totalSteps == 0)
    return recipe.lr;
  if (recipe.schedule == Recipe::Schedule::Cosine)
    return anneal(recipe.lr, 0, now / total);
  // OneCycleLR's defaults: pct_start 0.3, div_factor 25, final_div_factor 1e4.
  double peak = 0.3 * total - 1, initial = recipe.lr / 25;
  return now <= peak ? anneal(initial, recipe.lr, now / peak)
                     : anneal(recipe.lr, initial / 1e4, (now - peak) / (total - 1 - peak));
}

DataPass RunSchedule::epoch(int64_t index) const {
  int64_t firstStep = index * stepsPerEpoch();
  DataPass pass{.order = std::vector<int>(samples),
                .batch = static_cast<int>(recipe.batch),
                .seed = static_cast<unsigned>(Random(seed, "kernels").next()),
                .stepsBefore = static_cast<unsigned>(firstStep)};
  std::iota(pass.order.begin(), pass.order.end(), 0);
  if (shuffle) {
    Random random(seed, formatted("epoch {}", index));
    for (int64_t i = samples - 1; i > 0; --i)
      std::swap(pass.order[i], pass.order[random.below(i + 1)]);
  }

  bool corrects = recipe.optimizer != Recipe::Optimizer::Sgd;
  auto correction = [&](double beta, int64_t step) {
    return corrects ? static_cast<float>(1 / (1 - std::pow(beta, step + 1))) : 1.0F;
  };
  pass.settings.resize(size_t{settingsPerStep} * stepsPerEpoch());
  for (int64_t i = 0; i < stepsPerEpoch(); ++i) {
    float *row = &pass.settings[i * settingsPerStep];
    row[learningRate] = static_cast<float>(learningRateAt(recipe, firstStep + i, totalSteps));
    row[firstCorrection] = correction(recipe.beta1, firstStep + i);
    row[secondCorrection] = correction(recipe.beta2, firstStep + i);
  }
  return pass;
}

} // namespace fusec
