#include "runtime/data/Fields.h"

#include "ir/support/Error.h"
#include "runtime/data/Readers.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <limits>

namespace fusec::data {
namespace {

/// A table's are in the order of its columns.
Names keysOf(const NamedArrays &split) {
  Names keys;
  llvm::append_range(keys, llvm::make_first_range(split.arrays));
  std::ranges::stable_sort(keys, {}, [&](auto &key) { return split.arrays.at(key).column; });
  return keys;
}

/// Finds the arrays of each field: one, or a column for each element.
class FieldMatcher {
public:
  FieldMatcher(const NamedArrays &split, const std::vector<Field> &fields)
      : found(fields.size()), left(keysOf(split)), split(split), fields(fields) {
    for (auto rule : {&FieldMatcher::named, &FieldMatcher::numbered, &FieldMatcher::usual,
                      &FieldMatcher::remaining})
      for (size_t i = 0; i < fields.size(); ++i)
        if (found[i].empty())
          for (const std::string &key : found[i] = (this->*rule)(fields[i]))
            std::erase(left, key);
  }

  std::vector<Names> found;
  Names left;

private:
  [[nodiscard]] Names among(llvm::function_ref<bool(const std::string &)> fits) const {
    Names keys;
    llvm::copy_if(left, std::back_inserter(keys), fits);
    return keys;
  }

  [[nodiscard]] bool isAlone(const Field &field) const {
    return std::ranges::count(fields, field.isTarget, &Field::isTarget) == 1;
  }

  [[nodiscard]] Names named(const Field &field) const {
    if (llvm::is_contained(left, field.name))
      return {field.name};
    Names keys =
        among([&](auto &key) { return lettersAndDigits(key) == lettersAndDigits(field.name); });
    if (keys.size() > 1)
      fail("{}: each of {} could be '{}'", split.origin, listNames(keys), field.name);
    return keys;
  }

  /// x0, x1... or x_1, x_2...
  [[nodiscard]] Names numbered(const Field &field) const {
    std::string stem = lettersAndDigits(field.name);
    Names keys = among([&](const std::string &key) {
      std::string plain = lettersAndDigits(key);
      return plain.starts_with(stem) && llvm::all_of(plain.substr(stem.size()), llvm::isDigit) &&
             split.arrays.at(key).extents.size() == 1;
    });
    std::ranges::sort(keys, naturallyBefore, lettersAndDigits);
    return keys;
  }

  /// "x" or "images" for the only input, "y" or "labels" for the only target.
  [[nodiscard]] Names usual(const Field &field) const {
    Names keys = among([&](const std::string &key) {
      FileName name(key);
      const Array &array = split.arrays.at(key);
      return name.words.size() == 1 &&
             name.role == (field.isTarget ? Role::Labels : Role::Images) &&
             (array.column == 0 || field.size() == 1);
    });
    return isAlone(field) && keys.size() == 1 ? keys : Names();
  }

  /// The only input takes a table's other columns, or the one array that is left.
  [[nodiscard]] Names remaining(const Field &field) const {
    Names keys = among([&](const std::string &key) {
      std::string plain = lettersAndDigits(key);
      return !plain.empty() && !plain.starts_with("unnamed") && plain != "id" && plain != "index";
    });
    bool areColumns = !keys.empty() && split.arrays.at(keys[0]).column > 0;
    return !field.isTarget && isAlone(field) && (areColumns || keys.size() == 1) ? keys : Names();
  }

