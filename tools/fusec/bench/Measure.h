// Running the study.
#pragma once

#include "tools/fusec/Tune.h"
#include "tools/fusec/bench/Study.h"

namespace fusec::bench {

struct MeasureOptions {
  int repeats = 9;
  int64_t epochs = 0; ///< Of training, for the accuracy.
  bool ceilings = true;
};

/// Fills in the runs of `study`, which name their configurations and systems. models[i] is the
/// network of study.runs[i]. A plan that fails gets an error, and the others go on.
void measure(Study &study, std::span<const Graph> models, const OpenedDevice &device,
             const Dataset &data, const SearchFlags &search, const MeasureOptions &options);

} // namespace fusec::bench
