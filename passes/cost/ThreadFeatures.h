// What the fine cost model counts: the work of one thread of a mapped stage.
#pragma once

#include "passes/cost/StageCost.h"

namespace fusec::planning {

/// What a warp moves to or from L2. Shared memory leaves L1 too small to count on.
struct Sectors {
  double sectors = 0; ///< Of 32 bytes.
  double pieces = 0;  ///< Their ends waste part of a sector, which a store has to merge.

  void add(LaneAddresses addresses, int64_t width, double times);
};

/// What one thread does for a stage. Coefficients.h says what each of these counts.
struct ThreadFeatures {
  double multiplyAdds = 0, operations = 0, addressings = 0, guards = 0, factorGuards = 0,
         loopTrips = 0;
  double globalLoads = 0, sharedLoads = 0, quotients = 0, shuffles = 0;
  double flatTerms = 0, flatOutputs = 0, flatAxes = 0, clusterSends = 0, copies = 0;
  Sectors loaded, copied, stored, streamed;
  double sharedPasses = 0;
  double globalRounds = 0, copyRounds = 0, barriers = 0, laneBits = 0, partialSums = 0;
  double mailedFloats = 0; ///< That its whole block receives.
  double matrixCode = 0;   ///< The unrolled instructions of a product on tensor cores.
  double warps = 1;        ///< That do this.
  double trips = 1;        ///< How often it runs through the same code.

  [[nodiscard]] double instructions(const Coefficients &cost) const {
    return multiplyAdds + operations * cost.operation + addressings * cost.addressing +
           guards * cost.guard + factorGuards * cost.factorGuard + loopTrips * cost.loopTrip +
           globalLoads * cost.globalLoad + sharedLoads * cost.sharedLoad +
           quotients * cost.quotient + shuffles * cost.shuffle + flatTerms * cost.flatTerm +
           flatOutputs * cost.flatOutput + flatAxes * cost.flatAxis +
           clusterSends * cost.clusterSend + copies * cost.copyIssue;
  }
  /// Of its warp, through the one pipe that serves loads, stores and shuffles.
  [[nodiscard]] double memoryPasses(const Coefficients &cost) const {
    return sharedPasses + shuffles + loaded.sectors + loaded.pieces * cost.loadPiece +
           copied.sectors * cost.copiedSector + copied.pieces * cost.copiedPiece +
           stored.sectors * cost.storeSector + stored.pieces * cost.storePiece +
           streamed.sectors * cost.streamedSector + streamed.pieces * cost.streamedPiece;
  }
  [[nodiscard]] double waiting(const Coefficients &cost) const {
    return globalRounds * cost.globalLatency + copyRounds * cost.copyLatency +
           barriers * cost.barrier + laneBits * cost.shuffleLatency +
           partialSums * cost.partialSum + mailedFloats * cost.mailedFloat;
  }
  /// Until a multiprocessor has its code, which it then keeps for later blocks.
  [[nodiscard]] double fetching(const Coefficients &cost) const {
    return instructions(cost) / trips * cost.codeFetch + matrixCode * cost.matrixFetch;
  }
};

/// Of a product on tensor cores, only what its operands' and its result's addresses cost.
ThreadFeatures featuresOfStage(const Part &part, const BlockSchedule &schedule, int stage,
                               const Target &target, const Coefficients &cost);

/// Of bringing the inputs on chip.
ThreadFeatures featuresOfCopies(const Part &part, const BlockSchedule &schedule);

} // namespace fusec::planning
