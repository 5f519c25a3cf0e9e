#include "runtime/device/cpu/ThreadPool.h"

#include "runtime/device/Timing.h"

#include <tuple>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace fusec {
namespace {

/// Momentum decays into denormals, on which x86 is a hundred times slower.
class FlushDenormals {
#ifdef __SSE__
public:
  FlushDenormals() { _mm_setcsr(saved | flushToZero | denormalsAreZero); }
  ~FlushDenormals() { _mm_setcsr(saved); }

private:
  static constexpr unsigned flushToZero = 0x8000, denormalsAreZero = 0x40;
  unsigned saved = _mm_getcsr();
#endif
};

/// Whether `done` came true within `seconds`. It yields now and then, in case the thread that it
/// waits for needs this core.
template <typename Condition> bool spinUntil(Condition done, double seconds) {
  for (Stopwatch watch; watch.seconds() < seconds; std::this_thread::yield())
    for (int i = 0; i < 256; ++i) {
      if (done())
        return true;
#ifdef __SSE__
      _mm_pause();
#endif
    }
  return false;
}

constexpr double spinSeconds = 500e-6;

} // namespace

ThreadPool::ThreadPool(int threads) : shares(threads), workers(new std::thread[threads]) {
  for (int thread = 1; thread < threads; ++thread)
    workers[thread] = std::thread([this, thread] { serve(thread); });
}

ThreadPool::~ThreadPool() {
  // A fork, such as a DataLoader's worker, has the handles but not the threads.
  if (getpid() != process) {
    std::ignore = workers.release();
    return;
  }
  stopping = true;
  ++generation;
  generation.notify_all();
  for (int thread = 1; thread < size(); ++thread)
    workers[thread].join();
}

void ThreadPool::serve(int thread) {
  [[maybe_unused]] FlushDenormals flush;
  for (int seen = 0;;) {
    if (!spinUntil([&] { return generation != seen; }, spinSeconds))
      generation.wait(seen);
    seen = generation;
    if (stopping)
      return;
    work(thread);
  }
}

/// `current` is read only after a claim, and run() cannot return while a claim is unfinished, so a
/// thread that wakes late never sees half of a job.
void ThreadPool::work(int thread) {
  int done = 0;
  for (int i = 0; i < size(); ++i) {
    std::atomic<uint64_t> &range = shares[(thread + i) % size()].range;
    for (uint64_t seen = range;;) {
      auto first = static_cast<int>(seen & 0xffffffff), end = static_cast<int>(seen >> 32);
      if (first >= end)
        break;
      int count = std::max((end - first) / 4, 1);
      if (!range.compare_exchange_weak(seen, seen + count))
        continue;
      for (int block = first; block < first + count; ++block)
        current(block, thread);
      done += count;
      seen = range;
    }
  }
  if (done > 0 && (unfinished -= done) == 0)
    unfinished.notify_one();
}

void ThreadPool::run(int blocks, Job job) {
  [[maybe_unused]] FlushDenormals flush;
  if (blocks == 1 || size() == 1) {
    for (int block = 0; block < blocks; ++block)
      job(block, 0);
    return;
  }
  current = job;
  unfinished = blocks;
  auto start = [&](uint64_t thread) { return thread * blocks / size(); };
  for (int thread = 0; thread < size(); ++thread)
    shares[thread].range.store(start(thread) | start(thread + 1) << 32, std::memory_order_release);
  ++generation;
  generation.notify_all();
  work(0);
  if (!spinUntil([&] { return unfinished == 0; }, spinSeconds))
    for (int left = unfinished; left != 0; left = unfinished)
      unfinished.wait(left);
}

} // namespace fusec
