// Numerical checks of compiled steps, gradients, passes and rules, against the float64 interpreter.
#pragma once

#include "passes/Pipeline.h"
#include "passes/Planner.h"
#include "passes/Rules.h"
#include "runtime/device/Device.h"

#include <optional>

namespace fusec {

/// What differs, in words; nothing if the check holds.
using Mismatch = std::optional<std::string>;

struct CheckOptions {
  uint64_t seed = 0; ///< Of the random images, labels, arguments and persistent tensors.
  int samples = 0;   ///< The real samples of a last, smaller batch; 0 for a full one.
  /// Finite differences move the parameters in at most this many groups; with 0, one by one.
  int groups = 0;
};

/// A measure of the interpreter's time.
int64_t loopIterations(const StageProgram &program);

class Oracle;

/// One step on random inputs. The interpreter's results are kept, so that many plans of one program
/// can be compared with them. In all of these checks, `model` is parsed and its rules are applied.
class StepCheck {
public:
  StepCheck(const Graph &model, StepKind kind, Precision precision = Precision::F32,
            const CheckOptions &options = {});
  ~StepCheck();

  /// What `module` has to be a plan of.
  [[nodiscard]] const StageProgram &program() const;

  /// Runs the step on buffers of its own, and compares its results, logs and persistent tensors.
  /// A mismatch names the first kernel that wrote a wrong value. Without an `executable`, the
  /// module is compiled.
  Mismatch compare(Device &device, Module module, std::unique_ptr<Executable> executable = {});

private:
  std::unique_ptr<Oracle> oracle;
};

/// Plans one step, compiles it, and compares it with the interpreter.
Mismatch compareStep(Device &device, const Graph &model, StepKind kind, const PlanOptions &plan,
                     const CheckOptions &options = {});

/// Every derived gradient against finite differences. `kind` is Gradients or Operator. It runs the
/// forward pass twice for each group, so the model should have a small batch.
Mismatch checkGradients(const Graph &model, StepKind kind, const CheckOptions &options = {});

/// Adds the optional passes one by one, and names the first that changes a result.
Mismatch checkPasses(const Graph &model, StepKind kind, const CheckOptions &options = {},
                     std::span<const Pass<Graph>> passes = graphPasses());

struct RuleVerdict {
  int cases = 0, trials = 0; ///< Shapes and attribute values; and inputs, over all of them.
  Mismatch counterexample;
  /// An input with ties, where the function has no gradient and the sides choose differently.
  Mismatch tieBreak;
};

/// Tests a `rewrite` on its own: values in training and evaluation, gradients and statistics.
RuleVerdict checkRewrite(const Rule &rule, const RuleSet &rules);

/// The Error for a verdict that has a counterexample.
Error unsoundRewrite(const Rule &rule, const RuleVerdict &verdict);

/// Throws that Error for the first of the user's `rewrite` rules that is unsound.
void requireSoundRewrites(const RuleSet &rules);

} // namespace fusec
