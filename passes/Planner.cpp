#include "passes/Planner.h"

namespace fusec {

const std::vector<TuningChoice> &tuningChoices() {
  static const std::vector<TuningChoice> choices;
  return choices;
}

} // namespace fusec
