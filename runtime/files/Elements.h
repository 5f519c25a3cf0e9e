// The number types that files store.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace fusec {

struct NumberFormat {
  enum Kind { Unsigned, Signed, Float, BrainFloat };
  Kind kind = Unsigned;
  size_t bytes = 1; ///< 1, 2, 4 or 8.
  bool bigEndian = false;

  [[nodiscard]] double decode(const char *element) const;
};

/// The size of an array; nothing if an extent is negative or the size overflows.
std::optional<int64_t> arrayBytes(std::span<const int64_t> shape, size_t elementBytes);

/// "[64, 28, 28]"
std::string formatExtents(std::span<const int64_t> shape);

} // namespace fusec
