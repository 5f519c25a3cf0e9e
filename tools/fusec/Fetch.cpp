// fusec fetch: downloads a data set to where its name is looked up, or a pretrained model.
#include "runtime/data/Fetch.h"
#include "runtime/files/Files.h"
#include "runtime/files/Python.h"
#include "tools/fusec/Options.h"
#include "tools/fusec/Terminal.h"

#include <llvm/ADT/StringExtras.h>

#include <filesystem>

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
  throw UsageError(formatted("'{}' is none of {} and timm:NAME{}", name, llvm::join(names, ", "),
                             suggestion(name, names)));
}

void fetchTimmModel(const std::string &name, const std::string &path) {
  if (!path.ends_with(".cnn"))
    throw UsageError("a model is fetched into a .cnn file: give -o net.cnn");
  std::string weightsPath = std::filesystem::path(path).replace_extension(".safetensors");
  checkWritable(path);
  checkWritable(weightsPath);
  // The user may have edited the one and trained the other since.
  for (const std::string &file : {path, weightsPath})
    if (std::filesystem::exists(file))
      fail("{} exists; remove it, or give -o another name", file);
  TemporaryFolder folder;
  runPythonScripts("python/data-scripts/fetch_timm.py", folder, {name, path, weightsPath},
                   "fetching a model needs Python 3.10 or newer");
  writeFile(weightsPath, readFile(folder / "weights"));
  writeFile(path, readFile(folder / "model"));
  printLine("{} is in {}, and its weights are in {}", name, path, weightsPath);
}

} // namespace

int fetchCommand(const Invocation &invocation) {
  cl::opt<std::string> name(cl::Positional, cl::desc("mnist|fashion-mnist|cifar10|timm:NAME"),
                            cl::Required);
  Option<std::string> output(
      "o", "path",
      "The folder for a data set, in place of the user's cache; or a model's .cnn file");
  cl::list<std::string> mirrors(
      "mirror", cl::value_desc("url"), cl::cat(commandCategory),
      cl::desc("Use this folder on a server in place of the built-in mirrors; may be repeated"));
  invocation.parse();
  if (llvm::StringRef model = name; model.consume_front("timm:")) {
    if (!mirrors.empty())
      throw UsageError("--mirror is for data sets; timm follows $HF_ENDPOINT");
    fetchTimmModel(model.str(), output.given() ? *output : model.split('.').first.str() + ".cnn");
    return 0;
  }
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
