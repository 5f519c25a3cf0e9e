// The one table of the cost models. Each model counts features, such as instructions of a kind or
// bytes, and these say what one of each costs. tools/fit_costs.py fits them to measurements.
// The rates of the memory are left at an H100's, and those that only a choice reads are set by
// hand.
#pragma once

#include "ir/support/Target.h"

#include <span>
#include <string_view>

namespace fusec::planning {

// clang-format off
/// Name, value on a GPU, value on the CPU, and meaning. All are per processor.
#define FUSEC_COEFFICIENTS(X)                                                                      \
  /* Both models */                                                                                \
  X(launch,                1590, 30000, "cycles per kernel, with the ramp up and down")            \
  X(shortKernel,           4000, 30000, "cycles of a kernel that only loads, sums and stores")     \
  X(cut,                  2400,     0, "cycles charged for the merges that a cut rules out")       \
  X(cacheBytes,          380e3, 6.25e6, "bytes of the last cache before the memory")               \
  /* Choices of the planner */                                                                     \
  X(keptByte,                9,     9, "instructions that take as long as a byte to or from memory") \
  X(rereads,                 5,     5, "loads of each input, where windows or a part repeat a value") \
  X(factorRepeats,        11.9,  11.9, "times that a product would compute each factor")           \
  X(sharedRepeats,        1.19,  1.19, "the same for a value whose readers mostly share a kernel") \
  X(repeatedSum,         65536,  1024, "terms that each block adds in less time than a launch")    \
  X(partialSumShare,     0.104, 0.104, "share of the cache that a gradient's partial sums may take") \
  X(shortestRun,           128,     0, "terms of a product that pay for a partial sum")            \
  X(longestMaximum,        256,     0, "terms that one thread compares in the time of a launch")   \
  X(busyThreads,           256,     0, "threads that keep a processor's loads in flight")          \
  X(busyOutputs,          2048,  2048, "outputs of a product that keep a processor busy")          \
  X(loneKernel,          14000, 14000, "cycles beyond which a part gains more from a kernel of its own") \
  X(crowdedKernel,        7000,     0, "cycles beyond which an early start costs more than it gains") \
  X(estimateError,         1.1,   1.1, "factor by which the estimates of two schedules err")       \
  X(closeCall,            1.35,  1.35, "factor that a merge may lose, and win back by later ones") \
  X(clearLead,            0.75,     0, "share of an untiled step's time that tiles surely beat")   \
  /* A persistent kernel */                                                                        \
  X(phaseSaving,          3500,     0, "cycles saved where a kernel's end becomes a phase's")      \
  X(phaseSlowdown,         0.2,     0, "share of a kernel's time that it loses as a phase")        \
  X(stageCodeBytes,       1000,     0, "bytes of machine code per stage")                          \
  /* A partition: instructions, counting each lane */                                              \
  X(instructionsPerCycle,  73.8,    16, "instructions that are done in a cycle")                   \
  X(iteration,            0.508,   0.5, "instructions per point of a stage, beside its arithmetic") \
  X(factorLoad,            2.13,     1, "instructions per factor that a product loads")            \
  X(matrixProduct,        0.145,     0, "instructions per product on tensor cores")                \
  X(fragmentLoad,          1.93,     0, "instructions per factor loaded for tensor cores")         \
  X(stage,                 1490,   100, "instructions per stage, however small")                   \
  X(reduction,             4380,   300, "further instructions per reduction")                      \
  X(staging,               9.96,    10, "instructions per computed factor that is put on chip")    \
  X(inputCopy,             6.94,     0, "instructions per copy of up to four floats of an input")  \
  X(unevenShares,          1.35,  1.15, "factor on instructions for a split that needs guards")    \
  X(overflow,              1.23,   1.2, "factor on instructions if the values do not fit on chip") \
  X(productOverflow,       1.78,     3, "the same around a large product")                         \
  X(tensorsHeld,             2,     1, "tensors that wait in registers during one pass of a layer") \
  X(tensorsHeldForBoth,    4.44,     1, "the same during a forward and a backward pass")           \
  /* A partition: bytes */                                                                         \
  X(bytesPerCycle,         38.5,    16, "bytes a cycle from the last cache")                       \
  X(contendedBytesPerCycle, 26.1,    12, "the same when all processors ask at once")               \
  X(memoryBytesPerCycle,    12,     6, "bytes a cycle from the memory")                            \
  X(reusedByte,            1.02,   0.2, "bytes moved per byte of a small input that all blocks read") \
  X(exchangedByte,         6.18,     4, "bytes moved per byte that a cluster exchanges")           \
  X(spilledByte,           4.22,     4, "bytes moved per byte that does not fit on chip")          \
  /* A partition: latency */                                                                       \
  X(blockLatency,           767,   100, "cycles before a block's first results and after its last") \
  X(reductionLatency,       223,     0, "cycles per reduction that waits for another")             \
  X(clusterBlock,          92.4,     0, "cycles per block of a cluster")                           \
  X(clusterSum,             169,     0, "cycles per sum across a cluster")                         \
  X(largeCluster,         0.805,     1, "share of the processors that clusters of over 2 can use") \
  X(wave,                  51.6,    60, "cycles per wave of blocks")                               \
  X(chainExposure,        0.633,   0.4, "share of the loads that a long chain does not hide")      \
  /* A mapped stage: a thread's instructions, beside multiply-adds */                              \
  X(addressing,            11.4,     0, "per pass over a tile, for addresses and conditions")      \
  X(operation,            0.705,     0, "per operation of a formula; the compiler joins some")     \
  X(guard,                 1.98,     0, "per point and axis that overhangs")                       \
  X(factorGuard,           1.34,     0, "the same in a product, which only guards its loads")      \
  X(loopTrip,              4.05,     1, "per trip of a loop that is not unrolled")                 \
  X(globalLoad,            1.88,     0, "per load from global memory")                             \
  X(sharedLoad,            1.12,     0, "per load from shared memory")                             \
  X(quotient,              6.05,     0, "per division of an index that is not constant")           \
  X(shuffle,               3.52,     0, "per step of a sum across lanes")                          \
  X(flatTerm,             0.299,     0, "per point of a flat stage")                               \
  X(flatOutput,            5.09,     0, "per output of a flat stage")                              \
  X(flatAxis,              3.14,     0, "per output and axis of a flat stage")                     \
  X(clusterSend,           2.99,     0, "per value sent to a block of the cluster")                \
  X(copyIssue,             8.18,     0, "per copy of up to four floats of an input")               \
  /* A mapped stage: a warp's passes through the memory pipe */                                    \
  X(loadPiece,            0.637,     0, "per separate piece of global memory that is read")        \
  X(copiedSector,         0.553,     0, "per sector of 32 bytes that is copied on chip")           \
  X(copiedPiece,          0.897,     0, "per separate piece that is copied")                       \
  X(storeSector,          0.738,     0, "per sector of 32 bytes that is written")                  \
  X(storePiece,           0.973,     0, "per separate piece that is written")                      \
  X(streamedSector,       0.995,     0, "storeSector for a tensor that leaves the cache")          \
  X(streamedPiece,         2.55,     0, "storePiece for such a tensor")                            \
  X(bankConflict,          0.62,     0, "per conflict of a load, of which padding removes some")   \
  X(fragmentConflict,     0.176,     0, "the same for tensor cores")                               \
  /* A mapped stage: cycles */                                                                     \
  X(globalLatency,          322,     0, "per round of loads from global memory")                   \
  X(copyLatency,            427,     0, "until the copies of the inputs arrive")                   \
  X(barrier,                 55,     0, "per barrier")                                             \
  X(shuffleLatency,        12.1,     0, "per bit of the lane that a sum goes across")              \
  X(partialSum,            3.72,     0, "per partial sum that is added")                           \
  X(mailedFloat,           0.23,     0, "per float that a block receives from its cluster")        \
  X(tiledIssue,            1.37,     0, "per instruction of a warp that has a scheduler to itself") \
  X(flatIssue,             3.38,     0, "the same in a flat stage, whose instructions wait more")  \
  X(issueStall,           0.548,     0, "per instruction, however many warps there are")           \
  X(codeFetch,            0.764,     0, "per instruction, the first time that it is run")          \
  X(pipeExposure,         0.374,     0, "share of the lesser of issuing and moving that adds")     \
  X(spill,                0.287,     0, "per thread and register that it lacks")                   \
  X(kernelStart,           1400,     0, "for the kernel to start and end")                         \
  X(blockStart,             500,     0, "for a block to start, load and drain")                    \
  X(threadStart,          0.377,     0, "the same, per thread")                                    \
  X(clusterStart,          57.2,     0, "the same, per block of a cluster")                        \
  /* A product on tensor cores, in cycles of a warp */                                             \
  X(productsPerCycle,       70,     0, "what well-tiled code reaches without tensor cores")        \
  X(fragmentPipe,          1.03,     0, "that a fragment's load holds the memory pipe")            \
  X(matrixPipe,            7.73,     0, "that an instruction holds its tensor core")               \
  X(fragmentLatency,        1.9,     0, "that a warp takes per fragment's load")                   \
  X(matrixLatency,          8.5,     0, "that it takes per instruction")                           \
  X(matrixStep,            11.5,     0, "that it takes per step of the sum")                       \
  X(matrixOutput,          2.99,     0, "per output of a lane")                                    \
  X(scatteredOutput,          6,     0, "further, if it is not stored as one of a pair")           \
  X(matrixEdge,            29.5,     0, "per row or column of tiles, to decode it into axes")      \
  X(matrixFetch,           3.01,     0, "per instruction of its code, the first time")             \
  X(matrixExposure,       0.238,     0, "share of the lesser of throughput and latency that adds") \
  /* Tiled kernels */                                                                              \
  X(tiledLaunch,           1880,     0, "cycles per tiled kernel, beside its own")                 \
  X(untiledFlops,           160,     0, "operations a cycle that products reach without tiles")    \
  X(untiledExactFlops,      100,     0, "the same in f32")                                         \
  X(warpgroupProducts,     2260,     0, "multiply-adds a cycle with wgmma")                        \
  X(warpProducts,          1040,     0, "the same with mma.sync in bf16; half of it in tf32")      \
  X(exactProducts,         90.8,     0, "the same in f32, without tensor cores")                   \
  X(exactRowReads,            4,     0, "times that a row is read without them, by several lanes") \
  X(exactColumnReads,         8,     0, "the same for a column")                                   \
  X(loneWarp,              1.54,     0, "factor on that time with one warp for each scheduler")    \
  X(sharedBytesPerCycle,    149,     0, "bytes a cycle that copies and products move on chip")     \
  X(tileBytesPerCycle,     38.8,     0, "bytes a cycle from the last cache, if all ask at once")   \
  X(loneBytesPerCycle,     55.9,     0, "the same if few do")                                      \
  X(streamBytesPerCycle,     14,     0, "bytes a cycle that a pass over tensors reaches")          \
  X(chunkIssueRate,         126,     0, "instructions of chunks a cycle, counting each lane")      \
  X(vectorAccess,          4.88,     0, "instructions per vector that is loaded or stored")        \
  X(chunkStart,            36.8,     0, "instructions per chunk")                                  \
  X(partialSumByte,        3.41,     0, "bytes moved per byte of partial sums")                    \
  X(copyCycles,            24.2,     0, "cycles per 16 bytes that a thread copies to a slot")      \
  X(slotLatency,            494,     0, "cycles until a load or a copy arrives")                   \
  X(refillLatency,          494,     0, "cycles from a slot's release until it is full again")     \
  X(refillShare,            0.8,     0, "share of the time of its copies that adds to that")       \
  X(productTraffic,         1.1,     0, "factor on the time that a product's tensors take to move") \
  X(stepLatency,            118,     0, "cycles per step, for its barriers")                       \
  X(reworkIssue,              2,     0, "cycles per instruction of a warp that works on a slot")   \
  X(reworkLatency,          350,     0, "cycles per slot that it works on")                        \
  X(splitPiece,               2,     0, "instructions that take a piece off a float")              \
  X(chainStep,              300,     0, "instructions per row and step of a chain, with its waits") \
  X(slabBorder,               1,     0, "rows that a slab's halo is charged as")                   \
  X(epilogueLatency,        301,     0, "cycles per round of loads in an epilogue")                 \
  /* A tile of the CPU, in cycles */                                                               \
  X(nearLoad,                0,   0.5, "per scalar, or vector from the nearest cache")             \
  X(farLoad,                 0,   1.5, "per vector of a packed operand that leaves that cache")    \
  X(unalignedLoad,           0,  0.75, "per vector that may straddle two cache lines")             \
  X(alternateLoad,           0,     2, "per vector of every other float")                          \
  X(gather,                  0,     6, "per vector with any other stride")                         \
  X(productLatency,          0,   4.5, "from one multiply-add to the next of its sum")             \
  X(secondTile,              0,  1.02, "factor on a product whose last tile needs code of its own") \
  X(tileEdge,                0,     2, "rows that a product's ragged edge is charged as")          \
  X(tileStart,               0,     6, "terms that clearing and storing a tile is charged as")     \
  X(rowProduct,              0,   1.4, "factor on a product whose lanes go along a map's rows")    \
  X(mapTransform,            0,   0.4, "per float of a map that is copied or taken to Winograd's points") \
  X(filterTransform,         0,     2, "the same for a filter, which passes through memory")       \
  X(nearestCache,            0, 40960, "bytes of the cache that a tile's factors should stay in")  \
  X(farFactors,              0,   0.6, "share of a product's time that is added if they do not")   \
  X(ownCachePerLane,         0, 65536, "bytes of a core's own cache, per lane of its vectors")     \
  X(transposition,           0,   1.5, "per float that is packed or unpacked")
// clang-format on

struct Coefficients {
#define FUSEC_DECLARE(name, gpu, cpu, meaning) double name;
  FUSEC_COEFFICIENTS(FUSEC_DECLARE)
#undef FUSEC_DECLARE
};

const Coefficients &coefficientsFor(const Target &target);

struct CoefficientName {
  std::string_view name;
  double Coefficients::*member;
};

std::span<const CoefficientName> coefficientNames();

constexpr double cyclesPerMicrosecond = 1750;
constexpr int registersPerProcessor = 65536;
constexpr double instructionCacheBytes = 128 * 1024;

/// Of the cache that all the target's processors share.
inline double cacheBytesOf(const Target &target, const Coefficients &cost) {
  return cost.cacheBytes * target.processors;
}

/// Those that clusters of so many blocks can fill.
inline double processorsFor(int cluster, const Target &target, const Coefficients &cost) {
  return target.processors * (cluster > 2 ? cost.largeCluster : 1);
}

/// Of what one kernel touches. Other kernels' tensors take their part of the cache too.
inline bool fitsCache(double bytes, const Target &target, const Coefficients &cost) {
  return bytes <= 0.6 * cacheBytesOf(target, cost);
}

} // namespace fusec::planning
