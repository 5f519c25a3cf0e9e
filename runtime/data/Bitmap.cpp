// libpng and libjpeg report errors by longjmp, so the functions that call setjmp own no objects.
#include "runtime/data/Bitmap.h"

#include "ir/support/Error.h"
#include "runtime/files/Elements.h"

#include <png.h>
// jpeglib.h needs the declarations that png.h has included, and jerror.h needs jpeglib.h.
#include <jpeglib.h>

#include <jerror.h>

#include <array>
#include <csetjmp>
#include <cstring>

namespace fusec::data {
namespace {

constexpr uint64_t maxPixels = 1 << 28;

class PngDecoder {
public:
  explicit PngDecoder(std::string_view bytes) : rest(bytes) {}
  PngDecoder(const PngDecoder &) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png, &info, nullptr); }

  bool decode(Bitmap &bitmap) {
    if (setjmp(png_jmpbuf(png)))
      return false;
    uint64_t fileSize = rest.size();
    png_set_read_fn(png, this, read);
    png_read_info(png, info);
    bitmap.width = png_get_image_width(png, info);
    bitmap.height = png_get_image_height(png, info);
    if (png_get_rowbytes(png, info) * bitmap.height > fileSize * maxDeflateRatio)
      png_error(png, "the file is too small for the size in its header");
    if (static_cast<uint64_t>(bitmap.width * bitmap.height) > maxPixels)
      png_error(png, "the image is too large");
    png_set_expand(png);
    png_set_scale_16(png);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    bitmap.channels = png_get_channels(png, info);
    bitmap.bytes.resize(bitmap.height * bitmap.width * bitmap.channels);
    for (int pass = 0; pass < passes; ++pass)
      for (int64_t row = 0; row < bitmap.height; ++row)
        png_read_row(png, &bitmap.bytes[row * bitmap.width * bitmap.channels], nullptr);
    png_read_end(png, nullptr);
    return true;
  }

  std::string message;

private:
  static void read(png_structp png, png_bytep into, size_t size) {
    std::string_view &rest = static_cast<PngDecoder *>(png_get_io_ptr(png))->rest;
    if (size > rest.size())
      png_error(png, "the file is cut short");
    rest.remove_prefix(rest.copy(reinterpret_cast<char *>(into), size));
  }

  static void onError(png_structp png, const char *text) {
    static_cast<PngDecoder *>(png_get_error_ptr(png))->message = text;
    png_longjmp(png, 1);
  }

  std::string_view rest;
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, onError,
                                           [](png_structp, const char *) {});
  png_infop info = png_create_info_struct(png);
};

/// Cameras store pictures as the sensor saw them, and an Exif tag from 1 to 8 for how to turn them.
int exifOrientation(std::string_view exif) {
  constexpr std::string_view magic("Exif\0\0", 6);
  constexpr size_t orientationTag = 0x112, entryBytes = 12;
  if (!exif.starts_with(magic))
    return 1;
  exif.remove_prefix(magic.size());
  auto number = [&](size_t at, size_t bytes) -> size_t {
    ElementType type{ElementType::Unsigned, bytes, exif.starts_with("MM")};
    return at + bytes <= exif.size() ? static_cast<size_t>(type.decode(&exif[at])) : 0;
  };
  size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i)
    if (size_t entry = directory + 2 + i * entryBytes; number(entry, 2) == orientationTag)
      return static_cast<int>(number(entry + 8, 2));
  return 1;
}

Bitmap turnUpright(Bitmap stored, int orientation) {
  if (orientation < 2 || orientation > 8)
    return stored;
  bool transposes = orientation >= 5;
  bool mirrorsColumns = orientation == 2 || orientation == 3 || orientation >= 7;
  bool mirrorsRows = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Bitmap upright = stored;
  if (transposes)
    std::swap(upright.width, upright.height);
  for (int64_t row = 0; row < stored.height; ++row)
    for (int64_t column = 0; column < stored.width; ++column) {
      int64_t y = mirrorsRows ? stored.height - 1 - row : row;
      int64_t x = mirrorsColumns ? stored.width - 1 - column : column;
      int64_t to = transposes ? x * upright.width + y : y * upright.width + x;
      std::memcpy(&upright.bytes[to * stored.channels],
                  &stored.bytes[(row * stored.width + column) * stored.channels], stored.channels);
    }
  return upright;
}

