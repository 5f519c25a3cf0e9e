#include "runtime/device/cuda/Libraries.h"

#include "ir/support/Error.h"
#include "runtime/device/Host.h"
#include "runtime/device/cuda/Driver.h"

#include <llvm/ADT/StringExtras.h>

#include <dlfcn.h>
#include <filesystem>
#include <glob.h>

namespace fusec {

using Paths = std::vector<std::string>;

static Paths splitVariable(const char *name) {
  std::string value = environment(name);
  llvm::SmallVector<llvm::StringRef> parts;
  llvm::SplitString(value, parts, ":");
  return {parts.begin(), parts.end()};
}

/// Every `file` below the roots, each of which is a pattern for a toolkit, for the wheels' nvidia/
/// folder or for a folder of libraries.
static Paths filesBelow(const Paths &roots, const std::string &file) {
  Paths files;
  for (const std::string &root : roots) {
    std::string pattern = formatted("{}{{,/lib64,/lib,/*/lib,/extras/CUPTI/lib64}}/{}", root, file);
    glob_t matches{};
    if (glob(pattern.c_str(), GLOB_BRACE, nullptr, &matches) == 0)
      files.insert(files.end(), matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
    globfree(&matches);
  }
  return files;
}

static Paths usualRoots() {
  Paths roots;
  // A wheel puts fusec's module beside NVIDIA's, and the command in their environment's bin/.
  if (Dl_info self; dladdr(reinterpret_cast<void *>(&usualRoots), &self) != 0) {
    std::error_code ignored;
    for (const std::filesystem::path &file :
         {std::filesystem::path(self.dli_fname),
          std::filesystem::read_symlink("/proc/self/exe", ignored)})
      if (file.is_absolute())
        roots.push_back(file.parent_path().string() +
                        "/{..,../lib/python3*/{site,dist}-packages}/nvidia");
  }
  for (const char *variable : {"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"})
    llvm::append_range(roots, splitVariable(variable));
  roots.insert(roots.end(), {FUSEC_CUDA_BUILD_ROOT, "/usr/local/cuda*", "/opt/cuda"});

  Paths prefixes = splitVariable("VIRTUAL_ENV");
  for (const std::string &folder : splitVariable("PATH"))
    if (folder[0] == '/')
      prefixes.push_back(folder + "/..");
  prefixes.push_back(environment("HOME") + "/.local");
  for (const std::string &prefix : prefixes)
    roots.push_back(prefix + "/lib/python3*/{site,dist}-packages/nvidia");
  return roots;
}

/// A CUBIN loads on any driver of its compiler's major version or a later one.
static int newestUsableMajor() {
  constexpr int newestKnown = 13;
  try {
    return std::min(Driver::get().version / 1000, newestKnown);
  } catch (const Error &) {
    return newestKnown;
  }
}

SharedLibrary openCudaLibrary(const std::string &stem,
                              const std::function<void(const SharedLibrary &)> &check) {
  int newest = newestUsableMajor();
  Paths chosenRoots = splitVariable("FUSEC_CUDA_PATH"), names;
  std::string problem;
  for (int major = newest; major >= 12; --major) {
    std::string name = formatted("lib{}.so.{}", stem, major);
    names.push_back(name);
    Paths candidates = filesBelow(chosenRoots.empty() ? usualRoots() : chosenRoots, name);
    if (chosenRoots.empty())
      candidates.insert(candidates.begin(), name);
    for (const std::string &candidate : candidates) {
      bool isThere = candidate != name;
      try {
        SharedLibrary library(candidate);
        library.keepLoaded();
        isThere = true;
        if (check)
          check(library);
        return library;
      } catch (const Error &error) {
        if (isThere)
          problem = " (" + causeOf(error) + ")";
      }
    }
  }
  fail("no {}{} was found{}{}; install the CUDA {} toolkit or run 'pip install -U "
       "nvidia-cuda-{}{}', or "
       "set $FUSEC_CUDA_PATH to the folder that holds it",
       problem.empty() ? "" : "usable ", llvm::join(names, " or "),
       chosenRoots.empty() ? "" : " in $FUSEC_CUDA_PATH", problem, newest, stem,
       newest == 12 ? "-cu12" : "");
}

} // namespace fusec
