// fmt, with its implementation compiled once and linked statically.
#pragma once

#include <fmt/core.h>

#include <string>

namespace fusec {

std::string formatArguments(fmt::string_view pattern, fmt::format_args arguments);

template <typename... Args>
std::string formatted(fmt::format_string<Args...> pattern, Args &&...arguments) {
  return formatArguments(pattern, fmt::make_format_args(arguments...));
}

/// "812 B", "49.0 KiB", "1.5 GiB".
std::string formatBytes(double bytes);

} // namespace fusec
