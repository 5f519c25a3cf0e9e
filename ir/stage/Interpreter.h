// Runs stages in float64, one element at a time: the oracle for everything below this level.
#pragma once

#include "ir/stage/Stage.h"
#include "ir/support/Feed.h"

namespace fusec {

/// Row-major elements, by the name of a source or a stage.
/// The words of an I64 tensor are held as their unsigned values.
using Values = std::map<std::string, std::vector<double>>;

/// Runs one step. `values` must hold every source, and gains the value of every stage. The sources
/// keep their old values. A load outside its tensor is an Error.
void interpret(const StageProgram &program, Values &values, const Feed &feed = {}, int slot = 0);

/// One stage on its own. `values` must hold what it loads.
std::vector<double> interpretStage(const StageProgram &program, const Stage &stage,
                                   const Values &values, const Feed &feed = {}, int slot = 0);

/// The first values of a tensor whose Storage has an initializer.
std::vector<double> interpretInitializer(const Storage &storage, int64_t elements, unsigned seed);

/// Ends a step: each source that a stage updates takes that stage's value.
void applyUpdates(const StageProgram &program, Values &values);

} // namespace fusec
