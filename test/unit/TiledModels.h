// Small networks and options for the tests of tiles.
#pragma once

#include "ir/language/Model.h"
#include "runtime/verify/Verify.h"
#include "test/host/HostDevice.h"

namespace fusec::tiles_test {

inline Graph network(const std::string &shape, const std::string &layers, int batch) {
  return parseModel(makeSource(
      "m.cnn", formatted("x = input(shape=[{}])\n{}\nfc = linear(flatten(y), features=3)\n"
                         "output softmax(fc)\ntrain optimizer=sgd(lr=0.1), batch={}\n",
                         shape, layers, batch)));
}

inline PlanOptions onTiles(int arch, Precision precision) {
  PlanOptions options{Target::typicalCuda(arch)};
  options.target.precision = precision;
  options.target.processors = 2; // So that blocks take several tiles, and use their slots again.
  options.tuning.choices["tiles"] = 1;
  return options;
}

/// The schedule that the planner chooses for a whole sm_90.
inline std::string untunedInBf16(const Graph &model) {
  PlanOptions options{Target::typicalCuda(90)};
  options.target.precision = Precision::Bf16;
  return printSchedule(scheduleStages(buildStep(model, StepKind::Train), options));
}

} // namespace fusec::tiles_test
