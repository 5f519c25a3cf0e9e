#include "passes/lower/GpuEmitter.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {

void GpuEmitter::emit() {
  lane = out.let("lane", thread % warpSize, warpSize);
  warp = out.let("warp", thread / warpSize, schedule.threads / warpSize);
  declareCoordinates();
  declareExchanges();
  emitFirstInterval();

  int intervals = 0;
  for (int i = 0; i < part.stageCount(); ++i)
    intervals = std::max(intervals, plan(i).doneInterval());
  for (int interval = 1; interval <= intervals; ++interval) {
    awaitInputs(interval);
    recordClock("(barrier)");
    if (interval == 1)
      emitBulkCopies();
    for (int i = 0; i < part.stageCount(); ++i) {
      if (plan(i).interval != interval - 1 || plan(i).partialSums == 1)
        continue;
      out.comment(formatted("{}: add the {} partial sums", part[i].name, plan(i).partialSums));
      if (plan(i).crossesCluster)
        out.intrinsic("await_mailbox", {load(mailboxes[i], {integer(0)})});
      finishesInTeam(i) ? collectInTeam(i) : collectFlat(i);
      recordClock(part[i].name + " (total)");
    }
    for (int i = 0; i < part.stageCount(); ++i)
      if (plan(i).interval == interval)
        emitStage(i);
  }
}

void GpuEmitter::declareExchanges() {
  bool crossesCluster = false;
  for (int i = 0; i < part.size(); ++i) {
    int64_t floats = plan(i).partialSums * volume(outputExtents(i));
    if (plan(i).partialSums > 1)
      partials[i] = out.shared(part[i].name + ".partials", floats, plan(i).partialOffset);
    if (part.isInput(i) ? !copiesInBulk(i) : !plan(i).crossesCluster)
      continue;
    crossesCluster |= !part.isInput(i);
    mailboxes[i] = out.shared(part[i].name + ".mailbox", 2, plan(i).mailboxOffset);
    out.intrinsic("open_mailbox", {integer(floats), load(mailboxes[i], {integer(0)})});
  }
  if (crossesCluster)
    out.intrinsic("cluster_arrive");
}

/// Whatever does not depend on the kernel before runs while that one finishes.
void GpuEmitter::emitFirstInterval() {
  bool overlaps = request.target.arch >= 90;
  std::vector<bool> early(part.size());
  for (int i = part.stageCount(); i < part.size(); ++i)
    early[i] = !request.pending.contains(part.buffer(i));
  emitCopies(true);
  for (int i = 0; overlaps && i < part.stageCount(); ++i) {
    early[i] = plan(i).interval == 0 && !part.isStored(i) && plan(i).place != Place::Scratch &&
               !request.clockLabels &&
               llvm::all_of(part.subgraph.operands[i], [&](int operand) { return early[operand]; });
    if (early[i])
      emitStage(i);
  }
  if (overlaps)
    out.intrinsic("await_previous_kernel");
  emitCopies(false);
  for (int i = 0; i < part.stageCount(); ++i)
    if (plan(i).interval == 0 && !early[i])
      emitStage(i);
}

void GpuEmitter::emitStage(int stage) {
  awaitBulkCopies(stage);
  if (plan(stage).crossesCluster && !std::exchange(clusterReady, true))
    out.intrinsic("cluster_wait");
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

void emitForGpu(const EmitRequest &request, Builder &out) { GpuEmitter(request, out).emit(); }

} // namespace fusec::planning
