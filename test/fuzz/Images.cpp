// PNG and JPEG files, their Exif tags, and their conversion to the model's shape.
#include "test/fuzz/DataFuzzing.h"

using namespace fusec;
using namespace fusec::data;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  auto source = memorySource({bytes, size}, "fuzzed", "fuzzed");
  if (source.format != Format::OtherImage)
    readOrRefuse(
        [&] { return readImages({&source}, fuzzedRequests[size % 2].shape, Misfit::Adapt); });
  return 0;
}
