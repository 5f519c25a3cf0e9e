// Finds where a finite value can have an infinite slope, as sqrt has at 0.
#pragma once

#include "ir/graph/Graph.h"

namespace fusec::step {

/// By node. It errs on the side of yes: sqrt(x) is singular, but sqrt(x * x + 1e-5) is not.
std::vector<bool> findSingularNodes(const Graph &graph);

} // namespace fusec::step
