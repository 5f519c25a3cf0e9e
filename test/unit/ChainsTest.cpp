// Chains of products under one loop: which formulas get them, and that they are right.
#include "codegen/Printers.h"
#include "test/unit/TiledModels.h"

#include <gmock/gmock.h>

namespace fusec::chains_test {
namespace {

using namespace tiles_test;
using testing::HasSubstr;

/// `weights` has the lines that make `p` from `scores`, for 70 queries and as many keys.
Graph attending(const std::string &weights, int tokens = 70) {
  return network(formatted("3, {}, 10", tokens / 10),
                 formatted("all = linear(tokens(x), 48)\n"
                           "q[n, head=2, t, d=8] = all[n, t, head * 8 + d]\n"
                           "k[n, head=2, s, d=8] = all[n, s, 16 + head * 8 + d]\n"
                           "v[n, head=2, s, d=8] = all[n, s, 32 + head * 8 + d]\n"
                           "scores[n, head, t, s] = sum[d] q * k\n{}\n"
                           "mixed[n, head, t, d] = sum[s] p * v\n"
                           "y[n, t, c=16] = mixed[n, floor(c / 8), t, c % 8]",
                           weights),
                 2);
}

struct Chains {
  int count = 0, storedScores = 0;
};

/// Also runs the step on the host, in steps of 16 columns so that the slots are used again.
Chains checkedChains(const Graph &model, const PlanOptions &options) {
  StepCheck check(model, StepKind::Train, options.target.precision, {});
  ScheduledProgram schedule = scheduleStages(check.program(), options);
  Chains found;
  for (KernelSchedule &kernel : schedule.kernels)
    for (PartSchedule &part : kernel.parts) {
      if (part.chain) {
        ++found.count;
        part.chain->step = 16;
        part.chain->slots = 3;
      }
      for (const StageSchedule &entry : part.stages) {
        const Shape &shape =
            std::ranges::find(schedule.stages.stages, entry.name, &Stage::name)->shape;
        found.storedScores += entry.ownership == Ownership::Stored && shape.size() == 4 &&
                              shape[2].size == shape[3].size;
      }
    }
  ScheduledProgram parsed = parseSchedule(makeSource("s", printSchedule(schedule)));
  verifySchedule(parsed);
  EXPECT_EQ(check.compare(*openHostDevice(options.target, {}), lowerSchedule(parsed).module),
            std::nullopt);
  return found;
}

TEST(Chains, AProductReadsTheCopyThatAChainStoresInAnotherLayout) {
  // With so few tokens, it is the weighted sum that counts as scores.
  Graph model = network("3, 1, 2",
                        "wide = linear(tokens(x), 16)\n"
                        "norm = token_layernorm(wide)\n"
                        "y = wide + attention(norm, 1)",
                        13);
  PlanOptions options = onTiles(80, Precision::Bf16);
  options.tuning.choices["slabs"] = 1;
  EXPECT_GT(checkedChains(model, options).count, 0);
}

TEST(Chains, AttentionIsOneLoopForwardAndTwoBackward) {
  for (const PlanOptions &options : {onTiles(90, Precision::Bf16), onTiles(80, Precision::F16)}) {
    Chains chains = checkedChains(attending("p = softmax(4 * scores, over=[s])"), options);
    EXPECT_EQ(chains.count, 3);
    EXPECT_EQ(chains.storedScores, 0);
  }
}

TEST(Chains, FloatsGoThroughThemInPieces) {
  for (Precision precision : {Precision::F32, Precision::Tf32}) {
    Chains chains =
        checkedChains(attending("p = softmax(4 * scores, over=[s])"), onTiles(90, precision));
    EXPECT_EQ(chains.count, 3);
    EXPECT_EQ(chains.storedScores, 0);
  }
}

TEST(Chains, TheyTakeAUsersMaskScoreFunctionAndDropout) {
  // The first rows have no key at all, and the others none in their last steps.
  Chains chains = checkedChains(
      attending("capped[...scores] = where(s > t - 3, -inf, 5 * tanh(scores) + (s - t) / 9)\n"
                "p = dropout(masked_softmax(capped, over=[s]), 0.2)"),
      onTiles(90, Precision::Bf16));
  EXPECT_EQ(chains.count, 4); // With dropout, the gradient sums its rows in a loop of their own.
  EXPECT_EQ(chains.storedScores, 0);
}

TEST(Chains, RulesGiveThemOnlyToOperatorsThatAreFused) {
  PlanOptions options = onTiles(90, Precision::Bf16);
  options.fuse = FuseLevel::Rules;
  Graph model = attending("p = softmax(4 * scores, over=[s])");
  EXPECT_EQ(checkedChains(model, options).count, 0);
  for (Operator &op : model.operators) // As in the back end for torch.compile.
    op.group = 0;
  Chains chains = checkedChains(model, options);
  EXPECT_EQ(chains.count, 3);
  EXPECT_EQ(chains.storedScores, 0);
}

TEST(Chains, ScoresNeedNoSoftmax) {
  Chains chains =
      checkedChains(attending("p = sigmoid(scores) / 8", 30), onTiles(90, Precision::Bf16));
  EXPECT_EQ(chains.count, 3);
  EXPECT_EQ(chains.storedScores, 0);
}

TEST(Chains, AFormulaThatNeedsTheWholeRowTakesALoopMore) {
  Chains chains = checkedChains(attending("p = tanh(8 * softmax(scores, over=[s]))", 30),
                                onTiles(80, Precision::Bf16));
  EXPECT_GT(chains.count, 3);
  EXPECT_EQ(chains.storedScores, 0);
}

TEST(Chains, ALearnedBiasStoresOnlyItsGradientsTerms) {
  Chains chains = checkedChains(
      attending("def bias(like) {\n  param table[head, t, s] = normal(1)\n  return table\n}\n"
                "b = bias(scores)\np = softmax(scores + b, over=[s])",
                30),
      onTiles(90, Precision::Bf16));
  EXPECT_EQ(chains.count, 3);
  EXPECT_EQ(chains.storedScores, 1);
}

std::string scheduleOf(const Graph &model) {
  return printSchedule(
      scheduleStages(buildStep(model, StepKind::Train), onTiles(90, Precision::Bf16)));
}

TEST(Chains, ABiasThatTheSamplesShareIsReadInTiles) {
  // The head is innermost in the bias, and a mask is repeated for each sample.
  Graph model =
      attending("def bias(like) {\n  param table[t, s, head] = normal(1)\n  return table\n}\n"
                "def mask(like) {\n  state table[t, s] = normal(1)\n  return table\n}\n"
                "b = bias(scores)\nm = mask(scores)\nrepeated[n, t, s] = m\n"
                "biased = scores + b\nmasked = biased + repeated\n"
                "p = softmax(masked, over=[s])",
                30);
  EXPECT_THAT(scheduleOf(model),
              testing::AllOf(HasSubstr("biased.table1[head=2, t_tile=4, s_tile=4, t=8, s=8]"),
                             HasSubstr("masked.table1[t_tile=4, s_tile=4, t=8, s=8]")));
  EXPECT_EQ(checkedChains(model, onTiles(90, Precision::Bf16)).count, 3);
}

TEST(Chains, AMaskOfEachSamplesOwnStaysAsItIs) {
  Graph model = attending("own[n, t, s] = all[n, t, 0] * all[n, s, 1]\nmask = detach(own)\n"
                          "p = softmax(scores + mask, over=[s])",
                          30);
  EXPECT_THAT(scheduleOf(model), testing::Not(HasSubstr(".table1")));
  checkedChains(model, onTiles(90, Precision::Bf16));
}

TEST(Chains, NeitherScaledQueriesNorTheJoinedGradientsAreStored) {
  Graph model = network("24, 3, 10",
                        "wide = linear(tokens(x), 24)\n"
                        "all = linear(tanh(wide), 48)\n"
                        "parts[n, part=3, head=2, t, d=8] = all[n, t, part * 16 + head * 8 + d]\n"
                        "q[n, head=2, t=30, d=8] = parts[n, 0, head, t, d]\n"
                        "k[n, head=2, s=30, d=8] = parts[n, 1, head, s, d]\n"
                        "v[n, head=2, s=30, d=8] = parts[n, 2, head, s, d]\n"
                        "scaled = q * 0.35\n"
                        "scores[n, head, t, s] = sum[d] scaled * k\n"
                        "p = softmax(scores, over=[s])\n"
                        "y[n, head, t, d] = sum[s] p * v",
                        2);
  EXPECT_THAT(
      scheduleOf(model),
      testing::AllOf(HasSubstr("recompute parts.grad;"),
                     testing::Not(testing::ContainsRegex("store (scaled|parts.grad|all.grad);"))));
  EXPECT_EQ(checkedChains(model, onTiles(90, Precision::Bf16)).count, 3);
}

TEST(Chains, AScaleStaysOnQueriesThatNeedItToFitInF16) {
  Graph model = attending("large = exp(tanh(q) + 12)\nsmall = large * 0.00001\n"
                          "own[n, head, t, s] = sum[d] small * k\np = softmax(own, over=[s])",
                          30);
  checkedChains(model, onTiles(90, Precision::F16));
}

TEST(Chains, TheCheckCatchesASumThatIsNotScaledWhenItsMaximumGrows) {
  Graph model = attending("p = softmax(30 * scores, over=[s])", 150);
  PlanOptions options = onTiles(80, Precision::Bf16);
  StepCheck check(model, StepKind::Evaluate, Precision::Bf16, {});
  Module module = planKernels(check.program(), options).module;
  std::unique_ptr<Device> device = openHostDevice(options.target, {});
  EXPECT_EQ(check.compare(*device, module), std::nullopt);
  std::string source = printSource(module);
  ASSERT_THAT(source, HasSubstr("fast_exp(before - running)"));
  source.replace(source.rfind("before - running"), 6, "running"); // In the last step.
  EXPECT_NE(check.compare(*device, module, device->compile(module, source)), std::nullopt);
}

} // namespace
} // namespace fusec::chains_test
