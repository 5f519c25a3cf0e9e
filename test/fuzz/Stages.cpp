// The text of stages.
#include "ir/stage/Stage.h"
#include "test/fuzz/TextFuzzing.h"

using namespace fusec;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  return fuzzText(bytes, size, [](const auto &source) {
    StageProgram program = parseStages(source);
    verifyStages(program);
    requireRoundTrip(
        printStages(program), [](const auto &text) { return parseStages(text); }, printStages);
  });
}
