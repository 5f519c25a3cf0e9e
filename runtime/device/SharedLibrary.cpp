#include "runtime/device/SharedLibrary.h"

#include "ir/support/Error.h"

#include <dlfcn.h>
#include <link.h>

namespace fusec {

SharedLibrary::SharedLibrary(const std::string &path) {
  void *opened = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!opened)
    fail("{}", dlerror());
  handle.reset(opened, dlclose);
}

std::string SharedLibrary::path() const {
  link_map *map = nullptr;
  return dlinfo(handle.get(), RTLD_DI_LINKMAP, static_cast<void *>(&map)) == 0 ? map->l_name : "";
}

void SharedLibrary::keepLoaded() const { dlopen(path().c_str(), RTLD_NOW | RTLD_NODELETE); }

void *SharedLibrary::symbol(const std::string &name) const {
  void *found = dlsym(handle.get(), name.c_str());
  if (!found)
    fail("{} has no function '{}'", path(), name);
  return found;
}

} // namespace fusec
