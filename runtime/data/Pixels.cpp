#include "runtime/data/Pixels.h"

#include "ir/support/Error.h"
#include "runtime/data/Readers.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include <unistd.h>

namespace fusec::data {
namespace {

/// In 8-bit steps: how far k/255 moves when saved as float16 or with four decimals.
constexpr double fractionTolerance = 0.07;
/// Resampling overshoots 255 a little.
constexpr double highestReal = 320;
/// Standardized images stay below this; images on the 0..255 scale do not.
constexpr double highestStandardized = 32;

template <typename T>
void reorderValues(std::vector<T> &values, const Samples &samples, Strides stored) {
  if (values.empty())
    return;
  // Samples that lie one after another are reordered in place, one at a time.
  ImageShape shape = samples.shape;
  bool isInterleaved = stored.sample != shape.size();
  std::vector<T> copy = isInterleaved ? values : std::vector<T>(shape.size());
  T *to = values.data();
  for (int64_t n = 0; n < samples.count; ++n) {
    if (!isInterleaved)
      std::copy_n(to, shape.size(), copy.begin());
    const T *from = copy.data() + (isInterleaved ? n * stored.sample : 0);
    for (int64_t c = 0; c < shape.channels; ++c)
      for (int64_t h = 0; h < shape.height; ++h)
        for (int64_t w = 0; w < shape.width; ++w)
          *to++ = from[c * stored.channel + h * stored.row + w * stored.column];
  }
}

} // namespace

void PixelReader::read(Samples &samples, const std::string &path, bool isUint16,
                       const std::function<void(PixelReader &)> &produce) {
  checkFitsInMemory(path,
                    static_cast<double>(samples.count) * static_cast<double>(samples.shape.size()));
  samples.pixels.reserve(samples.count * samples.shape.size());
  std::optional<PixelReader> reader = PixelReader(samples, path);
  produce(*reader);
  if (isUint16 && reader->highest > 255) {
    samples.notes.push_back(path + ": 16-bit pixels are scaled so that 65535 is 1");
    samples.pixels.clear();
    reader.emplace(PixelReader(samples, path)).divisor = 257;
    produce(*reader);
  }
  if (reader->seen != samples.count * samples.shape.size())
    fail("{}: the file changed while it was being read", path);
  if (reader->scale == Scale::Other) {
    reader->rereadAsReals(produce);
  } else if (reader->scale == Scale::Bytes && reader->highest == 1) {
    samples.notes.push_back(path + ": every pixel is 0 or 1, so 1 is taken as full intensity");
    reader->stretchOnes();
  }
}

void PixelReader::addBytes(std::string_view bytes) {
  auto *begin = reinterpret_cast<const uint8_t *>(bytes.data());
  samples.pixels.insert(samples.pixels.end(), begin, begin + bytes.size());
  if (highest <= 1 && !bytes.empty())
    highest = std::max<double>(highest, *std::max_element(begin, begin + bytes.size()));
  seen += std::ssize(bytes);
}

void PixelReader::add(double value) {
  if (divisor != 1)
    value /= divisor;
  if (scale == Scale::Reals) {
    samples.reals.push_back(static_cast<float>(value));
    return;
  }
  if (!std::isfinite(value))
    fail("{}: image {} has a pixel that is {}", path, seen / samples.shape.size() + 1, value);
  if (value < lowest)
    std::tie(lowest, lowestAt) = std::pair(value, seen);
  if (value > highest)
    std::tie(highest, highestAt) = std::pair(value, seen);
  ++seen;
  if (lowest < 0 || highest > 255)
    scale = Scale::Other;
  if (scale == Scale::Other)
    allWhole = allWhole && value == std::floor(value);
  else
    addByte(value);
}

void PixelReader::addByte(double value) {
  if (scale == Scale::Bytes) {
    if (auto byte = static_cast<uint8_t>(value); byte == value) {
      samples.pixels.push_back(byte);
      return;
    }
    allWhole = false;
    scale = Scale::Fractions;
    stretchOnes();
  }
  double nearest = std::rint(value * 255);
  if (highest > 1 || std::abs(value * 255 - nearest) > fractionTolerance)
    scale = Scale::Other;
  else
    samples.pixels.push_back(static_cast<uint8_t>(nearest));
}

void PixelReader::stretchOnes() {
  for (uint8_t &pixel : samples.pixels)
    pixel = pixel ? 255 : 0;
}

void PixelReader::rereadAsReals(const std::function<void(PixelReader &)> &produce) {
  bool isOnByteScale = highest > highestStandardized || divisor != 1;
  bool isTooHigh = highest > (allWhole ? 255 : highestReal);
  bool isTooLow = lowest < 255 - highestReal || (allWhole && lowest < -1) ||
                  (allWhole && isOnByteScale && lowest < 0);
  if (isTooHigh || isTooLow)
    fail("{}: image {} has the pixel value {}; pixels must be in 0..255 or 0..1", path,
         (isTooHigh ? highestAt : lowestAt) / samples.shape.size() + 1,
         isTooHigh ? highest : lowest);
  if (lowest < 0 || highest > 1)
    samples.notes.push_back(formatted("{}: the pixels range from {:.4g} to {:.4g}, and are {} "
                                      "before the model's mean and std apply",
                                      path, lowest, highest,
                                      isOnByteScale ? "divided by 255" : "left as they are"));
  checkFitsInMemory(path, static_cast<double>(seen) * sizeof(float));
  samples.pixels = std::vector<uint8_t>();
  samples.reals.reserve(seen);
  divisor *= isOnByteScale ? 255 : 1;
  scale = Scale::Reals;
  produce(*this);
  if (std::ssize(samples.reals) != seen)
    fail("{}: the file changed while it was being read", path);
}

void reorder(Samples &samples, Strides stored) {
  auto [channels, height, width] = samples.shape;
  Strides wanted{samples.shape.size(), channels == 1 ? stored.channel : height * width, width, 1};
  if (stored == wanted)
    return;
  reorderValues(samples.pixels, samples, stored);
  reorderValues(samples.reals, samples, stored);
}

std::string formatImageShape(ImageShape shape) {
  return formatted("{}x{}x{}", shape.channels, shape.height, shape.width);
}

void checkFitsInMemory(const std::string &path, double bytes) {
  double memory =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  if (bytes > memory)
    fail("{}: the images take {}, but this machine has {} of memory", path, formatBytes(bytes),
         formatBytes(memory));
}

int32_t wholeLabel(double value, const std::function<std::string()> &place) {
  if (!(value >= 0 && value <= INT32_MAX) || value != std::floor(value))
    fail("{}: the label is {}, but labels are whole numbers from 0", place(), value);
  return static_cast<int32_t>(value);
}

} // namespace fusec::data
