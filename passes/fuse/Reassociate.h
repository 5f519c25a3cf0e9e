// Exchanges the order of two sums where the inner one is then a product that the step has already.
#pragma once

#include "ir/stage/Stage.h"

namespace fusec::planning {

/// With b = g v' and o = (e / x) v, a row's sum of b * e is x times its sum of g * o. That is how
/// the gradient of a softmax before a product gets by without a pass over the scores.
void reassociateSums(StageProgram &program);

/// A number that scales a factor or the result of a product of two activations goes into its
/// finish. Such tensors are often slices, and the scaled one would be a copy.
void moveScalesIntoProducts(StageProgram &program);

} // namespace fusec::planning
