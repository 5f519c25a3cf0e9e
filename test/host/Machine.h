// A GPU played on the host, one cluster at a time, with a fiber for each thread.
#pragma once

#include "ir/kernel/Kernel.h"
#include "ir/support/Feed.h"
#include "test/host/Fiber.h"

#include <array>
#include <bit>

namespace fusec::host {

constexpr int warpSize = 32;
constexpr int maxCluster = 16;

/// An address in the kernel's code.
using Site = const void *;

/// Who touched a float, and when. Time advances at each synchronisation.
struct Access {
  /// In place of a thread: several that wrote the same value, a copy or message that is under
  /// way, and one that arrived in mailbox number `thread - delivered`.
  enum Actor : uint16_t { several = 2000, underWay, delivered };
  uint32_t time = 0; ///< 0 for none.
  uint32_t block = 0;
  int32_t site = 0; ///< From the kernel's entry.
  uint16_t thread = 0;
};

struct History {
  Access write, read, otherRead;
};

/// Memory that a kernel may touch.
struct Region {
  std::string name;
  const char *begin = nullptr;
  size_t bytes = 0;
  History *history = nullptr; ///< One per float. Null if the region is read-only.

  [[nodiscard]] bool holds(const void *address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin) < bytes;
  }
  [[nodiscard]] int64_t indexOf(const void *address) const {
    return (reinterpret_cast<intptr_t>(address) - reinterpret_cast<intptr_t>(begin)) / 4;
  }
};

struct Launch {
  const Kernel *kernel = nullptr;
  void (*entry)(const Feed *, int, float *const *) = nullptr;
  const Feed *feed = nullptr;
  int slot = 0;
  float *const *arguments = nullptr;
  std::vector<Region> regions;
  int arch = 0;
  bool reverse = false;
  bool followsSameModule = false; ///< Only then can it overlap the kernel before it.
  /// For a phase of a persistent kernel: per block, the start of its shared memory.
  std::span<std::vector<float>> kept;
};

/// What went wrong in a kernel. `otherSite` is that of the access that this one races with.
struct Fault {
  std::string message;
  Site site = nullptr, otherSite = nullptr;
};

struct Block;
struct Thread;

/// By rank: the time up to which that block's accesses are known to be over.
using ClusterClock = std::array<uint32_t, maxCluster>;

/// A value on its way to shared memory.
struct Transfer {
  float *to;
  float value;
  int group = 0;
};

struct Mailbox {
  int id = 0;
  size_t expected = 0;
  Access opened;
  int openerArrivals = 0;
  bool delivered = false;
  std::vector<Transfer> messages;
  std::vector<Thread *> waiting;
  ClusterClock senders{};
};

/// An mbarrier that guards a slot.
struct Barrier {
  int count = 0;
  Access opened;
  int arrivals = 0, phase = 0;
  std::vector<Transfer> copies;   ///< That this phase waits for.
  std::vector<Transfer> complete; ///< Of earlier phases, which nobody has awaited yet.
  std::vector<Thread *> waiting;
};

/// Sixteen bytes of a slot.
struct SlotRow {
  bool arriving = false;
  int readers = 0;
  const Thread *loader = nullptr; ///< The last to load it, and how many fences that had passed.
  int fences = 0;
};

/// Of a row or a column. Only a sparse instruction's columns have more than 16.
using Terms = std::array<float, 32>;
using Rows = std::array<Terms, 2>;
/// Of a thread's rows g and g + 8: the words for the first 16 terms and for the second.
using Metadata = std::array<uint32_t, 2>;

inline float cutToTf32(float x) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & 0xffffe000U);
}

struct Wgmma {
  float *sums;
  int columns;
  bool transposed;
  uint64_t a, b;
  bool isF16;
  /// The thread's two rows of the left operand, if that came from registers.
  std::optional<Rows> held = {};
  std::optional<Metadata> metadata = {}; ///< If the left operand is 2:4.
  bool isTf32 = false;
};

struct Warp {
  using Operands = std::array<std::array<float, 6>, warpSize>;
  /// Alternate, since a lane may start the next exchange before the others have read this one.
  std::array<Operands, 2> operands{};
  int exchanges = 0, arrived = 0;
  const char *operation = nullptr;
};

struct Thread {
  Block *block = nullptr;
  int index = 0;
  Fiber fiber;
  Region stack;
  const char *waitsFor = nullptr;
  Site site = nullptr; ///< Of its latest helper call or checked access.
  bool finished = false, awaitedPrevious = false, beganBulkCopies = false;
  int proxyFences = 0, committedGroups = 0, clusterArrivals = 0, clusterWaits = 0;
  uint64_t awaitedMailboxes = 0; ///< A bit for each id, modulo 64.
  std::vector<Transfer> copies, slotCopies;
  std::vector<Wgmma> products; ///< Started, and not awaited.
  std::vector<float> heldSums; ///< What their sums were before.
};

