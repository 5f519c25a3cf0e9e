// Fits decoded images to the model's input, and keeps account of what that took.
#include "ir/support/Error.h"
#include "runtime/data/Bitmap.h"
#include "runtime/data/Pixels.h"

#include <llvm/ADT/ArrayRef.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace fusec::data {
namespace {

/// Each change, with the files that it was made to.
using Changes = std::map<std::string, std::vector<std::string>>;

/// Rewrites each pixel with another number of channels.
template <typename Convert>
void convertPixels(Picture &picture, int64_t channels, Convert convert) {
  std::vector<uint16_t> values(picture.width * picture.height * channels);
  for (int64_t i = 0; i < picture.width * picture.height; ++i)
    for (int64_t c = 0; c < channels; ++c)
      values[i * channels + c] =
          static_cast<uint16_t>(convert(&picture.values[i * picture.channels], c));
  picture = {picture.width, picture.height, channels, picture.white, std::move(values)};
}

/// Lays the image on the background that it shows up against. Returns null if it was opaque.
const char *removeAlpha(Picture &picture) {
  int64_t colours = picture.channels - 1, white = picture.white, brightness = 0;
  bool isOpaque = true;
  for (size_t at = 0; at < picture.values.size(); at += picture.channels) {
    int64_t alpha = picture.values[at + colours];
    isOpaque &= alpha == white;
    for (int64_t c = 0; c < colours; ++c)
      brightness += (picture.values[at + c] - (white + 1) / 2) * alpha;
  }
  int64_t background = brightness < 0 ? white : 0;
  convertPixels(picture, colours, [&](const uint16_t *pixel, int64_t c) {
    return (int64_t{pixel[c]} * pixel[colours] + background * (white - pixel[colours]) +
            white / 2) /
           white;
  });
  return isOpaque     ? nullptr
         : background ? "laid on a white background"
                      : "laid on a black background";
}

bool hasColour(const Picture &rgb) {
  for (size_t at = 0; at < rgb.values.size(); at += 3)
    if (rgb.values[at] != rgb.values[at + 1] || rgb.values[at] != rgb.values[at + 2])
      return true;
  return false;
}

/// Resamples the rows to `width` with a triangle filter that widens when shrinking, and transposes
/// the result, so that a second call does the columns.
Picture resampleAndTranspose(const Picture &from, int64_t width) {
  Picture to{from.height, width, from.channels, from.white,
             std::vector<uint16_t>(from.height * width * from.channels)};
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
          sum += weights[i] * from.values[(y * from.width + first + i) * from.channels + c];
        to.values[(x * to.width + y) * to.channels + c] =
            static_cast<uint16_t>(std::lround(sum / total));
      }
  }
  return to;
}

Picture decodeFitted(const Source &file, ImageShape shape, Misfit misfit, Changes &changes) {
  Picture picture = decodePicture(file);
  if (picture.channels % 2 == 0 && picture.channels != shape.channels)
    if (const char *change = removeAlpha(picture))
      changes[change].push_back(file.path);
  bool losesColour = picture.channels == 3 && shape.channels == 1 && hasColour(picture);
  bool needsResizing = picture.height != shape.height || picture.width != shape.width;
  bool isConvertible =
      picture.channels == shape.channels || shape.channels == 1 || shape.channels == 3;
  if (!isConvertible || (misfit == Misfit::Refuse && (losesColour || needsResizing)))
    fail("{}: the image is {}, but the model takes {}; {}change the shape of its input", file.path,
         formatImageShape({picture.channels, picture.height, picture.width}),
         formatImageShape(shape),
         isConvertible ? "give --resize to fit the images to it, or " : "");

  if (losesColour)
    changes["converted from colour to grey"].push_back(file.path);
  if (picture.channels == 3 && shape.channels == 1) // ITU-R BT.601's luma.
    convertPixels(picture, 1, [](const uint16_t *rgb, int64_t) {
      return (299 * rgb[0] + 587 * rgb[1] + 114 * rgb[2] + 500) / 1000;
    });
  if (picture.channels == 1 && shape.channels == 3) {
    changes["converted from grey to RGB"].push_back(file.path);
    convertPixels(picture, 3, [](const uint16_t *grey, int64_t) { return *grey; });
  }
  if (!needsResizing)
    return picture;
  changes[formatted("resized to {}x{}", shape.height, shape.width)].push_back(file.path);
  return resampleAndTranspose(resampleAndTranspose(picture, shape.width), shape.height);
}

} // namespace

Samples readImages(const std::vector<const Source *> &files, ImageShape shape, Misfit misfit,
                   const DataRequest &request) {
  constexpr size_t filesAtOnce = 1000; // Starting Python takes as long as converting many images.
  Samples samples{shape, std::ssize(files)};
  PixelReader pixels(samples, files.empty() ? "" : files.front()->path);
  Changes changes;
  std::map<std::string, Source> converted;
  for (size_t i = 0; i < files.size(); ++i) {
    if (i % filesAtOnce == 0) {
      std::vector<Source> others;
      for (const Source *file :
           llvm::ArrayRef<const Source *>(files).drop_front(i).take_front(filesAtOnce))
        if (file->format == Format::OtherImage)
          others.push_back(*file);
      converted.clear();
      for (const Source &png : convertInPython(others, request))
        converted[png.path] = png;
    }
    const std::string &path = samples.names.emplace_back(files[i]->path);
    Picture picture = decodeFitted(converted.contains(path) ? converted[path] : *files[i], shape,
                                   misfit, changes);
    // The scale of the training data does not carry over to images of another depth.
    double trained = request.trainedOptions.scale, scale = request.options.scale;
    if (scale == 0 && trained > 1 && (trained > 255) == (picture.white > 255))
      scale = trained;
    if (scale == 0 && picture.white > 255 && std::ranges::max(picture.values) < 16384)
      changes["divided by 65535, and came out dark; --scale states another divisor"].push_back(
          path);
    scale = scale > 0 ? scale : static_cast<double>(picture.white);
    for (int64_t c = 0; c < shape.channels; ++c)
      for (int64_t at = c; at < shape.size(); at += shape.channels)
        pixels.add(picture.values[at] * 255.0 / scale);
  }
  rescale(samples, 255);
  for (const auto &[change, changed] : changes)
    samples.notes.push_back(
        changed.size() == 1
            ? formatted("{} was {}", changed.front(), change)
            : formatted("{} and {} more were {}", changed.front(), changed.size() - 1, change));
  return samples;
}

} // namespace fusec::data
