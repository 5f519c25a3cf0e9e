// The text of schedules, and the lowering of those that are well formed.
#include "passes/Planner.h"
#include "test/fuzz/TextFuzzing.h"

using namespace fusec;

extern "C" int LLVMFuzzerTestOneInput(const char *bytes, size_t size) {
  return fuzzText(bytes, size, [](const auto &source) {
    ScheduledProgram program = parseSchedule(source);
    verifySchedule(program);
    requireRoundTrip(printSchedule(program), parseSchedule, printSchedule);
    verifyModule(lowerSchedule(program).module);
  });
}
