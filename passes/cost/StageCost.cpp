// The fine cost model: the instructions and memory accesses of one mapped stage.
#include "ir/support/Index.h"
#include "passes/schedule/Mapping.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace fusec::planning {
namespace {

/// What every warp spends on a stage's addresses and conditions, however small its tile.
constexpr double addressingInstructions = 14;
constexpr double barrierCycles = 60, shuffleLatency = 25, globalLatency = 450;

/// What one thread does for a stage.
struct ThreadWork {
  double instructions = 0;
  double memoryPasses = 0; ///< Of its warp, through the one pipe that serves loads and shuffles.
  double waiting = 0;
  double warps = 1;
  double cyclesPerInstruction = 2; ///< For a warp that has its scheduler to itself.
};

/// Sectors of 32 bytes that a warp moves to or from L2. Shared memory leaves L1 too small to count
/// on.
/// The ends of each piece waste part of a sector, which a store has to merge with the rest.
double sectorsTouched(LaneAddresses addresses, int64_t width, double perPiece) {
  std::ranges::sort(addresses);
  double floats = static_cast<double>(width), pieces = 1;
  for (int lane = 1; lane < warpSize; ++lane) {
    int64_t gap = addresses[lane] - addresses[lane - 1];
    floats += static_cast<double>(gap > 8 ? width : gap);
    pieces += gap > 8 ? 1 : 0;
  }
  return floats / 8 + perPiece * pieces;
}

/// How many times the loops that are not unrolled repeat the unrolled code.
double serialTrips(const TensorInfo &tensor, const Mapping &mapping, int axes) {
  double trips = 1;
  for (const AxisMapping &axis :
       llvm::ArrayRef<AxisMapping>(mapping.axes).take_front(std::min(axes, tensor.axisCount())))
    trips *= static_cast<double>((axis.roundsUnrolled ? 1 : axis.rounds) *
                                 (axis.runUnrolled ? 1 : axis.run));
  return trips;
}

/// Distinct elements that the unrolled code loads: overlapping windows share their loads.
double distinctLoads(const Access &access, const Mapping &mapping) {
  int64_t count = 1;
  for (const Subscript &subscript : access.subscripts) {
    int64_t points = 1, span = 1;
    for (const auto &term : subscript.terms) {
      const AxisMapping &axis = mapping.axes[term.axis];
      int64_t values = axis.runUnrolled ? ceilDiv(axis.run, term.divisor) : 1;
      points *= values;
      span += std::abs(term.factor) * (values - 1);
      count *= axis.roundsUnrolled ? axis.rounds : 1;
    }
    count *= std::min(points, span);
  }
  return static_cast<double>(count);
}

/// Neighbouring floats that one aligned load of shared memory gives a thread.
int vectorWidth(const Access &access, const Mapping &mapping, int64_t rowLength) {
  if (access.subscripts.empty() || access.subscripts.back().irregular)
    return 1;
  for (const auto &term : access.subscripts.back().terms)
    if (const AxisMapping &axis = mapping.axes[term.axis];
        term.factor == 1 && term.divisor == 1 && axis.runUnrolled)
      for (int width : {4, 2})
        if (axis.run % width == 0 && rowLength % width == 0)
          return width;
  return 1;
}

Sizes globalStrides(const TensorInfo &tensor) {
  Sizes sizes;
  for (int axis = 0; axis < tensor.rank; ++axis)
    sizes.push_back(tensor.axes[axis].size);
  return denseStrides(sizes);
}

void addLoads(const Part &part, const BlockSchedule &schedule, int stage, int index, double count,
              ThreadWork &work) {
  const Access &access = part[stage].accesses[index];
  const Mapping &mapping = schedule.tensors[stage].mapping;
  int operand = part.subgraph.operands[stage][index];
  const TensorSchedule &read = schedule.tensors[operand];
  if (read.place == Place::Global) {
    work.instructions += 2 * count;
    work.memoryPasses += count * sectorsTouched(laneAddresses(part, schedule, stage, access,
                                                              globalStrides(part[operand])),
                                                1, 0.9);
    work.waiting += globalLatency *
                    std::ceil(count / (mapping.kind == Mapping::Kind::Team ? 32 : 4)) /
                    static_cast<double>(part[stage].accesses.size());
    return;
  }
  auto extents = llvm::ArrayRef<int64_t>(read.extents).take_front(part[operand].rank);
  double width = mapping.kind == Mapping::Kind::Team && !extents.empty()
                     ? vectorWidth(access, mapping, extents.back())
                     : 1;
  double conflicts =
      bankConflicts(laneAddresses(part, schedule, stage, access, denseStrides(extents)));
  work.instructions += 1.5 * count / width;
  for (const Subscript &subscript : access.subscripts)
    for (const auto &term : subscript.terms) // A quotient that unrolling does not make constant.
      if (mapping.kind == Mapping::Kind::Team && mapping.axes[term.axis].run % term.divisor != 0)
        work.instructions += 6 * count * static_cast<double>(term.divisor);
  // Padding takes away some conflicts later.
  work.memoryPasses += count / width * std::max(std::sqrt(width), 0.4 + 0.6 * conflicts);
  work.waiting += part.isInput(operand) ? 0 : barrierCycles / 2;
}

double storePasses(const Part &part, const BlockSchedule &schedule, int stage) {
  const TensorInfo &tensor = part[stage];
  const Mapping &mapping = schedule.tensors[stage].mapping;
  Access own = ownAccess(tensor);
  auto extents = llvm::ArrayRef<int64_t>(schedule.tensors[stage].extents).take_front(tensor.rank);
  double width = mapping.kind == Mapping::Kind::Team && tensor.rank > 0
                     ? vectorWidth(own, mapping, extents.back())
                     : 1;
  double passes = 0;
  // Nothing waits for a store, so it counts for little until it has to go out to memory.
  bool large = tensor.elements > 1'500'000;
  if (part.isStored(stage))
    passes += (large ? 1.5 : 0.8) *
              sectorsTouched(laneAddresses(part, schedule, stage, own, globalStrides(tensor)),
                             static_cast<int64_t>(width), large ? 3 : 1.5);
  if (schedule.tensors[stage].place == Place::Shared)
    passes += bankConflicts(laneAddresses(part, schedule, stage, own, denseStrides(extents)));
  return passes / width;
}

ThreadWork flatWork(const Part &part, const BlockSchedule &schedule, int stage) {
  const TensorInfo &tensor = part[stage];
  const Sizes &extents = schedule.tensors[stage].extents;
  int64_t outputs = volume(llvm::ArrayRef<int64_t>(extents).take_front(tensor.rank));
  auto rounds = static_cast<double>(ceilDiv(outputs, schedule.threads));
  double trips = rounds * static_cast<double>(volume(extents)) / static_cast<double>(outputs);
  ThreadWork work;
  work.instructions =
      trips * (tensor.bodyCost + 0.3) + rounds * (tensor.finishCost + 5.0 + 3 * tensor.rank);
  work.warps = static_cast<double>(ceilDiv(std::min<int64_t>(outputs, schedule.threads), warpSize));
  work.cyclesPerInstruction = 4;
  for (size_t a = 0; a < tensor.accesses.size(); ++a)
    addLoads(part, schedule, stage, static_cast<int>(a),
             tensor.accesses[a].inFinish ? rounds : trips, work);
  work.memoryPasses += rounds * storePasses(part, schedule, stage);
  if (schedule.tensors[stage].crossesCluster) { // One pass sends, and one after a barrier collects.
    work.instructions += 2 * addressingInstructions + 3 * rounds * schedule.partition.cluster();
    work.waiting += 2 * barrierCycles;
  }
  return work;
}

void addThreadSums(const Part &part, const BlockSchedule &schedule, int stage, ThreadWork &work) {
  const TensorInfo &tensor = part[stage];
  const TensorSchedule &plan = schedule.tensors[stage];
  auto tile = static_cast<double>(tileSize(tensor, plan.mapping));
  int bits = 0;
  for (int axis = tensor.rank; axis < tensor.axisCount(); ++axis)
    if (int d = plan.mapping.axes[axis].dimension; d >= 0)
      bits += schedule.teams[plan.mapping.team].dimensions[d].laneBits();
  double shuffles = bits > 0 ? 1.5 * (tile - 1) + bits : 0;
  work.instructions += 4 * shuffles;
  work.memoryPasses += shuffles;
  work.waiting += bits * shuffleLatency / 2;
  double partials = static_cast<double>(warpPartials(tensor, schedule, plan.mapping)) *
                    (plan.crossesCluster ? schedule.partition.cluster() : 1);
  if (partials == 1)
    return;
  bool pooled = bits == schedule.teams[plan.mapping.team].laneShift(-1) && tile <= warpSize;
  double reads = part[stage].readers.empty() ? partials * tile / (1 << bits) / partials + tile
                 : pooled                    ? partials + tile
                                             : partials * tile;
  work.instructions += 1.5 * reads + 2 * addressingInstructions;
  work.memoryPasses += reads;
  work.waiting += barrierCycles + 4 * partials;
}

ThreadWork teamWork(const Part &part, const BlockSchedule &schedule, int stage) {
  const TensorInfo &tensor = part[stage];
  const TensorSchedule &plan = schedule.tensors[stage];
  double points = 1, outputs = 1, guard = 0;
  double perGuard = tensor.contraction ? 0.7 : 2; // A product only guards its loads.
  for (int axis = 0; axis < tensor.axisCount(); ++axis) {
    const AxisMapping &loops = plan.mapping.axes[axis];
    points *= static_cast<double>(loops.perThread());
    outputs *= axis < tensor.rank ? static_cast<double>(loops.perThread()) : 1;
    guard += loops.perThread() * loops.threads > plan.extents[axis] ? perGuard : 0;
  }
  double trips = serialTrips(tensor, plan.mapping, tensor.axisCount());
  ThreadWork work;
  work.instructions = points * (tensor.bodyCost + guard) + outputs * tensor.finishCost +
                      4 * (trips - 1) + addressingInstructions;
  work.warps = schedule.teams[plan.mapping.team].warps();
  for (size_t a = 0; a < tensor.accesses.size(); ++a)
    if (const Access &access = tensor.accesses[a]; !plan.fromRegister[a])
      addLoads(part, schedule, stage, static_cast<int>(a),
               distinctLoads(access, plan.mapping) *
                   (access.inFinish ? serialTrips(tensor, plan.mapping, tensor.rank) : trips),
               work);
  double stores = storePasses(part, schedule, stage);
  work.instructions += stores > 0 ? outputs + 3 : 0;
  work.memoryPasses += outputs * stores;
  addThreadSums(part, schedule, stage, work);
  return work;
}

int64_t sideExtent(const TensorInfo &tensor, const Sizes &extents, int operand) {
  int64_t size = 1;
  for (int axis : sideAxes(tensor, operand))
    size *= extents[axis];
  return size;
}

int64_t innerQuads(const MatrixTiling &tiling, const Sizes &extents) {
  int64_t quads = 1;
  for (int axis : tiling.innerAxes)
    quads *= axis == tiling.quadAxis ? ceilDiv(extents[axis], 4) : extents[axis];
  return quads;
}

int64_t matrixSteps(const MatrixTiling &tiling, const Sizes &extents, Precision precision) {
  int64_t steps = ceilDiv(innerQuads(tiling, extents), quadsPerInstruction(precision));
  for (int axis : tiling.outerAxes)
    steps *= extents[axis];
  return steps;
}

double matrixCycles(const TensorInfo &tensor, const BlockSchedule &schedule, const Sizes &extents,
                    const MatrixTiling &tiling, Precision precision) {
  int64_t tasks =
      sideExtent(tensor, extents, TensorInfo::batchSide) *
      ceilDiv(sideExtent(tensor, extents, tiling.rowOperand), int64_t{16} * tiling.rowTiles) *
      ceilDiv(sideExtent(tensor, extents, 1 - tiling.rowOperand), int64_t{8} * tiling.columnTiles);
  auto steps = static_cast<double>(matrixSteps(tiling, extents, precision));
  double products = tiling.rowTiles * tiling.columnTiles;
  double loads = (2.0 * tiling.rowTiles + tiling.columnTiles) * quadsPerInstruction(precision);
  // Rows and columns are decoded into axes one by one. A lane's two columns fill whole sectors
  // only as a pair.
  int last = tensor.rank - 1;
  bool scatters = tensor.sideOf(last) != tiling.rowOperand && extents[last] % 2 != 0;
  double ending = products * 4 * (3 + tensor.finishCost + (scatters ? 6 : 0)) +
                  30.0 * (tiling.rowTiles + tiling.columnTiles);
  // Each of a multiprocessor's four schedulers has its own tensor core.
  auto resident = static_cast<double>(tasks * schedule.resident);
  double throughput =
      steps * std::max(1.3 * loads * resident, 8 * products * std::ceil(resident / 4)) +
      resident * ending / 3;
  double latency = static_cast<double>(ceilDiv(tasks, schedule.threads / warpSize)) *
                   (steps * (2 * loads + 9 * products + 12) + 2 * ending);
  return std::max(throughput, latency) + 0.25 * std::min(throughput, latency) + barrierCycles;
}

} // namespace

