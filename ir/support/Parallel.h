// Independent jobs on several threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace fusec {

/// Calls job(0) to job(count - 1), starting them in that order. Passes on the first job's
/// exception.
template <typename Job>
void onThreads(size_t count, const Job &job, size_t threads = std::thread::hardware_concurrency()) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(std::min(count, std::max<size_t>(threads, 1)));
  std::vector<std::exception_ptr> errors(count);
  for (std::future<void> &worker : workers)
    worker = std::async(std::launch::async, [&] {
      for (size_t i = next++; i < count; i = next++)
        try {
          job(i);
        } catch (...) {
          errors[i] = std::current_exception();
          next = count;
        }
    });
  for (std::future<void> &worker : workers)
    worker.get();
  for (const std::exception_ptr &error : errors)
    if (error)
      std::rethrow_exception(error);
}

} // namespace fusec
