// Where the temporaries of a forward and a backward pass lie in the buffers of OperatorKernels. The
// plan's own places are for its own order of the kernels, and have no part that stays.
#pragma once

#include "ir/kernel/Kernel.h"

#include <climits>
#include <map>
#include <span>

namespace fusec {

/// Less memory than this is not worth a launch.
constexpr int64_t leastElementsToSpare = 1 << 20;

struct Launch {
  size_t kernel;
  std::vector<std::string> arguments; ///< Names of buffers.
};

struct Lifetime {
  Role role;
  int64_t elements;
  int first = INT_MAX, last = -1; ///< Launches.
  int64_t surplus = 0;            ///< See Buffer.
};
using Lifetimes = std::map<std::string, Lifetime>;

/// Of the buffers that are used.
Lifetimes findLifetimes(const Module &module, std::span<const Launch> launches);

struct OperatorMemory {
  /// For each of the module's buffers, one of the caller's and an offset.
  using Places = std::map<std::string, std::pair<std::string, int64_t>>;

  Places places;
  int64_t saved = 0, savedEarly = 0, forwardScratch = 0, backwardScratch = 0; ///< In elements.
  int endingStart = INT_MAX; ///< From this launch on, only "saved" is used.
};

/// The first `forward` launches are that pass. If the other `reuses` what is saved, it takes the
/// room of what it no longer needs there.
OperatorMemory placeTemporaries(const Lifetimes &lifetimes, int forward, bool reuses);

} // namespace fusec
