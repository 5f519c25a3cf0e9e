// The barrier of a cluster, and messages from its blocks or from the copy engine.
#include "test/host/Machine.h"

#include <algorithm>
#include <cmath>

namespace fusec::host {
namespace {

void merge(ClusterClock &into, const ClusterClock &other) {
  std::ranges::transform(into, other, into.begin(), std::ranges::max);
}

} // namespace

void Machine::clusterArrive() {
  if (thread->clusterArrivals > thread->clusterWaits)
    fault("arrives at the cluster's barrier twice without waiting");
  size_t use = thread->clusterArrivals++;
  clusterArrivals.resize(std::max(clusterArrivals.size(), use + 1));
  if (++clusterArrivals[use] < threads.size())
    return;
  clusterBarrierTimes.push_back(++time);
  ready.insert(ready.end(), atClusterBarrier.rbegin(), atClusterBarrier.rend());
  atClusterBarrier.clear();
}

void Machine::clusterWait() {
  if (thread->clusterWaits == thread->clusterArrivals)
    fault("waits at the cluster's barrier without having arrived");
  if (clusterArrivals[thread->clusterWaits] < threads.size()) {
    atClusterBarrier.push_back(thread);
    suspend("the cluster's barrier");
  }
  ClusterClock all;
  all.fill(clusterBarrierTimes[thread->clusterWaits++]);
  merge(thread->block->knows, all);
}

void Machine::openMailbox(float *address, int count) {
  checkAligned(address, 2);
  Block &block = *thread->block;
  for (float *half : {address, address + 1}) {
    History &history = sharedHistory(block, half);
    access(half, sizeof(float), true);
    *half = NAN;
    history.write = now(Access::underWay);
  }
  block.mailboxes[block.shared.indexOf(address)] = {
      block.openedMailboxes++ % 64, static_cast<size_t>(count), now(), thread->clusterArrivals};
}

Mailbox &Machine::mailboxAt(Block &block, const float *address) {
  int64_t position = thread->block->shared.indexOf(address);
  auto found = block.mailboxes.find(position);
  if (found == block.mailboxes.end())
    fault(formatted("uses a mailbox at float {} that block {} has not opened", position,
                    block.index));
  return found->second;
}

void Machine::send(float *to, float *mailbox, int rank, float value) {
  settleRewrite();
  if (rank < 0 || static_cast<size_t>(rank) >= blocks.size())
    fault(formatted("sends to rank {} in a cluster of {}", rank, blocks.size()));
  if (thread->clusterWaits == 0)
    fault("sends before cluster_wait()");
  Mailbox &box = mailboxAt(blocks[rank], mailbox);
  if (thread->clusterWaits <= box.openerArrivals)
    fault("sends to a mailbox with no cluster_wait() since it was opened");
  post(box, rank, to, value);
  merge(box.senders, thread->block->knows);
  box.senders[thread->block->rank] = ++time;
}

void Machine::copyBulk(float *to, const float *from, int count, float *mailbox) {
  checkAligned(to, 4);
  checkAligned(from, 4);
  Mailbox &box = mailboxAt(*thread->block, mailbox);
  if (!isOver(box.opened))
    fault("copies to a mailbox with no barrier since it was opened");
  if (!thread->beganBulkCopies)
    fault("copies before begin_bulk_copies()");
  access(from, count * sizeof(float), false);
  for (int i = 0; i < count; ++i)
    post(box, thread->block->rank, to + i, from[i]);
}

void Machine::post(Mailbox &box, int rank, float *to, float value) {
  Block &receiver = blocks[rank];
  if (box.messages.size() == box.expected)
    fault(formatted("sends more than the {} floats that a mailbox expects", box.expected));

  History &history = sharedHistory(receiver, to);
  int64_t index = thread->block->shared.indexOf(to);
  for (const Access *other : {&history.write, &history.read, &history.otherRead}) {
    bool over = other->thread != Access::underWay &&
                (isOver(*other) || other->time < thread->block->knows[rank]);
    if (!over)
      race("sends to", receiver.shared, index, *other, "uses");
  }
  history = {now(Access::underWay)};
  float *place = receiver.sharedFloats.data() + (to - thread->block->sharedFloats.data());
  *place = NAN;
  box.messages.push_back({place, value});
  if (box.messages.size() == box.expected)
    ready.insert(ready.end(), box.waiting.rbegin(), box.waiting.rend());
}

void Machine::awaitMailbox(float *address) {
  settleRewrite();
  Block &block = *thread->block;
  Mailbox &box = mailboxAt(block, address);
  if (!isOver(box.opened) && thread->clusterWaits <= box.openerArrivals)
    fault("awaits a mailbox with no barrier since it was opened");
  if (box.messages.size() < box.expected) {
    box.waiting.push_back(thread);
    suspend("a mailbox that gets too few floats");
  }
  Access arrival = now(Access::delivered + box.id);
  if (!std::exchange(box.delivered, true)) {
    for (const Transfer &message : box.messages) {
      *message.to = message.value;
      sharedHistory(block, message.to).write = arrival;
    }
    sharedHistory(block, address).write = sharedHistory(block, address + 1).write = arrival;
    merge(block.knows, box.senders);
  }
  if (sharedHistory(block, address).write.thread != arrival.thread)
    fault("awaits a mailbox that has been overwritten");
  thread->awaitedMailboxes |= uint64_t{1} << box.id;
  access(address, 2 * sizeof(float), false);
}

// A block must outlive the messages to it.
void Machine::checkMailboxes() const {
  for (const Block &block : blocks)
    for (const auto &[position, box] : block.mailboxes)
      if (!box.messages.empty() && !box.delivered)
        throw Fault{formatted("block {} ends without awaiting its mailbox at float {}", block.index,
                              position)};
}

} // namespace fusec::host
