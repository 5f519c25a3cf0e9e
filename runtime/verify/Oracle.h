// What a step should give, and how far from that a correct computation may be.
#pragma once

#include "ir/stage/Interpreter.h"
#include "runtime/train/LoadedStep.h"
#include "runtime/verify/Verify.h"

#include <set>

namespace fusec {

/// All that one step reads.
struct StepInputs {
  /// Random sources: the same name and seed give the same floats in every program.
  StepInputs(const StageProgram &program, uint64_t seed);
  /// With random samples too, if the model has an input.
  StepInputs(const Graph &model, const StageProgram &program, const CheckOptions &options);

  [[nodiscard]] Feed feed() const;

  Values sources;
  Samples samples;
  DataPass pass;
};

/// The relative error of one operation.
struct Rounding {
  double arithmetic;
  double contraction; ///< Of the operands of a convolution or a linear layer.
  double bias = 0;    ///< Of all their products alike, so that no mean averages it away.

  static Rounding of(Precision precision);
  static Rounding ofDoubles() { return {1e-14, 1e-14}; }
};

/// A difference between two tensors.
struct Distance {
  double largest = 0, norm = 0;
  size_t at = 0; ///< Where it is largest.
};

/// Over the first `count` elements. Values that are not finite only match their like.
Distance distanceBetween(std::span<const double> a, std::span<const double> b,
                         size_t count = SIZE_MAX);
/// Of the elements that are finite.
double largestMagnitude(std::span<const double> values);
/// "conv.grad[n=3, c=0, h=7, w=7]"
std::string describeElement(const std::string &name, const Shape &shape, size_t element);

/// No fixed tolerance suits both a sum that cancels and a ReLU whose input is within rounding of
/// zero. So the oracle measures: it runs the step again with a little more noise on every stage
/// than rounding would add, once with each sign, so that one of the two tips any near-tie.
class Oracle {
public:
  Oracle(StageProgram program, StepInputs inputs, Rounding rounding);

  /// Whether `accepts` holds for how far the noise may move a stage. The noisy runs are only made
  /// when it does not hold without them.
  bool tolerates(const std::string &stage, llvm::function_ref<bool(const Distance &)> accepts);

  /// Also allows for the rounding of the tensors that a module stores in 16 bits.
  void allowForStorage(const Module &module);

  /// The stage that gives a buffer its value after the step, or null.
  [[nodiscard]] const Stage *writerOf(const std::string &buffer) const;

  const StageProgram program;
  const StepInputs inputs;
  const Values exact;

private:
  /// A weight is rounded alike in all of its products, so no mean of them averages that away.
  [[nodiscard]] Values roundedWeights(double sign) const;
  void runWithNoise(double sign);

  Rounding rounding;
  std::set<std::string> storedInHalves;
  int draws = 0;
  std::map<std::string, Distance> spreads;
};

/// How `actual` differs from `expected`, two programs that should both be exact to float64, in the
/// stage of that name or the one that updates it. Differences within `relative` of its largest
/// element do not count.
Mismatch compareExactly(Oracle &expected, Oracle &actual, const std::string &name, double relative);

} // namespace fusec
