#include "runtime/data/Fields.h"

#include "ir/support/Error.h"
#include "runtime/data/Readers.h"
#include "runtime/data/Table.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

namespace fusec::data {
namespace {

/// A table's are in the order of its columns.
Names keysOf(const NamedArrays &split) {
  Names keys;
  llvm::append_range(keys, llvm::make_first_range(split.arrays));
  std::ranges::stable_sort(keys, {}, [&](auto &key) { return split.arrays.at(key).column; });
  return keys;
}

/// Gives a table the training table's columns, by their names and in their order, so that each goes
/// to the same field. Those that it lacks have no extents. `others` gets its further ones.
NamedArrays withColumnsOf(const Names &trained, NamedArrays split, Names &others) {
  Names given = keysOf(split);
  std::erase_if(given, [&](auto &key) { return split.arrays.at(key).column == 0; });
  if (given.empty() || trained.empty())
    return split;
  std::map<std::string, Array> columns;
  for (size_t number = 0; auto [name, place] : llvm::zip(trained, matchColumns(trained, given))) {
    if (place)
      columns[name] = split.arrays.extract(given[*place]).mapped();
    columns[name].column = ++number;
  }
  for (const std::string &key : given)
    if (split.arrays.erase(key) > 0)
      others.push_back(key);
  split.arrays.merge(columns);
  return split;
}

bool isAbsent(const Array &array) { return array.column > 0 && array.extents.empty(); }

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
             split.arrays.at(key).extents.size() <= 1;
    });
    if (areNumberedAlike(keys))
      std::ranges::sort(keys, naturallyBefore);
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

/// Only images and signals can be pixels.
bool mayBePixels(const Field &field) {
  return !field.raw && field.classes == 0 && field.shape.size() > 1;
}

/// What an array's values are divided by: as in training, or else 255 for bytes.
double settleFieldScale(const Array &array, const Field &field, const ValueRange &range,
                        const DataRequest &request, Samples &samples) {
  if (!mayBePixels(field) || array.column > 0)
    return 1;
  StoredType type = storedTypeOf(array.type);
  const auto &trained = request.trainedOptions.encodings;
  if (auto known = trained.find(field.name); known != trained.end()) {
    double scale = known->second == Encoding::Integers ? 255 : 1;
    if (std::optional<double> divisor = scaleAsTrained(known->second, scale, range, type))
      return *divisor;
    if (type == StoredType::Float && scale == 1)
      return 1; // Numbers may leave the range that training happened to have.
    failOtherScale(array.source.path, known->second, scale, range, "save them alike");
  }
  // Masks are often bytes of 0 and 1, or booleans.
  double scale = type == StoredType::Byte && range.highest > 1 ? 255 : 1;
  if (scale > 1 && field.isTarget && range.highest < 128)
    fail("{}: these bytes reach only {}, so they could be numbers or dark pixels; give the target "
         "'{}' its classes, or save the array as float32",
         array.source.path, range.highest, field.name);
  if (scale > 1)
    samples.notes.push_back(array.source.path + ": bytes are scaled so that 255 is 1");
  samples.options.encodings[field.name] = encodingOf(range, type, scale);
  return scale;
}

/// The first input, in a byte for each pixel.
void storeBytes(const Array &array, const Field &field, const DataRequest &request,
                Samples &samples) {
  samples.pixels.reserve(array.size());
  array.forEachChunk([&](std::string_view chunk) {
    llvm::append_range(samples.pixels, llvm::arrayRefFromStringRef(chunk));
  });
  if (hasChannelsLast(array, field, request))
    transpose(samples, field.size() / field.shape[0], field.shape[0]);
  ValueRange range;
  range.add(std::ranges::min(samples.pixels));
  range.add(std::ranges::max(samples.pixels));
  if (settleFieldScale(array, field, range, request, samples) == 1)
    llvm::append_range(samples.reals, std::exchange(samples.pixels, {}));
}

