// Images and labels out of arrays, and out of CIFAR's batches.
#include "ir/support/Error.h"
#include "runtime/data/Array.h"
#include "runtime/data/Pixels.h"

#include <algorithm>

namespace fusec::data {
namespace {

using Extents = std::vector<int64_t>;

/// The shape decides. Where it fits both or neither, the name does.
bool holdsLabels(const Array &array, const DataRequest &request) {
  const Extents &extents = array.extents;
  if (extents.empty())
    fail("{}: one number is neither images nor labels", array.source.path);
  if (extents.size() > 2)
    return false;
  bool fitsLabels = extents.size() == 1 || extents[1] == 1 || extents[1] == request.classes;
  bool fitsImages = extents.back() == request.shape.size() ||
                    extents == Extents{request.shape.height, request.shape.width};
  if (fitsLabels != fitsImages)
    return fitsLabels;
  Role named = FileName(array.source.name).role;
  return named == Role::Labels || (named == Role::None && extents.size() == 1);
}

void readImageArray(const Array &array, const DataRequest &request, StoredSamples &samples) {
  auto [c, h, w] = request.shape;
  // Axes of size 1 do not count, and a single image may lack the samples' axis.
  samples.count = array.size() == c * h * w ? 1 : samples.count;
  Extents sample(array.extents.begin() + (samples.count > 1), array.extents.end());
  std::erase(sample, 1);
  // A flat input takes a grey image row by row.
  if (h * w == 1 && sample.size() == 2)
    sample = {sample[0] * sample[1]};
  auto isShapedAs = [&](Extents wanted) {
    std::erase(wanted, 1);
    return sample == wanted;
  };
  bool isFirst = isShapedAs({c, h, w}), isLast = isShapedAs({h, w, c});
  if (array.characters > 0 || !(isFirst || isLast || isShapedAs({c * h * w})))
    fail("{}: the array is {}{}, but the model takes images of {}; change the shape of its input",
         samples.path, array.characters > 0 ? "text of " : "", formatExtents(array.extents),
         formatImageShape(request.shape));

  ElementType type = array.type;
  samples.isUint16 = type.kind == ElementType::Unsigned && type.bytes == 2;
  PixelReader pixels(samples, samples.path);
  array.forEachChunk([&](std::string_view chunk) {
    if (type.kind == ElementType::Unsigned && type.bytes == 1)
      pixels.addBytes(chunk);
    else
      for (size_t at = 0; at < chunk.size(); at += type.bytes)
        pixels.add(type.decode(&chunk[at]));
  });
  if (isFirst == isLast)
    settleLayout(samples, request);
  else if (isLast)
    reorder(samples, channelsLast(request.shape));
}

void readLabelArray(const Array &array, Samples &samples) {
  int64_t columns = array.size() / samples.count;
  if (array.characters > 0 && columns == 1)
    return setNamedLabels(samples, array.texts());
  std::vector<double> values = array.numbers();
  for (auto row = values.begin(); row != values.end(); row += columns) {
    auto place = [&] {
      return formatted("{}: sample {}", array.source.path, samples.labels.size() + 1);
    };
    int64_t one = std::find(row, row + columns, 1) - row;
    if (columns > 1 && (one == columns || std::count(row, row + columns, 0) != columns - 1))
      fail("{}: its {} labels are not one-hot; each sample must have exactly one class", place(),
           columns);
    samples.labels.push_back(columns > 1 ? static_cast<int32_t>(one) : wholeLabel(*row, place));
  }
}

/// A record is a label and these. CIFAR-100 has a coarse label before it.
constexpr size_t cifarPixels = size_t{3} * 32 * 32;

} // namespace

Content inspectArray(const Source &source, const DataRequest &request) {
  return holdsLabels(openArray(source), request) ? Content::Labels : Content::Images;
}

StoredSamples readStoredArray(const Source &source, const DataRequest &request) {
  Array array = openArray(source);
  bool isLabels = holdsLabels(array, request);
  if (array.size() == 0)
    fail("{}: the array is empty", source.path);
  StoredSamples samples{{request.shape, array.extents[0]}, source.path};
  isLabels ? readLabelArray(array, samples) : readImageArray(array, request, samples);
  return samples;
}

Samples readArray(const Source &source, const DataRequest &request) {
  return scaledAlone(readStoredArray(source, request), request);
}

bool startsLikeCifar(std::string_view head, uint64_t size) {
  auto label = static_cast<uint8_t>(head[0]);
  return size != 0 && ((size % (cifarPixels + 1) == 0 && label < 10) ||
                       (size % (cifarPixels + 2) == 0 && label < 20));
}

Samples readCifar(const std::vector<Source> &batches, const DataRequest &request) {
  Samples samples{{3, 32, 32}};
  if (request.shape != samples.shape)
    fail("{}: CIFAR's images are 3x32x32, but the model takes {}; change the shape of its input",
         batches.front().path, formatImageShape(request.shape));
  for (const Source &batch : batches) {
    std::string bytes = batch.open()->takeRest();
    bool isHundred = bytes.size() % (cifarPixels + 1) != 0;
    size_t record = cifarPixels + 1 + isHundred;
    if (bytes.size() % record != 0)
      fail("{}: cut short or damaged: its {} bytes are not a whole number of CIFAR's records",
           batch.path, bytes.size());
    bool isFine =
        isHundred && request.classes != 20 && !request.options.labelColumn.starts_with("coarse");
    for (size_t at = 0; at < bytes.size(); at += record, ++samples.count) {
      const auto *first = reinterpret_cast<const uint8_t *>(&bytes[at]);
      samples.labels.push_back(first[isFine]);
      samples.pixels.insert(samples.pixels.end(), first + 1 + isHundred, first + record);
    }
  }
  return samples;
}

} // namespace fusec::data
