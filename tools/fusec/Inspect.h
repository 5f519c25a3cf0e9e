// The options of `fusec MODEL` that print something and exit. They need no device and no data.
#pragma once

#include "tools/fusec/Options.h"

namespace fusec {

struct InspectFlags {
  InspectFlags();
  [[nodiscard]] bool any() const;
  /// `options.target` is filled in here. With a `jsonPath`, the explanation goes there too.
  void run(const Invocation &invocation, const DeviceFlags &device, const LoadedModel &model,
           PlanOptions options, const std::string &jsonPath) const;

  Option<bool> cuda, cpp, dot, explain;
  Option<std::string> ir, step;
};

} // namespace fusec
