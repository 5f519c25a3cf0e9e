// Fits decoded images to the model's input, and keeps account of what that took.
#include "ir/support/Error.h"
#include "runtime/data/Bitmap.h"
#include "runtime/data/Pixels.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <valarray>

namespace fusec::data {
namespace {

/// Each change, with the files that it was made to.
using Changes = std::map<std::string, Names>;

/// One channel, [h][w]. The product of two 16-bit values fits.
using Plane = std::valarray<uint32_t>;

/// Lays the colours on the background that they show up against, which it returns.
const char *layOnBackground(std::vector<Plane> &colours, const Plane &alpha, uint32_t white) {
  int64_t brightness = 0;
  for (const Plane &colour : colours)
    for (size_t i = 0; i < alpha.size(); ++i)
      brightness += (int64_t{colour[i]} - (white + 1) / 2) * alpha[i];
  uint32_t background = brightness < 0 ? white : 0;
  for (Plane &colour : colours)
    colour = (colour * alpha + background * (white - alpha) + white / 2) / white;
  return background ? "laid on a white background" : "laid on a black background";
}

/// Resamples the rows to `width` with a triangle filter that widens when shrinking, and transposes
/// the result, so that a second call does the columns.
Plane resampleAndTranspose(const Plane &from, size_t rows, size_t width) {
  Plane to(rows * width);
  size_t columns = from.size() / rows;
  double scale = static_cast<double>(columns) / static_cast<double>(width);
  double radius = std::max(scale, 1.0);
  for (size_t at = 0; at < to.size(); ++at) {
    size_t x = at / rows, y = at % rows;
    double centre = (static_cast<double>(x) + 0.5) * scale - 0.5, sum = 0, total = 0;
    auto first = static_cast<size_t>(std::max(0.0, std::ceil(centre - radius)));
    for (size_t i = first; i < columns && static_cast<double>(i) < centre + radius; ++i) {
      double weight = 1 - std::abs(static_cast<double>(i) - centre) / radius;
      sum += weight * from[y * columns + i];
      total += weight;
    }
    to[at] = std::lround(sum / total);
  }
  return to;
}

std::vector<Plane> fit(const Picture &picture, const std::string &path, ImageShape shape,
                       Misfit misfit, Changes &changes) {
  std::vector<Plane> planes(picture.channels, Plane(picture.height * picture.width));
  for (size_t c = 0; c < planes.size(); ++c)
    for (size_t i = 0; i < planes[c].size(); ++i)
      planes[c][i] = picture.values[i * planes.size() + c];
  if (picture.channels % 2 == 0 && picture.channels != shape.channels) {
    Plane alpha = std::move(planes.back());
    planes.pop_back();
    if (alpha.min() < picture.white)
      changes[layOnBackground(planes, alpha, picture.white)].push_back(path);
  }
  int64_t channels = std::ssize(planes);
  bool needsGrey = channels == 3 && shape.channels == 1;
  bool losesColour = needsGrey && (planes[0] != planes[1] || planes[0] != planes[2]).max();
  bool needsResizing = picture.height != shape.height || picture.width != shape.width;
  bool isConvertible = channels == shape.channels || shape.channels == 1 || shape.channels == 3;
  if (!isConvertible || (misfit == Misfit::Refuse && (losesColour || needsResizing)))
    fail("{}: the image is {}, but the model takes {}; {}change the shape of its input", path,
         formatImageShape({channels, picture.height, picture.width}), formatImageShape(shape),
         isConvertible ? "give --resize to fit the images to it, or " : "");

  if (losesColour)
    changes["converted from colour to grey"].push_back(path);
  if (needsGrey) // ITU-R BT.601's luma.
    planes[0] = (299U * planes[0] + 587U * planes[1] + 114U * planes[2] + 500U) / 1000U;
  if (channels < shape.channels)
    changes["converted from grey to RGB"].push_back(path);
  planes.resize(shape.channels, planes[0]);
  if (needsResizing) {
    changes[formatted("resized to {}x{}", shape.height, shape.width)].push_back(path);
    for (Plane &plane : planes)
      plane = resampleAndTranspose(resampleAndTranspose(plane, picture.height, shape.width),
                                   shape.width, shape.height);
  }
  return planes;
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
      for (size_t next = i; next < std::min(i + filesAtOnce, files.size()); ++next)
        if (files[next]->format == Format::OtherImage)
          others.push_back(*files[next]);
      converted.clear();
      for (const Source &png : convertInPython(others, request))
        converted[png.path] = png;
    }
    const std::string &path = samples.names.emplace_back(files[i]->path);
    Picture picture = decodePicture(converted.contains(path) ? converted[path] : *files[i]);
    // The scale of the training data does not carry over to images of another depth.
    double trained = request.trainedOptions.scale, scale = request.options.scale;
    if (scale == 0 && trained > 1 && (trained > 255) == (picture.white > 255))
      scale = trained;
    if (scale == 0 && picture.white > 255 && std::ranges::max(picture.values) < 16384)
      changes["divided by 65535, and came out dark; --scale states another divisor"].push_back(
          path);
    scale = scale > 0 ? scale : static_cast<double>(picture.white);
    for (const Plane &plane : fit(picture, path, shape, misfit, changes))
      for (uint32_t value : plane)
        pixels.add(value * 255.0 / scale);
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
