// The CUDA parts that are of use without a device. Each function throws an Error that says what is
// missing and how to get it.
#pragma once

#include "ir/Target.h"

#include <string>

namespace fusec {

/// Which version was found, and where.
std::string describeDriver();
std::string describeNvrtc();
std::string describeCupti();

struct Cubin {
  std::string image;
  bool cached = false;
};

/// Compiles for target.arch through the user's cache. It needs NVRTC, but no driver.
Cubin compileCuda(const std::string &source, const Target &target);

} // namespace fusec
