// Stages in a team: each thread computes a tile of the result in its registers.
#include "passes/lower/GpuEmitter.h"
#include "passes/schedule/Mapping.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {

/// A stage as one thread of its team sees it.
struct GpuEmitter::TeamStage {
  int id;
  const TensorInfo &tensor;
  const Mapping &mapping;
  int64_t tile;
  Point coordinate;              ///< Per axis: the thread's place along it.
  Point rounds;                  ///< Per output axis, while the stage streams.
  Expr active = boolean(true);   ///< Its warp is in the team.
  Expr counts = boolean(true);   ///< It repeats no other lane's terms of a sum.
  Expr leads = boolean(true);    ///< It repeats no other thread's outputs, sums aside.
  Expr leadsSum = boolean(true); ///< It is the first of the threads that share a sum.
  Expr laneInSum = integer(0);   ///< Its number among the lanes that share a sum.
  Expr warpInSum = integer(0);
  int64_t laneMask = 0, lanesInSum = 1;
  bool uniform = true; ///< All lanes of a warp have the same outputs.

  [[nodiscard]] Expr index(int axis, const Expr &round, const Expr &offset) const {
    return (round * mapping.axes[axis].threads + coordinate[axis]) * mapping.axes[axis].run +
           offset;
  }

  [[nodiscard]] Point outputAt(const Expr &slot) const {
    Sizes extents;
    for (int axis = 0; axis < tensor.rank; ++axis)
      extents.append({mapping.streams ? 1 : mapping.axes[axis].rounds, mapping.axes[axis].run});
    Point loops = unflatten(slot, extents), point;
    for (int axis = 0; axis < tensor.rank; ++axis)
      point.push_back(
          index(axis, mapping.streams ? rounds[axis] : loops[2 * axis], loops[2 * axis + 1]));
    return point;
  }
};

namespace {

Expr inShare(const Point &point, llvm::ArrayRef<int64_t> extents) {
  Expr inside = boolean(true);
  for (size_t axis = 0; axis < extents.size(); ++axis)
    inside = both(inside, less(point[axis], integer(extents[axis])));
  return inside;
}

} // namespace

void GpuEmitter::declareCoordinates() {
  for (const Team &team : schedule.teams) {
    coordinates.emplace_back();
    for (int d = 0; d < static_cast<int>(team.dimensions.size()); ++d) {
      const Team::Dimension &dimension = team.dimensions[d];
      Coordinate coordinate;
      coordinate.laneBits =
          lane / (int64_t{1} << team.laneShift(d)) % (int64_t{1} << dimension.laneBits());
      coordinate.lane = out.let("lane_" + dimension.name,
                                call("imin", {coordinate.laneBits, integer(dimension.lanes - 1)}),
                                dimension.lanes);
      coordinate.warp = out.let("warp_" + dimension.name,
                                warp / team.warpStride(d) % dimension.warps, dimension.warps);
      coordinates.back().push_back(coordinate);
    }
  }
}

GpuEmitter::TeamStage GpuEmitter::teamStage(int stage) const {
  const Mapping &mapping = plan(stage).mapping;
  const Team &team = schedule.teams[mapping.team];
  TeamStage s{stage, part[stage], mapping, tileSize(part[stage], mapping)};
  s.coordinate.assign(mapping.axes.size(), integer(0));
  s.active = less(warp, integer(team.warps()));
  s.leads = less(lane, integer(int64_t{1} << team.laneShift(-1)));
  for (int d = 0; d < static_cast<int>(team.dimensions.size()); ++d) {
    const Team::Dimension &dimension = team.dimensions[d];
    const Coordinate &coordinate = coordinates[mapping.team][d];
    Expr first = both(equal(coordinate.laneBits, integer(0)), equal(coordinate.warp, integer(0)));
    Expr real = less(coordinate.laneBits, integer(dimension.lanes));
    auto axis = llvm::find_if(mapping.axes, [&](const auto &a) { return a.dimension == d; }) -
                mapping.axes.begin();
    if (axis == s.tensor.axisCount()) {
      s.leads = both(s.leads, first);
      continue;
    }
    s.coordinate[axis] = coordinate.warp * dimension.lanes + coordinate.lane;
    if (axis < s.tensor.rank) {
      s.leads = both(s.leads, real);
      s.uniform &= dimension.lanes == 1;
      continue;
    }
    int64_t width = int64_t{1} << dimension.laneBits();
    s.counts = both(s.counts, real);
    s.leadsSum = both(s.leadsSum, first);
    s.laneMask |= (width - 1) << team.laneShift(d);
    s.laneInSum = s.laneInSum * width + coordinate.laneBits;
    s.lanesInSum *= width;
    s.warpInSum = s.warpInSum * dimension.warps + coordinate.warp;
  }
  return s;
}

