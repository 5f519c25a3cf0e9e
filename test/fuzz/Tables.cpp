// CSV files of images, of labels, or of a model's inputs and targets.
#include "test/fuzz/DataFuzzing.h"

using namespace fusec;
using namespace fusec::data;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  auto source = memorySource({bytes, size}, "labels.csv", "labels.csv");
  if (source.format != Format::Text)
    return 0;
  for (const DataRequest &request : fuzzedRequests)
    scaleOrRefuse(std::bind_front(readTable, source), request);
  loadOrRefuse({bytes, size}, fuzzedFieldRequests[0]);
  return 0;
}
