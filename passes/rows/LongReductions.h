// A sum over all the nodes or edges has few results, so few blocks could own them.
#pragma once

#include "ir/stage/Stage.h"
#include "ir/support/Target.h"

#include <set>

namespace fusec::planning {

/// A sum over all the entries of an index, as a parameter's gradient or a count of bad subscripts
/// is, becomes a sum for each row and one over the rows. The former follows the next stage that is
/// `keyed` so, whose part has the entries at hand, and is added to those.
void takeTotalsByRows(StageProgram &program, std::set<std::string> &keyed);

/// Cuts each such sum or maximum into chunks, whatever the divisors of its length, and a stage that
/// joins them in a fixed order. Returns the names of those. Stages with keys are left alone.
std::set<std::string> cutLongReductions(StageProgram &program, const std::set<std::string> &keyed,
                                        const Target &target);

} // namespace fusec::planning
