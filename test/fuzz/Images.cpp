// PNG and JPEG files, their Exif tags, and their conversion to the model's shape.
#include "test/fuzz/DataFuzzing.h"

using namespace fusec;
using namespace fusec::data;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  auto source = memorySource({bytes, size}, "fuzzed", "fuzzed");
  DataRequest request{.shape = fuzzedRequests[size % 2].shape, .options = {.resize = true}};
  if (source.format != Format::OtherImage)
    readOrRefuse([&] { return readImages({source}, {}, request); });
  return 0;
}
