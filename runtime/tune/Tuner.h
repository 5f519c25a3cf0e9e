// Choosing a training step's schedules by measuring them, and remembering the choice.
#pragma once

#include "runtime/train/Compile.h"
#include "runtime/train/StepTimer.h"

#include <optional>

namespace fusec {

/// One thing that the tuner considered.
struct Candidate {
  enum class Scope { Step, Kernel };

  Scope scope = Scope::Step; ///< What `microseconds` is the time of.
  std::string change;        ///< "NAME=VALUE", as --schedule takes it, or words for several.
  std::string schedule;      ///< KernelReport::schedule, if the change is to one kernel.
  double microseconds = 0;
  double speedUp = 0;  ///< Over the best step so far, or the kernel's untuned schedule.
  std::string skipped; ///< Why it has no time.
  bool adopted = false;
};

struct TuningResult {
  Tuning tuning;
  std::vector<Candidate> candidates;
  /// From a measurement of their own, after the search.
  double untunedMicroseconds = 0, tunedMicroseconds = 0;
  std::string checkedAgainst;
};

/// Searches from the untuned plan of `options`, on weights and images of its own. It starts
/// nothing after `seconds`, which count from when that plan is compiled. `progress` is told the
/// fraction spent.
TuningResult tune(Device &device, const Graph &model, PlanOptions options, double seconds,
                  const std::function<void(double)> &progress = {});

/// "a=1 b=3", without the values of 0.
std::string describeTuning(const Tuning &tuning);
/// Throws an Error for a name or a value that the training step does not have.
void checkTuning(const Graph &model, const PlanOptions &options);

/// The stored tuning of one training step on one device. Unlike compiled code it is never evicted:
/// a new search could end elsewhere, and so change a run's rounding.
class StoredTuning {
public:
  /// `options.tuning` does not matter.
  StoredTuning(const Device &device, const Graph &model, const PlanOptions &options);

  /// Nothing if there is no file. Throws an Error if it is damaged, or if this compiler would not
  /// make the same kernels of it.
  [[nodiscard]] std::optional<Tuning> load() const;
  void store(const Tuning &tuning) const;

  std::string path;

private:
  [[nodiscard]] std::string fingerprint(const Tuning &tuning) const;

  std::string deviceName;
  Graph model;
  PlanOptions options;
};

} // namespace fusec
