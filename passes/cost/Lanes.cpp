// Where the lanes of a warp read and write, which both the costs and the padding go by.
#include "passes/cost/StageCost.h"

#include <utility>

namespace fusec::planning {

Access ownAccess(const TensorInfo &tensor) {
  Access own{-1};
  for (int axis = 0; axis < tensor.rank; ++axis)
    own.subscripts.push_back({{{axis}}});
  return own;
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
    } else if (axis < tensor.rank &&
               (mapping.kind == Mapping::Kind::Flat ||
                (mapping.kind == Mapping::Kind::Matrix && access.uses(axis) &&
                 tensor.contraction->sideOf(axis) != Contraction::batchSide))) {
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
    spread(tensor.contraction->sides[mapping.matrix.rowOperand], [](int lane) { return lane / 4; });
    spread(tensor.contraction->sides[1 - mapping.matrix.rowOperand],
           [](int lane) { return lane % 4 * 2; });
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

} // namespace fusec::planning
