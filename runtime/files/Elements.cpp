#include "runtime/files/Elements.h"

#include <llvm/Support/Endian.h>

#include <bit>
#include <cmath>

namespace fusec {
namespace {

double decodeHalf(uint64_t bits) {
  int exponent = static_cast<int>(bits >> 10 & 0x1f);
  int fraction = static_cast<int>(bits & 0x3ff);
  double magnitude = exponent == 0    ? std::ldexp(fraction, -24)
                     : exponent != 31 ? std::ldexp(fraction + 1024, exponent - 25)
                     : fraction == 0  ? INFINITY
                                      : NAN;
  return bits & 0x8000 ? -magnitude : magnitude;
}

} // namespace

double NumberFormat::decode(const char *element) const {
  if (kind == Float && bytes == 4 && !bigEndian) // Most large files, several times as fast.
    return std::bit_cast<float>(llvm::support::endian::read32le(element));
  uint64_t bits = 0;
  for (size_t i = 0; i < bytes; ++i)
    bits = bits << 8 | static_cast<uint8_t>(element[bigEndian ? i : bytes - 1 - i]);
  if (kind == Unsigned)
    return static_cast<double>(bits);
  if (kind == Signed) {
    size_t unused = 64 - 8 * bytes;
    return static_cast<double>(static_cast<int64_t>(bits << unused) >> unused);
  }
  if (kind == BrainFloat)
    return std::bit_cast<float>(static_cast<uint32_t>(bits << 16));
  if (bytes == 2)
    return decodeHalf(bits);
  if (bytes == 4)
    return std::bit_cast<float>(static_cast<uint32_t>(bits));
  return std::bit_cast<double>(bits);
}

std::optional<int64_t> arrayBytes(std::span<const int64_t> shape, size_t elementBytes) {
  auto bytes = static_cast<int64_t>(elementBytes);
  for (int64_t extent : shape)
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes))
      return std::nullopt;
  return bytes;
}

std::string formatExtents(std::span<const int64_t> shape) {
  std::string text;
  for (int64_t extent : shape)
    text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + text + "]";
}

} // namespace fusec
