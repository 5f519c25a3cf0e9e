// Whether a `rewrite` keeps its claim to compute the same function.
#include "ir/graph/GraphBuilder.h"
#include "runtime/train/Random.h"
#include "runtime/verify/Oracle.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <cmath>

namespace fusec {
namespace {

/// Inputs in centre ± width. Whole numbers come first: they tie, and they read well.
struct InputRange {
  double centre, width;
  bool whole = false;
};

constexpr InputRange inputRanges[] = {
    {0, 3.5, true}, {-2, 1.5, true}, {0, 1.5, true}, {0, 2},   {-2, 2},     {2, 2},   {0, 10},
    {0, 1e-3},      {0, 1e-6},       {0, 100},       {0, 1e4}, {-5e3, 5e3}, {1e4, 2},
};

/// Enough for float32, so a rule may spell a constant with seven digits.
constexpr double tolerance = 1e-6;

struct Side {
  Side(const Graph &graph)
      : training(buildStep(graph, StepKind::Operator)),
        evaluation(buildStep(graph, StepKind::Evaluate)),
        differsInEvaluation(std::ranges::any_of(graph.nodes, mayDifferInEvaluation)) {}

  static bool mayDifferInEvaluation(const Node &node) {
    return node.op == Op::Call || node.op == Op::IfTraining;
  }

  StageProgram training, evaluation;
  bool differsInEvaluation;
};

std::string printValues(const std::vector<double> &values) {
  constexpr size_t most = 36;
  std::string text;
  for (size_t i = 0; i < std::min(values.size(), most); ++i)
    text += formatted("{}{:.7g}", i == 0 ? "" : ", ", values[i]);
  return values.size() > most ? formatted("{}, ... ({} in all)", text, values.size()) : text;
}

/// Once the original has overflowed or divided by zero, there is nothing to agree with.
bool overflows(const Oracle &oracle, Direction direction) {
  return std::ranges::any_of(oracle.program.stages, [&](const Stage &stage) {
    return stage.origin.direction == direction &&
           std::ranges::any_of(oracle.exact.at(stage.name), [&](double value) {
             return std::isinf(value) || (direction == Direction::Backward && std::isnan(value));
           });
  });
}

/// Both sides of one case on one input.
class Trial {
public:
  Trial(const StageProgram &left, const StageProgram &right, const Values &arguments, uint64_t seed)
      : before(left, inputsOf(left, arguments, seed), Rounding::ofDoubles()),
        after(right, inputsOf(right, arguments, seed), Rounding::ofDoubles()) {}

  [[nodiscard]] bool counts() const { return !overflows(before, Direction::Forward); }

  /// Forward: the result and the statistics. Backward: the gradients.
  Mismatch compare(Direction direction, const std::string &result) {
    if (!counts() || overflows(before, direction))
      return std::nullopt;
    if (direction == Direction::Forward)
      if (Mismatch mismatch = compareExactly(before, after, result, tolerance))
        return mismatch;
    for (const Oracle *side : {&before, &after})
      for (const Stage &stage : side->program.stages) {
        bool isGradient = stage.role == Role::Result && stage.name != result;
        if (direction == Direction::Forward ? stage.updates.empty() : !isGradient)
          continue;
        const std::string &name = isGradient ? stage.name : stage.updates;
        // A side has no gradient for a variable that it does not use.
        if (isGradient && !(before.writerOf(name) && after.writerOf(name)) &&
            largestMagnitude(side->exact.at(name)) < 1e-9)
          continue;
        if (Mismatch mismatch = compareExactly(before, after, name, tolerance))
          return mismatch;
      }
    return std::nullopt;
  }

  /// Whether the right side is far off in float32 where the left is not, as E[x^2] - E[x]^2 is.
  [[nodiscard]] Mismatch compareInFloats(const std::string &result) const {
    constexpr double visible = 0.05, worse = 100;
    double left = errorInFloats(before, result), right = errorInFloats(after, result);
    if (!counts() ||
        !(right > std::max(worse * left,
                           visible * std::max(1.0, largestMagnitude(before.exact.at(result))))))
      return std::nullopt;
    return formatted("in float32, {} is off by {:.3g} before and by {:.3g} after", result, left,
                     right);
  }

  /// The values of the pattern's variables and of the parameters, a line each.
  [[nodiscard]] std::string describeInputs(const std::string &leftOut) const {
    std::string text;
    for (const auto &[name, values] : before.inputs.sources)
      if (name != leftOut)
        text += formatted("\n  {} = {}", name, printValues(values));
    return text;
  }

private:
  static double errorInFloats(const Oracle &side, const std::string &result) {
    Values values = side.inputs.sources;
    for (const Stage &stage : side.program.stages)
      if (stage.origin.direction == Direction::Forward)
        for (double &value :
             values[stage.name] = interpretStage(side.program, stage, values, side.inputs.feed()))
          value = static_cast<float>(value);
    double error = 0;
    for (auto [rounded, exact] : llvm::zip(values.at(result), side.exact.at(result)))
      error = rounded == exact
                  ? error
                  : std::max(error, std::isnan(rounded) ? HUGE_VAL : std::abs(rounded - exact));
    return error;
  }