  const NamedArrays &split;
  const std::vector<Field> &fields;
};

/// Axes of one element may be missing or added.
std::vector<int64_t> withoutOnes(std::vector<int64_t> sizes) {
  std::erase(sizes, 1);
  return sizes;
}

/// Whether a sample has its channels last. Fails if it fits in no way.
bool hasChannelsLast(const Array &array, const Field &field, const DataRequest &request) {
  std::vector<int64_t> stored = withoutOnes({array.extents.begin() + 1, array.extents.end()});
  std::vector<int64_t> last = field.shape;
  if (field.classes == 0 && !last.empty())
    std::rotate(last.begin(), last.begin() + 1, last.end());
  bool fitsFirst = stored == withoutOnes(field.shape) || stored == std::vector{field.size()};
  bool fitsLast = stored == withoutOnes(last);
  if (!fitsFirst && !fitsLast)
    fail("{}: the array is {}, but a sample of '{}' is {}", array.source.path,
         formatExtents(array.extents), field.name,
         field.shape.empty() ? "one number" : formatExtents(field.shape));
  return fitsLast && field.classes == 0 && field.shape.size() > 1 &&
         (!fitsFirst || request.layout() == PixelLayout::ChannelsLast);
}

void checkValue(double value, const Field &field, const Array &array, int64_t sample) {
  if (!(std::abs(value) <= std::numeric_limits<float>::max()))
    fail("{}: sample {} holds {}", array.source.path, sample + 1, value);
  bool isClass =
      value >= 0 && value < static_cast<double>(field.classes) && value == std::floor(value);
  if (field.classes > 0 && !isClass && value != field.ignored)
    fail("{}: sample {} holds {}, but the {} classes of '{}' are 0 to {}", array.source.path,
         sample + 1, value, field.classes, field.name, field.classes - 1);
}

/// Labels that are text, as the classes of training, or else numbered in sorted order.
void storeNamedLabels(const Array &array, const DataRequest &request, Samples &samples) {
  setNamedLabels(samples, array.texts());
  if (samples.classNames.front().empty())
    fail("{}: the label of sample {} is empty", array.source.path,
         llvm::find(samples.labels, 0) - samples.labels.begin() + 1);
  Names classes = request.classNames.empty() ? samples.classNames : request.classNames;
  if (std::ssize(classes) != request.classes)
    fail("{}: there are {} classes ({}), but the model has {}", array.source.path, classes.size(),
         listNames(classes), request.classes);
  relabel(samples, classes, array.source.path);
  samples.classNames = classes;
}

/// Sets the `size` elements from `first` of each of the field's samples.
void store(const Array &array, const Field &field, int64_t first, int64_t size,
           const DataRequest &request, Samples &samples) {
  if (array.characters > 0 && field.place == Field::Place::Labels)
    return storeNamedLabels(array, request, samples);
  bool isBytes = array.type.kind == NumberFormat::Unsigned && array.type.bytes == 1;
  bool isLast = size > 1 && hasChannelsLast(array, field, request);
  std::vector<double> values = array.numbers();
  // Masks are often bytes of 0 and 1, or booleans.
  bool arePixels = isBytes && !field.raw && field.classes == 0 && field.shape.size() > 1 &&
                   std::ranges::max(values) > 1;
  if (arePixels)
    samples.notes.push_back(array.source.path + ": bytes are scaled so that 255 is 1");
  // Only now is it known that the file holds as many samples as its header says.
  samples.fields.resize(samples.count * request.recordSize());
  if (field.place == Field::Place::Images && arePixels)
    samples.pixels.resize(samples.count * field.size());
  else if (field.place == Field::Place::Images)
    samples.reals.resize(samples.count * field.size());
  else if (field.place == Field::Place::Labels)
    samples.labels.resize(samples.count);

  int64_t channels = isLast ? field.shape[0] : 1;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    int64_t sample = i / size, stored = i % size;
    int64_t element = first + stored % channels * (size / channels) + stored / channels;
    double value = values[i];
    checkValue(value, field, array, sample);
    if (field.place == Field::Place::Labels)
      samples.labels[sample] = static_cast<int32_t>(value);
    else if (field.place == Field::Place::Record)
      samples.fields[sample * request.recordSize() + field.offset + element] =
          static_cast<float>(arePixels ? value / 255 : value);
    else if (arePixels)
      samples.pixels[sample * field.size() + element] = static_cast<uint8_t>(value);
    else
      samples.reals[sample * field.size() + element] = static_cast<float>(value);
  }
}

void checkArrays(const NamedArrays &split, const Names &keys, const Field &field,
                 Samples &samples) {
  bool areColumns = keys.size() > 1 || split.arrays.at(keys[0]).column > 0;
  if (areColumns && std::ssize(keys) != field.size())
    fail("{}: '{}' has {} values, but there are {} columns for it: {}", split.origin, field.name,
         field.size(), keys.size(), listNames(keys));
  for (const std::string &key : keys) {
    const Array &array = split.arrays.at(key);
    if (array.extents.empty() || array.size() == 0)
      fail("{}: there are no samples", array.source.path);
    if (samples.count != 0 && array.extents[0] != samples.count)
      fail("{}: there are {} samples, but the other inputs and targets have {}", array.source.path,
           array.extents[0], samples.count);
    samples.count = array.extents[0];
    if (!areColumns)
      hasChannelsLast(array, field, {});
  }
}

struct FieldFiles {
  std::map<Split, NamedArrays> splits;
  Names paths;
};

/// The split that a key or a file's name gives, and the key without that word.
void addFile(FieldFiles &files, const std::string &path, Split ofFile, const DataOptions &options) {
  files.paths.push_back(path);
  Source source = fileSource(path, path);
  bool isTable = source.format == Format::Text;
  for (auto &[key, array] : isTable ? readColumns(source) : readNamedArrays(path)) {
    FileName name(key, options);
    bool isMarked = !isTable && name.split != Split::None;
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

/// A file brings the one beside it that has "test" for "train" in its name, if it is to train on.
FieldFiles findFields(const std::string &path, const DataOptions &options, bool trains) {
  namespace fs = std::filesystem;
  if (options.scale > 0 || !options.labelColumn.empty())
    fail("{}: this model finds its data by name and takes values as they are; for --scale give its "
         "input a std, and for --label-column name its target after the column",
         path);
  FieldFiles files;
  addFile(files, path, Split::None, options);
  if (!fs::is_directory(path)) {
    std::string name = fs::path(path).filename();
    if (size_t at = name.find("train"); trains && at != std::string::npos)
      if (fs::path test = fs::path(path).replace_filename(name.replace(at, 5, "test"));
          exists(test))
        addFile(files, test, Split::Test, options);
    return files;
  }
  for (const Source &file : listFolder(path)) {
    FileName name(file.name, options);
    files.paths.push_back(file.path);
    if (llvm::is_contained(Names{"npz", "csv", "tsv"}, name.extension))
      addFile(files, file.path, name.split, options);
  }
  return files;
}

const NamedArrays *firstSplit(const FieldFiles &files, std::initializer_list<Split> choices) {
  for (Split split : choices)
    if (auto found = files.splits.find(split); found != files.splits.end())
      return &found->second;
  return nullptr;
}

/// Puts the columns of a table in the order that those of their names had in training.
NamedArrays inOrderOf(const Names &columns, NamedArrays split) {
  std::map<std::string, size_t> places;
  for (size_t i = 0; i < columns.size(); ++i)
    places[lettersAndDigits(columns[i])] = i + 1;
  for (auto &[key, array] : split.arrays)
    if (auto same = places.find(lettersAndDigits(key)); same != places.end() && array.column > 0)
      array.column = same->second;
  return split;
}

/// Both splits have to be on one scale, and a mask or a dark image can look like another.
void checkSameKind(const Dataset &data, const NamedArrays &test) {
  auto countScaled = [](const Samples &samples) {
    return llvm::count_if(samples.notes, [](auto &note) { return note.ends_with("255 is 1"); });
  };
  if (countScaled(data.train) != countScaled(data.test))
    fail("{}: one split holds bytes from 0 to 255 where the other does not; save both as float32",
         test.origin);
}

} // namespace

Samples assembleFields(const NamedArrays &split, const DataRequest &request, bool needsTargets) {
  FieldMatcher matcher(split, request.fields);
  Samples samples{request.shape};
  for (auto [field, keys] : llvm::zip(request.fields, matcher.found))
    if (keys.empty() && field.isTarget && !needsTargets)
      samples.missing.push_back(field.name);
    else if (keys.empty())
      fail("{} has no array or column for the {} '{}'; name one after that line of the model. It "
           "holds {}",
           split.origin, field.isTarget ? "target" : "input", field.name, listNames(keysOf(split)));
  for (auto [field, keys] : llvm::zip(request.fields, matcher.found))
    if (!keys.empty())
      checkArrays(split, keys, field, samples);

  checkFitsInMemory(split.origin,
                    12 * static_cast<double>(samples.count) *
                        static_cast<double>(request.shape.size() + request.recordSize()));
  for (auto [field, keys] : llvm::zip(request.fields, matcher.found)) {
    for (int64_t i = 0; i < std::ssize(keys); ++i)
      store(split.arrays.at(keys[i]), field, i, field.size() / std::ssize(keys), request, samples);
    if (!keys.empty() && !lettersAndDigits(keys[0]).starts_with(lettersAndDigits(field.name)))
      samples.notes.push_back(
          formatted("{}: '{}' is {}", split.origin, field.name, listNames(keys)));
  }
  if (!matcher.left.empty())
    samples.notes.push_back(
        formatted("{}: the model does not use {}", split.origin, listNames(matcher.left)));
  return samples;
}

Dataset loadFieldSet(const std::string &path, const DataRequest &request) {
  FieldFiles files = findFields(path, request.options, /*trains=*/true);
  const NamedArrays *train = firstSplit(files, {Split::Train});
  const NamedArrays *test = firstSplit(files, {Split::Test, Split::Validation});
  if (!train)
    fail("{} holds no arrays or columns to train on; this model reads them by name from .npz, "
         ".npy and CSV files",
         path);
  Dataset data{.train = assembleFields(*train, request, true),
               .files = files.paths,
               .options = request.options};
  for (const std::string &key : keysOf(*train))
    if (train->arrays.at(key).column > 0)
      data.options.columns.push_back(key);
  data.classNames = data.train.classNames;
  if (test) {
    DataRequest asTrained = request;
    asTrained.classNames = data.classNames;
    data.test = assembleFields(inOrderOf(data.options.columns, *test), asTrained, true);
    checkSameKind(data, *test);
  } else {
    StoredSamples all{std::move(data.train)};
    data.test = holdOut(all, request.seed, train->origin);
    data.train = std::move(all);
  }
  if (test && files.splits.contains(Split::Validation))
    data.notes.push_back(
        formatted("the validation split in {} {}", path,
                  files.splits.contains(Split::Test) ? "is not used" : "serves as the test split"));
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
  FieldFiles files = findFields(path, request.options, /*trains=*/false);
  const NamedArrays *split = firstSplit(files, {Split::Test, Split::Validation, Split::Train});
  if (!split)
    fail("{} holds no arrays or columns; this model reads them by name from .npz, .npy and CSV "
         "files",
         path);
  Samples samples =
      assembleFields(inOrderOf(request.trainedOptions.columns, *split), request, false);
  samples.files = files.paths;
  return samples;
}

} // namespace fusec::data
