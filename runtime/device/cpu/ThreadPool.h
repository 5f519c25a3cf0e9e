// Spreads a kernel's blocks over threads, with well under a microsecond between kernels.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <unistd.h>
#include <vector>

namespace fusec {

class ThreadPool {
public:
  /// Takes a block and the number of the thread that runs it.
  using Job = llvm::function_ref<void(int block, int thread)>;

  /// The caller of run() is one of the threads.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  /// Returns when every block has run. A thread gets the same blocks each time, whose data is then
  /// in its cache, unless it is late: then the others take them.
  void run(int blocks, Job job);
  [[nodiscard]] int size() const { return static_cast<int>(shares.size()); }

private:
  /// A thread's unclaimed blocks: the first in the low half, the end in the high half.
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};
  };

  void serve(int thread);
  void work(int thread);

  std::vector<Share> shares;
  std::unique_ptr<std::thread[]> workers; ///< By their numbers, so the first is empty.
  pid_t process = getpid();
  Job current;
  std::atomic<bool> stopping{false};
  alignas(64) std::atomic<int> generation{0};
  alignas(64) std::atomic<int> unfinished{0};
};

} // namespace fusec
