// The tuner, on a pretended GPU whose schedules are fast, slow, wrong or broken as a test says.
#include "runtime/tune/Tuner.h"

#include "ir/language/Model.h"
#include "runtime/device/Host.h"
#include "runtime/device/cuda/Cuda.h"
#include "runtime/files/Files.h"
#include "runtime/train/Ceilings.h"
#include "runtime/verify/Oracle.h"

#include <gmock/gmock.h>

#include <atomic>
#include <numeric>
#include <thread>

namespace fusec {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Field;
using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;

constexpr const char *modelText = R"(
image = input(shape=[1, 6, 6])
conv = conv2d(image, channels=4, kernel=3)
fc = linear(flatten(relu(conv)), features=3)
output softmax(fc)
train optimizer=sgd(lr=0.1), batch=4
)";

enum class Behaviour { Slower, Slow, Fast, FastButWrong, FastButIdle, Uncompilable };

/// Its kernels write the interpreter's results, and the first of them takes time.
class PretendedCode : public Executable {
public:
  PretendedCode(const Oracle &oracle, Module module, Behaviour behaviour)
      : oracle(oracle), module(std::move(module)), behaviour(behaviour) {}

  void launch(size_t kernel, const Feed *, int, std::span<float *const> arguments) override {
    if (kernel == 0 && behaviour <= Behaviour::Slow)
      std::this_thread::sleep_for(std::chrono::milliseconds(behaviour == Behaviour::Slow ? 4 : 6));
    for (size_t i = 0; i < arguments.size() && behaviour != Behaviour::FastButIdle; ++i) {
      const std::string &name = module.kernels[kernel].arguments[i];
      if (std::ranges::find(module.buffers, name, &Buffer::name)->role == Role::Temporary)
        continue;
      std::ranges::copy(oracle.exact.at(oracle.writerOf(name)->name), arguments[i]);
      if (behaviour == Behaviour::FastButWrong && name == "conv.weight")
        arguments[i][0] += 0.5F;
    }
  }

private:
  const Oracle &oracle;
  Module module;
  Behaviour behaviour;
};

class Tuner : public testing::Test, public Device {
protected:
  explicit Tuner(const char *text = modelText)
      : Device(Target::typicalCuda(90), "pretended"),
        model(parseModel(makeSource("model.cnn", text))) {
    setenv("FUSEC_CACHE", folder.path().c_str(), 1);
  }
  ~Tuner() override { setenv("FUSEC_CACHE", cacheBefore.c_str(), 1); }

  static std::string textOf(const Module &module) {
    return printModule({module.target, {}, 0, {module.kernels[0]}});
  }

  /// Of the first kernel at a rank.
  void pretend(int rank, Behaviour behaviour) {
    PlanOptions ranked = options;
    ranked.tuning.ranks[first] = rank;
    ASSERT_TRUE(behaviours.emplace(textOf(planKernels(program, ranked).module), behaviour).second);
  }

  std::unique_ptr<Executable> compile(const Module &module, const std::string &) override {
    if (!hasCompiled.exchange(true))
      std::this_thread::sleep_for(startUp);
    // A persistent module's first kernel can equal that of any rank.
    auto found = module.persistent ? behaviours.end() : behaviours.find(textOf(module));
    Behaviour behaviour = found == behaviours.end() ? Behaviour::Slower : found->second;
    if (behaviour == Behaviour::Uncompilable)
      fail("too many registers\nand a long log");
    return std::make_unique<PretendedCode>(oracle, module, behaviour);
  }

  [[nodiscard]] std::string reasonFor(const TuningResult &result, int rank) const {
    auto found =
        std::ranges::find(result.candidates, formatted("{}={}", first, rank), &Candidate::change);
    return found == result.candidates.end() ? "not listed" : found->skipped;
  }

  std::string cacheBefore = environment("FUSEC_CACHE");
  TemporaryFolder folder;
  Graph model;
  PlanOptions options{target};
  StageProgram program = buildStep(model, StepKind::Train);
  Oracle oracle{program, {model, program, {}}, Rounding::of(Precision::F32)};
  std::string first = planKernels(program, options).reports[0].name;
  std::map<std::string, Behaviour> behaviours;
  std::chrono::milliseconds startUp{0}; ///< Of the compiler.
  std::atomic<bool> hasCompiled = false;
};

TEST_F(Tuner, AdoptsTheFastestScheduleThatIsRight) {
  pretend(0, Behaviour::Slow);
  pretend(1, Behaviour::FastButWrong);
  pretend(2, Behaviour::FastButIdle);
  pretend(3, Behaviour::Uncompilable);
  pretend(4, Behaviour::Fast);
  TuningResult result = tune(*this, model, options, 300);
  EXPECT_EQ(result.tuning.ranks[first], 4);
  EXPECT_LT(result.tunedMicroseconds, result.untunedMicroseconds);
  EXPECT_THAT(result.checkedAgainst, HasSubstr("interpreter"));
  EXPECT_EQ(reasonFor(result, 0), "");
  EXPECT_THAT(reasonFor(result, 1), HasSubstr("wrong result: conv.weight differs"));
  EXPECT_THAT(reasonFor(result, 2), HasSubstr("wrong result"));
  EXPECT_EQ(reasonFor(result, 3), "does not compile: too many registers");
  EXPECT_EQ(usedBytes, 0);
}

