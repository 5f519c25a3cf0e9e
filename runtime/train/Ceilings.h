// The most that a device does in a second, measured with kernels that do nothing else.
#pragma once

#include "runtime/device/Device.h"

namespace fusec {

struct Ceilings {
  double memoryGbPerS = 0; ///< Bytes read plus bytes written, of a copy far larger than the cache.
  double cacheGbPerS = 0;  ///< Bytes read from a buffer that the cache holds.
  double gflops = 0;       ///< Of f32 multiply-adds, each of which counts as two.
  double tensorGflops = 0; ///< Of the matrix instruction for tf32 or bf16; 0 for f32.
};

Ceilings measureCeilings(Device &device, Precision precision);

/// The kernels that measureCeilings() compiles.
std::string ceilingsSource(const Target &target, int64_t cacheBytes);

} // namespace fusec
