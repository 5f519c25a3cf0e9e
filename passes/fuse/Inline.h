// Substitutes elementwise stages into their readers.
#pragma once

#include "ir/stage/Stage.h"

namespace fusec::planning {

/// What may be computed once for each of several readers.
enum class Repeat { Nothing, Arithmetic, AlsoQuotients };

using StagePredicate = llvm::function_ref<bool(const Stage &)>;

/// Inlines each elementwise stage that `mayVanish` and that is read once, or, as far as `repeat`
/// allows, is cheaper to compute again than to keep. The operands of a contraction stay.
void inlineStages(StageProgram &program, StagePredicate mayVanish, Repeat repeat);

/// Makes the only reader of a reduction its `finish`, where it reads element for element.
void foldEpilogues(StageProgram &program, StagePredicate mayVanish);

} // namespace fusec::planning
