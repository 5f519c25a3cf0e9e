// What must hold for whole models: their CUDA compiles, and the compiler's time is linear in them.
#include "codegen/Printers.h"
#include "ir/language/Model.h"
#include "runtime/device/cuda/Cuda.h"
#include "runtime/train/Compile.h"

#include <gtest/gtest.h>
#include <llvm/ADT/StringExtras.h>

#include <ctime>
#include <filesystem>
#include <set>

namespace fusec {
namespace {

/// Each model takes its turn with one architecture.
class ShippedModels : public testing::TestWithParam<int> {
public:
  static constexpr std::array archs{75, 80, 90};
};

TEST_P(ShippedModels, CompileWithNvrtc) {
  try {
    describeNvrtc();
  } catch (const Error &error) {
    GTEST_SKIP() << error.what();
  }
  std::set<std::filesystem::path> files;
  for (const auto &file : std::filesystem::directory_iterator("models"))
    if (file.path().extension() == ".cnn")
      files.insert(file.path());
  ASSERT_GE(files.size(), archs.size());
  size_t turn = 0;
  for (const std::filesystem::path &file : files) {
    if (archs[turn++ % archs.size()] != GetParam())
      continue;
    SCOPED_TRACE(file.string());
    Graph model = parseModel(readSource(file));
    Target target = Target::typicalCuda(GetParam());
    target.precision = GetParam() >= 80 ? Precision::Bf16 : Precision::F32;
    Module module = planStep(model, StepKind::Train, {target}).plan.module;
    verifyModule(module);
    std::vector<std::string> shards = shardModule(module);
    // All the shards of a large model would take minutes. The first has the largest kernels.
    std::string image = compileShards({shards[0]}, target).images.at(0);
    for (const Kernel &kernel : module.kernels) {
      auto defines = [&](const std::string &shard) {
        return shard.find(" " + kernel.function() + "(") != std::string::npos;
      };
      EXPECT_EQ(std::ranges::count_if(shards, defines), 1) << kernel.name;
      EXPECT_EQ(image.find(".text." + kernel.function() + '\0') != std::string::npos,
                defines(shards[0]))
          << kernel.name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Sm, ShippedModels, testing::ValuesIn(ShippedModels::archs),
                         testing::PrintToStringParamName());

/// tools/test.sh also runs this with the oldest and the newest NVRTC that fusec supports.
TEST(AnyNvrtc, CompilesEachKindOfHardwareHelper) {
  try {
    describeNvrtc();
  } catch (const Error &error) {
    if (!std::getenv("FUSEC_CUDA_PATH"))
      GTEST_SKIP() << error.what();
  }
  std::string sources;
  for (auto [model, arch, precision] : {std::tuple{"models/mnist.cnn", 75, Precision::F32},
                                        {"models/mnist.cnn", 90, Precision::F32},
                                        {"models/twoconv.cnn", 80, Precision::Tf32},
                                        {"models/twoconv.cnn", 90, Precision::Bf16}}) {
    Target target = Target::typicalCuda(arch);
    target.precision = precision;
    Module module = planStep(parseModel(readSource(model)), StepKind::Train, {target}).plan.module;
    EXPECT_FALSE(compileCuda(printSource(module), target).images.empty());
    sources += printModule(module);
  }
  for (const char *helper : {"send_partial", "await_mailbox", "copy_async", "mma_"})
    EXPECT_NE(sources.find(helper), std::string::npos) << helper;
}

TEST(LongNames, LeaveNoPartOfACommentAsCode) {
  for (size_t length = 40; length < 100; length += 3) {
    Graph model =
        parseModel(makeSource("m.cnn", formatted("x = input(shape=[2, 6, 6])\n"
                                                 "{0} = conv2d(x, channels=4, kernel=3)\n"
                                                 "output softmax(mean({0}, over=[h, w]))\n"
                                                 "train optimizer=sgd(lr=0.1), batch=4\n",
                                                 std::string(length, 'a'))));
    std::string source =
        printSource(planStep(model, StepKind::Train, {Target::typicalCuda(90)}).plan.module);
    EXPECT_NE(source.find(" floats\n"), std::string::npos);
    for (llvm::StringRef line : llvm::split(source, '\n'))
      EXPECT_TRUE(!line.endswith(" floats") || line.contains("//")) << line.str();
  }
}

/// Processor time, which other work on the machine does not change much.
double secondsToPrint(int layers, const char *normalization, const Target &target) {
  std::string text = "x0 = input(shape=[8, 12, 12])\n";
  for (int i = 0; i < layers; ++i)
    text += formatted("c{1} = conv2d(x{0}, channels=8, kernel=3, padding=1)\n"
                      "x{1} = gelu({2}(c{1}))\n",
                      i, i + 1, normalization);
  text += formatted("fc = linear(flatten(x{}), features=10)\noutput softmax(fc)\n"
                    "train optimizer=sgd(lr=0.1), batch=32, epochs=1\n",
                    layers);
  std::clock_t start = std::clock();
  Graph model = parseModel(makeSource("deep.cnn", text));
  EXPECT_FALSE(printSource(planStep(model, StepKind::Train, {target}).plan.module).empty());
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

TEST(CompileTime, GrowsAboutLinearlyFromTenToAHundredLayers) {
  // Linear growth is 10 times, quadratic growth 100.
  constexpr double mostGrowth = 25;
  for (auto [normalization, target] :
       {std::pair{"layernorm", Target::typicalCuda(90)}, {"batchnorm", Target::cpu()}}) {
    double ten = secondsToPrint(10, normalization, target);
    EXPECT_LT(secondsToPrint(100, normalization, target), mostGrowth * ten) << normalization;
  }
}

} // namespace
} // namespace fusec
