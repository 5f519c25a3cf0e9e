// The library's augmentation, in the interpreter. Each pixel of the images is its own number.
#include "ir/language/Model.h"
#include "ir/stage/Interpreter.h"
#include "passes/Pipeline.h"
#include "runtime/train/Starts.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <set>

namespace fusec {
namespace {

class Augmented : public testing::Test {
protected:
  static constexpr int batch = 400, channels = 3, side = 4, size = channels * side * side;

  Augmented() {
    std::iota(order.begin(), order.end(), 0);
    for (int i = 0; i < batch * size; ++i)
      images.push_back(static_cast<float>(i + 1) / (batch * size));
  }

  /// What `expression` of x gives for the first `count` samples.
  std::vector<double> run(const std::string &expression, StepKind kind = StepKind::Train,
                          int count = batch, int pass = 0) {
    std::string text = formatted("x = input(shape=[3, 4, 4])\nseen = {}\noutput seen\n"
                                 "loss seen\ntrain batch={}",
                                 expression, batch);
    Graph model = parseModel(makeSource("test.cnn", text));
    model.outputs.pop_back();
    for (const Pass<Graph> &each : graphPasses()) {
      // The mode is that of `kind`, but the outputs are kept.
      each.run(model, each.name == "choose-mode" ? kind : StepKind::Evaluate);
    }
    Values values;
    Feed feed{.reals = images.data(),
              .order = order.data(),
              .samples = count,
              .batch = batch,
              .pass = pass};
    interpret(lowerToStages(model), values, feed);
    return values.at("output");
  }

  static int at(int n, int c, int h, int w) { return n * size + (c * side + h) * side + w; }
  [[nodiscard]] bool isMirrored(const std::vector<double> &seen, int n) const {
    bool mirrored = seen[at(n, 0, 0, 0)] != images[at(n, 0, 0, 0)];
    for (int i = 0; i < size; ++i)
      EXPECT_EQ(seen[n * size + i], images[n * size + (mirrored ? i ^ (side - 1) : i)]);
    return mirrored;
  }

