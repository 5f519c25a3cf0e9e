// Floats on tensor cores, as three pieces in bf16: that they lose nothing.
#include "codegen/Printers.h"
#include "runtime/train/LoadedStep.h"
#include "runtime/train/Random.h"
#include "test/unit/TiledModels.h"

#include <gmock/gmock.h>

#include <cmath>

namespace fusec::pieces_test {
namespace {

using namespace tiles_test;

constexpr int64_t samples = 8, rows = 64, terms = 2048;

/// x [samples, terms] times w [rows, terms], on the host. `from` becomes `to` in its CUDA.
std::vector<float> multiplied(const std::vector<float> &x, const std::vector<float> &w,
                              const std::string &from = "", const std::string &to = "") {
  ScheduledProgram schedule = parseSchedule(makeSource("s", formatted(R"(
    target cuda arch=90
    argument x[n={0}, c={2}]
    argument w[o={1}, c={2}]
    stage blocked[n={0}, c={2}] = x[n, c] {{layout=[vector=n, channel=c]}}
    stage product[n={0}, c={1}] sum[i={2}] = blocked[n, i] * w[c, i] {{layout=[vector=n, channel=c]}}
    result y[n={0}, c={1}] = product[n, c]
    schedule
    kernel copy {{ pack product; part {{ chunks lanes=4; store blocked; }} }}
    kernel multiply {{
      part {{
        multiply product warpgroups unit=[row=64, channel=64] slots=3 blocks=1;
        chunks lanes=2;
        own product;
        store y;
      }}
    }})",
                                                                      samples, rows, terms)));
  Module module = lowerSchedule(schedule).module;
  std::string source = printSource(module);
  source.replace(source.find(from), from.size(), to);
  std::unique_ptr<Device> device = openHostDevice(schedule.target, {.checked = false});
  LoadedStep step(*device, module, {.executable = device->compile(module, source)});
  step.write("x", x);
  step.write("w", w);
  step.run();
  return step.read("y");
}

/// Equal signs show a biased rounding.
std::vector<float> positive(int64_t count, const char *name) {
  Random random(0, name);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return 1 + random.symmetric(); });
  return values;
}

TEST(Pieces, ALongSumIsAsExactAsByMultiplyAdds) {
  std::vector<float> x = positive(samples * terms, "x"), w = positive(rows * terms, "w");
  std::vector<double> right(samples * rows);
  std::vector<float> plain(right.size());
  for (int64_t i = 0; i < samples * rows; ++i)
    for (int64_t k = 0; k < terms; ++k) {
      float a = x[i / rows * terms + k], b = w[i % rows * terms + k];
      right[i] += double{a} * b;
      plain[i] = std::fma(a, b, plain[i]);
    }
  auto errorOf = [&](const std::vector<float> &found) {
    double error = 0;
    for (size_t i = 0; i < right.size(); ++i)
      error = std::hypot(error, found[i] - right[i]);
    return error;
  };
  EXPECT_LT(errorOf(multiplied(x, w)), errorOf(plain));
}

TEST(Pieces, TheyKeepEveryBitAndInfinities) {
  std::vector<float> x = positive(samples * terms, "x"), w(rows * terms);
  for (int64_t row = 0; row < rows; ++row)
    w[row * terms + row] = -1;
  x[0] = std::numeric_limits<float>::max(); // It is infinite in bf16.
  x[terms + 1] = INFINITY;
  std::vector<float> y = multiplied(x, w);
  for (int64_t i = 0; i < samples * rows; ++i)
    if (i / rows == 1 && i % rows != 1)
      EXPECT_TRUE(std::isnan(y[i])) << i; // Infinity times zero.
    else
      EXPECT_EQ(y[i], -x[i / rows * terms + i % rows]) << i;

  x[terms + 1] = 1;
  EXPECT_NE(multiplied(x, w, "piece + 1 < PIECES ?", "piece == 2 ? 0 : piece < 2 ?"),
            multiplied(x, w));
}

} // namespace
} // namespace fusec::pieces_test
