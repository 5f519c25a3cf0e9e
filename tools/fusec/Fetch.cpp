// fusec fetch: downloads a data set to where its name is looked up.
#include "runtime/data/Fetch.h"
#include "runtime/files/Files.h"
#include "tools/fusec/Options.h"
#include "tools/fusec/Terminal.h"

#include <llvm/ADT/StringExtras.h>

namespace cl = llvm::cl;

namespace fusec {
namespace {

RemoteSet findSet(const std::string &name) {
  std::vector<std::string> names;
  for (const RemoteSet &set : remoteSets()) {
    if (set.name == name)
      return set;
    names.push_back(set.name);
  }
  throw UsageError(
      formatted("'{}' is none of {}{}", name, llvm::join(names, ", "), suggestion(name, names)));
}

} // namespace

int fetchCommand(const Invocation &invocation) {
  cl::opt<std::string> name(cl::Positional, cl::desc("mnist|fashion-mnist|cifar10"), cl::Required);
  Option<std::string> output("o", "folder", "Put the files here, and not in the user's cache");
  cl::list<std::string> mirrors(
      "mirror", cl::value_desc("url"), cl::cat(commandCategory),
      cl::desc("Use this folder on a server in place of the built-in mirrors; may be repeated"));
  invocation.parse();
  RemoteSet set = findSet(name);
  if (!mirrors.empty())
    set.mirrors.assign(mirrors.begin(), mirrors.end());
  if (!output.given())
    makeUserCacheFolder();
  std::string folder = output.given() ? *output : fetchedSetsFolder() + "/" + set.name;

  std::string current;
  auto progress = [&](const RemoteFile &file, uint64_t received) {
    auto done = static_cast<double>(received), total = static_cast<double>(file.bytes);
    if (std::exchange(current, file.name) != file.name)
      printDiagnostic(formatted("downloading {} ({})", file.name, formatBytes(total)));
    showProgress(set.name, std::min(1.0, done / total), formatBytes(done));
  };
  int downloaded = fetch(set, folder, {progress, printNote});
  printLine("{} is {}in {}; its checksums match", set.name, downloaded ? "" : "already ", folder);
  return 0;
}

} // namespace fusec
