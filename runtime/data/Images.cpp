// Image files, decoded and fitted to the model's input. libpng and libjpeg are linked in, so that
// these two formats are read on any machine. Their error handlers must not return, and throw.
#include "runtime/data/Readers.h"

#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/Endian.h>

#include <libexif/exif-data.h>
#include <png.h>
// jpeglib.h needs the declarations that png.h has included, and jerror.h needs jpeglib.h.
#include <jpeglib.h>

#include <jerror.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <valarray>

namespace fusec::data {
namespace {

/// One channel, [h][w]. The product of two 16-bit values fits.
using Plane = std::valarray<uint32_t>;

/// Upright, and with the stored values whatever the colour profile.
struct Bitmap {
  int64_t width = 0, height = 0;
  std::vector<Plane> planes; ///< Grey, grey and alpha, RGB, or RGBA.
  uint32_t white = 255;      ///< Or 65535.
};

/// Each change, with the files that it was made to.
using Changes = std::map<std::string, Names>;

void checkPixels(uint64_t pixels, uint64_t mostForFile) {
  if (pixels > mostForFile)
    throw std::runtime_error("the file is too small for the size in its header");
  if (pixels > 1 << 28)
    throw std::runtime_error("the image is too large");
}

Bitmap decodePng(std::string_view rest) {
  png_structp png = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr,
      [](png_structp, const char *text) { throw std::runtime_error(text); },
      [](png_structp, const char *) {});
  png_infop info = png_create_info_struct(png);
  auto destroy = llvm::make_scope_exit([&] { png_destroy_read_struct(&png, &info, nullptr); });
  png_set_read_fn(png, &rest, [](png_structp png, png_bytep into, size_t size) {
    auto &rest = *static_cast<std::string_view *>(png_get_io_ptr(png));
    if (size > rest.size())
      png_error(png, "the file is cut short");
    rest.remove_prefix(rest.copy(reinterpret_cast<char *>(into), size));
  });
  png_read_info(png, info);
  int64_t width = png_get_image_width(png, info), height = png_get_image_height(png, info);
  int bits = png_get_bit_depth(png, info);
  checkPixels(width * height, rest.size() * 1032 * 8 / bits); // Deflate packs at most 1032 to 1.
  png_set_expand(png);
  int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  size_t rowBytes = png_get_rowbytes(png, info), channels = png_get_channels(png, info);
  std::vector<png_byte> bytes(height * rowBytes);
  for (int64_t row = 0; row < passes * height; ++row)
    png_read_row(png, &bytes[row % height * rowBytes], nullptr);
  png_read_end(png, nullptr);
  Bitmap bitmap{width, height, {channels, Plane(width * height)}, bits == 16 ? 65535U : 255U};
  for (int64_t pixel = 0, at = 0; pixel < width * height; ++pixel)
    for (Plane &plane : bitmap.planes)
      plane[pixel] = bits == 16 ? llvm::support::endian::read16be(&bytes[2 * at++]) : bytes[at++];
  return bitmap;
}

void throwJpegError(j_common_ptr jpeg) {
  char text[JMSG_LENGTH_MAX] = {};
  jpeg->err->format_message(jpeg, text);
  throw std::runtime_error(text);
}

/// Cameras store pictures as the sensor saw them, and an Exif tag from 1 to 8 for how to turn them.
int orientationOf(jpeg_saved_marker_ptr marker) {
  for (; marker; marker = marker->next) {
    std::unique_ptr<ExifData, void (*)(ExifData *)> exif(
        exif_data_new_from_data(marker->data, marker->data_length), exif_data_unref);
    if (ExifEntry *tag = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
        tag && tag->size >= 2)
      return exif_get_short(tag->data, exif_data_get_byte_order(exif.get()));
  }
  return 1;
}

Bitmap decodeJpeg(std::string_view bytes) {
  jpeg_error_mgr errors = {};
  jpeg_decompress_struct jpeg = {.err = jpeg_std_error(&errors)};
  errors.error_exit = throwJpegError;
  errors.emit_message = [](j_common_ptr jpeg, int level) {
    // After these warnings, libjpeg would make up the rest of the image.
    if (int code = jpeg->err->msg_code;
        level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER ||
                      code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC))
      throwJpegError(jpeg);
  };
  jpeg_create_decompress(&jpeg);
  auto destroy = llvm::make_scope_exit([&] { jpeg_destroy_decompress(&jpeg); });
  jpeg_mem_src(&jpeg, reinterpret_cast<const uint8_t *>(bytes.data()), bytes.size());
  jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(&jpeg, TRUE);
  int64_t width = jpeg.image_width, height = jpeg.image_height;
  checkPixels(width * height, bytes.size() * 8 * 64); // A block of 8 by 8 takes at least a bit.
  int turn = orientationOf(jpeg.marker_list);
  bool transposes = turn >= 5 && turn <= 8, isCmyk = jpeg.out_color_space == JCS_CMYK;
  bool mirrorsColumns = turn == 2 || turn == 3 || turn == 7 || turn == 8;
  bool mirrorsRows = turn == 3 || turn == 4 || turn == 6 || turn == 7;
  jpeg_start_decompress(&jpeg);
  Bitmap bitmap{transposes ? height : width, transposes ? width : height};
  bitmap.planes.resize(isCmyk ? 3 : jpeg.output_components, Plane(width * height));
  std::vector<JSAMPLE> line(width * jpeg.output_components);
  for (int64_t row = 0; row < height; ++row) {
    JSAMPROW pixel = line.data();
    jpeg_read_scanlines(&jpeg, &pixel, 1);
    for (int64_t column = 0; column < width; ++column, pixel += jpeg.output_components) {
      int64_t y = mirrorsRows ? height - 1 - row : row;
      int64_t x = mirrorsColumns ? width - 1 - column : column;
      int64_t at = transposes ? x * height + y : y * width + x;
      for (size_t c = 0; c < bitmap.planes.size(); ++c) // CMYK is stored inverted.
        bitmap.planes[c][at] = isCmyk ? (pixel[c] * pixel[3] + 127) / 255 : pixel[c];
    }
  }
  jpeg_finish_decompress(&jpeg);
  return bitmap;
}

