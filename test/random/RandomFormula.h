// Seeded random index formulas, and random calls of the library's layers that move data.
#pragma once

#include "test/random/RandomModel.h"

namespace fusec {

struct ImageSize {
  int channels, height, width;
};

/// The body of a definition on an image x. `size` becomes that of its result, which is no larger.
std::string randomFormula(Dice &dice, ImageSize &size);

/// Derives the gradients of the formula of this seed, and compares them with finite differences.
/// Returns what differs, or "".
std::string checkRandomFormula(uint64_t seed);

} // namespace fusec
