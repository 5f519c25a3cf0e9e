// What the fuzzers of data files share.
#pragma once

#include "ir/support/Error.h"
#include "runtime/data/Readers.h"

#include <cstdlib>

namespace fusec::data {

/// The shapes of the files in test/data, and one with channels and stated options.
inline const DataRequest fuzzedRequests[] = {
    {{1, 4, 6}, 3},
    {{3, 2, 4}, 2},
    {{3, 1, 2}, 2, 0, {}, {16, PixelLayout::ChannelsLast, "2", "", "val", true}}};

/// The trainer indexes these arrays without checks.
inline void checkSizes(const Samples &samples) {
  auto values = static_cast<int64_t>(samples.pixels.size() + samples.reals.size());
  if (samples.count < 1 || (values != 0 && values != samples.count * samples.shape.size()) ||
      (!samples.labels.empty() && std::ssize(samples.labels) != samples.count))
    std::abort();
}

/// A reader may refuse its input with an Error, and in no other way.
inline void readOrRefuse(const std::function<Samples()> &read) {
  try {
    checkSizes(read());
  } catch (const Error &) {
    return;
  }
}

} // namespace fusec::data
