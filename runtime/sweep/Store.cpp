#include "runtime/sweep/Store.h"

#include "runtime/files/Files.h"
#include "runtime/sweep/Formats.h"

#include <llvm/ADT/StringExtras.h>

#include <filesystem>

namespace fusec::sweep {

/// Null if the file is missing, damaged or another run's.
static std::shared_ptr<const SavedTensors> readOwn(const std::string &path,
                                                   const std::string &key) {
  try {
    auto saved = std::make_shared<SavedTensors>(readSafetensors(path));
    return saved->metadata[runKeyEntry] == key ? saved : nullptr;
  } catch (const Error &) {
    return nullptr;
  }
}

std::optional<Record> RunFiles::load(const Metadata &data) const {
  if (std::error_code ignored; !std::filesystem::exists(record, ignored))
    return {};
  std::optional<Record> saved = parseRecord(readFile(record), record);
  if (!saved || !saved->ended || !saved->divergence.empty())
    return saved;
  if (!samples.empty() && !readOwn(samples, key))
    return {};
  if (weights.empty())
    return saved;
  std::shared_ptr<const SavedTensors> kept = readOwn(weights, key);
  Metadata recorded = kept ? kept->metadata : Metadata();
  std::erase_if(recorded, [](const auto &entry) {
    return !entry.first.starts_with("class.") && !entry.first.starts_with("data.");
  });
  return kept && recorded == data ? saved : std::nullopt;
}

std::shared_ptr<const SavedTensors> RunFiles::loadCheckpoint() const {
  return readOwn(checkpoint, key);
}

void RunFiles::save(const Outcome &outcome) const {
  // Weights of another run under this one's name would pass for its own.
  if (std::error_code ignored; !outcome.record.divergence.empty())
    for (const std::string *path : {&weights, &samples})
      std::filesystem::remove(*path, ignored);
  for (auto [path, bytes] : {std::pair(&weights, &outcome.weights),
                             {&samples, &outcome.samples},
                             {&checkpoint, &outcome.checkpoint}})
    if (!bytes->empty())
      writeFile(*path, *bytes);
  writeFile(record, printRecord(outcome.record));
  if (outcome.record.ended)
    removeCheckpoint();
}

void RunFiles::removeCheckpoint() const {
  std::error_code ignored;
  std::filesystem::remove(checkpoint, ignored);
}

Store::Store(Folders wanted) : folders(std::move(wanted)) {
  bool inCache = folders.runs.empty();
  if (inCache) {
    makeUserCacheFolder();
    folders.runs = userCacheFolder() + "/runs";
  }
  for (const std::string *folder : {&folders.runs, &folders.weights, &folders.logits}) {
    if (folder->empty())
      continue;
    std::error_code problem;
    std::filesystem::create_directories(*folder, problem);
    if (problem)
      fail("cannot make the folder {}: {}{}", *folder, problem.message(),
           inCache && folder == &folders.runs ? "; name another for the runs with --checkpoint"
                                              : "; a sweep writes a file for each run");
    checkWritable(*folder + "/run");
  }
}

/// The name, with what a file's cannot hold written as in a URL.
static std::string fileNameOf(const std::string &name, const std::string &key) {
  std::string encoded;
  for (char c : name)
    encoded += llvm::isAlnum(c) || llvm::StringRef("._=,+-").contains(c)
                   ? std::string(1, c)
                   : formatted("%{:02X}", static_cast<unsigned char>(c));
  return encoded.size() <= 200 ? encoded : key;
}

RunFiles Store::filesOf(const std::string &key, const std::string &name,
                        const RunOptions &options) const {
  std::string own = folders.runs + "/" + key, named = "/" + fileNameOf(name, key);
  RunFiles files{key, own + ".json", own + ".checkpoint"};
  if (options.keepsWeights)
    files.weights = folders.weights + named + ".safetensors";
  if (!folders.logits.empty())
    files.samples = folders.logits + named + ".samples.safetensors";
  else if (options.keepsSamples())
    files.samples = own + (options.keepsTestLogits ? ".samples" : ".mask") + ".safetensors";
  return files;
}

} // namespace fusec::sweep