struct Block {
  int index = 0, rank = 0;
  std::span<Thread> threads;
  std::vector<Warp> warps;
  std::vector<float> sharedFloats;
  std::vector<History> sharedHistory;
  Region shared;
  size_t atBarrier = 0;
  uint32_t lastBarrier = 0;
  ClusterClock knows{};
  std::map<int64_t, Mailbox> mailboxes; ///< By position in shared memory.
  int openedMailboxes = 0;
  std::map<int64_t, Barrier> barriers; ///< By position too.
  std::vector<SlotRow> slotRows;
};

class Machine {
public:
  /// Throws a Fault.
  void run(const Launch &launch);

  /// The machine that runs the caller, which is a helper called from `site`.
  static Machine &at(Site site) {
    running->thread->site = site;
    return *running;
  }
  static constinit thread_local Machine *running;

  // Machine.cpp
  [[nodiscard]] bool keepsSharedMemory() const { return !launch->kept.empty(); }
  void blockBarrier();
  /// Gives this lane's operands to its warp, and returns those of all lanes.
  const Warp::Operands &exchange(const char *operation, std::span<const float> operands);
  [[noreturn]] void fault(std::string message, Site otherSite = nullptr);

  // Accesses.cpp
  void access(const void *address, size_t bytes, bool writes);
  void checkAligned(const float *address, int floats);
  void copyAsync(float *to, const float *from, int count);
  void awaitCopies(int pendingGroups);

  // Clusters.cpp
  void openMailbox(float *address, int count);
  void clusterArrive();
  void clusterWait();
  void send(float *to, float *mailbox, int rank, float value);
  void copyBulk(float *to, const float *from, int count, float *mailbox);
  void awaitMailbox(float *address);

  // Tiles.cpp
  void openBarrier(float *address, int count);
  Barrier &barrierAt(const float *address);
  void arrive(Barrier &barrier);
  void awaitBarrier(Barrier &barrier, int parity);
  /// From null, zeros.
  void copyToSlot(float *to, const float *from, int count, std::vector<Transfer> &copies);
  const float *readSlot(int64_t word);
  /// The same by a thread, and not by wgmma.
  const float *loadFromSlot(int64_t word);
  void requireFences(const float *to, int count);
  void writeSlot(int64_t word);
  void playWgmma(const Wgmma &product, bool starts);

  Thread *thread = nullptr;
  uint32_t time = 0;

private:
  void startCluster(int firstBlock);
  void finishCluster();
  void suspend(const char *reason);
  void wake(std::span<Thread> sleepers);
  static void threadMain();

  [[nodiscard]] Access now() const;
  [[nodiscard]] Access now(int actor) const;
  [[nodiscard]] bool isOver(const Access &earlier) const;
  const Region &regionOf(const void *address);
  History &sharedHistory(Block &block, const float *address);
  void read(const Region &region, int64_t index);
  void write(const Region &region, int64_t index);
  void settleRewrite();
  [[noreturn]] void race(const char *verb, const Region &region, int64_t index, const Access &other,
                         const char *otherVerb);

  SlotRow &slotRow(int64_t word);
  Mailbox &mailboxAt(Block &block, const float *address);
  void post(Mailbox &box, int rank, float *to, float value);
  void checkMailboxes() const;

  const Launch *launch = nullptr;
  uint32_t launchStart = 0, previousStart = 0;
  std::vector<Block> blocks;
  std::vector<Thread> threads;
  std::vector<Thread *> ready; ///< A stack, so that whoever was woken last runs as far as it can.
  std::unique_ptr<char[]> stacks;
  size_t stackCount = 0;
  Fiber scheduler;
  Fault failure;

  std::vector<Thread *> atClusterBarrier;
  std::vector<size_t> clusterArrivals; ///< For each use of the cluster's barrier.
  std::vector<uint32_t> clusterBarrierTimes;

  const Region *lastRegion = nullptr;
  /// A write that races with another unless it leaves the value as it is. That shows only after
  /// the store, which follows the check.
  struct {
    const Region *region = nullptr;
    int64_t index = 0;
    uint32_t bits = 0;
    Access other;
    Site site = nullptr;
  } rewrite;
};

/// In a helper that a kernel calls.
#define MACHINE Machine::at(__builtin_return_address(0))

} // namespace fusec::host
