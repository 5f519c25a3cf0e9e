// Folds the gradient of a normalization over the batch into the products of the layer before it.
//
// Let z = W a have the gradient alpha g + beta z + gamma, with factors per channel. That map need
// not be formed, since with G = g a':
//
//   the sum of g z   is that of G W along each row
//   W's gradient     is alpha G + beta z a' + gamma sum(a)'
//   a's gradient     is (alpha W)' g + (W' beta W) a + W' gamma
//
// A first layer needs no gradient for a, and takes its sums with g, z and ones in one product. A
// layer without windows has z a' = W (a a'), and so reads a in the place of z, which pays if it
// widens.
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
