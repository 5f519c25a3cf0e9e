// Chooses the layout that each tensor has if it is blocked. Each of a layout's three roles is
// settled in the same way:
//   1. Anchor. The products say which of their axes can have the role.
//   2. Spread. It goes along the subscripts to inputs and readers, through products last.
//   3. Default. What it has not reached takes the batch as its vector, and is not cut.
// Where two layouts meet, Classify puts a copy before a product, and a pass reads lane by lane.
#pragma once

#include "passes/tile/Frame.h"

namespace fusec::tiling {

struct LayoutOptions {
  /// A smaller product anchors nothing.
  int64_t leastFlops = 0;
  /// Whether to cut maps into slabs. If it is not set, that is done where it saves time.
  std::optional<bool> slabs;
  std::map<std::string, Layout> given; ///< By name: those that chains give their outputs.
};

/// Per tensor of the dataflow. It is row-major where none fits.
std::vector<Layout> chooseLayouts(const Dataflow &dataflow, const Target &target,
                                  const LayoutOptions &options);

} // namespace fusec::tiling