MatrixTiling orderReduction(const TensorInfo &tensor, const Sizes &extents, Precision precision) {
  constexpr int64_t mostUnrolledQuads = 36;
  MatrixTiling best;
  int64_t fewest = INT64_MAX;
  // Among equals the innermost axis wins: lanes that differ in it lie in different banks.
  for (int quadAxis = tensor.axisCount() - 1; quadAxis >= tensor.rank; --quadAxis) {
    MatrixTiling tiling;
    tiling.quadAxis = quadAxis;
    tiling.innerAxes = {quadAxis};
    for (int axis = tensor.rank; axis < tensor.axisCount(); ++axis)
      if (axis != quadAxis)
        tiling.outerAxes.push_back(axis);
    while (true) {
      int64_t score =
          matrixSteps(tiling, extents, precision) * (extents[quadAxis] % 4 == 0 ? 16 : 17);
      if (score < fewest) {
        fewest = score;
        best = tiling;
      }
      if (tiling.outerAxes.empty())
        break;
      tiling.innerAxes.insert(tiling.innerAxes.begin(), tiling.outerAxes.pop_back_val());
      if (innerQuads(tiling, extents) > mostUnrolledQuads)
        break;
    }
  }
  return best;
}

Access ownAccess(const TensorInfo &tensor) {
  Access own{-1};
  for (int axis = 0; axis < tensor.rank; ++axis)
    own.subscripts.push_back({{{axis}}});
  return own;
}

