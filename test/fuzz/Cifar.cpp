// The binary batches of CIFAR-10 and CIFAR-100.
#include "test/fuzz/DataFuzzing.h"

using namespace fusec;
using namespace fusec::data;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  auto batch = memorySource({bytes, size}, "data_batch_1.bin", "data_batch_1.bin");
  if (batch.format == Format::Cifar)
    readOrRefuse([&] { return readCifar({batch, batch}, {{3, 32, 32}, 10}); });
  return 0;
}
