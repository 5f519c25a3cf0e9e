// PNG and JPEG files, decoded.
#pragma once

#include "runtime/data/Source.h"

namespace fusec::data {

struct Picture {
  int64_t width = 0, height = 0;
  int64_t channels = 0;         ///< Grey, grey and alpha, RGB, or RGBA.
  int64_t white = 255;          ///< Or 65535.
  std::vector<uint16_t> values; ///< [h][w][channels]
};

/// Upright, and with the stored values whatever the colour profile.
Picture decodePicture(const Source &source);

/// The same with 8 bits per channel.
struct Bitmap {
  int64_t width = 0, height = 0, channels = 0;
  std::vector<uint8_t> bytes;
};
Bitmap decodeImage(const Source &source);

} // namespace fusec::data
