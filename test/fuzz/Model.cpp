// Model files, and their expansion.
#include "test/fuzz/TextFuzzing.h"

using namespace fusec;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  return fuzzText(bytes, size, [](const auto &source) {
    Graph graph = parseModel(source);
    requireRoundTrip(printGraph(graph), parseGraph, printGraph);
    requireRoundTrip(printGraph(expandDefinitions(graph)), parseGraph, printGraph);
  });
}
