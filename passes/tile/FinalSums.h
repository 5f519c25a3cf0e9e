// The tables of partial sums that tiled parts leave, and the ordinary stages that add them up.
#pragma once

#include "passes/tile/Classify.h"

namespace fusec::tiling {

/// Of the tables of an output, for the part's tile sizes.
Shape tableShape(const PartContext &context, const TiledOutput &output);

/// Declares the part's tables, and gives their final sums their bodies.
void readTables(const TiledPart &part, const Dataflow &dataflow, Classified &classified);

/// A final sum per sample that is only added up over the samples, such as for a bias's gradient,
/// becomes part of that sum, if each result then has at most `mostTerms`.
void joinFinalSums(Classified &classified, int64_t mostTerms);

} // namespace fusec::tiling
