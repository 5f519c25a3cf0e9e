// Finds the splits of a set whose inputs and targets go by name.
#include "runtime/data/Fields.h"
#include "runtime/data/Readers.h"
#include "runtime/data/Table.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>

namespace fusec::data {
namespace {

namespace fs = std::filesystem;

struct FieldFiles {
  std::map<Split, NamedArrays> splits;
  Names paths, notes;

  [[nodiscard]] const NamedArrays *firstOf(std::initializer_list<Split> choices) const {
    for (Split split : choices)
      if (auto found = splits.find(split); found != splits.end())
        return &found->second;
    return nullptr;
  }
};

/// The split that a key or a file's name gives, and the key without that word.
void addFile(FieldFiles &files, const std::string &path, Split ofFile, const DataRequest &request) {
  const DataOptions &options = request.options;
  files.paths.push_back(path);
  for (auto &[key, array] : readNamedArrays(path, request.trainedOptions.decimalMark)) {
    FileName name(key, options);
    bool isMarked = array.column == 0 && name.split != Split::None;
    std::erase_if(name.words,
                  [&](auto &word) { return FileName(word, options).split == name.split; });
    Split split = isMarked ? name.split : ofFile;
    NamedArrays &arrays = files.splits[split == Split::None ? Split::Train : split];
    arrays.origin = arrays.origin.empty() ? path : arrays.origin;
    std::string plain = isMarked ? llvm::join(name.words, "_") : key;
    if (auto [first, isNew] = arrays.arrays.try_emplace(plain, array); !isNew)
      fail("both {} and {} are '{}' of one split; keep one", first->second.source.path,
           array.source.path, plain);
  }
}

bool holdsNamedData(const Source &file) {
  return isOneOf(FileName(file.name).extension, {"npz", "csv", "tsv", "parquet"});
}

void addFolder(FieldFiles &files, const std::string &path, const DataRequest &request) {
  std::vector<Source> listed = listFolder(path);
  auto splitOf = [&](const Source &file) { return FileName(file.name, request.options).split; };
  bool hasTrainingFile = llvm::any_of(listed, [&](const Source &file) {
    return holdsNamedData(file) && splitOf(file) == Split::Train;
  });
  for (const Source &file : listed) {
    files.paths.push_back(file.path);
    if (holdsNamedData(file) && hasTrainingFile && splitOf(file) == Split::None)
      note(files.notes, "left out {}, which is not named as a split", file.path);
    else if (holdsNamedData(file))
      addFile(files, file.path, splitOf(file), request);
  }
}

/// A file brings the one beside it that has "test" for "train" in its name, if it is to train on.
FieldFiles findFields(const std::string &path, const DataRequest &request, bool trains) {
  if (request.options.scale > 0 || !request.options.labelColumn.empty())
    fail("{}: this model finds its data by name and takes values as they are; for --scale give its "
         "input a std, and for --label-column name its target after the column",
         path);
  FieldFiles files;
  addFile(files, path, Split::None, request);
  if (fs::is_directory(path)) {
    addFolder(files, path, request);
    return files;
  }
  for (auto [train, test] : {std::pair{"train", "test"}, {"Train", "Test"}, {"TRAIN", "TEST"}}) {
    std::string name = fs::path(path).filename();
    if (size_t at = name.find(train); trains && at != std::string::npos)
      if (fs::path other = fs::path(path).replace_filename(name.replace(at, 5, test));
          exists(other))
        addFile(files, other, Split::Test, request);
  }
  return files;
}

/// The best split to test with. One without the targets is only for prediction.
const NamedArrays *chooseTestArrays(FieldFiles &files, const DataRequest &request) {
  const NamedArrays *chosen = nullptr;
  for (Split split : {Split::Test, Split::Validation}) {
    const NamedArrays *arrays = files.firstOf({split});
    const char *name = split == Split::Test ? "test" : "validation";
    if (arrays && (chosen || !hasTargets(*arrays, request)))
      note(files.notes, "the {} split in {} is not used{}", name, arrays->origin,
           chosen ? "" : ": it has no targets");
    else if (arrays && (chosen = arrays) && split == Split::Validation)
      note(files.notes, "the validation split in {} serves as the test split", arrays->origin);
  }
  return chosen;
}

} // namespace

bool holdsUnnamedRows(const std::string &path, const DataRequest &request) {
  if (request.recordSize() > 0)
    return false;
  std::error_code error;
  if (!fs::is_directory(path, error) && !fs::is_regular_file(path, error))
    return false; // A pipe can be read only once.
  for (const Source &file :
       fs::is_directory(path) ? listFolder(path) : std::vector{fileSource(path, path)}) {
    if (file.format != Format::Text)
      continue;
    Names header = findHeader(file).header;
    auto isName = [&](const std::string &cell) {
      return isLabelName(cell) || isIndexName(cell) ||
             llvm::any_of(request.fields, [&](const Field &field) {
               return lettersAndDigits(cell) == lettersAndDigits(field.name);
             });
    };
    // pandas names the columns of a bare array 0, 1, 2...
    int64_t numbers = llvm::count_if(header, isNumber);
    if (numbers >= request.shape.size() && numbers + 1 >= std::ssize(header) &&
        llvm::none_of(header, isName) && header != numbersAsNames(header.size()))
      return true;
  }
  return false;
}

Dataset loadFieldSet(const std::string &path, const DataRequest &request) {
  FieldFiles files = findFields(path, request, /*trains=*/true);
  const NamedArrays *train = files.firstOf({Split::Train});
  if (!train)
    fail("{} holds no arrays or columns to train on; this model reads them by name from .npz, "
         ".npy, CSV and Parquet files",
         path);
  Dataset data{.train = assembleFields(*train, request, true), .files = files.paths};
  DataRequest asTrained = request;
  asTrained.classNames = data.classNames = data.train.classNames;
  asTrained.trainedOptions = data.options = data.train.options;
  const NamedArrays *test = chooseTestArrays(files, asTrained);
  if (test) {
    data.test = assembleFields(*test, asTrained, true);
  } else {
    StoredSamples all{std::move(data.train)};
    data.test = holdOut(all, request.seed, train->origin);
    data.train = std::move(all);
  }
  data.notes = files.notes;
  llvm::append_range(data.notes, std::exchange(data.train.notes, {}));
  data.test.notes.clear();
  Names names;
  for (const Field &field : request.fields)
    names.push_back(field.name);
  data.description = formatted("{} training and {} test samples of {} from {}{}", data.train.count,
                               data.test.count, llvm::join(names, ", "), train->origin,
                               test && test->origin != train->origin ? " and " + test->origin : "");
  return data;
}

Samples loadFieldSamples(const std::string &path, const DataRequest &request) {
  FieldFiles files = findFields(path, request, /*trains=*/false);
  const NamedArrays *split = files.firstOf({Split::Test, Split::Validation, Split::Train});
  if (!split)
    fail("{} holds no arrays or columns; this model reads them by name from .npz, .npy, CSV and "
         "Parquet files",
         path);
  Samples samples = assembleFields(*split, request, false);
  samples.files = files.paths;
  return samples;
}

} // namespace fusec::data
