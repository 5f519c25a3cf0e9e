// Turns a scheduled part into the statements of a kernel.
#pragma once

#include "passes/lower/Builder.h"
#include "passes/schedule/Timeline.h"

namespace fusec::planning {

struct EmitRequest {
  const Part &part;
  const BlockSchedule &schedule;
  const Target &target;
  const std::vector<Operator> &operators;
  Expr share;          ///< Of the partition.
  Expr block;          ///< Counted from the part's first.
  std::string scratch; ///< The buffer for values that fit nowhere on chip.
  /// If set, block 0 records a clock after each stage, and their labels are appended here.
  std::vector<std::string> *clockLabels = nullptr;
  int firstClock = 0;
};

inline const std::string clocksBuffer = "clocks";

void emitForGpu(const EmitRequest &request, const std::vector<Event> &timeline, Builder &out);
void emitForCpu(const EmitRequest &request, Builder &out);

} // namespace fusec::planning
