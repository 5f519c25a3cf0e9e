// Folds the gradient of a normalization over the batch into the products of the layer before it.
//
// Let z = W a be a product without windows that has more channels than its input. If its gradient
// is alpha g + beta z + gamma, with factors per channel, that map need not be formed, nor z be
// read:
//
//   a's gradient     (alpha W)' g + (W' beta W) a + W' gamma
//   W's gradient     alpha G + beta W (a a') + gamma sum(a)'     where G = g a'
//   the sum of g z   that of G W along each row
//
// Only the two products with g read a wide map. The others are of a's size, or of the weights'.
#pragma once

#include "ir/stage/Stage.h"
#include "ir/support/Target.h"

#include <optional>
#include <set>

namespace fusec::tiling {

/// Without an answer to whether it is `asked` for, it folds where that is estimated to be faster.
/// Returns the tensors that the new products read side by side, and which have to be in memory.
std::set<std::string> foldGradients(StageProgram &program, const Target &target,
                                    std::optional<bool> asked);

} // namespace fusec::tiling
