#include "runtime/train/Schedule.h"

#include "runtime/train/Random.h"

#include <algorithm>
#include <numeric>

namespace fusec {

DataPass RunSchedule::epoch(int64_t index) const { return epoch(index, UpdateRules(recipe).table); }

DataPass RunSchedule::epoch(int64_t index, const SettingsTable &table) const {
  int64_t firstStep = index * stepsPerEpoch();
  DataPass pass{.order = std::vector<int>(samples),
                .batch = static_cast<int>(recipe.batch),
                .seed = static_cast<unsigned>(Random(seed, "kernels").next()),
                .stepsBefore = static_cast<unsigned>(firstStep),
                .number = static_cast<int>(index)};
  std::iota(pass.order.begin(), pass.order.end(), 0);
  if (shuffle) {
    Random random(seed, formatted("epoch {}", index));
    for (int64_t i = samples - 1; i > 0; --i)
      std::swap(pass.order[i], pass.order[random.below(i + 1)]);
  }

  // Without a length, the run is taken to end with this epoch.
  int64_t steps = totalSteps > 0 ? totalSteps : firstStep + stepsPerEpoch();
  std::vector<double> rows = table.rows({firstStep, steps, stepsPerEpoch()}, stepsPerEpoch());
  pass.settings.assign(rows.begin(), rows.end());
  pass.settingsStride = table.stride();
  return pass;
}

} // namespace fusec
