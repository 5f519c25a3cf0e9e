// Checks every load and store of a kernel for bounds and races, and plays asynchronous copies.
#include "test/host/Machine.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace fusec::host {
namespace {

uint32_t bitsAt(const Region &region, int64_t index) {
  uint32_t bits = 0;
  std::memcpy(&bits, region.begin + index * sizeof(float), sizeof bits);
  return bits;
}

} // namespace

Access Machine::now() const { return now(thread->index); }

Access Machine::now(int actor) const {
  auto site = reinterpret_cast<intptr_t>(thread->site) - reinterpret_cast<intptr_t>(launch->entry);
  return {time, static_cast<uint32_t>(thread->block->index), static_cast<int32_t>(site),
          static_cast<uint16_t>(actor)};
}

/// Whether the hardware guarantees that an access ended before what this thread does now.
bool Machine::isOver(const Access &earlier) const {
  if (earlier.time < launchStart)
    return true;
  if (earlier.block != static_cast<uint32_t>(thread->block->index) ||
      earlier.thread == Access::underWay)
    return false;
  return earlier.thread == thread->index || earlier.time < thread->block->lastBarrier ||
         (earlier.thread >= Access::delivered &&
          (thread->awaitedMailboxes >> (earlier.thread - Access::delivered) & 1) != 0);
}

void Machine::race(const char *verb, const Region &region, int64_t index, const Access &other,
                   const char *otherVerb) {
  std::string who = formatted("thread {} of block {} {}", other.thread, other.block, otherVerb);
  if (other.thread == Access::several)
    who = formatted("several threads of block {} write", other.block);
  else if (other.thread > Access::several)
    who = "a copy, message or mailbox that it has not awaited writes";
  fault(formatted("{} float {} of {}, which {}, with no barrier between them", verb, index,
                  region.name, who),
        reinterpret_cast<const char *>(launch->entry) + other.site);
}

const Region &Machine::regionOf(const void *address) {
  if (thread->block->shared.holds(address))
    return thread->block->shared;
  if (lastRegion && lastRegion->holds(address))
    return *lastRegion;
  for (const Region &region : launch->regions)
    if (region.holds(address))
      return *(lastRegion = &region);

  auto distance = [&](const Region &region) {
    int64_t index = region.indexOf(address);
    return index < 0 ? -index : index - static_cast<int64_t>(region.bytes / sizeof(float));
  };
  const Region *nearest = &thread->block->shared;
  for (const Region &region : launch->regions)
    if (distance(region) < distance(*nearest))
      nearest = &region;
  fault(formatted("goes out of bounds, at what would be float {} of {}, which has {}",
                  nearest->indexOf(address), nearest->name, nearest->bytes / sizeof(float)));
}

void Machine::access(const void *address, size_t bytes, bool writes) {
  if (thread->stack.holds(address))
    return;
  settleRewrite();
  const Region &region = regionOf(address);
  if (!region.holds(static_cast<const char *>(address) + bytes - 1))
    fault(formatted("goes out of bounds, past the end of {}", region.name));
  if (!region.history) {
    if (writes)
      fault(formatted("writes to {}", region.name));
    return;
  }
  int64_t first = region.indexOf(address);
  for (int64_t index = first; index < first + static_cast<int64_t>(bytes + 3) / 4; ++index)
    writes ? write(region, index) : read(region, index);
}

void Machine::read(const Region &region, int64_t index) {
  History &history = region.history[index];
  if (history.write.time >= launchStart) {
    if (!isOver(history.write))
      race("reads", region, index, history.write, "writes");
  } else if (!thread->awaitedPrevious && launch->kernel->overlapsPrevious &&
             launch->followsSameModule && history.write.time >= previousStart) {
    fault(formatted("reads float {} of {} before it waits for the kernel that writes it", index,
                    region.name));
  }
  // Another block's read stays a hazard for the whole launch, so it is the one to keep.
  if (!isOver(history.read) && (history.read.block != static_cast<uint32_t>(thread->block->index) ||
                                isOver(history.otherRead)))
    history.otherRead = history.read;
  history.read = now();
}

