// How a set of stages is shared out among blocks, and whether it can be.
#pragma once

#include "ir/support/Target.h"
#include "passes/fuse/Dataflow.h"

namespace fusec::planning {

/// Share `i` of a tensor is [i * step + offset, i * step + offset + extent) along `axis`.
struct Slice {
  int axis = -1; ///< With none, every share is the whole tensor.
  int64_t step = 0, offset = 0, extent = 0;
};

/// One class of axes, cut into shares.
struct Split {
  int axisClass = 0;
  std::string axisName;
  int64_t count = 1;
  /// The shares are the blocks of a cluster, which can add up their partial sums.
  bool cluster = false;
  bool even = true;          ///< All shares have one size.
  std::vector<Slice> slices; ///< Per tensor of the subgraph.
  /// If it is not legal: a stage that needs what another share computes.
  int conflict = -1;
};

using Sizes = llvm::SmallVector<int64_t, 8>;

struct Partition {
  llvm::SmallVector<std::shared_ptr<const Split>, 4> splits;
  double cycles = 0; ///< Estimated, with the launch.
  int resident = 1;  ///< Blocks at work on a multiprocessor at once.

  [[nodiscard]] int64_t blocks() const;
  [[nodiscard]] int cluster() const;
  /// How many blocks apart a split's shares are. The blocks of a cluster are neighbours.
  [[nodiscard]] int64_t blockStride(size_t split) const;
  /// The extents of what one block computes or reads of a tensor, reduction axes included.
  [[nodiscard]] Sizes extents(const Subgraph &subgraph, int tensor) const;
};

/// What a kernel must do with one of its stages.
enum class Ownership {
  Recomputed, ///< Each block computes what it needs, whatever the others do.
  Owned,      ///< Each element is computed by one block, or the whole by all of them.
  Stored,     ///< Owned, and written to global memory.
};

Split splitAlong(const Subgraph &subgraph, llvm::ArrayRef<Ownership> ownership, int axisClass,
                 int64_t count, bool cluster);

/// Whether `split` cuts an axis of a stage that `partition` has cut already.
bool slicesAnAxisTwice(const Subgraph &subgraph, const Partition &partition, const Split &split);

/// The legal partitions that look best, fastest first. There is always one: a single block.
std::vector<Partition> findPartitions(const Subgraph &subgraph, llvm::ArrayRef<Ownership> ownership,
                                      const Target &target);

} // namespace fusec::planning
