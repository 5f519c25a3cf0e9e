#include "passes/tile/MinimumCut.h"

#include <algorithm>

namespace fusec::tiling {

// After Edmonds and Karp: fills shortest paths until none is left. `edges` keeps what room each
// has.
std::vector<bool> minimumCut(Edges edges, int source, int sink) {
  while (true) {
    std::vector<bool> reachesSink(edges.size());
    std::vector<int> next(edges.size()), found{sink};
    reachesSink[sink] = true;
    for (size_t i = 0; i < found.size() && !reachesSink[source]; ++i)
      for (const auto &[node, back] : edges[found[i]])
        if (!reachesSink[node] && edges[node].at(found[i]) > 0) {
          reachesSink[node] = true;
          next[node] = found[i];
          found.push_back(node);
        }
    if (!reachesSink[source])
      return reachesSink;
    int64_t flow = INT64_MAX;
    for (int node = source; node != sink; node = next[node])
      flow = std::min(flow, edges[node].at(next[node]));
    for (int node = source; node != sink; node = next[node]) {
      edges[node].at(next[node]) -= flow;
      edges[next[node]].at(node) += flow;
    }
  }
}

} // namespace fusec::tiling
