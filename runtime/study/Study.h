// The results of `fusec bench`: all that its tables and plots are made of.
#pragma once

#include "runtime/train/Ceilings.h"
#include "runtime/train/StepTimer.h"

#include <optional>

namespace fusec::bench {

/// One network of the study.
struct Configuration {
  std::string mode; ///< "0" to "3", "model" for the model as written, or a rule file.
  int64_t batch = 0;
  int64_t channels = 0; ///< The value of Study::constant; 0 if there is none.

  bool operator==(const Configuration &) const = default;
};

struct KernelResult {
  std::string name;
  std::vector<std::string> operators;
  std::string phase; ///< "forward", "backward", "update", or "forward and backward".
  bool holdsNormalization = false;
  double microseconds = 0;
  int64_t bytes = 0, flops = 0;
};

/// A configuration as one system runs it: fusec at one fusion level, or a peer.
struct Run : Configuration {
  std::string system; ///< "none", "rules", "all" or "tuned"; or a peer's name.
  std::string error;  ///< Why there are no results.
  double compileSeconds = 0;
  int64_t peakBytes = 0; ///< Weights, optimizer state and temporary values, without the data set.
  std::vector<double> step; ///< Microseconds in each round.
  int64_t lines = 0;        ///< Of the model's source, without comments.
  double epochs = 0;        ///< That it was trained for; if 0, there is no accuracy.
  double accuracy = 0;

  // Only for fusec.
  std::vector<std::string> arguments; ///< After the model's path, they give this network.
  std::string schedule;               ///< Of a tuned plan, as --schedule takes it.
  std::vector<double> forward;        ///< Microseconds of the evaluation step in each round.
  std::vector<KernelResult> kernels;

  // Only for peers.
  std::string version;
  double normalizationMicroseconds = 0; ///< Of its Triton kernels in a step.

  [[nodiscard]] bool ok() const { return error.empty(); }
  [[nodiscard]] double stepMicroseconds() const;
  /// What its kernels read and write, over the time of a step.
  [[nodiscard]] double gigabytesPerSecond() const;
};

struct Study {
  std::string model, device, deviceKind, precision, data, kernelTimer;
  std::string constant;                   ///< The one that --channels sets, or "".
  std::vector<std::string> dataArguments; ///< After the model's path, they give the same data.
  int64_t samples = 0;                    ///< In an epoch.
  int64_t cacheBytes = 0;
  int64_t batch = 0, channels = 0; ///< Where accuracy is measured, and where plots show details.
  double seconds = 0;
  Ceilings ceilings; ///< Zeros if they were not measured.
  std::vector<Run> runs, peers;

  /// Null unless it has results.
  [[nodiscard]] const Run *find(const Configuration &configuration,
                                const std::string &system) const;
  [[nodiscard]] bool isFeatured(const Configuration &one) const {
    return one.batch == batch && one.channels == channels;
  }
  /// The untuned level that fuses most.
  [[nodiscard]] std::string mostFused() const;
  [[nodiscard]] double epochMilliseconds(const Run &run) const;
  /// Whether all of a step's buffers fit in the cache, which then serves its GB/s.
  [[nodiscard]] bool isCached(const Run &run) const { return run.peakBytes <= cacheBytes; }
  [[nodiscard]] const char *cacheName() const { return deviceKind == "cpu" ? "cache" : "L2"; }

  /// How much faster `run` is; nothing if either is null.
  [[nodiscard]] static std::optional<Interval> speedUp(const Run *run, const Run *over);
  [[nodiscard]] std::optional<Interval> overMode0(const Run &run) const {
    return speedUp(&run, find({"0", run.batch, run.channels}, "none"));
  }
  [[nodiscard]] std::optional<Interval> overUnfused(const Run &run) const {
    return speedUp(&run, find(run, "none"));
  }
};

/// The values of one field, in the order in which they first occur.
template <typename T, typename Owner>
std::vector<T> distinct(const std::vector<Run> &runs, T Owner::*field) {
  std::vector<T> values;
  for (const Run &run : runs)
    if (std::find(values.begin(), values.end(), run.*field) == values.end())
      values.push_back(run.*field);
  return values;
}

bool isRuleFile(const std::string &mode);
/// "mode 1", "as written", "mine.rules"
std::string describeMode(const std::string &mode);
/// "batch 64, channels 16"
std::string describeSize(const Study &study, int64_t batch, int64_t channels);
/// "fusec --fuse all", "JAX"
std::string describeSystem(const std::string &system);

void writeStudy(const std::string &path, Study study);
Study readStudy(const std::string &path);

} // namespace fusec::bench
