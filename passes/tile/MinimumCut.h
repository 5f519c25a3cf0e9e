// The cheapest way to part a graph between two of its nodes.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace fusec::tiling {

/// By node and neighbour: what it costs to part the two. It holds each edge both ways.
using Edges = std::vector<std::map<int, int64_t>>;

/// Whether each node is on the side of `sink`. Of equal cuts it takes the one with the fewest
/// there.
std::vector<bool> minimumCut(Edges edges, int source, int sink);

} // namespace fusec::tiling
