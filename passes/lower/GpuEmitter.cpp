#include "passes/lower/GpuEmitter.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {

void GpuEmitter::emit(const std::vector<Event> &timeline) {
  lane = out.let("lane", thread % warpSize, warpSize);
  warp = out.let("warp", thread / warpSize, schedule.threads / warpSize);
  declareCoordinates();
  for (int i = 0; i < part.stageCount(); ++i)
    if (plan(i).partialSums > 1)
      partials[i] =
          out.shared(part[i].name + ".partials", plan(i).partialSums * volume(outputExtents(i)),
                     plan(i).partialOffset);
  for (const Event &event : timeline)
    emit(event);
}

void GpuEmitter::emit(const Event &event) {
  switch (event.kind) {
  case Event::Kind::OpenMailbox:
    return openMailbox(event.operand);
  case Event::Kind::ClusterArrive:
    return out.intrinsic("cluster_arrive");
  case Event::Kind::ClusterWait:
    return out.intrinsic("cluster_wait");
  case Event::Kind::Copy:
    return emitCopy(event.operand);
  case Event::Kind::CommitCopies:
    return out.intrinsic("commit_copies");
  case Event::Kind::AwaitCopies:
    return out.intrinsic("await_copies", {integer(event.operand)});
  case Event::Kind::BulkCopy:
    return emitBulkCopy(event.operand);
  case Event::Kind::AwaitMailbox:
    return out.intrinsic("await_mailbox", {load(mailboxes[event.operand], {integer(0)})});
  case Event::Kind::AwaitPreviousKernel:
    return out.intrinsic("await_previous_kernel");
  case Event::Kind::Barrier:
    out.intrinsic("block_barrier");
    return recordClock("(barrier)");
  case Event::Kind::Compute:
    return emitStage(event.operand);
  case Event::Kind::Collect:
    return collect(event.operand);
  }
}

void GpuEmitter::openMailbox(int tensor) {
  mailboxes[tensor] = out.shared(part[tensor].name + ".mailbox", 2, plan(tensor).mailboxOffset);
  out.intrinsic("open_mailbox", {integer(plan(tensor).partialSums * volume(outputExtents(tensor))),
                                 load(mailboxes[tensor], {integer(0)})});
}

void GpuEmitter::collect(int stage) {
  out.comment(formatted("{}: add the {} partial sums", part[stage].name, plan(stage).partialSums));
  finishesInTeam(stage) ? collectInTeam(stage) : collectFlat(stage);
  recordClock(part[stage].name + " (total)");
}

void GpuEmitter::emitStage(int stage) {
  describe(stage);
  switch (plan(stage).mapping.kind) {
  case Mapping::Kind::Flat:
    emitFlat(stage);
    break;
  case Mapping::Kind::Team:
    emitTeam(stage);
    break;
  case Mapping::Kind::Matrix:
    emitMatrix(stage);
    break;
  }
  recordClock(part[stage].name);
}

void GpuEmitter::emitFlat(int stage) {
  const TensorInfo &tensor = part[stage];
  auto extents = outputExtents(stage);
  out.stridedLoop("i", thread, volume(extents), schedule.threads, [&](const Expr &i) {
    Point point = unflatten(i, extents);
    Expr inside = outputInRange(stage, point);
    if (!tensor.reduces())
      return out.when(inside,
                      [&] { publish(stage, point, finished(stage, point, body(stage, point))); });

    bool argmax = tensor.stage->combiner == Combiner::Argmax;
    std::string sums = out.registers(tensor.name + ".r", argmax ? 2 : 1);
    Expr sum = load(sums, {integer(0)}), peak = load(sums, {integer(1)});
    startAccumulating(stage, sum, peak);
    std::function<void()> descend = [&] {
      int axis = static_cast<int>(point.size());
      if (axis == tensor.axisCount())
        return out.when(inRange(stage, point, tensor.rank, axis),
                        [&] { accumulate(stage, point, sum, peak); });
      bool small = volume(llvm::ArrayRef<int64_t>(plan(stage).extents).drop_front(axis)) <= 32;
      out.loop(tensor.axes[axis].name, plan(stage).extents[axis],
               small ? Loop::Unrolled : Loop::Serial, [&](const Expr &index) {
                 point.push_back(index);
                 descend();
                 point.pop_back();
               });
    };
    out.when(inside, [&] {
      descend();
      if (!plan(stage).crossesCluster)
        publish(stage, point, finished(stage, point, sum));
    });
    if (plan(stage).crossesCluster)
      sendPartial(stage, point, integer(0), sum);
  });
}

void GpuEmitter::storeVector(const Expr &place, const Expr &first, int64_t width) {
  width == 1 ? out.store(place, first)
             : out.intrinsic("store_vector", {integer(width), place, first});
}

void GpuEmitter::sendPartial(int stage, const Point &point, const Expr &warpRow,
                             const Expr &value) {
  auto extents = outputExtents(stage);
  auto place = [&](const Expr &row) {
    return load(partials[stage], {row * volume(extents) + flatten(point, denseStrides(extents))});
  };
  if (!plan(stage).crossesCluster)
    return out.store(place(warpRow), value);
  int cluster = schedule.partition.cluster();
  Expr row = warpRow * cluster + request.block % cluster;
  out.loop("rank", cluster, Loop::Unrolled, [&](const Expr &rank) {
    out.intrinsic("cluster_send", {place(row), load(mailboxes[stage], {integer(0)}), rank, value});
  });
}

Expr GpuEmitter::sumOfPartials(int stage, const Point &point) {
  // Several chains of additions hide each other's latency.
  auto extents = outputExtents(stage);
  int64_t rows = plan(stage).partialSums;
  int64_t chains = rows >= 8 && rows % 4 == 0 ? 4 : 1;
  std::string sums = out.registers(part[stage].name + ".total", chains);
  out.loop("chain", chains, Loop::Unrolled,
           [&](const Expr &chain) { out.store(load(sums, {chain}), real(-0.0)); });
  out.loop("row", rows, rows <= 64 ? Loop::Unrolled : Loop::Serial, [&](const Expr &row) {
    Expr sum = load(sums, {row % chains});
    out.store(sum, sum + load(partials[stage],
                              {row * volume(extents) + flatten(point, denseStrides(extents))}));
  });
  auto chain = [&](int index) { return load(sums, {integer(index)}); };
  return chains == 1 ? chain(0) : chain(0) + chain(1) + (chain(2) + chain(3));
}

void GpuEmitter::collectFlat(int stage) {
  auto extents = outputExtents(stage);
  out.stridedLoop("i", thread, volume(extents), schedule.threads, [&](const Expr &i) {
    Point point = unflatten(i, extents);
    out.when(outputInRange(stage, point),
             [&] { publish(stage, point, finished(stage, point, sumOfPartials(stage, point))); });
  });
}

void emitForGpu(const EmitRequest &request, const std::vector<Event> &timeline, Builder &out) {
  GpuEmitter(request, out).emit(timeline);
}

} // namespace fusec::planning
