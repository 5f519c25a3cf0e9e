#define FMT_HEADER_ONLY
#include "ir/support/Format.h"

#include <fmt/format.h>

namespace fusec {

std::string formatArguments(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string formatBytes(double bytes) {
  if (bytes < 1024)
    return formatted("{:.0f} B", bytes);
  for (const char *unit : {"KiB", "MiB", "GiB"}) {
    bytes /= 1024;
    if (bytes < 1024)
      return formatted("{:.1f} {}", bytes, unit);
  }
  return formatted("{:.1f} TiB", bytes / 1024);
}

} // namespace fusec
