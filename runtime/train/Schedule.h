// What changes from step to step of a run: the samples, and the optimizers' settings.
#pragma once

#include "ir/language/UpdateRules.h"
#include "runtime/train/LoadedStep.h"

namespace fusec {

/// Every epoch is a function of these alone, so a run can resume at any step.
struct RunSchedule {
  Recipe recipe;
  int64_t samples = 0;
  int64_t totalSteps = 0; ///< That the learning rate's schedule spans.
  uint64_t seed = 0;
  bool shuffle = true;

  [[nodiscard]] int stepsPerEpoch() const {
    return static_cast<int>((samples + recipe.batch - 1) / recipe.batch);
  }
  /// From 0.
  [[nodiscard]] DataPass epoch(int64_t index) const;
  /// The same with the recipe's table at hand.
  [[nodiscard]] DataPass epoch(int64_t index, const SettingsTable &table) const;
};

} // namespace fusec
