// From numbers on any usual scale to the pixels of Samples.
#pragma once

#include "runtime/data/Dataset.h"

#include <functional>
#include <limits>
#include <string_view>

namespace fusec::data {

/// Keeps 8-bit images as bytes whether they were saved as 0..255 or as 0..1, so that each form of
/// a data set trains to the same weights, and anything else as floats.
class PixelReader {
public:
  /// Fills `samples`, whose count and shape are set. `produce` passes all values to add(), and is
  /// called again if they turn out not to be 8-bit.
  static void read(Samples &samples, const std::string &path, bool isUint16,
                   const std::function<void(PixelReader &)> &produce);

  void add(double value);
  void addBytes(std::string_view bytes);

private:
  enum class Scale { Bytes, Fractions, Other, Reals };

  PixelReader(Samples &samples, const std::string &path) : samples(samples), path(path) {}
  void addByte(double value);
  void rereadAsReals(const std::function<void(PixelReader &)> &produce);
  void stretchOnes();

  Samples &samples;
  const std::string &path;
  Scale scale = Scale::Bytes;
  double divisor = 1;
  int64_t seen = 0, lowestAt = 0, highestAt = 0;
  double lowest = std::numeric_limits<double>::infinity(), highest = -lowest;
  bool allWhole = true;
};

/// Where the elements of the stored array lie.
struct Strides {
  int64_t sample = 0, channel = 0, row = 0, column = 0;
  bool operator==(const Strides &) const = default;
};

/// Brings stored pixels into [sample][c][h][w] order.
void reorder(Samples &samples, Strides stored);

} // namespace fusec::data