Bitmap decodeImage(const Source &source) {
  if (!source.fault.empty())
    fail("{}", source.fault);
  if (source.format != Format::Png && source.format != Format::Jpeg)
    fail("{}: the content is not PNG, JPEG, BMP, WebP, TIFF, GIF or PGM", source.path);
  std::string bytes = source.open().takeRest();
  try {
    return source.format == Format::Png ? decodePng(bytes) : decodeJpeg(bytes);
  } catch (const std::runtime_error &error) {
    fail("{}: cannot decode this {}: {}", source.path,
         source.format == Format::Png ? "PNG" : "JPEG", error.what());
  }
}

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

void fit(Bitmap &bitmap, const std::string &path, ImageShape shape, bool mayAdapt,
         Changes &changes) {
  std::vector<Plane> &planes = bitmap.planes;
  if (planes.size() % 2 == 0 && std::ssize(planes) != shape.channels) {
    Plane alpha = std::move(planes.back());
    planes.pop_back();
    if (alpha.min() < bitmap.white)
      changes[layOnBackground(planes, alpha, bitmap.white)].push_back(path);
  }
  int64_t channels = std::ssize(planes);
  bool needsGrey = channels == 3 && shape.channels == 1;
  bool losesColour = needsGrey && (planes[0] != planes[1] || planes[0] != planes[2]).max();
  bool needsResizing = bitmap.height != shape.height || bitmap.width != shape.width;
  bool isConvertible = channels == shape.channels || shape.channels == 1 || shape.channels == 3;
  if (!isConvertible || (!mayAdapt && (losesColour || needsResizing)))
    fail("{}: the image is {}, but the model takes {}; {}change the shape of its input", path,
         formatImageShape({channels, bitmap.height, bitmap.width}), formatImageShape(shape),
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
      plane = resampleAndTranspose(resampleAndTranspose(plane, bitmap.height, shape.width),
                                   shape.width, shape.height);
  }
}

} // namespace

StoredSamples readImages(const std::vector<Source> &files, const Names &classes,
                         const DataRequest &request) {
  constexpr size_t filesAtOnce = 1000; // Starting Python takes as long as converting many images.
  StoredSamples samples{{request.shape, std::ssize(files)}, files.front().path};
  samples.isScaled = true;
  samples.reserve();
  setNamedLabels(samples, classes);
  Changes changes;
  std::map<std::string, Source> converted;
  for (size_t i = 0; i < files.size(); ++i) {
    if (i % filesAtOnce == 0) {
      std::vector<Source> others;
      for (size_t next = i; next < std::min(i + filesAtOnce, files.size()); ++next)
        if (files[next].format == Format::OtherImage)
          others.push_back(files[next]);
      converted.clear();
      for (const Source &png : convertInPython(others, request))
        converted[png.path] = png;
    }
    const std::string &path = samples.names.emplace_back(files[i].path);
    Bitmap bitmap = decodeImage(converted.contains(path) ? converted[path] : files[i]);
    if (bitmap.white > 255)
      samples.type = StoredType::Uint16;
    // The scale of the training data does not carry over to images of another depth.
    double trained = request.trainedOptions.scale, scale = request.options.scale;
    if (scale == 0 && trained > 1 && (trained > 255) == (bitmap.white > 255))
      scale = trained;
    auto isDark = [](const Plane &plane) { return plane.max() < 16384; };
    if (scale == 0 && bitmap.white > 255 && std::ranges::all_of(bitmap.planes, isDark))
      changes["divided by 65535, and came out dark; --scale states another divisor"].push_back(
          path);
    scale = scale > 0 ? scale : bitmap.white;
    fit(bitmap, path, request.shape, request.options.resize, changes);
    for (const Plane &plane : bitmap.planes)
      for (uint32_t value : plane)
        samples.add(value * 255.0 / scale);
  }
  rescale(samples, 255);
  for (const auto &[change, changed] : changes)
    note(samples.notes, "{} {} {}", changed.front(),
         changed.size() == 1 ? "was" : formatted("and {} more were", changed.size() - 1), change);
  return samples;
}

} // namespace fusec::data
