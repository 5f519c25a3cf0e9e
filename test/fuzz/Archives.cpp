// Zip and tar archives, and the search for a data set in them.
#include "runtime/files/Files.h"
#include "test/fuzz/DataFuzzing.h"

#include <fstream>

using namespace fusec;
using namespace fusec::data;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  static const TemporaryFolder folder;
  std::ofstream(folder / "fuzzed", std::ios::binary) << std::string_view(bytes, size);
  readOrRefuse([] { return loadDataset(folder / "fuzzed", fuzzedRequests[0]).train; });
  readOrRefuse([] { return loadSamples(folder / "fuzzed", fuzzedRequests[0]); });
  return 0;
}
