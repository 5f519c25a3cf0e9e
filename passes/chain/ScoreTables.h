// Lays out what a chain looks up for each score, such as a bias or a mask, as its warps read it.
#pragma once

#include "passes/chain/Scores.h"

namespace fusec::tiling {

/// Each such tensor that the samples share gets a copy in tiles of 8 rows by 8 columns. A warp then
/// reads two cache lines of it at a time, whether its chain goes by rows or by columns.
void tileScoreTables(StageProgram &program, const Scores &scores);

} // namespace fusec::tiling
