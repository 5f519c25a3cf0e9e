// Independent jobs on several threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace fusec {

/// Calls job(0) to job(count - 1), starting them in that order. Passes on a job's exception.
template <typename Job>
void onThreads(size_t count, const Job &job, size_t threads = std::thread::hardware_concurrency()) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(std::min(count, std::max<size_t>(threads, 1)));
  for (std::future<void> &worker : workers)
    worker = std::async(std::launch::async, [&] {
      for (size_t i = next++; i < count; i = next++)
        job(i);
    });
  for (std::future<void> &worker : workers)
    worker.get();
}

} // namespace fusec
