// Samples where a device's kernels can read them.
#pragma once

#include "runtime/data/Dataset.h"
#include "runtime/device/Device.h"

namespace fusec {

class ResidentSamples {
public:
  /// A device that is not discrete reads `samples` in place, so they must outlive this.
  ResidentSamples(Device &device, const Samples &samples);
  /// Room for `count` samples like those of a window.
  ResidentSamples(Device &device, const Samples &window, int64_t count);
  /// Puts the first `count` samples of a window from `place` on, which no queued step may read.
  void write(const Samples &window, int64_t count, int64_t place);

  /// How much the host gathers at a time: enough to outweigh starting its threads.
  static constexpr int64_t windowBytes = int64_t{128} << 20;

  const unsigned char *pixels = nullptr, *fieldBytes = nullptr;
  const float *reals = nullptr, *fields = nullptr, *stretches = nullptr;
  const int *labels = nullptr; ///< Zeros, for samples that have none.
  float fieldDivisor = 1;

private:
  void forEachArray(const Samples &samples, const auto &use);
  void addLabels(int64_t count);

  Device *device;
  std::vector<Memory> memory;
};

} // namespace fusec
