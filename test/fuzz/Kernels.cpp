// The text of kernels.
#include "ir/kernel/Kernel.h"
#include "test/fuzz/TextFuzzing.h"

using namespace fusec;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  return fuzzText(bytes, size, [](const auto &source) {
    Module module = parseModule(source);
    verifyModule(module);
    requireRoundTrip(printModule(module), parseModule, printModule);
  });
}
