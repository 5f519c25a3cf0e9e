// From numbers on any scale and in any order to the pixels and labels of Samples.
#include "runtime/data/Readers.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include <unistd.h>

namespace fusec::data {
namespace {

/// Standardized images stay below this; images on the 0..255 scale do not.
constexpr double highestStandardized = 32;

struct Range {
  double lowest = INFINITY, highest = -INFINITY;
  int64_t count = 0, negative = 0;
  bool isWhole = true;
};

Range rangeOf(const std::vector<StoredSamples *> &splits) {
  Range range;
  for (const StoredSamples *split : splits) {
    for (double value : split->reals) {
      range.lowest = std::min(range.lowest, value);
      range.highest = std::max(range.highest, value);
      range.negative += value < 0;
      range.isWhole = range.isWhole && value == std::floor(value);
    }
    range.count += std::ssize(split->reals) + std::ssize(split->pixels);
    if (split->pixels.empty())
      continue;
    // Plain 8-bit images need no closer look.
    bool isPlain = std::ranges::any_of(split->pixels, [](uint8_t pixel) { return pixel >= 128; });
    range.lowest = std::min<double>(range.lowest, isPlain ? 0 : std::ranges::min(split->pixels));
    range.highest =
        std::max<double>(range.highest, isPlain ? 255 : std::ranges::max(split->pixels));
  }
  return range;
}

double chooseScale(const std::vector<StoredSamples *> &splits, const Range &range) {
  // Resampling overshoots a little on both sides. One bad pixel does not make a signal.
  bool isBright = range.highest > highestStandardized;
  double limit = range.isWhole ? 255 : 320;
  if (range.isWhole ? range.negative > (isBright ? range.count / 100 : 0)
                    : range.lowest < -range.highest / 4)
    return 1;
  if (splits.front()->isUint16 && range.highest > 255)
    return 65535;
  for (const StoredSamples *split : splits)
    for (size_t i = 0; i < split->reals.size(); ++i)
      if (float value = split->reals[i]; value > limit || (range.isWhole && value < 0))
        fail("{}: image {} has the pixel value {}; pixels must be in 0..255 or 0..1, unless "
             "--scale states the value that stands for 1",
             split->path, i / split->shape.size() + 1, value);
  return isBright || (range.isWhole && range.highest > 1) ? 255 : 1;
}

/// The sum of the differences between neighbours in the first values, if they lie `step` apart.
double roughness(const Samples &samples, int64_t count, int64_t step) {
  auto value = [&](int64_t at) -> double {
    return samples.reals.empty() ? samples.pixels[at] : samples.reals[at];
  };
  double sum = 0;
  for (int64_t at = 0, width = samples.shape.width; at < count; ++at) {
    int64_t x = at / step % width, y = at / step / width % samples.shape.height;
    sum += std::abs(value(at) - value(x > 0 ? at - step : at)) +
           std::abs(value(at) - value(y > 0 ? at - step * width : at));
  }
  return sum;
}

void convertToReals(StoredSamples &samples) {
  checkFitsInMemory(samples.path, static_cast<double>(samples.pixels.capacity()) * sizeof(float));
  samples.reals.reserve(samples.pixels.capacity());
  llvm::append_range(samples.reals, std::exchange(samples.pixels, {}));
}

} // namespace

void StoredSamples::reserve() {
  checkFitsInMemory(path, static_cast<double>(count) * static_cast<double>(shape.size()));
  pixels.reserve(count * shape.size());
}

void StoredSamples::addBytes(std::string_view bytes) {
  if (reals.empty())
    llvm::append_range(pixels, llvm::arrayRefFromStringRef(bytes));
  else
    llvm::append_range(reals, llvm::arrayRefFromStringRef(bytes));
}

void StoredSamples::add(double value) {
  if (reals.empty() && value >= 0 && value <= 255 && value == static_cast<int>(value))
    return pixels.push_back(static_cast<uint8_t>(value));
  if (reals.empty())
    convertToReals(*this);
  if (!(std::abs(value) <= std::numeric_limits<float>::max()))
    fail("{}: image {} has a pixel that is {}", path, reals.size() / shape.size() + 1, value);
  reals.push_back(static_cast<float>(value));
}

void rescale(StoredSamples &samples, double scale) {
  if (samples.reals.empty() && scale == 255)
    return;
  convertToReals(samples);
  samples.pixels.reserve(samples.reals.size());
  // In 8-bit steps: how far k/255 moves when saved as float16 or with four decimals.
  double tolerance = scale == 1 ? 0.07 : 0;
  for (double value : samples.reals) {
    double steps = value * 255 / scale;
    auto nearest = static_cast<uint8_t>(std::clamp(steps + 0.5, 0.0, 255.0));
    if (std::abs(steps - nearest) > tolerance * (nearest != 0)) {
      samples.pixels = std::vector<uint8_t>();
      for (float &real : samples.reals)
        real = static_cast<float>(real / scale);
      return;
    }
    samples.pixels.push_back(nearest);
  }
  samples.reals = std::vector<float>();
}

double settleScale(const std::vector<StoredSamples *> &splits, const DataRequest &request) {
  if (splits.front()->isScaled)
    return request.options.scale;
  Range range = rangeOf(splits);
  double stated = request.options.scale, known = stated > 0 ? stated : request.trainedOptions.scale;
  double scale = known > 0 ? known : chooseScale(splits, range);
  bool isPlain = scale == 255 ? range.isWhole && range.lowest >= 0 && range.highest == 255
                              : scale == 1 && range.lowest >= -0.25 && range.highest <= 1.25;
  if (stated == 0 && !isPlain && range.count > 0)
    note(splits.front()->notes,
         "{}: the values reach from {:.5g} to {:.5g}, and are {} before the model's mean and std "
         "apply; --scale states another divisor",
         splits.front()->path, range.lowest, range.highest,
         scale == 1 ? "left as they are" : formatted("divided by {}", scale));
  for (StoredSamples *split : splits) {
    // As when only x_train was divided by 255 before it was saved.
    bool isDivided = stated == 0 && scale >= 255 && !split->reals.empty() &&
                     std::ranges::all_of(split->reals, [](float x) { return x >= 0 && x <= 1; });
    if (isDivided)
      note(split->notes, "{}: these values lie in 0..1, and are left as they are", split->path);
    rescale(*split, isDivided ? 1 : scale);
  }
  return isPlain && stated == 0 ? 0 : scale;
}

void transpose(Samples &samples, int64_t rows, int64_t columns) {
  auto transposeEach = [&](auto &values) {
    for (auto matrix = values.begin(); matrix != values.end(); matrix += rows * columns) {
      std::vector stored(matrix, matrix + rows * columns);
      for (int64_t column = 0; column < columns; ++column)
        for (int64_t row = 0; row < rows; ++row)
          matrix[column * rows + row] = stored[row * columns + column];
    }
  };
  transposeEach(samples.pixels);
  transposeEach(samples.reals);
}

void settleLayout(StoredSamples &samples, PixelLayout layout) {
  auto [channels, height, width] = samples.shape;
  if (layout == PixelLayout::ChannelsLast)
    transpose(samples, height * width, channels);
  if (layout != PixelLayout::Unstated || channels == 1 || height * width == 1)
    return;
  int64_t count = std::min<int64_t>(samples.count, 200) * samples.shape.size();
  double chance = 4 / std::sqrt(static_cast<double>(count));
  if (roughness(samples, count, channels) < (0.9 - chance) * roughness(samples, count, 1))
    fail("{}: the shape does not tell where the channels are, and they look interleaved (r, g, b, "
         "r, ...); give --layout hwc if so, or --layout chw for one channel after another",
         samples.path);
  note(samples.notes,
       "{}: the channels are taken to come one after another; --layout hwc reads them as "
       "interleaved",
       samples.path);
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
    fail("{}: the label is {}, but labels are names, or whole numbers from 0", place(), value);
  return static_cast<int32_t>(value);
}

void setNamedLabels(Samples &samples, const Names &names) {
  std::set<std::string> classes(names.begin(), names.end());
  samples.classNames.assign(classes.begin(), classes.end());
  for (const std::string &name : names)
    samples.labels.push_back(static_cast<int32_t>(
        std::ranges::lower_bound(samples.classNames, name) - samples.classNames.begin()));
}

} // namespace fusec::data
