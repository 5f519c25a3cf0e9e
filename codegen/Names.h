// C++ identifiers for the names in a kernel.
#pragma once

#include "ir/kernel/Kernel.h"

#include <set>

namespace fusec {

class Names {
public:
  explicit Names(const Kernel &kernel);

  /// The same name always gets the same identifier, and no two get the same.
  const std::string &ofArray(const std::string &name);

private:
  std::set<std::string> taken;
  std::map<std::string, std::string> arrays;
};

} // namespace fusec
