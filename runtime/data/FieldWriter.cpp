#include "runtime/data/FieldWriter.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <limits>

namespace fusec::data {
namespace {

/// Axes of one element may be missing or added.
std::vector<int64_t> withoutOnes(std::vector<int64_t> sizes) {
  std::erase(sizes, 1);
  return sizes;
}

/// `place` names the sample.
void checkValue(double value, const Field &field, llvm::function_ref<std::string()> place) {
  if (!(std::abs(value) <= std::numeric_limits<float>::max()))
    fail("{} holds {}", place(), value);
  bool isClass =
      value >= 0 && value < static_cast<double>(field.classes) && value == std::floor(value);
  if (field.classes > 0 && !isClass && value != field.ignored)
    fail("{} holds {}, but the {} classes of '{}' are 0 to {}", place(), value, field.classes,
         field.name, field.classes - 1);
}

/// Only images and signals can be pixels.
bool mayBePixels(const Field &field) {
  return !field.raw && field.classes == 0 && field.shape.size() > 1;
}

} // namespace

bool hasChannelsLast(const Array &array, const Field &field, const DataRequest &request) {
  std::vector<int64_t> stored = withoutOnes({array.extents.begin() + 1, array.extents.end()});
  std::vector<int64_t> last = field.shape;
  if (field.classes == 0 && !last.empty())
    std::rotate(last.begin(), last.begin() + 1, last.end());
  bool fitsFirst = stored == withoutOnes(field.shape) || stored == std::vector{field.size()};
  bool fitsLast = stored == withoutOnes(last) || stored == std::vector{field.size()};
  if (!fitsFirst && !fitsLast)
    fail("{}: the array is {}, but a sample of '{}' is {}", array.source.path,
         formatExtents(array.extents), field.name,
         field.shape.empty() ? "one number" : formatExtents(field.shape));
  return fitsLast && field.classes == 0 && field.shape.size() > 1 &&
         (!fitsFirst || request.layout() == PixelLayout::ChannelsLast);
}

FieldWriter::FieldWriter(const DataRequest &request, Samples &samples)
    : request(request), samples(samples), recordSize(request.recordSize()) {
  // Masks and images are kept as bytes for as long as they fit.
  bool hasImages = llvm::any_of(request.fields, [](const Field &field) {
    return field.place == Field::Place::Record && field.shape.size() > 1;
  });
  hasImages ? samples.fieldBytes.resize(samples.count * recordSize) : widenRecord();
}

void FieldWriter::widenRecord() {
  checkFitsInMemory("the inputs and targets", 4 * static_cast<double>(samples.count * recordSize));
  llvm::append_range(samples.fields, std::exchange(samples.fieldBytes, {}));
  samples.fields.resize(samples.count * recordSize);
}

void FieldWriter::setInRecord(int64_t at, double value) {
  if (!samples.fieldBytes.empty() && !(value >= 0 && value <= 255 && value == std::floor(value)))
    widenRecord();
  if (samples.fieldBytes.empty())
    samples.fields[at] = static_cast<float>(value);
  else
    samples.fieldBytes[at] = static_cast<uint8_t>(value);
}

void FieldWriter::finish() {
  auto differs = [&](const auto &entry) { return entry.second != scales.begin()->second; };
  if (!samples.fieldBytes.empty() && llvm::none_of(scales, differs)) {
    samples.fieldDivisor = scales.empty() ? 1 : static_cast<float>(scales.begin()->second);
    return;
  }
  widenRecord();
  for (const auto &[field, scale] : scales)
    for (int64_t sample = 0; sample < samples.count && scale != 1; ++sample)
      for (float &value :
           std::span(&samples.fields[sample * recordSize + field->offset], field->size()))
        value = static_cast<float>(value / scale);
}

/// Labels that are text, as the classes of training, or else numbered in sorted order.
void FieldWriter::storeNamedLabels(const Array &array) {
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

/// What an array's values are divided by: as in training, or else 255 for bytes.
double FieldWriter::settleScale(const Array &array, const Field &field, const ValueRange &range) {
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
void FieldWriter::storeBytes(const Array &array, const Field &field) {
  samples.pixels.reserve(array.size());
  array.forEachChunk([&](std::string_view chunk) {
    llvm::append_range(samples.pixels, llvm::arrayRefFromStringRef(chunk));
  });
  if (hasChannelsLast(array, field, request))
    transpose(samples, field.size() / field.shape[0], field.shape[0]);
  ValueRange range;
  range.add(std::ranges::min(samples.pixels));
  range.add(std::ranges::max(samples.pixels));
  if (settleScale(array, field, range) == 1)
    llvm::append_range(samples.reals, std::exchange(samples.pixels, {}));
}

void FieldWriter::storeImageFiles(const Array &array, const Field &field) {
  std::vector<int64_t> sizes = field.shape;
  if (sizes.size() == 2)
    sizes.insert(sizes.begin(), 1);
  if (sizes.size() != 3)
    fail("{}: these are image files, but a sample of '{}' is {}", array.source.path, field.name,
         field.shape.empty() ? "one number" : formatExtents(field.shape));
  DataRequest own = request;
  own.shape = {sizes[0], sizes[1], sizes[2]};
  own.trainedOptions.scale = 0;
  if (field.place != Field::Place::Images || field.raw)
    own.mostImageBytes = std::numeric_limits<int64_t>::max();
  StoredSamples read =
      mayBePixels(field) ? readImages(array.files, {}, own) : readMasks(array.files, own);
  llvm::append_range(samples.notes, read.notes);
  if (field.place == Field::Place::Images) {
    if (field.raw)
      llvm::append_range(read.reals, std::exchange(read.pixels, {}));
    samples.pixels = std::move(read.pixels);
    samples.reals = std::move(read.reals);
    samples.names = std::move(read.names);
    samples.stretches = std::move(read.stretches);
    samples.onDisk = read.onDisk;
    samples.rows = std::move(read.rows);
    samples.options.encodings[field.name] = Encoding::Integers;
    return;
  }
  ValueRange range;
  for (int64_t sample = 0, size = field.size(); sample < samples.count; ++sample)
    for (int64_t i = 0, at = sample * size; i < size; ++i, ++at) {
      double value = read.reals.empty() ? read.pixels[at] : read.reals[at];
      checkValue(value, field, [&] { return array.files[sample].path; });
      setInRecord(sample * recordSize + field.offset + i, value);
      range.add(value);
    }
  scales[&field] = read.reals.empty() ? settleScale(array, field, range) : 1;
}

void FieldWriter::store(const Array &array, const Field &field, int64_t first, int64_t size) {
  bool isImages = field.place == Field::Place::Images;
  if (!array.files.empty())
    return storeImageFiles(array, field);
  if (array.characters > 0 && field.place == Field::Place::Labels)
    return storeNamedLabels(array);
  bool areBytes = array.characters == 0 && storedTypeOf(array.type) == StoredType::Byte;
  if (isImages)
    checkFitsInMemory(array.source.path,
                      static_cast<double>(samples.count * field.size()) * (areBytes ? 1 : 4));
  if (isImages && size == field.size() && areBytes)
    return storeBytes(array, field);
  if (isImages)
    samples.reals.resize(samples.count * field.size());
  // A table has an array for each element.
  bool isLast = size > 1 ? hasChannelsLast(array, field, request)
                         : mayBePixels(field) && request.layout() == PixelLayout::ChannelsLast;
  int64_t channels = isLast ? field.shape[0] : 1;
  ValueRange range;
  array.forEachNumber([&](double value) {
    int64_t sample = range.count / size, stored = first + range.count % size;
    int64_t element = stored % channels * (field.size() / channels) + stored / channels;
    checkValue(value, field,
               [&] { return formatted("{}: sample {}", array.source.path, sample + 1); });
    if (field.place == Field::Place::Labels)
      samples.labels.push_back(static_cast<int32_t>(value));
    else if (isImages)
      samples.reals[sample * field.size() + element] = static_cast<float>(value);
    else
      setInRecord(sample * recordSize + field.offset + element, value);
    range.add(value);
  });
  double scale = size == field.size() ? settleScale(array, field, range) : 1;
  if (field.place == Field::Place::Record)
    scales[&field] = scale;
  else if (isImages && scale != 1)
    for (float &value : samples.reals)
      value = static_cast<float>(value / scale);
}

} // namespace fusec::data
