// Whether another plan of a training step computes what the untuned plan does.
#pragma once

#include "runtime/verify/Oracle.h"

namespace fusec {

class Checker {
public:
  /// Runs `untuned` for one step on random weights, optimizer state and images.
  Checker(Device &device, const Graph &model, const StageProgram &program, const Module &untuned);

  /// Compares the losses and the change of each persistent tensor. Without an `executable`, the
  /// module is compiled.
  [[nodiscard]] Mismatch compare(const Module &module, std::unique_ptr<Executable> executable = {});

private:
  void reset(LoadedStep &step, int steps) const;
  [[nodiscard]] Values resultsOf(const LoadedStep &step) const;
  Values run(const Module &module, std::unique_ptr<Executable> executable);
  /// One step does not show whether a persistent kernel carries on rightly into the next.
  Mismatch checkLoop(const Module &module);

  Device &device;
  StepInputs inputs;
  ResidentSamples samples;
  double tolerance;
  Values expected;
};

} // namespace fusec
