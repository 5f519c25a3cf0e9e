// Libraries that are opened at run time.
#pragma once

#include <memory>
#include <string>

namespace fusec {

class SharedLibrary {
public:
  /// A path, or a name for the system to look up. Throws an Error if it cannot be opened.
  explicit SharedLibrary(const std::string &path);

  /// Sets `function`. Throws an Error if the library lacks it.
  template <typename Function> void find(Function *&function, const std::string &name) const {
    function = reinterpret_cast<Function *>(symbol(name));
  }
  /// Where it was found.
  [[nodiscard]] std::string path() const;
  /// For a library that has threads or exit handlers of its own.
  void keepLoaded() const;

private:
  [[nodiscard]] void *symbol(const std::string &name) const;

  std::shared_ptr<void> handle;
};

} // namespace fusec
