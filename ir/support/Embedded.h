// Text files that are compiled into the binary: built-in definitions, rule files and preludes.
#pragma once

#include <span>
#include <string_view>

namespace fusec {

struct EmbeddedFile {
  std::string_view path; ///< Below the project root, such as "ir/support/Feed.h".
  std::string_view text;
};

std::span<const EmbeddedFile> embeddedFiles();

/// The text of a file that must exist.
std::string_view embeddedFile(std::string_view path);

} // namespace fusec
