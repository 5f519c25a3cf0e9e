// The text of graphs.
#include "test/fuzz/TextFuzzing.h"

using namespace fusec;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  return fuzzText(bytes, size, [](const auto &source) {
    Graph graph = parseGraph(source);
    requireRoundTrip(printGraph(graph), parseGraph, printGraph);
    expandDefinitions(graph);
  });
}
