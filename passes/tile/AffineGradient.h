// Finds a product z = W a whose gradient is alpha g + beta z + gamma, with factors per channel.
// That is what a normalization over the batch gives.
#pragma once

#include "passes/fuse/Affine.h"

namespace fusec::tiling {

using namespace planning;

/// Its formulas are in terms of z's axes and of `terms`.
struct AffineGradient {
  /// Nothing if the stage is no such product, its mean is not taken, or something else reads the
  /// gradient.
  static std::optional<AffineGradient> of(int product, const Dataflow &dataflow);

  /// The sum of g (slope z + constant) over all samples and pixels.
  struct WeightedSum {
    int stage;
    Expr slope, constant;
  };
  /// A product of the gradient. `axes` has a formula for each of its own.
  struct Reader {
    int stage;
    Bindings axes;
  };

  const Stage *z;
  int channel;   ///< Among z's axes.
  Shape samples; ///< All the others.
  Shape terms;   ///< The long axes of its sum.
  Expr a, w, bias;
  Expr mean; ///< Of z over the batch, as the forward pass has it.

  std::string g;
  Expr alpha, beta, gamma;
  bool isMasked = false; ///< Then beta and gamma are only for the samples that count.

  std::optional<Reader> ofWeights, ofInput;
  std::vector<int> ofBias;
  std::vector<WeightedSum> weighted;
  int totalOfG = -1;
};

} // namespace fusec::tiling
