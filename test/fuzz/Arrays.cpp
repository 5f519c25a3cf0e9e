// IDX and .npy files, plain or in gzip.
#include "test/fuzz/DataFuzzing.h"

using namespace fusec;
using namespace fusec::data;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  Source source = memorySource({bytes, size}, "fuzzed", "fuzzed");
  if (source.format == Format::Idx || source.format == Format::Npy)
    for (const DataRequest &request : fuzzedRequests)
      readOrRefuse([&] { return readArray(source, request); });
  return 0;
}