void Machine::write(const Region &region, int64_t index) {
  if (!thread->awaitedPrevious && launch->kernel->overlapsPrevious &&
      &region != &thread->block->shared)
    fault(formatted("writes to {} before it waits for the previous kernel", region.name));
  History &history = region.history[index];
  for (const Access *other : {&history.read, &history.otherRead})
    if (!isOver(*other))
      race("writes", region, index, *other, "reads");
  if (isOver(history.write)) {
    history.write = now();
    return;
  }
  if (history.write.thread > Access::several || rewrite.region)
    race("writes", region, index, history.write, "writes");
  rewrite = {&region, index, bitsAt(region, index), history.write, thread->site};
  history.write = now(Access::several);
}

void Machine::settleRewrite() {
  if (!rewrite.region)
    return;
  const Region &region = *std::exchange(rewrite.region, nullptr);
  if (bitsAt(region, rewrite.index) != rewrite.bits) {
    thread->site = rewrite.site;
    race("writes", region, rewrite.index, rewrite.other, "gives another value");
  }
}

void Machine::checkAligned(const float *address, int floats) {
  if (!thread->stack.holds(address) &&
      reinterpret_cast<uintptr_t>(address) % (floats * sizeof(float)) != 0) {
    const Region &region = regionOf(address);
    fault(formatted("needs {} floats aligned, but float {} of {} is not", floats,
                    region.indexOf(address), region.name));
  }
}

History &Machine::sharedHistory(Block &block, const float *address) {
  const Region &own = thread->block->shared;
  if (!own.holds(address))
    fault(formatted("needs an address in shared memory, which has {} floats, not at float {}",
                    own.bytes / sizeof(float), own.indexOf(address)));
  return block.sharedHistory[own.indexOf(address)];
}

void Machine::copyAsync(float *to, const float *from, int count) {
  checkAligned(to, count);
  checkAligned(from, count);
  if (thread->stack.holds(from) || thread->block->shared.holds(from))
    fault("copies asynchronously from other than global memory");
  for (int i = 0; i < count; ++i) {
    History &history = sharedHistory(*thread->block, to + i);
    access(from + i, sizeof(float), false);
    if (launch->arch < 80) {
      access(to + i, sizeof(float), true);
      to[i] = from[i];
      continue;
    }
    if (!isOver(history.write))
      race("copies to", thread->block->shared, thread->block->shared.indexOf(to + i), history.write,
           "writes");
    access(to + i, sizeof(float), true);
    history.write = now(Access::underWay);
    to[i] = NAN;
    thread->copies.push_back({to + i, from[i], thread->committedGroups});
  }
}

void Machine::awaitCopies(int pendingGroups) {
  settleRewrite();
  std::erase_if(thread->copies, [&](const Transfer &copy) {
    if (copy.group >= thread->committedGroups - pendingGroups)
      return false;
    *copy.to = copy.value;
    sharedHistory(*thread->block, copy.to).write = now();
    return true;
  });
}

// Kernels are compiled with -fsanitize=thread but linked without its library: the compiler calls
// these before each access.
#define FUSEC_HOOK(name, bytes, writes)                                                            \
  extern "C" void __tsan_##name(const void *address, [[maybe_unused]] size_t size) {               \
    Machine::at(__builtin_return_address(0)).access(address, bytes, writes);                       \
  }
#define FUSEC_HOOKS(prefix, suffix, bytes)                                                         \
  FUSEC_HOOK(prefix##read##suffix, bytes, false) FUSEC_HOOK(prefix##write##suffix, bytes, true)

FUSEC_HOOKS(, 1, 1)
FUSEC_HOOKS(, 4, 4)
FUSEC_HOOKS(, 8, 8)
FUSEC_HOOKS(, 16, 16)
FUSEC_HOOKS(unaligned_, 8, 8)
FUSEC_HOOKS(unaligned_, 16, 16)
FUSEC_HOOKS(, _range, size)

extern "C" {
void __tsan_init() {}
void __tsan_func_entry(void * /*caller*/) {}
void __tsan_func_exit() {}
void *__tsan_memcpy(void *to, const void *from, size_t size) { return std::memcpy(to, from, size); }
void *__tsan_memset(void *to, int byte, size_t size) { return std::memset(to, byte, size); }
}

} // namespace fusec::host