/// On tiles, its filter's partial sums need a kernel of their own only at some ranks.
class TunerOnTiles : public Tuner {
protected:
  TunerOnTiles()
      : Tuner(R"(
image = input(shape=[1, 20, 20])
conv = conv2d(image, channels=8, kernel=1)
norm = tanh(batchnorm(conv))
fc = linear(mean(norm, over=[h, w]), features=3)
output softmax(fc)
train optimizer=sgd(lr=0.1), batch=64
)") {}
};

TEST_F(TunerOnTiles, ListsAKernelThatTheOthersRanksRemove) {
  PlanOptions tiled = options;
  tiled.tuning.choices["tiles"] = 1;
  behaviours[textOf(planKernels(program, tiled).module)] = Behaviour::Fast;
  TuningResult result = tune(*this, model, options, 300);
  ASSERT_EQ(result.tuning.choices["tiles"], 1);
  EXPECT_THAT(result.candidates,
              Contains(AllOf(Field(&Candidate::change, StartsWith("backward_conv=")),
                             Field(&Candidate::skipped, HasSubstr("leave no such kernel")))));
}

TEST_F(Tuner, ListsWhatTheBudgetLeftOut) {
  pretend(1, Behaviour::Fast);
  TuningResult result = tune(*this, model, options, 1e-6);
  EXPECT_EQ(describeTuning(result.tuning), "");
  EXPECT_EQ(reasonFor(result, 1), "out of time");
}

TEST_F(Tuner, ASlowStartLeavesTheBudgetWhole) {
  startUp = std::chrono::milliseconds(1100);
  TuningResult result = tune(*this, model, options, 1);
  ASSERT_FALSE(result.candidates.empty());
  EXPECT_NE(result.candidates[0].skipped, "out of time");
}

TEST_F(Tuner, StoresAChoiceForOneStep) {
  StoredTuning stored(*this, model, options);
  EXPECT_EQ(stored.load(), std::nullopt);
  Tuning tuning{{{first, 2}}};
  stored.store(tuning);
  EXPECT_EQ(stored.load(), tuning);

  Graph edited = parseModel(makeSource("other.cnn", std::string("# A comment.\n") + modelText));
  edited.recipe.lr = 0.5;
  edited.recipe.epochs = 7;
  EXPECT_EQ(StoredTuning(*this, edited, options).load(), tuning);
  Graph larger = parseModel(makeSource("model.cnn", modelText), {.batch = 8});
  EXPECT_EQ(StoredTuning(*this, larger, options).load(), std::nullopt);
  EXPECT_EQ(StoredTuning(*this, model, {target, FuseLevel::None}).load(), std::nullopt);

  // The same words would now mean other kernels.
  std::string text = readFile(stored.path);
  writeFile(stored.path, text.replace(text.find(first + "=2") + first.size(), 2, "=1"));
  EXPECT_THAT([&] { (void)stored.load(); }, ThrowsMessage<Error>(HasSubstr("other kernels")));
}

TEST(Timing, AMediansIntervalIsTheTextbooks) {
  // From the binomial distribution: the ranks that enclose the median with at least 95%.
  for (auto [count, low, high] :
       {std::tuple(6, 1, 6), {8, 1, 8}, {9, 2, 8}, {12, 3, 10}, {20, 6, 15}, {100, 40, 61}}) {
    std::vector<double> values(count);
    std::iota(values.rbegin(), values.rend(), 1);
    Interval interval = medianInterval(values);
    EXPECT_EQ(interval.median, (count + 1) / 2.0);
    EXPECT_EQ(interval.low, low) << count;
    EXPECT_EQ(interval.high, high) << count;
  }
}

TEST(Timing, PairedRoundsCancelADrift) {
  std::vector<double> before{11, 22, 33, 44, 55, 66}, after{10, 20, 30, 40, 50, 60};
  EXPECT_FALSE(speedUpInterval(before, after).contains(1));
  after[2] = 34;
  EXPECT_TRUE(speedUpInterval(before, after).contains(1));
}

TEST(Timing, TheCeilingsCompileForGpus) {
  try {
    describeNvrtc();
  } catch (const Error &error) {
    GTEST_SKIP() << error.what();
  }
  for (auto [arch, precision] :
       {std::pair(75, Precision::F32), {80, Precision::Tf32}, {90, Precision::Bf16}}) {
    Target target = Target::typicalCuda(arch);
    target.precision = precision;
    EXPECT_THAT(compileCuda(ceilingsSource(target, 50 << 20), target).images.at(0),
                HasSubstr(precision == Precision::F32 ? "multiply_add" : "multiply_tiles"));
  }
}

} // namespace
} // namespace fusec
