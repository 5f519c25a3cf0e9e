// Archives of every kind, and the search for a data set or for a model's inputs and targets in
// them.
#include "test/fuzz/DataFuzzing.h"

using namespace fusec;
using namespace fusec::data;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  loadOrRefuse({bytes, size}, fuzzedRequests[size % 4 == 0 ? 2 : 0]);
  for (const DataRequest &request : fuzzedFieldRequests)
    loadOrRefuse({bytes, size}, request);
  return 0;
}
