// PNG and JPEG files, decoded.
#pragma once

#include "runtime/data/Source.h"

namespace fusec::data {

struct Bitmap {
  int64_t width = 0, height = 0;
  int64_t channels = 0;       ///< Grey, grey and alpha, RGB, or RGBA.
  std::vector<uint8_t> bytes; ///< [h][w][channels]
};

/// Upright, with 8 bits per channel, and with the stored values whatever the colour profile.
Bitmap decodeImage(const Source &source);

} // namespace fusec::data
