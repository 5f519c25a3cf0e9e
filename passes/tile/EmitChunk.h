// The statements with which a thread works through its chunk of a map. They are the body of a part
// that streams, and the epilogue of a product.
#pragma once

#include "passes/lower/Builder.h"
#include "passes/tile/Patch.h"

namespace fusec::tiling {

/// A vector of an operand that a prologue computes.
struct SlotPlace {
  std::array<Expr, 2> pixel;
  Expr exists;              ///< In the slot.
  Expr isWanted;            ///< If not, the slot has its zeros already.
  Expr isStored;            ///< By this thread, in memory.
  std::vector<Expr> inputs; ///< Per fetch. The result takes the place of the first.
};

/// Per output and value that it carries: the registers for all of a thread's chunks.
using CarriedSums = std::vector<std::vector<std::string>>;

struct ChunkPlace {
  Expr vector, firstLane, channel;
  std::vector<Expr> outer;
  std::array<Expr, 2> chunk;
  Size2D chunks; ///< How many values `chunk` takes.
  /// The register with a sum of the product, by its pixel in the chunk and its lane.
  std::function<Expr(const std::array<Expr, 2> &, const Expr &)> product;
  Expr number = integer(0); ///< Among the chunks that the thread has of one tile.
  /// If not, the thread only fills up its warp. It repeats another's work, and stores nothing.
  Expr isReal = boolean(true);
  Expr inRun = integer(0); ///< The tile's number. In a longer run, the sums outlive the chunk.
  CarriedSums carried = {};
  /// In a prologue, a chunk is one row of vectors in a slot.
  std::function<SlotPlace(const Expr &number)> inSlot = {};
};

/// Per value of a patch: the registers that it is loaded into ahead of a wait, or "".
using EarlyLoads = std::vector<std::string>;

EarlyLoads declareLoads(const Patch &patch, const PartContext &context, int64_t chunks,
                        llvm::function_ref<bool(const Patch::Value &)> isEarly, Builder &out);
/// Those that an epilogue's schedule asks for.
EarlyLoads declareEarlyLoads(const Patch &patch, const PartContext &context, int64_t chunks,
                             Builder &out);
void emitEarlyLoads(const Patch &patch, const PartContext &context, const ChunkPlace &place,
                    const EarlyLoads &early, Builder &out);

/// Calls `visitor` with each float that a chunk looks up: its value in the patch, its lane, its
/// number among them all, and what reads it.
using LookupVisitor = llvm::function_ref<void(size_t, int64_t, int64_t, const Expr &)>;
void forEachLookup(const Patch &patch, const PartContext &context, const ChunkPlace &place,
                   LookupVisitor visitor);

CarriedSums declareSums(const PartContext &context, int64_t chunks, Builder &out);

void emitChunk(const Patch &patch, const PartContext &context, const ChunkPlace &place,
               const EarlyLoads &early, Builder &out);

/// Asks the cache for what emitChunk() will fetch. `ways` threads that would fetch the same vectors
/// take turns, and this is number `turn`.
void prefetchChunk(const Patch &patch, const PartContext &context, const ChunkPlace &place,
                   const Expr &turn, int64_t ways, Builder &out);

/// Takes the digits of a number in a mixed radix, the lowest first, as named variables.
class Digits {
public:
  Digits(Builder &out, Expr number) : out(out), rest(std::move(number)) {}
  Expr next(const std::string &name, int64_t count) {
    return out.let(name, std::exchange(rest, rest / count) % count, count);
  }

private:
  Builder &out;
  Expr rest;
};

} // namespace fusec::tiling
