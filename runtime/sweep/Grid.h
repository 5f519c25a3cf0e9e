// The combinations of a sweep's values, whatever their names mean.
#pragma once

#include "runtime/sweep/Variants.h"

namespace fusec::sweep {

constexpr int64_t mostRuns = 1'000'000;

/// See makeVariants(). A draw depends only on its number and its dimension, so more draws keep the
/// earlier ones.
std::vector<std::vector<Choice>> combinations(const std::vector<Dimension> &dimensions,
                                              int64_t draws);

} // namespace fusec::sweep