Expr GpuEmitter::inRegister(int tensor, const Point &point) const {
  // The reader is the writer, so the slot is what the index is for the first thread.
  const Mapping &mapping = plan(tensor).mapping;
  Bindings origin;
  for (const Coordinate &coordinate : coordinates[mapping.team])
    for (const Expr &e : {coordinate.lane, coordinate.warp})
      origin[e->name] = integer(0);
  for (const Expr &share : shares)
    origin[share->name] = integer(0);
  Expr slot = integer(0);
  for (int axis = 0; axis < part[tensor].rank; ++axis) {
    const AxisMapping &loops = mapping.axes[axis];
    Expr index = substitute(point[axis], origin);
    if (loops.threads > 1)
      index = index / (loops.threads * loops.run) * loops.run + index % loops.run;
    slot = slot * loops.perThread() + index;
  }
  return load(tiles.at(tensor), {slot});
}

/// Whether the whole team needs the totals of a sum across threads, or only memory does.
bool GpuEmitter::finishesInTeam(int stage) const {
  if (plan(stage).mapping.kind != Mapping::Kind::Team)
    return false;
  for (size_t a = 0; a < part[stage].accesses.size(); ++a)
    if (part[stage].accesses[a].inFinish && plan(stage).fromRegister[a])
      return true;
  for (int reader : part[stage].readers)
    for (size_t a = 0; a < part.subgraph.operands[reader].size(); ++a)
      if (part.subgraph.operands[reader][a] == stage && plan(reader).fromRegister[a])
        return true;
  return false;
}

void GpuEmitter::forEachOutput(const TeamStage &s, int64_t lastStep, TileBody body) {
  Point point;
  std::function<void(const Expr &)> descend = [&](const Expr &slot) {
    int axis = static_cast<int>(point.size());
    if (axis == s.tensor.rank)
      return body(point, slot);
    const AxisMapping &loops = s.mapping.axes[axis];
    const std::string &name = s.tensor.axes[axis].name;
    int64_t rounds = s.mapping.streams ? 1 : loops.rounds;
    int64_t step = axis == s.tensor.rank - 1 ? lastStep : 1;
    out.loop(name + "_round", rounds, Loop::Unrolled, [&](const Expr &round) {
      out.loop(name, loops.run / step, Loop::Unrolled, [&](const Expr &i) {
        point.push_back(s.index(axis, s.mapping.streams ? s.rounds[axis] : round, i * step));
        descend((slot * rounds + round) * loops.run + i * step);
        point.pop_back();
      });
    });
  };
  descend(integer(0));
}

/// After lane_sums(), the lanes that shared the sums each hold a few of the totals.
void GpuEmitter::forEachLaneSum(const TeamStage &s, TileBody body) {
  if (s.lanesInSum == 1)
    return out.when(s.leads, [&] { forEachOutput(s, 1, body); });
  out.loop("held", ceilDiv(s.tile, s.lanesInSum), Loop::Unrolled, [&](const Expr &held) {
    Expr element = held * s.lanesInSum + s.laneInSum;
    out.when(both(s.leads, less(element, integer(s.tile))),
             [&] { body(s.outputAt(out.let("element", element, s.tile)), held); });
  });
}

void GpuEmitter::computeTile(const TeamStage &s) {
  const std::string &tile = tiles[s.id];
  if (!s.tensor.reduces())
    return forEachOutput(s, 1, [&](const Point &point, const Expr &slot) {
      out.store(load(tile, {slot}), body(s.id, point, outputInRange(s.id, point)));
    });

  bool argmax = s.tensor.stage->combiner == Combiner::Argmax;
  std::string peaks = argmax ? out.registers(s.tensor.name + ".peak", s.tile) : tile;
  out.loop("i", s.tile, Loop::Unrolled, [&](const Expr &slot) {
    startAccumulating(s.id, load(tile, {slot}), load(peaks, {slot}));
  });
  int count = s.tensor.axisCount() - s.tensor.rank;
  Point loops; // All the rounds, then all the runs.
  std::function<void()> descend = [&] {
    int depth = static_cast<int>(loops.size());
    if (depth < 2 * count) {
      int axis = s.tensor.rank + depth % count;
      const AxisMapping &mapped = s.mapping.axes[axis];
      bool run = depth >= count, unrolled = run ? mapped.runUnrolled : mapped.roundsUnrolled;
      return out.loop(s.tensor.axes[axis].name + (run ? "" : "_round"),
                      run ? mapped.run : mapped.rounds, unrolled ? Loop::Unrolled : Loop::Serial,
                      [&](const Expr &index) {
                        loops.push_back(index);
                        descend();
                        loops.pop_back();
                      });
    }
    forEachOutput(s, 1, [&](Point point, const Expr &slot) {
      for (int i = 0; i < count; ++i)
        point.push_back(s.index(s.tensor.rank + i, loops[i], loops[count + i]));
      accumulate(s.id, point, load(tile, {slot}), load(peaks, {slot}),
                 inRange(s.id, point, 0, s.tensor.axisCount()));
    });
  };
  descend();
}

