// The options that choose a training step's schedules, and what is said about the choice.
#pragma once

#include "runtime/train/ChosenTuning.h"
#include "tools/fusec/Options.h"

#include <llvm/Support/JSON.h>

namespace fusec {

/// The candidates of a search, and a line that says what is used. Nothing for an untuned plan.
void printTuning(const ChosenTuning &chosen);
llvm::json::Object tuningJson(const ChosenTuning &chosen);

struct SearchFlags {
  SearchFlags();
  /// Throws a UsageError for a bad budget.
  [[nodiscard]] bool wanted() const;
  [[nodiscard]] TuningRequest request() const;

  Option<bool> tune, retune;
  Option<double> seconds;
};

/// --schedule's NAME=VALUE words.
Tuning parseTuning(llvm::ArrayRef<std::string> assignments);

} // namespace fusec
