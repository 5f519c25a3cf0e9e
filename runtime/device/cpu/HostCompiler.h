// The system's C++ compiler, which the CPU back end runs.
#pragma once

#include "runtime/device/SharedLibrary.h"

#include <vector>

namespace fusec {

class HostCompiler {
public:
  /// $CXX, else the first of c++, g++ and clang++. Throws an Error that says what to install.
  HostCompiler();

  /// Compiles through the user's cache, and sets `cached` to whether that was a hit.
  SharedLibrary compile(const std::string &source, const std::vector<std::string> &flags,
                        bool &cached) const;

  /// "/usr/bin/c++: c++ (Debian 12.2.0-14) 12.2.0"
  [[nodiscard]] std::string description() const;

private:
  /// What it printed. Throws an Error with that text if it fails.
  std::string run(const std::vector<std::string> &arguments) const;

  std::vector<std::string> command;
  std::string version;
};

} // namespace fusec
