// Independent jobs, such as compilations, on all cores.
#pragma once

#include "ir/support/Parallel.h"
#include "runtime/device/Host.h"

namespace fusec {

/// See onThreads().
template <typename Job> void inParallel(size_t count, const Job &job) {
  onThreads(count, job, usableHostThreads());
}

} // namespace fusec
