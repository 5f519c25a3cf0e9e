// Reports what the checks of ir/stage/SubscriptChecks.h have counted.
#pragma once

#include "runtime/train/LoadedStep.h"

namespace fusec {

/// Throws an Error if, in these steps of the pass, a subscript that is data named no element. It
/// waits for the device only if the model has such a subscript.
void checkSubscripts(const LoadedStep &step, const DataPass &pass, int first, int count);

} // namespace fusec
