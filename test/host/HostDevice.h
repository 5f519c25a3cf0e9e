// Runs emitted CUDA on the host, so that a wrong kernel is caught where there is no GPU.
#pragma once

#include "runtime/device/Device.h"

namespace fusec {

struct HostRunOptions {
  bool reverse = false; ///< Threads and blocks run from the last to the first.
  /// Every load and store is checked for bounds and races. Without that, it is several times faster
  /// and a fault shows as NaN, or as a result that depends on the order.
  bool checked = true;
};

/// A launch throws an Error, with the line of the source, when the kernel misbehaves.
std::unique_ptr<Device> openHostDevice(const Target &target, HostRunOptions options = {});

/// Runs the CPU's code. A launch throws an Error if it touches a byte outside its buffers.
std::unique_ptr<Device> openGuardedCpuDevice();

} // namespace fusec
