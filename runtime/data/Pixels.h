// From numbers on any scale and in any order to the pixels of Samples.
#pragma once

#include "runtime/data/Readers.h"

namespace fusec::data {

/// Gathers values as they are: as bytes for as long as they fit, and then as floats.
class PixelReader {
public:
  /// The count and shape of `samples` are set.
  PixelReader(Samples &samples, std::string path);
  /// Fills `samples` with what `produce` passes to add(), and scales them by themselves.
  static void read(Samples &samples, const std::string &path, bool isUint16,
                   const std::function<void(PixelReader &)> &produce);

  void add(double value);
  void addBytes(std::string_view bytes);

private:
  Samples &samples;
  std::string path;
};

/// Divides by `scale`. 8-bit images become bytes on whatever scale they were saved, so that each
/// form of a data set trains to the same weights.
void rescale(Samples &samples, double scale);
/// Rescales all splits alike, with a note in the first. Returns the scale that new data needs, or 0
/// if these are plain images, whose usual forms are told apart without it.
double settleScale(const std::vector<StoredSamples *> &splits, const DataRequest &request);
Samples scaledAlone(StoredSamples samples, const DataRequest &request);

/// Where the elements of the stored array lie.
struct Strides {
  int64_t sample = 0, channel = 0, row = 0, column = 0;
  bool operator==(const Strides &) const = default;
};

inline Strides channelsLast(ImageShape shape) {
  return {shape.size(), 1, shape.width * shape.channels, shape.channels};
}
/// Brings stored pixels into [sample][c][h][w] order.
void reorder(Samples &samples, Strides stored);
/// The same for a file whose shape does not tell where the channels are.
void settleLayout(StoredSamples &samples, const DataRequest &request);

} // namespace fusec::data