  std::vector<float> images;
  std::vector<int> order = std::vector<int>(batch);
};

TEST_F(Augmented, LeavesEvaluationAlone) {
  std::vector<double> seen =
      run("mixup(color_jitter(cutout(shift_reflected(alternate_flip(random_flip(x)), 2), 2), 0.5, "
          "0.5, 0.5), mixup_share(x))",
          StepKind::Evaluate, batch, 1);
  EXPECT_EQ(seen, std::vector<double>(images.begin(), images.end()));
}

TEST_F(Augmented, FlipsAtRandomOrByTurns) {
  std::vector<double> random = run("random_flip(x, p=0.25)"), first = run("alternate_flip(x)"),
                      second = run("alternate_flip(x)", StepKind::Train, batch, 1);
  int flipped = 0;
  for (int n = 0; n < batch; ++n) {
    flipped += isMirrored(random, n);
    EXPECT_EQ(isMirrored(first, n), n % 2 == 1);
    EXPECT_EQ(isMirrored(second, n), n % 2 == 0);
  }
  EXPECT_NEAR(flipped, 100, 30);
}

TEST_F(Augmented, ShiftsAreCropsOfTheReflectedImage) {
  constexpr int reflected[] = {2, 1, 0, 1, 2, 3, 2, 1};
  std::vector<double> seen = run("shift_reflected(x, 2)");
  std::set<int> crops;
  for (int n = 0; n < batch; ++n) {
    int matches = 0;
    for (int crop = 0; crop < 25; ++crop) {
      bool same = true;
      for (int i = 0; i < size; ++i)
        same &= seen[n * size + i] ==
                images[at(n, i / 16, reflected[i / 4 % 4 + crop / 5], reflected[i % 4 + crop % 5])];
      matches += same;
      if (same)
        crops.insert(crop);
    }
    EXPECT_EQ(matches, 1) << n;
  }
  EXPECT_EQ(crops.size(), 25);
}

TEST_F(Augmented, CutoutClearsOneSquare) {
  std::vector<double> seen = run("cutout(x, 2)");
  std::set<int> corners;
  for (int n = 0; n < batch; ++n) {
    int last = -1;
    for (int i = 0; i < side * side; ++i)
      last = seen[n * size + i] == 0 ? i : last;
    corners.insert(last);
    for (int i = 0; i < size; ++i) {
      int above = last / 4 - i / 4 % 4, before = last % 4 - i % 4;
      bool inside = above >= 0 && above < 2 && before >= 0 && before < 2;
      EXPECT_EQ(seen[n * size + i], inside ? 0 : images[n * size + i]);
    }
  }
  EXPECT_EQ(corners.size(), 16);
}

TEST_F(Augmented, MixupPairsTheRealSamplesWithSharesFromTheBetaDistribution) {
  constexpr int count = batch - 2;
  std::vector<double> shares = run("mixup_share(x, alpha=0.4)"),
                      seen = run("mixup(x, mixup_share(x, alpha=0.4))", StepKind::Train, count);
  double mean = 0, variance = 0;
  for (int n = 0; n < count; ++n) {
    mean += shares[n] / count;
    variance += std::pow(shares[n] - 0.5, 2) / count;
    for (int i = 0; i < size; ++i)
      EXPECT_NEAR(seen[n * size + i],
                  shares[n] * images[n * size + i] +
                      (1 - shares[n]) * images[(count - 1 - n) * size + i],
                  1e-12);
  }
  EXPECT_NEAR(mean, 0.5, 0.06);
  EXPECT_NEAR(variance, 1 / (4 * (2 * 0.4 + 1)), 0.015);
}

TEST_F(Augmented, ColorJitterBlendsWithBlackTheMeanOrGrey) {
  auto grey = [&](int n, int place) {
    const float *red = &images[n * size + place];
    return 0.2989 * red[0] + 0.587 * red[16] + 0.114 * red[32];
  };
  for (std::string setting : {"brightness", "contrast", "saturation"}) {
    std::vector<double> seen = run("color_jitter(x, " + setting + "=0.5)"), factors;
    for (int n = 1; n < batch / 2; ++n) { // These stay within 0 and 1.
      auto neutral = [&](int i) {
        return setting == "brightness"   ? 0
               : setting == "saturation" ? grey(n, i % 16)
                                         : (grey(n, 7) + grey(n, 8)) / 2;
      };
      double factor = (seen[n * size] - neutral(0)) / (images[n * size] - neutral(0));
      factors.push_back(factor);
      for (int i = 0; i < size; ++i)
        EXPECT_NEAR(seen[n * size + i], neutral(i) + factor * (images[n * size + i] - neutral(i)),
                    1e-6);
    }
    EXPECT_NEAR(std::ranges::min(factors), 0.52, 0.021) << setting;
    EXPECT_NEAR(std::ranges::max(factors), 1.48, 0.021) << setting;
  }
}

TEST(Eigenvectors, AreRowsFromTheLargestValueDown) {
  // 9 on (2, 2, 1) / 3, 0 on (-1, 2, -2) / 3 and -9 on (2, -1, -2) / 3.
  std::vector<float> found = eigenvectors(std::vector<float>{0, 6, 6, 6, 3, 0, 6, 0, -3}, 3);
  std::vector<float> expected = {2, 2, 1, -1, 2, -2, 2, -1, -2};
  for (int row = 0; row < 9; row += 3)
    EXPECT_NEAR(std::abs(std::inner_product(&found[row], &found[row] + 3, &expected[row], 0.0)), 3,
                1e-6);
  EXPECT_THAT(eigenvectors(std::vector<float>{1, 0, 0, 2}, 2), testing::ElementsAre(0, 1, 1, 0));
}

} // namespace
} // namespace fusec
