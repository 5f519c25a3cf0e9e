// Scheduling: barriers, exchanges within a warp, and deadlocks.
#include "test/host/Machine.h"

#include <algorithm>
#include <cmath>

namespace fusec::host {
namespace {

// Not a power of two, or the tops of all stacks would share their cache sets.
constexpr size_t stackBytes = 128 * 1024 + 320;
// NaN on both sides of shared memory, where a run with unchecked accesses shows an overrun.
constexpr int64_t guardFloats = 256;

} // namespace

constinit thread_local Machine *Machine::running = nullptr;

void Machine::run(const Launch &next) {
  const Kernel &kernel = *next.kernel;
  launch = &next;
  running = this;
  lastRegion = nullptr;
  rewrite = {};
  failure = {};
  previousStart = std::exchange(launchStart, ++time);
  blocks.resize(kernel.cluster);
  threads.resize(static_cast<size_t>(kernel.cluster) * kernel.threads);
  if (stackCount < threads.size()) {
    stackCount = threads.size();
    stacks = std::make_unique_for_overwrite<char[]>(stackCount * stackBytes);
  }

  int64_t clusters = kernel.blocks / kernel.cluster;
  for (int64_t i = 0; i < clusters; ++i) {
    startCluster(static_cast<int>((next.reverse ? clusters - 1 - i : i) * kernel.cluster));
    while (!ready.empty()) {
      thread = ready.back();
      ready.pop_back();
      scheduler.switchTo(thread->fiber);
      if (!failure.message.empty())
        throw failure;
    }
    finishCluster();
  }
}

void Machine::startCluster(int firstBlock) {
  const Kernel &kernel = *launch->kernel;
  size_t floats = kernel.sharedBytes / sizeof(float);
  for (int rank = 0; rank < kernel.cluster; ++rank) {
    Block &block = blocks[rank];
    block = {
        firstBlock + rank, rank,
        std::span(threads).subspan(static_cast<size_t>(rank) * kernel.threads, kernel.threads)};
    block.warps.resize((kernel.threads + warpSize - 1) / warpSize);
    block.sharedFloats.assign(floats + 2 * guardFloats, NAN);
    if (keepsSharedMemory())
      std::ranges::copy(launch->kept[block.index], &block.sharedFloats[guardFloats]);
    block.sharedHistory.resize(floats);
    block.shared = {"shared memory", reinterpret_cast<char *>(&block.sharedFloats[guardFloats]),
                    floats * sizeof(float), block.sharedHistory.data()};
    for (int index = 0; index < kernel.threads; ++index) {
      Thread &fresh = block.threads[index] = {&block, index};
      std::span stack(&stacks[(&fresh - threads.data()) * stackBytes], stackBytes);
      fresh.stack = {"", stack.data(), stack.size()};
      fresh.fiber.reset(stack, threadMain);
    }
  }
  ready.clear();
  atClusterBarrier.clear();
  clusterArrivals.clear();
  clusterBarrierTimes.clear();
  wake(threads);
}

void Machine::finishCluster() {
  auto stuck = std::ranges::find(threads, false, &Thread::finished);
  if (stuck != threads.end()) {
    auto alike = std::ranges::count_if(stuck->block->threads, [&](const Thread &other) {
      return !other.finished && other.waitsFor == stuck->waitsFor;
    });
    throw Fault{formatted("deadlock: thread {} of block {} waits for {}, as {} of its block's {} "
                          "threads do; {} have finished",
                          stuck->index, stuck->block->index, stuck->waitsFor, alike,
                          stuck->block->threads.size(),
                          std::ranges::count(stuck->block->threads, true, &Thread::finished)),
                stuck->site};
  }
  checkMailboxes();
  for (const Block &block : blocks) {
    std::span floats(block.sharedFloats);
    for (std::span guard : {floats.first(guardFloats), floats.last(guardFloats)})
      if (!std::ranges::all_of(guard, [](float x) { return std::isnan(x); }))
        throw Fault{formatted("block {} wrote outside its shared memory", block.index)};
    if (keepsSharedMemory()) {
      std::vector<float> &kept = launch->kept[block.index];
      std::ranges::copy(floats.subspan(guardFloats, kept.size()), kept.begin());
    }
    if (launch->kernel->overlapsPrevious &&
        std::ranges::none_of(block.threads, &Thread::awaitedPrevious))
      throw Fault{formatted("block {} never waits for the kernel that it overlaps", block.index)};
  }
}

void Machine::threadMain() {
  Machine &machine = *running;
  const Launch &launch = *machine.launch;
  launch.entry(launch.feed, launch.slot, launch.arguments);
  machine.thread->finished = true;
  machine.suspend("nothing");
}

void Machine::suspend(const char *reason) {
  settleRewrite();
  thread->waitsFor = reason;
  thread->fiber.switchTo(scheduler);
}

void Machine::wake(std::span<Thread> sleepers) {
  for (size_t i = 0; i < sleepers.size(); ++i)
    ready.push_back(&sleepers[launch->reverse ? i : sleepers.size() - 1 - i]);
}

// An exception cannot leave a fiber, so the scheduler throws it.
void Machine::fault(std::string message, Site otherSite) {
  failure = {formatted("thread {} of block {} {}", thread->index, thread->block->index, message),
             thread->site, otherSite};
  std::string().swap(message);
  thread->fiber.switchTo(scheduler);
  std::abort();
}

void Machine::blockBarrier() {
  Block &block = *thread->block;
  if (++block.atBarrier == block.threads.size()) {
    block.atBarrier = 0;
    block.lastBarrier = ++time;
    if (std::ranges::any_of(block.threads, &Thread::awaitedPrevious))
      for (Thread &other : block.threads)
        other.awaitedPrevious = true;
    wake(block.threads);
  }
  suspend("a block barrier");
}

const Warp::Operands &Machine::exchange(const char *operation, std::span<const float> operands) {
  std::span<Thread> lanes = thread->block->threads.subspan(thread->index & -warpSize);
  if (lanes.size() < warpSize)
    fault(formatted("joins {} in a warp of only {} threads", operation, lanes.size()));
  Warp &warp = thread->block->warps[thread->index / warpSize];
  if (warp.arrived > 0 && warp.operation != operation)
    fault(formatted("joins {} while its warp is in {}", operation, warp.operation));
  warp.operation = operation;
  Warp::Operands &all = warp.operands[warp.exchanges % 2];
  std::ranges::copy(operands, all[thread->index % warpSize].begin());
  if (++warp.arrived == warpSize) {
    warp.arrived = 0;
    ++warp.exchanges;
    wake(lanes.first(warpSize));
  }
  suspend(operation);
  return all;
}

} // namespace fusec::host
