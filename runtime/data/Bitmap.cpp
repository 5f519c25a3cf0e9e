// libpng and libjpeg are linked in, so that these two formats are read on any machine. Their error
// handlers must not return, and throw.
#include "runtime/data/Bitmap.h"

#include "ir/support/Error.h"

#include <llvm/ADT/ScopeExit.h>

#include <libexif/exif-data.h>
#include <png.h>
// jpeglib.h needs the declarations that png.h has included, and jerror.h needs jpeglib.h.
#include <jpeglib.h>

#include <jerror.h>

#include <algorithm>

namespace fusec::data {
namespace {

void checkPixels(uint64_t pixels, uint64_t mostForFile) {
  if (pixels > mostForFile || pixels > 1 << 28)
    throw std::runtime_error(pixels > mostForFile
                                 ? "the file is too small for the size in its header"
                                 : "the image is too large");
}

Picture decodePng(std::string_view rest) {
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
  Picture picture{png_get_image_width(png, info), png_get_image_height(png, info)};
  int bits = png_get_bit_depth(png, info);
  checkPixels(picture.width * picture.height, rest.size() * maxDeflateRatio * 8 / bits);
  png_set_expand_16(png);
  png_set_swap(png);
  int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  picture.channels = png_get_channels(png, info);
  picture.values.resize(picture.height * picture.width * picture.channels);
  for (int64_t row = 0; row < passes * picture.height; ++row)
    png_read_row(png,
                 reinterpret_cast<png_bytep>(
                     &picture.values[row % picture.height * picture.width * picture.channels]),
                 nullptr);
  png_read_end(png, nullptr);
  picture.white = bits == 16 ? 65535 : 255;
  for (uint16_t &value : picture.values)
    value &= picture.white; // Expansion has repeated an 8-bit value in both bytes.
  return picture;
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

Picture decodeJpeg(std::string_view bytes) {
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
  Picture picture{transposes ? height : width, transposes ? width : height,
                  isCmyk ? 3 : jpeg.output_components};
  picture.values.resize(width * height * picture.channels);
  std::vector<JSAMPLE> line(width * jpeg.output_components);
  for (int64_t row = 0; row < height; ++row) {
    JSAMPROW pixel = line.data();
    jpeg_read_scanlines(&jpeg, &pixel, 1);
    for (int64_t column = 0; column < width; ++column, pixel += jpeg.output_components) {
      int64_t y = mirrorsRows ? height - 1 - row : row,
              x = mirrorsColumns ? width - 1 - column : column;
      uint16_t *to =
          &picture.values[(transposes ? x * height + y : y * width + x) * picture.channels];
      for (int64_t c = 0; c < picture.channels; ++c) // CMYK is stored inverted.
        to[c] = isCmyk ? (pixel[c] * pixel[3] + 127) / 255 : pixel[c];
    }
  }
  jpeg_finish_decompress(&jpeg);
  return picture;
}

} // namespace

Picture decodePicture(const Source &source) {
  if (!source.fault.empty())
    fail("{}", source.fault);
  if (source.format != Format::Png && source.format != Format::Jpeg)
    fail("{}: the content is not PNG, JPEG, BMP, WebP, TIFF, GIF or PGM", source.path);
  std::string bytes = source.open()->takeRest();
  try {
    return source.format == Format::Png ? decodePng(bytes) : decodeJpeg(bytes);
  } catch (const std::runtime_error &error) {
    fail("{}: cannot decode this {}: {}", source.path,
         source.format == Format::Png ? "PNG" : "JPEG", error.what());
  }
}

Bitmap decodeImage(const Source &source) {
  auto [width, height, channels, white, values] = decodePicture(source);
  for (uint16_t &value : values)
    value = (value * int64_t{255} + white / 2) / white;
  return {width, height, channels, {values.begin(), values.end()}};
}

} // namespace fusec::data
