// Seeded random models, to compare the back ends with the interpreter.
#pragma once

#include "runtime/train/Random.h"

#include <string>
#include <vector>

namespace fusec {

class Dice : public Random {
public:
  explicit Dice(uint64_t seed, std::string_view purpose = "") : Random(seed, purpose) {}

  /// Both ends are included.
  int between(int low, int high) { return low + static_cast<int>(below(high - low + 1)); }
  bool oneIn(int count) { return below(count) == 0; }
  template <typename T> T pick(std::initializer_list<T> items) {
    return items.begin()[below(items.size())];
  }
};

/// Each layer has a seed of its own, so that any of them can be taken out of a failing model.
struct RandomModel {
  explicit RandomModel(uint64_t seed);
  /// As a .cnn file.
  [[nodiscard]] std::string text() const;

  int channels, height, width, classes;
  int batch;
  int samples; ///< In the batch that is tested, which may be a last and smaller one.
  std::vector<uint64_t> layers;
  uint64_t headSeed, recipeSeed;
};

} // namespace fusec
