// Maps one stage onto threads, and says what that costs and what it leaves in registers.
#pragma once

#include "passes/schedule/BlockSchedule.h"

#include <optional>

namespace fusec::planning {

/// Outputs per thread that a stage may hold at once.
constexpr int64_t largestTile = 64;

std::optional<Mapping> mapOntoTeam(const Part &part, const BlockSchedule &schedule, int stage,
                                   int team);

/// The best tiling for tensor cores, if the stage is a product that suits them.
std::optional<Mapping> mapOntoTensorCores(const Part &part, const BlockSchedule &schedule,
                                          int stage, const Target &target);

/// Orders the reduction so that little of each instruction is padding.
MatrixTiling orderReduction(const TensorInfo &tensor, const Sizes &extents, Precision precision);

/// Whether each thread of `stage` reads, through this access, only what it computed itself.
bool staysInThread(const Part &part, const BlockSchedule &schedule, int stage, int access);

/// Outputs per thread, for a stage in a team.
int64_t tileSize(const TensorInfo &tensor, const Mapping &mapping);

/// Partial sums per output that the warps of one block produce.
int64_t warpPartials(const TensorInfo &tensor, const BlockSchedule &schedule,
                     const Mapping &mapping);

/// The output axes on one side of a product: see TensorInfo::sideOf.
llvm::SmallVector<int, 4> sideAxes(const TensorInfo &tensor, int operand);

/// Whether the pairs of columns of a product on tensor cores are aligned pairs in memory.
bool storesPairs(const TensorInfo &tensor, const TensorSchedule &plan);

inline int quadsPerInstruction(Precision precision) { return precision == Precision::Bf16 ? 4 : 2; }

/// How a stage writes its result.
Access ownAccess(const TensorInfo &tensor);

using LaneAddresses = std::array<int64_t, warpSize>;

/// What the lanes of the first warp read first through an access, given the tensor's strides.
LaneAddresses laneAddresses(const Part &part, const BlockSchedule &schedule, int stage,
                            const Access &access, llvm::ArrayRef<int64_t> strides);

/// Passes through shared memory's banks.
int bankConflicts(const LaneAddresses &addresses);

/// Cycles of a multiprocessor for one stage of all its resident blocks.
double stageCycles(const Part &part, const BlockSchedule &schedule, int stage, Precision precision);

} // namespace fusec::planning