class JpegDecoder {
public:
  explicit JpegDecoder(std::string_view bytes) : bytes(bytes) {
    jpeg.err = jpeg_std_error(&errors);
    jpeg.client_data = this;
    errors.error_exit = onError;
    errors.emit_message = onWarning;
  }
  JpegDecoder(const JpegDecoder &) = delete;
  ~JpegDecoder() { jpeg_destroy_decompress(&jpeg); }

  bool decode(Bitmap &bitmap) {
    if (setjmp(onFailure))
      return false;
    jpeg_create_decompress(&jpeg);
    jpeg_mem_src(&jpeg, reinterpret_cast<const uint8_t *>(bytes.data()), bytes.size());
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&jpeg, TRUE);
    // Each block of 8 by 8 pixels takes at least a bit.
    uint64_t pixels = uint64_t{jpeg.image_width} * jpeg.image_height;
    if (pixels > maxPixels || pixels > bytes.size() * 8 * 64) {
      message = pixels > maxPixels ? "the image is too large"
                                   : "the file is too small for the size in its header";
      return false;
    }
    if (jpeg_saved_marker_ptr exif = jpeg.marker_list)
      orientation =
          exifOrientation({reinterpret_cast<const char *>(exif->data), exif->data_length});
    jpeg.out_color_space = jpeg.num_components == 1 ? JCS_GRAYSCALE : JCS_RGB;
    jpeg_start_decompress(&jpeg);
    bitmap = {jpeg.output_width, jpeg.output_height, jpeg.output_components};
    bitmap.bytes.resize(pixels * bitmap.channels);
    while (jpeg.output_scanline < jpeg.output_height) {
      JSAMPROW row = &bitmap.bytes[jpeg.output_scanline * bitmap.width * bitmap.channels];
      jpeg_read_scanlines(&jpeg, &row, 1);
    }
    jpeg_finish_decompress(&jpeg);
    return true;
  }

  std::string message;
  int orientation = 1;

private:
  static void onError(j_common_ptr jpeg) {
    auto *decoder = static_cast<JpegDecoder *>(jpeg->client_data);
    std::array<char, JMSG_LENGTH_MAX> text = {};
    jpeg->err->format_message(jpeg, text.data());
    decoder->message = text.data();
    std::longjmp(decoder->onFailure, 1);
  }

  /// After these warnings, libjpeg would make up the rest of the image.
  static void onWarning(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER ||
                      code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC))
      onError(jpeg);
  }

  std::string_view bytes;
  jpeg_decompress_struct jpeg = {};
  jpeg_error_mgr errors = {};
  std::jmp_buf onFailure = {};
};

} // namespace

Bitmap decodeImage(const Source &source) {
  if (!source.fault.empty())
    fail("{}", source.fault);
  if (source.format != Format::Png && source.format != Format::Jpeg)
    fail("{}: the content is neither PNG nor JPEG", source.path);
  std::string bytes = source.open()->takeRest();
  Bitmap bitmap;
  if (source.format == Format::Png) {
    if (PngDecoder decoder(bytes); !decoder.decode(bitmap))
      fail("{}: cannot decode this PNG: {}", source.path, decoder.message);
    return bitmap;
  }
  JpegDecoder decoder(bytes);
  if (!decoder.decode(bitmap))
    fail("{}: cannot decode this JPEG: {}", source.path, decoder.message);
  return turnUpright(std::move(bitmap), decoder.orientation);
}

} // namespace fusec::data
