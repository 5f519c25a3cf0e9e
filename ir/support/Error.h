// Source locations, and the one exception type that carries a message for the user.
#pragma once

#include "ir/support/Format.h"

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace fusec {

struct SourceFile {
  std::string path;
  std::string text; ///< UTF-8.
};

struct Location {
  std::shared_ptr<const SourceFile> file;
  size_t offset = 0;

  /// From 1; 0 without a file.
  [[nodiscard]] int line() const;
  /// "file:line:column: severity: message", then the source line and a caret.
  [[nodiscard]] std::string render(const std::string &severity, const std::string &message) const;
};

/// Bad input or a failed check. what() is complete and ready to print.
class Error : public std::runtime_error {
public:
  explicit Error(const std::string &message) : Error(Location{}, message) {}
  Error(const Location &location, const std::string &message)
      : std::runtime_error(location.render("error", message)) {}

  void addNote(const Location &location, const std::string &message) {
    runtime_error::operator=(runtime_error(what() + ("\n" + location.render("note", message))));
  }
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> pattern, Args &&...arguments) {
  throw Error(formatArguments(pattern, fmt::make_format_args(arguments...)));
}

template <typename... Args>
[[noreturn]] void failAt(const Location &location, fmt::format_string<Args...> pattern,
                         Args &&...arguments) {
  throw Error(location, formatArguments(pattern, fmt::make_format_args(arguments...)));
}

/// "; did you mean 'x'?" for the nearest of `known`, or "" when none is near.
std::string suggestion(const std::string &misspelt, const std::vector<std::string> &known);

} // namespace fusec