void GpuEmitter::sumAcrossLanes(const TeamStage &s) {
  if (s.laneMask == 0)
    return;
  out.loop("i", s.tile, Loop::Unrolled, [&](const Expr &slot) {
    Expr sum = load(tiles[s.id], {slot});
    out.store(sum, select(s.counts, sum, real(0)));
  });
  out.intrinsic("lane_sums",
                {integer(s.laneMask), integer(s.tile), load(tiles[s.id], {integer(0)})});
}

void GpuEmitter::finishTile(const TeamStage &s) {
  forEachOutput(s, 1, [&](const Point &point, const Expr &slot) {
    Expr value = load(tiles[s.id], {slot});
    out.when(mayReadOutside(s.id, point, true) ? outputInRange(s.id, point) : boolean(true),
             [&] { out.store(value, finished(s.id, point, value)); });
  });
  out.when(both(s.leads, s.leadsSum), [&] { storeTile(s); });
}

void GpuEmitter::storeTile(const TeamStage &s) {
  int64_t widest = s.tensor.rank == 0 ? 1 : 4;
  for (int last = s.tensor.rank - 1; widest > 1 && (s.mapping.axes[last].run % widest != 0 ||
                                                    s.tensor.axes[last].size % widest != 0 ||
                                                    plan(s.id).extents[last] % widest != 0);)
    widest /= 2;
  forEachHome(s.id, [&](Home home, bool global) {
    int64_t width = global ? widest : 1;
    forEachOutput(s, width, [&](const Point &point, const Expr &slot) {
      Expr value = load(tiles[s.id], {slot});
      out.when(outputInRange(s.id, point), [&] { storeVector(home(point), value, width); });
    });
  });
}

void GpuEmitter::emitTeam(int stage) {
  TeamStage s = teamStage(stage);
  const std::string &tile = tiles[stage] = out.registers(s.tensor.name + ".r", s.tile);
  std::function<void()> descend = [&] {
    if (int axis = static_cast<int>(s.rounds.size()); s.mapping.streams && axis < s.tensor.rank)
      return out.loop(s.tensor.axes[axis].name + "_round", s.mapping.axes[axis].rounds,
                      Loop::Serial, [&](const Expr &round) {
                        s.rounds.push_back(round);
                        descend();
                        s.rounds.pop_back();
                      });
    computeTile(s);
    sumAcrossLanes(s);
    if (plan(stage).partialSums > 1) {
      forEachLaneSum(s, [&](const Point &point, const Expr &slot) {
        out.when(inShare(point, outputExtents(stage)),
                 [&] { sendPartial(stage, point, s.warpInSum, load(tile, {slot})); });
      });
    } else if (s.laneMask != 0 && !finishesInTeam(stage)) {
      forEachLaneSum(s, [&](const Point &point, const Expr &slot) {
        out.when(outputInRange(stage, point),
                 [&] { publish(stage, point, finished(stage, point, load(tile, {slot}))); });
      });
    } else {
      if (s.laneMask != 0 && s.tile > 1)
        out.intrinsic("lane_spread",
                      {integer(s.laneMask), integer(s.tile), load(tile, {integer(0)})});
      finishTile(s);
    }
  };
  out.when(s.active, descend);
}

void GpuEmitter::collectInTeam(int stage) {
  TeamStage s = teamStage(stage);
  auto clamped = [&](Point point) {
    for (int axis = 0; axis < s.tensor.rank; ++axis)
      point[axis] = call("imin", {point[axis], integer(plan(stage).extents[axis] - 1)});
    return point;
  };
  out.when(s.active, [&] {
    if (s.uniform && s.tile > 1 && s.tile <= warpSize) { // Each lane adds up one output.
      Expr element = out.let("element", call("imin", {lane, integer(s.tile - 1)}), s.tile);
      Expr mine = sumOfPartials(stage, clamped(s.outputAt(element)));
      out.loop("i", s.tile, Loop::Unrolled, [&](const Expr &slot) {
        out.store(load(tiles[stage], {slot}), call("lane_value", {mine, slot}));
      });
    } else {
      forEachOutput(s, 1, [&](const Point &point, const Expr &slot) {
        addPartials(stage, clamped(point), load(tiles[stage], {slot}));
      });
    }
    finishTile(s);
  });
}

} // namespace fusec::planning
