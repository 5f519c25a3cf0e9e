// The options that choose a training step's schedules, and what is said about the choice.
#pragma once

#include "runtime/tune/Tuner.h"
#include "tools/fusec/Options.h"

#include <llvm/Support/JSON.h>

namespace fusec {

struct ChosenTuning {
  Tuning tuning;
  std::string origin = "untuned"; ///< Or "by hand", "stored" or "searched".
  std::string path;               ///< Where it is stored.
  std::optional<TuningResult> search;

  /// The candidates of a search, and a line that says what is used. Nothing for an untuned plan.
  void print() const;
  [[nodiscard]] llvm::json::Object json() const;
};

struct SearchFlags {
  SearchFlags();
  /// Throws a UsageError for a bad budget.
  [[nodiscard]] bool wanted() const;
  /// The stored tuning, if there is one and --retune was not given; else a search's, if wanted.
  [[nodiscard]] ChosenTuning find(Device &device, const Graph &model,
                                  const PlanOptions &options) const;

  Option<bool> tune, retune;
  Option<double> seconds;
};

/// --schedule's NAME=VALUE words.
Tuning parseTuning(llvm::ArrayRef<std::string> assignments);

} // namespace fusec
