// IDX and .npy files, plain or in gzip: as images or labels, and as each input or target of a
// model.
#include "runtime/data/Fields.h"
#include "test/fuzz/DataFuzzing.h"

using namespace fusec;
using namespace fusec::data;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  auto source = memorySource({bytes, size}, "fuzzed", "fuzzed");
  if (source.format != Format::Idx && source.format != Format::Npy)
    return 0;
  for (const DataRequest &request : fuzzedRequests)
    scaleOrRefuse(std::bind_front(readArray, source), request);
  for (const DataRequest &model : fuzzedFieldRequests)
    for (const Field &field : model.fields) {
      DataRequest request = model;
      request.fields = {field};
      auto read = [&] {
        return assembleFields({"fuzzed", {{field.name, openArray(source)}}}, request, true);
      };
      readOrRefuse(read, request);
    }
  return 0;
}