Sizes denseStrides(llvm::ArrayRef<int64_t> extents) {
  Sizes strides(extents.size(), 1);
  for (size_t axis = extents.size(); axis > 1; --axis)
    strides[axis - 2] = strides[axis - 1] * extents[axis - 1];
  return strides;
}

LaneAddresses laneAddresses(const Part &part, const BlockSchedule &schedule, int stage,
                            const Access &access, llvm::ArrayRef<int64_t> strides) {
  const TensorInfo &tensor = part[stage];
  const TensorSchedule &plan = schedule.tensors[stage];
  const Mapping &mapping = plan.mapping;
  llvm::SmallVector<int, 4> spreadOver;
  struct Field {
    int axis, shift, mask, last;
  };
  llvm::SmallVector<Field, 4> fields;
  for (int axis = 0; axis < tensor.axisCount(); ++axis) {
    if (mapping.kind == Mapping::Kind::Team && mapping.axes[axis].dimension >= 0) {
      const Team &team = schedule.teams[mapping.team];
      const auto &dimension = team.dimensions[mapping.axes[axis].dimension];
      fields.push_back({axis, team.laneShift(mapping.axes[axis].dimension),
                        (1 << dimension.laneBits()) - 1, dimension.lanes - 1});
    } else if (axis < tensor.rank && (mapping.kind == Mapping::Kind::Flat ||
                                      (mapping.kind == Mapping::Kind::Matrix && access.uses(axis) &&
                                       tensor.sideOf(axis) != TensorInfo::batchSide))) {
      spreadOver.push_back(axis);
    }
  }
  LaneAddresses addresses{};
  // The search spends most of its time here, so only the axes that lanes differ in are visited.
  auto moveAlong = [&](int axis, auto coordinateOfLane) {
    for (size_t d = 0; d < access.subscripts.size() && plan.extents[axis] > 1; ++d)
      for (const auto &term : access.subscripts[d].terms)
        for (int lane = 0; term.axis == axis && lane < warpSize; ++lane) {
          int at = coordinateOfLane(lane);
          addresses[lane] += strides[d] * std::abs(term.factor) *
                             (term.divisor == 1 ? at : at / static_cast<int>(term.divisor));
        }
  };
  auto spread = [&](llvm::ArrayRef<int> axes, auto indexOfLane) {
    int64_t inner = 1;
    for (size_t i = axes.size(); i-- > 0 && inner < warpSize; inner *= plan.extents[axes[i]])
      moveAlong(axes[i], [&](int lane) {
        return indexOfLane(lane) / static_cast<int>(inner) %
               static_cast<int>(plan.extents[axes[i]]);
      });
  };
  if (mapping.kind == Mapping::Kind::Flat) {
    spread(spreadOver, [](int lane) { return lane; });
  } else if (mapping.kind == Mapping::Kind::Matrix && (access.inFinish || !access.load)) {
    spread(sideAxes(tensor, mapping.matrix.rowOperand), [](int lane) { return lane / 4; });
    spread(sideAxes(tensor, 1 - mapping.matrix.rowOperand), [](int lane) { return lane % 4 * 2; });
  } else if (mapping.kind == Mapping::Kind::Matrix) {
    spread(spreadOver, [](int lane) { return lane / 4; });
    spread({mapping.matrix.quadAxis}, [](int lane) { return lane % 4; });
  }
  for (const Field &field : fields)
    if (field.mask != 0)
      moveAlong(field.axis, [&](int lane) {
        return std::min(lane >> field.shift & field.mask, field.last) *
               static_cast<int>(mapping.axes[field.axis].run);
      });
  return addresses;
}

