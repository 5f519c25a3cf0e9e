#include "runtime/data/FileName.h"

#include "ir/support/Error.h"
#include "runtime/data/Fetch.h"
#include "runtime/data/Source.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringSwitch.h>

#include <algorithm>

namespace fusec::data {
namespace {

namespace fs = std::filesystem;

Names splitWords(std::string_view text) {
  auto isLetter = [](char c) { return llvm::isAlnum(c) || !llvm::isASCII(c); };
  Names words;
  for (char previous = ' '; char c : text) {
    bool startsHump = std::islower(static_cast<uint8_t>(previous)) && c != llvm::toLower(c);
    if (isLetter(c) && (startsHump || !isLetter(previous)))
      words.emplace_back();
    if (isLetter(c))
      words.back() += llvm::toLower(c);
    previous = c;
  }
  return words;
}

Split splitOf(llvm::StringRef word) {
  return llvm::StringSwitch<Split>(word)
      .Cases("train", "training", Split::Train)
      .Cases("test", "testing", "t10k", Split::Test)
      .Cases("val", "valid", "validation", "eval", "evaluation", "dev", Split::Validation)
      .Default(Split::None);
}

Role roleOf(llvm::StringRef word) {
  return llvm::StringSwitch<Role>(word)
      .Cases("x", "image", "images", "img", "imgs", "features", "inputs", "pixels", Role::Images)
      .Cases("annot", "annotations", Role::Labels)
      .Cases("y", "label", "labels", "lbl", "lbls", "target", "targets", Role::Labels)
      .Default(Role::None);
}

bool isFiller(llvm::StringRef word) {
  return llvm::all_of(word, llvm::isDigit) ||
         isOneOf(word, {"data", "set",  "raw",  "arr", "batch", "ubyte",   "idx", "idx1",
                        "idx2", "idx3", "idx4", "gz",  "csv",   "tsv",     "txt", "npy",
                        "npz",  "bin",  "zip",  "h5",  "hdf5",  "parquet", "of"});
}

/// Cuts "xtrain" and "testset" in two.
Names separate(llvm::StringRef word) {
  auto qualifies = [](llvm::StringRef half, llvm::StringRef other) {
    return splitOf(other) != Split::None && (roleOf(half) != Role::None || isFiller(half));
  };
  for (size_t cut = 1; cut < word.size(); ++cut)
    if (auto left = word.take_front(cut), right = word.drop_front(cut);
        qualifies(left, right) || qualifies(right, left))
      return {left.str(), right.str()};
  return {word.str()};
}

/// "Fashion-MNIST", "FashionMNIST" and "fashion_mnist.npz" all give "fashionmnist".
std::string plainName(const std::string &name) {
  Names words = splitWords(name);
  while (words.size() > 1 &&
         isOneOf(words.back(), {"gz", "tgz", "tar", "zip", "npz", "csv", "bin", "binary", "batches",
                                "py", "python", "h5", "parquet"}))
    words.pop_back();
  return llvm::join(words, "");
}

/// A folder or file of that name, or else the training images of a set whose files carry it.
std::string findIn(const fs::path &folder, const std::string &wanted) {
  std::set<fs::path> entries = entriesOf(folder);
  std::error_code error;
  for (bool wantsFolder : {true, false})
    for (const fs::path &entry : entries)
      if (plainName(entry.filename()) == wanted && fs::is_directory(entry, error) == wantsFolder &&
          (wantsFolder ? !fs::is_empty(entry, error) : FileName(entry.filename()).suggestsData()))
        return entry;
  for (const fs::path &entry : entries) {
    FileName name(entry.filename());
    if (name.set == wanted && name.split == Split::Train && name.role != Role::Labels &&
        name.suggestsData())
      return entry;
    // As in EMNIST/raw/emnist-letters-train-images-idx3-ubyte.
    std::string plain = plainName(entry.filename());
    if (!plain.empty() && (plain == "raw" || wanted.starts_with(plain)))
      if (std::string found = findIn(entry, wanted); !found.empty())
        return found;
  }
  return "";
}

} // namespace

FileName::FileName(const std::string &relativePath, const DataOptions &options) {
  Names others;
  for (const std::string &joined : splitWords(relativePath))
    llvm::append_range(words, separate(joined));
  for (const std::string &word : words) {
    if (splitOf(word) != Split::None)
      split = splitOf(word);
    else if (roleOf(word) != Role::None)
      role = roleOf(word);
    else if (!isFiller(word) && !llvm::is_contained(others, word))
      others.push_back(word);
  }
  set = llvm::join(others, "");
  fs::path file = fs::path(llvm::StringRef(relativePath).lower()).filename();
  extension = (file.extension() == ".gz" ? file.stem() : file).extension().string().erase(0, 1);
  if (isCifarBatch() && file.string().starts_with("data_batch"))
    split = Split::Train;
  auto isNamed = [&](const std::string &stated) {
    Names wanted = splitWords(stated);
    return !wanted.empty() &&
           std::search(words.begin(), words.end(), wanted.begin(), wanted.end()) != words.end();
  };
  if (isNamed(options.testSplit) || isNamed(options.trainSplit))
    split = isNamed(options.testSplit) ? Split::Test : Split::Train;
  else if (split != Split::None &&
           !(split == Split::Train ? options.trainSplit : options.testSplit).empty())
    split = Split::Unused;
}

bool FileName::has(const std::string &word) const { return llvm::is_contained(words, word); }

bool FileName::isCifarBatch() const { return extension == "bin" && has("batch"); }

bool FileName::suggestsImage() const {
  return isOneOf(extension,
                 {"png", "jpg", "jpeg", "bmp", "gif", "webp", "tif", "tiff", "pgm", "ppm", "heic"});
}

bool FileName::suggestsData() const {
  return isOneOf(extension, {"csv", "tsv", "npy", "npz", "idx", "idx1", "idx3", "zip", "tar", "tgz",
                             "pkl", "h5", "parquet", "mat", "bz2", "xz", "7z", "zst", "hdf5"}) ||
         (extension == "bin" && split != Split::None) || has("batch") ||
         (has("ubyte") && !isOneOf(extension, {"md5", "sha256"}));
}

std::string lettersAndDigits(std::string_view name) { return llvm::join(splitWords(name), ""); }

Names numbersAsNames(size_t count, size_t first) {
  Names names;
  while (names.size() < count)
    names.push_back(std::to_string(first + names.size()));
  return names;
}

std::string listNames(const Names &names) {
  auto listed = llvm::ArrayRef<std::string>(names).take_front(12);
  return "'" + llvm::join(listed, "', '") + (listed.size() < names.size() ? "'..." : "'");
}

bool isOneOf(std::string_view word, std::initializer_list<std::string_view> choices) {
  return llvm::is_contained(choices, word);
}

bool naturallyBefore(const std::string &a, const std::string &b) {
  return llvm::StringRef(a).compare_numeric(b) < 0;
}

std::string locateDataset(const std::string &pathOrName) {
  std::error_code error;
  if (fs::exists(pathOrName, error))
    return pathOrName;
  std::string wanted = plainName(pathOrName);
  if (wanted.empty() || pathOrName.find_first_of("/.") != std::string::npos)
    fail("{}: {}", pathOrName, error ? error.message() : "no such file or folder");

  Names folders, known;
  const char *variable = std::getenv("FUSEC_DATA");
  for (llvm::StringRef folder : llvm::split(variable ? variable : "", ':'))
    if (!folder.empty())
      folders.push_back(folder.rtrim('/').str());
  folders.insert(folders.end(), {"./data", fetchedSetsFolder(), "/usr/share/datasets"});
  for (const std::string &folder : folders) {
    if (std::string found = findIn(folder, wanted); !found.empty())
      return found;
    if (plainName(fs::path(folder).filename()) == wanted && !entriesOf(folder).empty())
      return folder;
    for (const fs::path &entry : entriesOf(folder))
      known.push_back(entry.filename());
  }
  std::string advice;
  for (const RemoteSet &remote : remoteSets())
    if (plainName(known.emplace_back(remote.name)) == wanted)
      advice = formatted("; run 'fusec fetch {}', or give its folder with --data", remote.name);
  fail("found no data set '{}' in {}{}", pathOrName, llvm::join(folders, ", "),
       advice.empty() ? suggestion(pathOrName, known) : advice);
}

} // namespace fusec::data
