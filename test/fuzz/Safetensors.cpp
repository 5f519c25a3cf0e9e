// Saved weights. Whatever is read must survive being written and read again.
#include "runtime/files/Safetensors.h"
#include "ir/support/Error.h"

#include <cstdlib>

using namespace fusec;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  std::string written;
  try {
    written = serializeSafetensors(parseSafetensors({bytes, size}, "fuzzed"));
  } catch (const Error &) {
    return 0;
  }
  if (serializeSafetensors(parseSafetensors(written, "written")) != written)
    std::abort();
  return 0;
}
