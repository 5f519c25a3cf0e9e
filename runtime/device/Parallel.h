// Independent jobs, such as compilations, on all cores.
#pragma once

#include "runtime/device/Host.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace fusec {

/// Calls job(0) to job(count - 1), starting them in that order. Passes on a job's exception.
template <typename Job> void inParallel(size_t count, const Job &job) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(std::min<size_t>(count, usableHostThreads()));
  for (std::future<void> &worker : workers)
    worker = std::async(std::launch::async, [&] {
      for (size_t i = next++; i < count; i = next++)
        job(i);
    });
  for (std::future<void> &worker : workers)
    worker.get();
}

} // namespace fusec
