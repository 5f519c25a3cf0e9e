// Whole numbers are exact at 64 bits in the interpreter, on the CPU and in the generated CUDA.
#include "ir/language/Function.h"
#include "ir/language/Model.h"
#include "ir/stage/Interpreter.h"
#include "runtime/train/Compile.h"
#include "test/host/HostDevice.h"

#include <gmock/gmock.h>

#include <bit>
#include <cstring>

namespace fusec::wholetest {
namespace {

using Longs = std::vector<int64_t>;

// The last has the bits of signalling NaNs in both words.
const Longs stamps = {
    1'700'000'001, -9'007'199'254'740'993, INT64_MAX, 0, -1, 5, 1 << 24, 77, 3, 0x7f8000017f800001};

/// The whole result of the line `y`, for the whole argument `t` and the float `x`, which counts up.
void expectResult(const std::string &lines,
                  const std::function<int64_t(int64_t t, int64_t x)> &wanted) {
  Shape shape = {{"n", 1}, {"c", std::ssize(stamps)}};
  const FunctionArgument arguments[] = {{"t", shape, false, true}, {"x", shape}};
  StageProgram program =
      buildStep(parseFunction(makeSource("f", lines), arguments, {{"out", "y"}}, {"out"}),
                StepKind::Operator);
  verifyStages(parseStages(makeSource("stages", printStages(program))));
  std::vector<float> words(2 * stamps.size()), x;
  std::memcpy(words.data(), stamps.data(), sizeof(float) * words.size());
  Longs expected;
  for (int64_t t : stamps)
    expected.push_back(wanted(t, static_cast<int64_t>(x.emplace_back(x.size()))));

  Values values = {{"x", {x.begin(), x.end()}}};
  for (const float &word : words)
    values["t"].push_back(std::bit_cast<uint32_t>(word));
  interpret(program, values);
  std::vector<uint32_t> halves(values["out"].begin(), values["out"].end());
  Longs got(stamps.size());
  std::memcpy(got.data(), halves.data(), sizeof(uint32_t) * halves.size());
  EXPECT_EQ(got, expected) << "in the interpreter: " << lines;

  for (const auto &device : {std::shared_ptr(openCpuDevice(1)),
                             std::shared_ptr(openHostDevice(Target::typicalCuda(90)))}) {
    LoadedStep step(*device, planKernels(program, {device->target}).module);
    step.write("t", words);
    step.write("x", x);
    step.run();
    std::memcpy(got.data(), step.read("out").data(), sizeof(int64_t) * got.size());
    EXPECT_EQ(got, expected) << device->name << ": " << lines;
  }
}

int64_t floorMod(int64_t a, int64_t b) { return (a % b + b) % b; }

TEST(WholeNumbers, ArithmeticIsExactAndWraps) {
  expectResult("later = t + 30\nhalf = floor(t / 2)\ny = (later - t) * (t > t - 1) + half * 2 + "
               "to_int(x + 0.5)",
               [](int64_t t, int64_t x) {
                 return static_cast<int64_t>(static_cast<uint64_t>(30 + x) + (t >> 1) * 2);
               });
}

TEST(WholeNumbers, AHashOfDataIsASubscript) {
  expectResult(
      "place[n, c] = (to_int(x) * 2654435761) % 7 + 3\ny[n, c] = max(t[n, place[n, c]], -t) ",
      [](int64_t t, int64_t x) { return std::max(stamps[floorMod(x * 2654435761, 7) + 3], -t); });
}

TEST(WholeNumbers, AFloatDividesWithAFraction) {
  expectResult(
      "small = min(abs(t), 1001)\ny = to_int(to_float(small) / 2 * 4) - small + where(t < 0, 1, 0) "
      "* to_int(x)",
      [](int64_t t, int64_t x) { return std::min<int64_t>(std::abs(t), 1001) + (t < 0 ? x : 0); });
}

} // namespace
} // namespace fusec::wholetest
