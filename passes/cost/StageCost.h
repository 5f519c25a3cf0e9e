// The fine cost model: how long a part takes once its stages are mapped onto threads.
#pragma once

#include "passes/cost/Coefficients.h"
#include "passes/schedule/Mapping.h"

namespace fusec::planning {

/// Of all the part's blocks. The schedule's values are routed.
double scheduleCycles(const Part &part, const BlockSchedule &schedule, const Target &target,
                      const Coefficients &cost);

/// Of a multiprocessor, for one stage of all its resident blocks.
struct StageCycles {
  double once, perWave;
};

StageCycles stageCycles(const Part &part, const BlockSchedule &schedule, int stage,
                        const Target &target, const Coefficients &cost);

/// A block's product on tensor cores, as tasks that its warps take in turn.
struct MatrixWork {
  MatrixWork(const TensorInfo &tensor, const Sizes &extents, const MatrixTiling &tiling,
             const Target &target);

  int64_t tasks, steps, unrolledSteps;
  int64_t products;             ///< Instructions in a step.
  std::array<int64_t, 2> loads; ///< Of a lane in a step, from each operand.
};

/// Cycles of a multiprocessor for a product on tensor cores, in all its resident blocks.
double matrixCycles(const TensorInfo &tensor, const BlockSchedule &schedule, const Sizes &extents,
                    const MatrixTiling &tiling, const Target &target, const Coefficients &cost);

/// Orders the reduction so that little of each instruction is padding.
MatrixTiling orderReduction(const TensorInfo &tensor, const Sizes &extents, const Target &target);

/// The best tiling for tensor cores, if they are legal for the stage and faster than ordinary code.
std::optional<Mapping> mapOntoTensorCores(const Part &part, const BlockSchedule &schedule,
                                          int stage, const Target &target);

/// How a stage writes its result.
Access ownAccess(const TensorInfo &tensor);

using LaneAddresses = std::array<int64_t, warpSize>;

/// What the lanes of the first warp read first through an access, given the tensor's strides.
LaneAddresses laneAddresses(const Part &part, const BlockSchedule &schedule, int stage,
                            const Access &access, llvm::ArrayRef<int64_t> strides);

/// Passes through shared memory's banks.
int bankConflicts(const LaneAddresses &addresses);

} // namespace fusec::planning
