// A pass that runs inside the product which reads its result. The product's slots get the pass's
// inputs, and the warps that copy them compute the right operand in the place of the first.
#pragma once

#include "passes/tile/Patch.h"

namespace fusec::tiling {

/// The stages of a part that lead to `product.prologue`, as a pass of their own.
PartSchedule passOfPrologue(const PartContext &context);

/// The variables of a prologue's patch, from the axes of its product's form.
Bindings patchVariables(const Operand &operand);

PrologueLoad loadOfPrologue(const PartContext &context, const ProductForm &form);

/// The tap along y and along x at which a product reads each vector of its right operand exactly
/// once, so that a prologue can store them there. Nothing if there is none.
std::optional<Size2D> centreTap(const ProductForm &form);

/// Why the part cannot compute `product.prologue` in its slots, or null.
const char *whyNoPrologue(const PartContext &context);

} // namespace fusec::tiling
