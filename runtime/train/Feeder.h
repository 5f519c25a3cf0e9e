// Gets samples to the kernels: all at once if they fit on the device, else a window at a time.
#pragma once

#include "runtime/train/LoadedStep.h"

#include <array>

namespace fusec {

class Feeder {
public:
  /// Holds at most `budget` bytes on the device, but at least two batches. `samples` must outlive
  /// it.
  Feeder(Device &device, const Samples &samples, int batch, int64_t budget);

  /// Sets the step's Feed and queues `count` steps of the pass from `first`. The results are the
  /// same with and without streaming.
  void run(LoadedStep &step, const DataPass &pass, int first, int count);

  [[nodiscard]] bool streams() const { return windows[0].count > 0; }

  /// What the samples take when they are all resident.
  static int64_t bytesOf(const Samples &samples);
  /// What is sensible to take of the memory that is left.
  static int64_t defaultBudget(Device &device);

  const Samples &samples;

private:
  Device &device;
  std::array<Samples, 2> windows; ///< The second is for gathering ahead of a GPU.
  ResidentSamples resident;       ///< When streaming, two windows.
};

} // namespace fusec
