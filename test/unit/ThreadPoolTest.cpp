#include "runtime/device/cpu/ThreadPool.h"

#include "runtime/device/Host.h"

#include <gtest/gtest.h>

#include <sched.h>

namespace fusec {
namespace {

using namespace std::chrono_literals;

TEST(ThreadPool, RunsEachBlockOnceBeforeItReturns) {
  ThreadPool pool(5);
  for (int round = 0; round < 3000; ++round) {
    std::vector<int> runs(round * 7 % 67);
    pool.run(static_cast<int>(runs.size()), [&](int block, int) { ++runs[block]; });
    ASSERT_EQ(runs, std::vector<int>(runs.size(), 1)) << "in round " << round;
  }
}

TEST(ThreadPool, WakesThreadsThatFellAsleep) {
  ThreadPool pool(3);
  std::this_thread::sleep_for(20ms);
  std::atomic<int> arrived = 0, threadsSeen = 0;
  pool.run(3, [&](int, int thread) {
    threadsSeen |= 1 << thread;
    ++arrived;
    for (int waited = 0; arrived < 3 && waited < 5000; ++waited)
      std::this_thread::sleep_for(1ms);
  });
  EXPECT_EQ(threadsSeen, 0b111);
}

TEST(ThreadPool, TheDefaultSizeFollowsTheAffinityMask) {
  int threads = 0;
  std::thread([&] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    threads = usableHostThreads();
  }).join();
  EXPECT_EQ(threads, 1);
}

} // namespace
} // namespace fusec
