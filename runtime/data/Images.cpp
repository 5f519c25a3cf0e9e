// Fits decoded images to the model's input, and keeps account of what that took.
#include "ir/support/Error.h"
#include "runtime/data/Bitmap.h"
#include "runtime/data/Readers.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace fusec::data {
namespace {

/// Each change, with the files that it was made to.
using Changes = std::map<std::string, std::vector<const Source *>>;

/// Rewrites each pixel with another number of channels.
template <typename Convert> void convertPixels(Bitmap &bitmap, int64_t channels, Convert convert) {
  std::vector<uint8_t> bytes(bitmap.width * bitmap.height * channels);
  for (int64_t i = 0; i < bitmap.width * bitmap.height; ++i)
    for (int64_t c = 0; c < channels; ++c)
      bytes[i * channels + c] =
          static_cast<uint8_t>(convert(&bitmap.bytes[i * bitmap.channels], c));
  bitmap = {bitmap.width, bitmap.height, channels, std::move(bytes)};
}

/// Lays the image on the background that it shows up against. Returns null if it was opaque.
const char *removeAlpha(Bitmap &bitmap) {
  int64_t colours = bitmap.channels - 1, brightness = 0;
  bool isOpaque = true;
  for (size_t at = 0; at < bitmap.bytes.size(); at += bitmap.channels) {
    int64_t alpha = bitmap.bytes[at + colours];
    isOpaque &= alpha == 255;
    for (int64_t c = 0; c < colours; ++c)
      brightness += (bitmap.bytes[at + c] - 128) * alpha;
  }
  int background = brightness < 0 ? 255 : 0;
  convertPixels(bitmap, colours, [&](const uint8_t *pixel, int64_t c) {
    return (pixel[c] * pixel[colours] + background * (255 - pixel[colours]) + 127) / 255;
  });
  return isOpaque     ? nullptr
         : background ? "laid on a white background"
                      : "laid on a black background";
}

bool hasColour(const Bitmap &rgb) {
  for (size_t at = 0; at < rgb.bytes.size(); at += 3)
    if (rgb.bytes[at] != rgb.bytes[at + 1] || rgb.bytes[at] != rgb.bytes[at + 2])
      return true;
  return false;
}

/// Resamples the rows to `width` with a triangle filter that widens when shrinking, and transposes
/// the result, so that a second call does the columns.
Bitmap resampleAndTranspose(const Bitmap &from, int64_t width) {
  Bitmap to{from.height, width, from.channels,
            std::vector<uint8_t>(from.height * width * from.channels)};
  double scale = static_cast<double>(from.width) / static_cast<double>(width),
         radius = std::max(scale, 1.0);
  for (int64_t x = 0; x < width; ++x) {
    double centre = (static_cast<double>(x) + 0.5) * scale - 0.5, total = 0;
    auto first = static_cast<int64_t>(std::max(0.0, std::ceil(centre - radius)));
    std::vector<double> weights;
    for (int64_t i = first; i < from.width && static_cast<double>(i) < centre + radius; ++i)
      total += weights.emplace_back(1 - std::abs(static_cast<double>(i) - centre) / radius);
    for (int64_t y = 0; y < from.height; ++y)
      for (int64_t c = 0; c < from.channels; ++c) {
        double sum = 0;
        for (int64_t i = 0; i < std::ssize(weights); ++i)
          sum += weights[i] * from.bytes[(y * from.width + first + i) * from.channels + c];
        to.bytes[(x * to.width + y) * to.channels + c] =
            static_cast<uint8_t>(std::lround(sum / total));
      }
  }
  return to;
}

Bitmap decodeFitted(const Source &file, ImageShape shape, Misfit misfit, Changes &changes) {
  Bitmap bitmap = decodeImage(file);
  if (bitmap.channels % 2 == 0 && bitmap.channels != shape.channels)
    if (const char *change = removeAlpha(bitmap))
      changes[change].push_back(&file);
  bool losesColour = bitmap.channels == 3 && shape.channels == 1 && hasColour(bitmap);
  bool needsResizing = bitmap.height != shape.height || bitmap.width != shape.width;
  bool isConvertible =
      bitmap.channels == shape.channels || shape.channels == 1 || shape.channels == 3;
  if (!isConvertible || (misfit == Misfit::Refuse && (losesColour || needsResizing)))
    fail("{}: the image is {}, but the model takes {}; convert the images or change the shape of "
         "its input",
         file.path, formatImageShape({bitmap.channels, bitmap.height, bitmap.width}),
         formatImageShape(shape));

  if (losesColour)
    changes["converted from colour to grey"].push_back(&file);
  if (bitmap.channels == 3 && shape.channels == 1) // ITU-R BT.601's luma.
    convertPixels(bitmap, 1, [](const uint8_t *rgb, int64_t) {
      return (299 * rgb[0] + 587 * rgb[1] + 114 * rgb[2] + 500) / 1000;
    });
  if (bitmap.channels == 1 && shape.channels == 3) {
    changes["converted from grey to RGB"].push_back(&file);
    convertPixels(bitmap, 3, [](const uint8_t *grey, int64_t) { return *grey; });
  }
  if (!needsResizing)
    return bitmap;
  changes[formatted("resized to {}x{}", shape.height, shape.width)].push_back(&file);
  return resampleAndTranspose(resampleAndTranspose(bitmap, shape.width), shape.height);
}

} // namespace

Samples readImages(const std::vector<const Source *> &files, ImageShape shape, Misfit misfit) {
  Samples samples{shape, std::ssize(files)};
  Changes changes;
  for (const Source *file : files) {
    Bitmap bitmap = decodeFitted(*file, shape, misfit, changes);
    if (samples.pixels.empty()) {
      checkFitsInMemory(file->path,
                        static_cast<double>(samples.count) * static_cast<double>(shape.size()));
      samples.pixels.reserve(samples.count * shape.size());
    }
    for (int64_t c = 0; c < shape.channels; ++c)
      for (int64_t at = c; at < shape.size(); at += shape.channels)
        samples.pixels.push_back(bitmap.bytes[at]);
    samples.names.push_back(file->path);
  }
  for (const auto &[change, changed] : changes)
    samples.notes.push_back(changed.size() == 1
                                ? formatted("{} was {}", changed.front()->path, change)
                                : formatted("{} and {} more were {}", changed.front()->path,
                                            changed.size() - 1, change));
  return samples;
}

} // namespace fusec::data