int bankConflicts(const LaneAddresses &addresses) {
  std::array<LaneAddresses, warpSize> words; // Per bank, the distinct ones.
  std::array<int, warpSize> counts{};
  int worst = 1;
  for (int64_t previous = -1; int64_t address : addresses) {
    if (std::exchange(previous, address) == address)
      continue;
    int64_t *bank = words[address % warpSize].data();
    int &count = counts[address % warpSize];
    if (std::find(bank, bank + count, address) == bank + count) {
      bank[count] = address;
      worst = std::max(worst, ++count);
    }
  }
  return worst;
}

std::optional<Mapping> mapOntoTensorCores(const Part &part, const BlockSchedule &schedule,
                                          int stage, const Target &target) {
  const TensorInfo &tensor = part[stage];
  const Sizes &extents = schedule.tensors[stage].extents;
  Precision precision = target.precision;
  if (whyNotOnTensorCores(tensor, schedule.tensors[stage].crossesCluster, target))
    return {};
  Mapping best{Mapping::Kind::Matrix};
  double fastest = INFINITY;
  MatrixTiling tiling = orderReduction(tensor, extents, precision);
  int mostTiles = schedule.threads * schedule.resident > 512 ? 8 : 16;
  for (tiling.rowOperand = 0; tiling.rowOperand < 2; ++tiling.rowOperand)
    for (tiling.rowTiles = 1; tiling.rowTiles <= mostRowTiles; ++tiling.rowTiles)
      for (tiling.columnTiles = 1; tiling.columnTiles <= mostColumnTiles &&
                                   tiling.rowTiles * tiling.columnTiles <= mostTiles;
           ++tiling.columnTiles)
        if (double cycles = matrixCycles(tensor, schedule, extents, tiling, precision);
            cycles < fastest) {
          fastest = cycles;
          best.matrix = tiling;
        }
  return best;
}

double stageCycles(const Part &part, const BlockSchedule &schedule, int stage,
                   Precision precision) {
  const TensorSchedule &plan = schedule.tensors[stage];
  if (plan.mapping.kind == Mapping::Kind::Matrix)
    return matrixCycles(part[stage], schedule, plan.extents, plan.mapping.matrix, precision);
  ThreadWork work = plan.mapping.kind == Mapping::Kind::Team ? teamWork(part, schedule, stage)
                                                             : flatWork(part, schedule, stage);
  double warps = work.warps * schedule.resident;
  // A multiprocessor has four schedulers.
  double issuing =
      work.instructions * (std::max(std::ceil(warps / 4), work.cyclesPerInstruction) + 0.5);
  double moving = work.memoryPasses * warps;
  return std::max(issuing, moving) + 0.6 * std::min(issuing, moving) + work.waiting;
}

} // namespace fusec::planning