/// Sets the `size` elements from `first` of each of the field's samples.
void store(const Array &array, const Field &field, int64_t first, int64_t size,
           const DataRequest &request, Samples &samples) {
  bool isImages = field.place == Field::Place::Images;
  if (array.characters > 0 && field.place == Field::Place::Labels)
    return storeNamedLabels(array, request, samples);
  if (isImages && size == field.size() && array.characters == 0 &&
      storedTypeOf(array.type) == StoredType::Byte)
    return storeBytes(array, field, request, samples);
  if (field.place == Field::Place::Labels)
    return array.forEachNumber([&](double value) {
      checkValue(value, field, array, std::ssize(samples.labels));
      samples.labels.push_back(static_cast<int32_t>(value));
    });
  if (isImages)
    samples.reals.resize(samples.count * field.size());
  float *values = (isImages ? samples.reals.data() : &samples.fields[field.offset]) + first;
  int64_t stride = isImages ? field.size() : request.recordSize();
  int64_t channels = size > 1 && hasChannelsLast(array, field, request) ? field.shape[0] : 1;
  ValueRange range;
  array.forEachNumber([&](double value) {
    int64_t sample = range.count / size, stored = range.count % size;
    checkValue(value, field, array, sample);
    values[sample * stride + stored % channels * (size / channels) + stored / channels] =
        static_cast<float>(value);
    range.add(value);
  });
  if (double scale = settleFieldScale(array, field, range, request, samples); scale != 1)
    for (int64_t sample = 0; sample < samples.count; ++sample)
      for (float &value : std::span(values + sample * stride, size))
        value = static_cast<float>(value / scale);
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
    array.checkSize(); // Before memory is set aside for what its header announces.
  }
}

/// The bytes that the samples will take.
double bytesOf(const NamedArrays &split, const Names &images, const DataRequest &request,
               int64_t count) {
  bool areBytes = storedTypeOf(split.arrays.at(images.at(0)).type) == StoredType::Byte;
  return static_cast<double>(count) *
         static_cast<double>((areBytes ? 1 : 4) * request.shape.size() + 4 * request.recordSize());
}

} // namespace

bool hasTargets(const NamedArrays &given, const DataRequest &request) {
  Names others;
  NamedArrays split = withColumnsOf(request.trainedOptions.columns, given, others);
  FieldMatcher matcher(split, request.fields);
  // With a column that training did not have, the target may only have another name.
  bool found = !others.empty() || llvm::none_of(request.fields, std::mem_fn(&Field::isTarget));
  for (auto [field, keys] : llvm::zip(request.fields, matcher.found))
    for (const std::string &key : keys)
      found |= field.isTarget && !isAbsent(split.arrays.at(key));
  return found;
}

Samples assembleFields(const NamedArrays &given, const DataRequest &request, bool needsTargets) {
  Names others, lacking;
  NamedArrays split = withColumnsOf(request.trainedOptions.columns, given, others);
  auto lacks = [&](const std::string &key) { return isAbsent(split.arrays.at(key)); };
  FieldMatcher matcher(split, request.fields);
  Samples samples{request.shape};
  samples.options = request.options;
  for (auto [field, keys] : llvm::zip(request.fields, matcher.found))
    if (field.isTarget && !needsTargets && llvm::all_of(keys, lacks)) {
      samples.missing.push_back(field.name);
      keys.clear();
    } else if (keys.empty()) {
      fail("{} has no array or column for the {} '{}'; name one after that line of the model. It "
           "holds {}",
           split.origin, field.isTarget ? "target" : "input", field.name, listNames(keysOf(given)));
    } else {
      llvm::copy_if(keys, std::back_inserter(lacking), lacks);
    }
  if (!lacking.empty())
    failOtherColumns(split.origin, lacking, others);
  for (auto [field, keys] : llvm::zip(request.fields, matcher.found))
    if (!keys.empty())
      checkArrays(split, keys, field, samples);
  for (auto [field, keys] : llvm::zip(request.fields, matcher.found))
    if (field.place == Field::Place::Images)
      checkFitsInMemory(split.origin, bytesOf(split, keys, request, samples.count));

  samples.fields.resize(samples.count * request.recordSize());
  for (auto [field, keys] : llvm::zip(request.fields, matcher.found)) {
    for (int64_t i = 0; i < std::ssize(keys); ++i)
      store(split.arrays.at(keys[i]), field, i, field.size() / std::ssize(keys), request, samples);
    if (!keys.empty() && !lettersAndDigits(keys[0]).starts_with(lettersAndDigits(field.name)))
      note(samples.notes, "{}: '{}' is {}", split.origin, field.name, listNames(keys));
  }
  std::erase_if(matcher.left, lacks);
  if (llvm::append_range(matcher.left, others); !matcher.left.empty())
    note(samples.notes, "{}: the model does not use {}", split.origin, listNames(matcher.left));
  for (const std::string &key : keysOf(split))
    if (const Array &array = split.arrays.at(key); array.column > 0) {
      samples.options.columns.push_back(key);
      samples.options.decimalMark = Table{.decimals = array.decimals}.decimalMark();
    }
  return samples;
}

} // namespace fusec::data