  static StepInputs inputsOf(const StageProgram &program, const Values &arguments, uint64_t seed) {
    StepInputs inputs(program, seed);
    for (const auto &[name, values] : arguments)
      inputs.sources[name] = values;
    return inputs;
  }

  Oracle before, after;
};

Values drawArguments(const Graph &graph, const InputRange &range, Random &random) {
  Values arguments;
  for (const Node &node : graph.nodes)
    if (node.role == Role::Argument)
      for (int64_t i = 0; i < elementCount(node.shape); ++i) {
        double value = range.centre + range.width * random.symmetric();
        // Adding zero turns -0 into 0.
        arguments[node.name].push_back(range.whole ? std::round(value) + 0.0 : value);
      }
  return arguments;
}

/// On whole numbers, which floats hold and which never nearly tie.
Mismatch compareInFloats(const Side &before, const Side &after, Values arguments, uint64_t seed,
                         const std::string &result) {
  for (auto &[name, values] : arguments)
    for (double &value : values)
      value = std::round(value);
  Trial trial(before.training, after.training, arguments, seed);
  Mismatch lost = trial.compareInFloats(result);
  return lost ? formatted("{}\n  {}", trial.describeInputs(result + ".grad"), *lost) : lost;
}

/// Stops at a difference in values. One in gradients alone is noted in `gradient`, as a second
/// best.
void checkCase(const RuleCase &test, RuleVerdict &verdict, Mismatch &gradient) {
  const Graph::Output &output = test.before.outputs.at(0);
  const Shape &left = test.before[output.value].shape,
              &right = test.after[test.after.outputs.at(0).value].shape;
  if (left != right) {
    verdict.counterexample = formatted("{}\n  the result has the shape {} before and {} after",
                                       test.description, printShape(left), printShape(right));
    return;
  }
  Side before(test.before), after(test.after);
  Random random(verdict.cases, "rule inputs");
  // A small tensor shows few combinations at a time, and costs little.
  int64_t draws = std::clamp<int64_t>(64 / elementCount(left), 1, 8);
  for (const InputRange &range : inputRanges)
    for (int64_t draw = 0; draw < draws && !verdict.counterexample; ++draw) {
      Values arguments = drawArguments(test.before, range, random);
      uint64_t seed = random.next();
      auto note = [&](Mismatch &first, Trial &trial, Direction direction, const char *when) {
        if (Mismatch found = first ? std::nullopt : trial.compare(direction, output.name))
          first = formatted(
              "{}{}\n  {}{}", test.description,
              trial.describeInputs(direction == Direction::Forward ? output.name + ".grad" : ""),
              when, *found);
      };
      Trial trial(before.training, after.training, arguments, seed);
      verdict.trials += trial.counts();
      note(verdict.counterexample, trial, Direction::Forward, "");
      if (range.centre > 100 * range.width && !verdict.counterexample)
        if (Mismatch lost = compareInFloats(before, after, arguments, seed, output.name))
          verdict.counterexample = test.description + *lost;
      note(range.whole ? verdict.tieBreak : gradient, trial, Direction::Backward, "");
      if (draw == 0 && (before.differsInEvaluation || after.differsInEvaluation)) {
        Trial evaluation(before.evaluation, after.evaluation, arguments, seed);
        note(verdict.counterexample, evaluation, Direction::Forward, "in evaluation, ");
      }
    }
}

} // namespace

RuleVerdict checkRewrite(const Rule &rule, const RuleSet &rules) {
  RuleVerdict verdict;
  Mismatch gradient;
  for (const RuleCase &test : ruleCases(rule, rules)) {
    ++verdict.cases;
    checkCase(test, verdict, gradient);
    if (verdict.counterexample)
      return verdict;
  }
  if (verdict.trials == 0)
    failAt(rule.location, "the rewrite '{}' cannot be checked: its left side is never finite",
           rule.name);
  verdict.counterexample = gradient;
  return verdict;
}

Error unsoundRewrite(const Rule &rule, const RuleVerdict &verdict) {
  Error error(rule.location, formatted("the rewrite '{}' is unsound; if it is meant to change the "
                                       "model, call it a 'replace'",
                                       rule.name));
  error.addNote({}, "a counterexample is " + verdict.counterexample.value_or(""));
  return error;
}

void requireSoundRewrites(const RuleSet &rules) {
  for (const Rule &rule : rules.rules)
    if (rule.kind == Rule::Kind::Rewrite && !rule.fromMode)
      if (RuleVerdict verdict = checkRewrite(rule, rules); verdict.counterexample)
        throw unsoundRewrite(rule, verdict);
}

} // namespace fusec
