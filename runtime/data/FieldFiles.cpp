// Finds the splits of a set whose inputs and targets go by name.
#include "runtime/data/Collection.h"
#include "runtime/data/Fields.h"
#include "runtime/data/Readers.h"
#include "runtime/data/Table.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <utility>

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

Array imagesAsArray(std::vector<Source> files) {
  Array array{{fs::path(files[0].path).parent_path()}, {std::ssize(files)}};
  array.files = std::move(files);
  return array;
}

/// A table's column of file names stands for those images: the input of its name, or the only one.
void addListedImages(FieldFiles &files, const std::vector<Source> &images,
                     const DataOptions &options) {
  for (auto &[split, named] : files.splits)
    for (auto &[key, column] : named.arrays)
      // Any other column of numbers could name numbered files too.
      if (column.characters > 0 || lettersAndDigits(key).ends_with("id"))
        if (auto found = findNamedImages(column.cells, images, split, options, column.source.path);
            !found.empty()) {
          column = imagesAsArray(std::move(found));
          column.isInOrder = true;
        }
}

/// A folder is named by its words that are no split, as in train/masks, masks/train or train_masks.
void addImageFolders(FieldFiles &files, std::vector<Source> images, const std::string &path,
                     const DataOptions &options) {
  auto firstFolder = [](const Source &image) {
    return image.name.substr(0, image.name.find('/') + 1);
  };
  auto isWrapped = [&] {
    std::string outer = firstFolder(images[0]);
    return !outer.empty() && FileName(outer, options).split == Split::None &&
           llvm::all_of(images, [&](auto &image) { return firstFolder(image) == outer; });
  };
  while (isWrapped())
    for (size_t length = firstFolder(images[0]).size(); Source & image : images)
      image.name.erase(0, length);
  std::ranges::stable_sort(images, naturallyBefore, &Source::name);
  std::map<std::pair<Split, std::string>, std::vector<Source>> folders;
  for (Source &image : images) {
    fs::path folder = fs::path(image.name).parent_path();
    std::string key;
    for (auto part = folder.begin(); part != folder.end() && key.empty(); ++part) {
      Names words = FileName(*part, options).words;
      std::erase_if(words,
                    [&](auto &word) { return FileName(word, options).split != Split::None; });
      key = llvm::join(words, "_");
    }
    folders[{FileName(folder, options).split, key.empty() ? "images" : key}].push_back(
        std::move(image));
  }
  bool hasTrainingSplit =
      llvm::any_of(folders, [](auto &each) { return each.first.first == Split::Train; });
  for (auto &[place, some] : folders) {
    if (place.first == Split::None && hasTrainingSplit) {
      note(files.notes, "left out the images that lie in no split ({}), such as {}", some.size(),
           some[0].path);
      continue;
    }
    NamedArrays &named = files.splits[place.first == Split::None ? Split::Train : place.first];
    named.origin = path;
    named.arrays[place.second] = imagesAsArray(std::move(some));
  }
}

void addFolder(FieldFiles &files, const std::string &path, const DataRequest &request) {
  std::vector<Source> listed = listFolder(path);
  auto splitOf = [&](const Source &file) { return FileName(file.name, request.options).split; };
  bool hasTrainingFile = llvm::any_of(listed, [&](const Source &file) {
    return holdsNamedData(file) && splitOf(file) == Split::Train;
  });
  std::vector<Source> images;
  llvm::copy_if(listed, std::back_inserter(images), std::mem_fn(&Source::isImage));
  // Such as a list of the classes' colours.
  auto isAboutOtherThings = [&](const Source &file) {
    return file.format == Format::Text && images.size() > 1 && request.shape.height > 1 &&
           splitOf(file) == Split::None &&
           std::cmp_less(findHeader(file).width, request.shape.size()) &&
           !namesImages(file, images, request.options);
  };
  for (const Source &file : listed) {
    files.paths.push_back(file.path);
    if (holdsNamedData(file) && isAboutOtherThings(file))
      note(files.notes, "left out {}, which names no images", file.path);
    else if (holdsNamedData(file) && hasTrainingFile && splitOf(file) == Split::None)
      note(files.notes, "left out {}, which is not named as a split", file.path);
    else if (holdsNamedData(file))
      addFile(files, file.path, splitOf(file), request);
  }
  if (!images.empty() && files.splits.empty())
    addImageFolders(files, std::move(images), path, request.options);
  else if (!images.empty() && request.shape.height > 1)
    addListedImages(files, images, request.options);
}

/// A file brings the one beside it that has "test" for "train" in its name, if it is to train on.
FieldFiles findFields(const std::string &path, const DataRequest &request, bool trains) {
  if (request.options.scale > 0 || !request.options.labelColumn.empty())
    fail("{}: this model finds its data by name and takes values as they are; for --scale give its "
         "input a std, and for --label-column name its target after the column",
         path);
  FieldFiles files;
  if (FileName(fs::path(path).filename()).suggestsImage() && !fs::is_directory(path)) {
    files.paths = {path};
    addImageFolders(files, {fileSource(path, fs::path(path).filename())}, path, request.options);
    return files;
  }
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
         ".npy, CSV and Parquet files, and from folders of images",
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
  DataRequest fitting = request;
  fitting.options.resize = true;
  Samples samples = assembleFields(*split, fitting, false);
  samples.files = files.paths;
  return samples;
}

} // namespace fusec::data
