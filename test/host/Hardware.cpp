#include "test/host/Hardware.h"

#include "test/host/Machine.h"

#include <bit>
#include <cmath>

namespace fusec::host {
namespace {

float shuffle(Machine &machine, float value, int lane) {
  return machine.exchange("a shuffle", {&value, 1})[lane & (warpSize - 1)][0];
}

} // namespace

int thread_index() { return Machine::running->thread->index; }
int block_index() { return Machine::running->thread->block->index; }
int cycle_count() { return static_cast<int>(Machine::running->time); }
void block_barrier() { MACHINE.blockBarrier(); }
void await_previous_kernel() { Machine::running->thread->awaitedPrevious = true; }

float *shared_memory() {
  return reinterpret_cast<float *>(const_cast<char *>(MACHINE.thread->block->shared.begin));
}

float lane_value(float value, int lane) { return shuffle(MACHINE, value, lane); }
float lane_xor(float value, int mask) { return shuffle(MACHINE, value, thread_index() ^ mask); }

/// Lane 4g + t holds a[g][t], a[g+8][t], a[g][t+4], a[g+8][t+4] and b[t][g], b[t+4][g], and of the
/// result [g][2t], [g][2t+1], [g+8][2t], [g+8][2t+1].
void mma_tf32(float *sums, const float *a, const float *b) {
  Machine &machine = MACHINE;
  machine.access(a, sizeof(float) * 4, false);
  machine.access(b, sizeof(float) * 2, false);
  std::array<float, 6> own{};
  std::transform(b, b + 2, std::transform(a, a + 4, own.begin(), cutToTf32), cutToTf32);
  const Warp::Operands &lanes = machine.exchange("a matrix product", own);

  machine.access(sums, sizeof(float) * 4, true);
  int lane = machine.thread->index % warpSize;
  for (int i = 0; i < 4; ++i) {
    int column = lane % 4 * 2 + i % 2;
    double sum = sums[i];
    for (int k = 0; k < 8; ++k)
      sum += double{lanes[lane / 4 * 4 + k % 4][k / 4 * 2 + i / 2]} *
             lanes[column * 4 + k % 4][4 + k / 4];
    sums[i] = static_cast<float>(sum);
  }
}

void storeVector(float *to, const float *from, int count) {
  Machine &machine = MACHINE;
  machine.checkAligned(to, count);
  for (int i = 0; i < count; ++i) {
    machine.access(from + i, sizeof(float), false);
    machine.access(to + i, sizeof(float), true);
    to[i] = from[i];
  }
}

void copyAsync(float *to, const float *from, int count) { MACHINE.copyAsync(to, from, count); }
void commit_copies() { ++MACHINE.thread->committedGroups; }
void awaitCopies(int pendingGroups) { MACHINE.awaitCopies(pendingGroups); }

void openMailbox(float *mailbox, int count) { MACHINE.openMailbox(mailbox, count); }
void cluster_arrive() { MACHINE.clusterArrive(); }
void cluster_wait() { MACHINE.clusterWait(); }
void await_mailbox(float *mailbox) { MACHINE.awaitMailbox(mailbox); }

void begin_bulk_copies() { MACHINE.thread->beganBulkCopies = true; }
bool keepsSharedMemory() { return Machine::running->keepsSharedMemory(); }

void copyBulk(float *to, const float *from, int count, float *mailbox) {
  MACHINE.copyBulk(to, from, count, mailbox);
}

void cluster_send(float *to, float *mailbox, int rank, float value) {
  MACHINE.send(to, mailbox, rank, value);
}

} // namespace fusec::host
