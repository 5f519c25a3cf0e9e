// How long work speaks to whoever started it: a terminal, or Python.
#pragma once

#include <functional>
#include <string>

namespace fusec {

struct Observer {
  /// What the user should know.
  std::function<void(const std::string &)> note = [](const std::string &) {};
  /// What has been done.
  std::function<void(const std::string &)> log = [](const std::string &) {};
  std::function<void(const std::string &label, double fraction, const std::string &detail)>
      progress = [](const std::string &, double, const std::string &) {};
};

} // namespace fusec
