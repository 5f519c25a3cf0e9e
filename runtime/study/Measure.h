// Running the study.
#pragma once

#include "runtime/study/Study.h"
#include "runtime/train/ChosenTuning.h"

namespace fusec::bench {

struct MeasureOptions {
  int repeats = 9;
  int64_t epochs = 0; ///< Of training, for the accuracy.
  bool ceilings = true;
  Precision precision = Precision::F32;
  TuningRequest tuning; ///< For the runs of the system "tuned".
};

/// Fills in the runs of `study`, which name their configurations and systems. models[i] is the
/// network of study.runs[i]. A plan that fails gets an error, and the others go on.
void measure(Study &study, std::span<const Graph> models, Device &device, const Dataset &data,
             const MeasureOptions &options, const Observer &observer);

} // namespace fusec::bench
