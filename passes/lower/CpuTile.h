// Which sums of a reduction a CPU thread keeps in registers together.
#pragma once

#include "passes/schedule/BlockSchedule.h"

namespace fusec::planning {

constexpr int64_t vectorFloats = 8;

/// Neighbouring axes of a stage that one vector loop covers.
struct Run {
  int first = 0, last = -1;
  int64_t length = 1;
  /// The largest step in memory along it: huge for a step back, -1 if an index needs a division.
  int64_t stride = 1;
  [[nodiscard]] bool holds(int axis) const { return first <= axis && axis <= last; }
  [[nodiscard]] bool isUsedBy(const Access &access) const {
    for (int axis = first; axis <= last; ++axis)
      if (access.uses(axis))
        return true;
    return false;
  }
};

struct Tile {
  Run run;
  int64_t lanes = 1; ///< The run is cut into pieces of this many.
  Sizes extents;     ///< Per output axis: the rows.
  /// Of a contraction: the operand that stays in registers while the other is loaded row by row.
  int held = 0;
  /// Of a contraction: the operand that is first transposed so that it is contiguous along the
  /// run, or -1.
  int packed = -1;

  /// How many rows of the tile read different elements through an access.
  [[nodiscard]] int64_t rowsOf(const Access &access) const;
};

/// `outputs` and `terms` are the innermost runs of the stage's output and reduction axes.
Tile chooseTile(const TensorInfo &stage, const Sizes &extents, const Run &outputs,
                const Run &terms);

} // namespace fusec::planning
