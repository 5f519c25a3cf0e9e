// What --explain says about a part.
#pragma once

#include "passes/schedule/BlockSchedule.h"

namespace fusec::planning {

/// Adds the part's blocks, and the place of each of its values, to its kernel's report.
void reportPart(const Group &group, const Part &part, const BlockSchedule &schedule, bool onGpu,
                KernelReport &report);

} // namespace fusec::planning
