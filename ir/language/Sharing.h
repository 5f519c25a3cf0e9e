// `share user with owner`: one layer's parameters and statistics serve several lines.
#pragma once

#include "ir/graph/Graph.h"

namespace fusec {

/// Refuses a statement whose two lines do not have the same tensors. A part of a model may lack
/// either line, so only the whole can be checked.
void checkSharing(const Graph &model);

/// In an expanded graph, makes one tensor of each that lines share, under its owner's name. A
/// running statistic takes their updates in turn.
void mergeSharedTensors(Graph &graph);

} // namespace fusec
