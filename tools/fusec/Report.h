// What the commands say about plans and kernel times, as text and as JSON.
#pragma once

#include "runtime/report/Json.h"
#include "runtime/train/Compile.h"
#include "tools/fusec/Options.h"

namespace fusec {

/// The time, share of the step, bytes and bandwidth of each kernel.
void printKernelTimes(const Module &module, const KernelTimes &times);
llvm::json::Array kernelsJson(const Module &module, const KernelTimes &times,
                              const Executable &code);

/// `clocks` are those of PlanOptions::stageClocks.
void printStageTimes(const Plan &plan, const std::vector<double> &clocks);
llvm::json::Array stageTimesJson(const Plan &plan, const std::vector<double> &clocks);

/// The rules that fired or did not, what each kernel holds, and why there are cuts.
void printExplanation(const LoadedModel &model, const PlannedStep &step);
llvm::json::Object explanationJson(const LoadedModel &model, const PlannedStep &step);

void warnOfRefusedRules(const Plan &plan);

/// Graphviz text of the operators, forward and backward, with a box around each kernel.
std::string drawKernels(const Graph &model, const PlannedStep &step);

} // namespace fusec
