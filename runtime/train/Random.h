// Random numbers that are the same with every standard library.
#pragma once

#include <cstdint>
#include <string_view>

namespace fusec {

/// SplitMix64.
class Random {
public:
  /// Each purpose has a stream of its own, so that one use does not shift another.
  Random(uint64_t seed, std::string_view purpose) : state(seed) {
    for (char c : purpose)
      state = next() + static_cast<unsigned char>(c);
    state = next();
  }

  uint64_t next() {
    uint64_t bits = state += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }
  /// In [0, bound).
  uint64_t below(uint64_t bound) { return static_cast<__uint128_t>(next()) * bound >> 64; }
  /// In [-1, 1).
  double symmetric() { return static_cast<double>(next() >> 11) * 0x1p-52 - 1; }

private:
  uint64_t state;
};

} // namespace fusec
