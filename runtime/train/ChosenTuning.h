// Which schedules a training step runs with: those given by hand, a stored search's, or new ones.
#pragma once

#include "runtime/report/Observer.h"
#include "runtime/tune/Tuner.h"

namespace fusec {

struct TuningRequest {
  std::optional<Tuning> byHand;
  bool usesStored = true;
  bool searches = false; ///< If neither of the above gives one.
  double seconds = 30;   ///< The search's budget.
};

struct ChosenTuning {
  Tuning tuning;
  std::string origin = "untuned"; ///< Or "by hand", "stored" or "searched".
  std::string path;               ///< Where it is stored.
  std::optional<TuningResult> search;
};

ChosenTuning chooseTuning(Device &device, const Graph &model, PlanOptions options,
                          const TuningRequest &request, const Observer &observer);

} // namespace fusec
