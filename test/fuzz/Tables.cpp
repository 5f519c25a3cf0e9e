// CSV files of images or of labels.
#include "test/fuzz/DataFuzzing.h"

using namespace fusec;
using namespace fusec::data;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  Source source = memorySource({bytes, size}, "labels.csv", "labels.csv");
  if (source.format == Format::Text)
    for (const DataRequest &request : fuzzedRequests)
      readOrRefuse([&] { return readTable(source, request); });
  return 0;
}
