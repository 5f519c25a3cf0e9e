#include "runtime/data/Pixels.h"

#include "ir/support/Error.h"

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
        fail(
            "{}: image {} has the pixel value {}; pixels must be in 0..255 or 0..1, unless --scale "
            "states the value that stands for 1",
            split->path, i / split->shape.size() + 1, value);
  return isBright || (range.isWhole && range.highest > 1) ? 255 : 1;
}

/// The sum of the differences between neighbours in the first samples, if they lie that way.
double roughness(const Samples &samples, int64_t count, Strides stored) {
  auto [channels, height, width] = samples.shape;
  auto value = [&](int64_t at) -> double {
    return samples.reals.empty() ? samples.pixels[at] : samples.reals[at];
  };
  double sum = 0;
  for (int64_t i = 0; i < count * samples.shape.size(); ++i) {
    int64_t x = i % width, y = i / width % height, plane = i / width / height;
    int64_t at = plane / channels * stored.sample + plane % channels * stored.channel +
                 y * stored.row + x * stored.column;
    sum += std::abs(value(at) - value(x > 0 ? at - stored.column : at)) +
           std::abs(value(at) - value(y > 0 ? at - stored.row : at));
  }
  return sum;
}

} // namespace

PixelReader::PixelReader(Samples &samples, std::string path)
    : samples(samples), path(std::move(path)) {
  checkFitsInMemory(this->path,
                    static_cast<double>(samples.count) * static_cast<double>(samples.shape.size()));
  samples.pixels.reserve(samples.count * samples.shape.size());
}

void PixelReader::read(Samples &samples, const std::string &path, bool isUint16,
                       const std::function<void(PixelReader &)> &produce) {
  PixelReader reader(samples, path);
  produce(reader);
  samples = scaledAlone({std::move(samples), path, isUint16}, {});
}

void PixelReader::addBytes(std::string_view bytes) {
  const auto *begin = reinterpret_cast<const uint8_t *>(bytes.data());
  if (samples.reals.empty())
    samples.pixels.insert(samples.pixels.end(), begin, begin + bytes.size());
  else
    samples.reals.insert(samples.reals.end(), begin, begin + bytes.size());
}

void PixelReader::add(double value) {
  if (samples.reals.empty() && value >= 0 && value <= 255 && value == static_cast<int>(value))
    return samples.pixels.push_back(static_cast<uint8_t>(value));
  if (samples.reals.empty()) {
    checkFitsInMemory(path, static_cast<double>(samples.pixels.capacity()) * sizeof(float));
    samples.reals.reserve(samples.pixels.capacity());
    samples.reals.assign(samples.pixels.begin(), samples.pixels.end());
    samples.pixels = std::vector<uint8_t>();
  }
  if (!(std::abs(value) <= std::numeric_limits<float>::max()))
    fail("{}: image {} has a pixel that is {}", path,
         samples.reals.size() / samples.shape.size() + 1, value);
  samples.reals.push_back(static_cast<float>(value));
}

void rescale(Samples &samples, double scale) {
  if (samples.reals.empty() && scale == 255)
    return;
  std::vector<float> values = std::exchange(samples.reals, {});
  values.insert(values.end(), samples.pixels.begin(), samples.pixels.end());
  samples.pixels.clear();
  samples.pixels.reserve(values.size());
  // In 8-bit steps: how far k/255 moves when saved as float16 or with four decimals.
  double tolerance = scale == 1 ? 0.07 : 0;
  for (double value : values) {
    double steps = value * 255 / scale;
    auto nearest = static_cast<uint8_t>(std::clamp(steps + 0.5, 0.0, 255.0));
    if (std::abs(steps - nearest) > tolerance * (nearest != 0))
      break;
    samples.pixels.push_back(nearest);
  }
  if (samples.pixels.size() == values.size())
    return;
  samples.pixels = std::vector<uint8_t>();
  for (float &value : values)
    value = static_cast<float>(value / scale);
  samples.reals = std::move(values);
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
    splits.front()->notes.push_back(
        formatted("{}: the values reach from {:.5g} to {:.5g}, and are {} before the model's mean "
                  "and std apply; "
                  "--scale states another divisor",
                  splits.front()->path, range.lowest, range.highest,
                  scale == 1 ? "left as they are" : formatted("divided by {}", scale)));
  for (StoredSamples *split : splits) {
    // As when only x_train was divided by 255 before it was saved.
    bool isDivided = stated == 0 && scale >= 255 && !split->reals.empty() &&
                     std::ranges::all_of(split->reals, [](float x) { return x >= 0 && x <= 1; });
    if (isDivided)
      split->notes.push_back(split->path + ": these values lie in 0..1, and are left as they are");
    rescale(*split, isDivided ? 1 : scale);
  }
  return isPlain && stated == 0 ? 0 : scale;
}

Samples scaledAlone(StoredSamples samples, const DataRequest &request) {
  settleScale({&samples}, request);
  return std::move(static_cast<Samples &>(samples));
}

void reorder(Samples &samples, Strides stored) {
  ImageShape shape = samples.shape;
  auto reorderValues = [&](auto &values) {
    auto copy = values;
    auto to = values.begin();
    for (int64_t n = 0; to != values.end(); ++n)
      for (int64_t c = 0; c < shape.channels; ++c)
        for (int64_t h = 0; h < shape.height; ++h)
          for (int64_t w = 0; w < shape.width; ++w)
            *to++ =
                copy[n * stored.sample + c * stored.channel + h * stored.row + w * stored.column];
  };
  reorderValues(samples.pixels);
  reorderValues(samples.reals);
}

void settleLayout(StoredSamples &samples, const DataRequest &request) {
  auto [channels, height, width] = samples.shape;
  PixelLayout layout = request.layout();
  if (layout == PixelLayout::ChannelsLast)
    reorder(samples, channelsLast(samples.shape));
  if (layout != PixelLayout::Unstated || channels == 1 || height * width == 1)
    return;
  int64_t count = std::min<int64_t>(samples.count, 200), size = samples.shape.size();
  double chance = 4 / std::sqrt(static_cast<double>(count * size));
  if (roughness(samples, count, channelsLast(samples.shape)) <
      (0.9 - chance) * roughness(samples, count, {size, height * width, width, 1}))
    fail("{}: the shape does not tell where the channels are, and they look interleaved (r, g, b, "
         "r, ...); give --layout hwc if so, or --layout chw for one channel after another",
         samples.path);
  samples.notes.push_back(
      samples.path +
      ": the channels are taken to come one after another; --layout hwc reads them as interleaved");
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
