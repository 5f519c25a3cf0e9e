// Timing compiled steps against each other.
#pragma once

#include "runtime/train/Compile.h"
#include "runtime/train/LoadedStep.h"

namespace fusec {

/// A median and its confidence interval.
struct Interval {
  double median = 0, low = 0, high = 0;

  [[nodiscard]] bool contains(double value) const { return low <= value && value <= high; }
};

/// With fewer values, no pair of them encloses the median with 95% confidence.
constexpr int leastRepeats = 6;

/// The narrowest pair of order statistics that has at least 95% confidence, whatever the
/// distribution; failing that, the range. Of at least one value.
Interval medianInterval(std::vector<double> values);
/// Of before[i] / after[i]. Pairing the times of one round cancels a drift of the clock.
Interval speedUpInterval(std::span<const double> before, std::span<const double> after);

/// Noisy images of `request`'s shape that any network can learn to classify.
Samples syntheticSamples(const DataRequest &request, int64_t count, uint64_t seed);
/// Gives the samples random values for the request's record: classes, or numbers from 0 to 1.
void drawFields(Samples &samples, const DataRequest &request, uint64_t seed);

/// Hands out samples in a shuffled order without end, so that the caches hold no more of a
/// measurement's samples than they would in training.
class SampleStream {
public:
  /// `samples` must outlive this.
  SampleStream(Device &device, const Samples &samples);
  /// With a learning rate of 0, under which nothing diverges.
  DataPass next(int steps, int batch);

  const ResidentSamples resident;

private:
  std::vector<int> order;
  size_t position = 0;
};

/// A step with weights of its own, which can be timed again and again.
class StepTimer {
public:
  /// A measurement takes about `seconds`, or one step. With 0, nothing but one step is allocated.
  /// Without an `executable`, the plan is compiled.
  StepTimer(Device &device, const Plan &plan, std::unique_ptr<Executable> executable,
            SampleStream &samples, int batch, double seconds);

  /// The wall time of a step, in microseconds, over steps that run as they do in training.
  double measure();
  /// See Executable::timeKernels().
  KernelTimes timeKernels(double seconds, bool profiler);

private:
  double run(int count);

  Device &device;
  SampleStream &samples;
  int batch, steps;
  LoadedStep step;
};

/// Measures each timer once per round, after a round that warms up. Returns [timer][round].
std::vector<std::vector<double>> interleave(std::span<StepTimer *const> timers, int rounds);

} // namespace fusec
