// A subscript that is data may name no element. The load then gives NaN, and a check counts it, so
// that the caller can say what went wrong.
#pragma once

#include "ir/stage/Stage.h"

#include <optional>

namespace fusec {

bool hasDataSubscript(const Expr &e);

/// Adds a stage of that role for each such subscript of the forward pass. It counts the bad values,
/// for each sample if there is a batch. A NaN is not counted: something earlier is its cause.
void addSubscriptChecks(StageProgram &program, Role role);

/// If a stage or a buffer of this name is such a check: what a count above 0 means.
std::optional<std::string> subscriptProblem(std::string_view name);

} // namespace fusec
