#include "tools/fusec/DataFlags.h"

#include <cmath>

namespace fusec {

DataRequest DataFlags::applyTo(DataRequest request) const {
  if (scale.given() && !(std::isfinite(*scale) && *scale > 0))
    throw UsageError(formatted("--scale must be more than 0, not {}", *scale));
  if (!trainSplit.empty() && *trainSplit == *testSplit)
    throw UsageError("--train-split and --test-split name the same split");
  request.options = {*scale, PixelLayout::Unstated, *labelColumn, *trainSplit, *testSplit, *resize};
  if (std::optional<int> chosen = choice(layout, {"chw", "hwc"}))
    request.options.layout = *chosen == 0 ? PixelLayout::ChannelsFirst : PixelLayout::ChannelsLast;
  return request;
}

} // namespace fusec
