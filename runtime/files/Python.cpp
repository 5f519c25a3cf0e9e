#include "runtime/files/Python.h"

#include "ir/support/Embedded.h"
#include "ir/support/Error.h"
#include "runtime/device/Host.h"

#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Path.h>
#include <llvm/Support/Program.h>

namespace fusec {

static std::string defaultPython;

void setDefaultPython(const std::string &path) { defaultPython = path; }

std::string findPython(const std::string &need) {
  using llvm::sys::fs::exists;
  std::string chosen = environment("FUSEC_PYTHON");
  if (chosen.empty() && !defaultPython.empty())
    return defaultPython;
  // Where pip installed the program into a virtual environment, that one's Python comes first.
  std::string folder =
      llvm::sys::path::parent_path(llvm::sys::fs::getMainExecutable("fusec", nullptr)).str();
  if (chosen.empty() && exists(folder + "/../pyvenv.cfg") && exists(folder + "/python3"))
    return folder + "/python3";
  auto path = llvm::sys::findProgramByName(chosen.empty() ? "python3" : chosen);
  if (!path || !llvm::sys::fs::can_execute(*path))
    fail("{}, but {} was not found; install it, or set $FUSEC_PYTHON to one", need,
         chosen.empty() ? "python3" : "$FUSEC_PYTHON, '" + chosen + "',");
  return *path;
}

void runPythonScripts(const std::string &entry, const TemporaryFolder &folder,
                      const std::vector<std::string> &arguments, const std::string &need) {
  namespace paths = llvm::sys::path;
  std::string python = findPython(need), script = folder / paths::filename(entry).str(), problem;
  for (const EmbeddedFile &file : embeddedFiles())
    if (paths::parent_path(file.path) == paths::parent_path(entry))
      writeFile(folder / paths::filename(file.path).str(), file.text);
  std::vector<llvm::StringRef> words{python, script, folder.path()};
  words.insert(words.end(), arguments.begin(), arguments.end());
  int status = llvm::sys::ExecuteAndWait(python, words, {}, {}, 0, 0, &problem);
  if (llvm::sys::fs::exists(folder / "error"))
    fail("{}", readFile(folder / "error"));
  if (status != 0)
    fail("{} failed: {}", python, status < 0 ? problem : formatted("exit status {}", status));
}

} // namespace fusec
