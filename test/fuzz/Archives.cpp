// Archives of every kind, and the search for a data set in them.
#include "runtime/files/Files.h"
#include "test/fuzz/DataFuzzing.h"

#include <fstream>

using namespace fusec;
using namespace fusec::data;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  static const TemporaryFolder folder;
  setenv("FUSEC_PYTHON", "/nonexistent", 0); // Its formats are not fusec's to read.
  std::ofstream(folder / "fuzzed", std::ios::binary) << std::string_view(bytes, size);
  readOrRefuse(
      [&] { return loadDataset(folder / "fuzzed", fuzzedRequests[size % 4 == 0 ? 2 : 0]).train; });
  readOrRefuse([] { return loadSamples(folder / "fuzzed", fuzzedRequests[0]); });
  return 0;
}
