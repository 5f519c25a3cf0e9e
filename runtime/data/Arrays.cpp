// The binary formats: IDX, NumPy's .npy and CIFAR's batches.
#include "ir/support/Error.h"
#include "runtime/data/Pixels.h"
#include "runtime/data/Readers.h"
#include "runtime/files/Elements.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>

namespace fusec::data {
namespace {

using Extents = std::vector<int64_t>;

struct ArrayHeader {
  Extents extents;
  ElementType type;
  bool isColumnMajor = false;
  uint64_t bytes = 0; ///< Of the header itself.
};

std::string takeHeaderBytes(Stream &stream, uint64_t size, const std::string &path) {
  std::string bytes = stream.take(size);
  if (bytes.size() < size)
    fail("{}: cut short: the file ends inside its header", path);
  return bytes;
}

std::optional<ElementType> idxType(char code) {
  switch (code) {
  case 0x08:
    return ElementType{ElementType::Unsigned, 1, true};
  case 0x09:
    return ElementType{ElementType::Signed, 1, true};
  case 0x0b:
    return ElementType{ElementType::Signed, 2, true};
  case 0x0c:
    return ElementType{ElementType::Signed, 4, true};
  case 0x0d:
    return ElementType{ElementType::Float, 4, true};
  case 0x0e:
    return ElementType{ElementType::Float, 8, true};
  default:
    return std::nullopt;
  }
}

ArrayHeader readIdxHeader(Stream &stream, const std::string &path) {
  std::string magic = takeHeaderBytes(stream, 4, path);
  std::optional<ElementType> type = idxType(magic[2]);
  if (!type)
    fail("{}: the IDX header is damaged", path);
  ArrayHeader header{.type = *type, .bytes = magic.size()};
  for (int axis = 0; axis < magic[3]; ++axis, header.bytes += 4)
    header.extents.push_back(
        static_cast<int64_t>(ElementType{ElementType::Unsigned, 4, true}.decode(
            takeHeaderBytes(stream, 4, path).data())));
  return header;
}

/// From a description such as "<f4".
ElementType npyType(llvm::StringRef description, const std::string &path) {
  ElementType type;
  llvm::StringRef code = description.ltrim("<>|=");
  type.bigEndian = description.take_front() == ">";
  char kind = code.empty() ? '?' : code.front();
  type.kind = kind == 'f'   ? ElementType::Float
              : kind == 'i' ? ElementType::Signed
                            : ElementType::Unsigned;
  if (!llvm::StringRef("fiub").contains(kind) || code.substr(1).getAsInteger(10, type.bytes) ||
      !(type.bytes == 2 || type.bytes == 4 || type.bytes == 8 || (type.bytes == 1 && kind != 'f')))
    fail("{}: the array holds {}, not plain numbers; convert it with astype('uint8') or "
         "astype('float32')",
         path,
         kind == 'O'                  ? "pickled objects"
         : kind == 'U' || kind == 'S' ? "text"
                                      : "'" + description.str() + "'");
  return type;
}

/// The header is a Python literal: {'descr': '|u1', 'fortran_order': False, 'shape': (60000, 28,
/// 28), }
ArrayHeader readNpyHeader(Stream &stream, const std::string &path) {
  std::string magic = takeHeaderBytes(stream, 8, path);
  if (magic[6] < 1 || magic[6] > 3)
    fail("{}: version {} of the .npy format is not supported", path, static_cast<int>(magic[6]));
  ElementType lengthType{ElementType::Unsigned, magic[6] == 1 ? 2U : 4U};
  auto length = static_cast<uint64_t>(
      lengthType.decode(takeHeaderBytes(stream, lengthType.bytes, path).data()));
  if (length > 1 << 20)
    fail("{}: the .npy header is damaged: it claims to take {} bytes", path, length);
  std::string text = takeHeaderBytes(stream, length, path);
  std::ranges::replace(text, '"', '\'');
  auto valueOf = [&](const std::string &key) {
    llvm::StringRef value = llvm::StringRef(text).split("'" + key + "'").second.ltrim(": ");
    if (value.empty())
      fail("{}: the .npy header is damaged: it has no '{}'", path, key);
    return value;
  };

  ArrayHeader header{.type = npyType(valueOf("descr").ltrim('\'').split('\'').first, path),
                     .isColumnMajor = valueOf("fortran_order").front() == 'T',
                     .bytes = magic.size() + lengthType.bytes + length};
  llvm::StringRef extents = valueOf("shape").ltrim('(').split(')').first.rtrim(", ");
  if (!extents.empty())
    for (llvm::StringRef extent : llvm::split(extents, ','))
      if (extent.trim(" L").getAsInteger(10, header.extents.emplace_back()))
        fail("{}: the .npy header is damaged: its shape is not a list of numbers", path);
  return header;
}

ArrayHeader readHeader(const Source &source) {
  std::unique_ptr<Stream> stream = source.open();
  ArrayHeader header = source.format == Format::Idx ? readIdxHeader(*stream, source.path)
                                                    : readNpyHeader(*stream, source.path);
  if (header.extents.empty() || !arrayBytes(header.extents, header.type.bytes))
    fail("{}: the shape {} is neither that of images nor of labels", source.path,
         formatExtents(header.extents));
  return header;
}

void checkSize(const Source &source, const ArrayHeader &header, uint64_t size) {
  uint64_t expected = header.bytes + arrayBytes(header.extents, header.type.bytes).value_or(0);
  if (size != expected)
    fail("{}: {}: the header announces an array of {}, which takes {} bytes, but the file has {}",
         source.path, size < expected ? "cut short" : "too long", formatExtents(header.extents),
         expected, size);
}

void forEachChunk(const Source &source, const ArrayHeader &header,
                  const std::function<void(std::string_view)> &use) {
  std::unique_ptr<Stream> stream = source.open();
  uint64_t size = stream->take(header.bytes).size();
  std::string chunk(1 << 16, 0);
  while (size_t got = stream->read(chunk.data(), chunk.size())) {
    use({chunk.data(), got - got % header.type.bytes});
    size += got;
  }
  checkSize(source, header, size);
}

Extents stridesOf(const ArrayHeader &header) {
  size_t rank = header.extents.size();
  Extents strides(rank);
  int64_t stride = 1;
  for (size_t i = 0; i < rank; ++i) {
    size_t axis = header.isColumnMajor ? i : rank - 1 - i;
    strides[axis] = stride;
    stride *= header.extents[axis];
  }
  return strides;
}

/// How the array's axes map to the model's, if they do.
std::optional<Strides> matchLayout(const ArrayHeader &header, ImageShape shape) {
  auto [c, h, w] = shape;
  Extents sample(header.extents.begin() + 1, header.extents.end());
  Extents s = stridesOf(header);
  if (sample == Extents{c, h, w})
    return Strides{s[0], s[1], s[2], s[3]};
  if (sample == Extents{h, w, c})
    return Strides{s[0], s[3], s[1], s[2]};
  if (sample == Extents{h, w} && c == 1)
    return Strides{s[0], 0, s[1], s[2]};
  if (sample == Extents{shape.size()})
    return Strides{s[0], s[1] * h * w, s[1] * w, s[1]};
  return std::nullopt;
}

/// The shape decides. Where it fits both or neither, the name does.
bool holdsLabels(const Source &source, const ArrayHeader &header, const DataRequest &request) {
  const Extents &extents = header.extents;
  if (extents.size() > 2)
    return false;
  bool fitsLabels = extents.size() == 1 || extents[1] == 1 || extents[1] == request.classes;
  bool fitsImages = extents.back() == request.shape.size() ||
                    extents == Extents{request.shape.height, request.shape.width};
  if (fitsLabels != fitsImages)
    return fitsLabels;
  Role named = FileName(source.name).role;
  return named == Role::Labels || (named == Role::None && extents.size() == 1);
}

Samples readImageArray(const Source &source, ArrayHeader header, ImageShape shape) {
  Samples samples{shape, header.extents[0]};
  std::optional<Strides> layout = matchLayout(header, shape);
  if (!layout) { // Perhaps one image, without an axis for the samples.
    ArrayHeader one = header;
    one.extents.insert(one.extents.begin(), samples.count = 1);
    layout = matchLayout(one, shape);
  }
  if (!layout)
    fail("{}: the array is {}, but the model takes images of {}; change the shape of its input",
         source.path, formatExtents(header.extents), formatImageShape(shape));
  bool isCube = shape.channels == shape.height && shape.height == shape.width;
  if (shape.channels > 1 && shape.size() > shape.channels && (isCube || header.extents.size() <= 2))
    samples.notes.push_back(
        source.path +
        ": the shape does not tell where the channels are; they are taken to come first");

  ElementType type = header.type;
  bool isUnsigned = type.kind == ElementType::Unsigned;
  PixelReader::read(samples, source.path, isUnsigned && type.bytes == 2, [&](PixelReader &pixels) {
    forEachChunk(source, header, [&](std::string_view chunk) {
      if (isUnsigned && type.bytes == 1)
        pixels.addBytes(chunk);
      else
        for (size_t at = 0; at < chunk.size(); at += type.bytes)
          pixels.add(type.decode(&chunk[at]));
    });
  });
  reorder(samples, *layout);
  return samples;
}

Samples readLabelArray(const Source &source, const ArrayHeader &header) {
  std::string bytes;
  forEachChunk(source, header, [&](std::string_view chunk) { bytes += chunk; });
  Samples samples{.count = header.extents[0]};
  int64_t columns = header.extents.size() == 2 ? header.extents[1] : 1;
  Extents strides = stridesOf(header);
  for (int64_t row = 0; row < samples.count; ++row) {
    auto place = [&] { return formatted("{}: sample {}", source.path, row + 1); };
    auto at = [&](int64_t column) {
      return header.type.decode(
          &bytes[(row * strides.front() + column * strides.back()) * header.type.bytes]);
    };
    if (columns == 1) {
      samples.labels.push_back(wholeLabel(at(0), place));
      continue;
    }
    int64_t zeros = 0, one = -1;
    for (int64_t column = 0; column < columns; ++column) {
      zeros += at(column) == 0;
      one = at(column) == 1 ? column : one;
    }
    if (one < 0 || zeros != columns - 1)
      fail("{}: its {} labels are not one-hot; each sample must have exactly one class", place(),
           columns);
    samples.labels.push_back(static_cast<int32_t>(one));
  }
  return samples;
}

constexpr int64_t cifarPixels = int64_t{3} * 32 * 32;
constexpr uint64_t cifarRecord = 1 + cifarPixels;

} // namespace

bool startsLikeIdx(std::string_view head) {
  return head.size() >= 4 && head[0] == 0 && head[1] == 0 && idxType(head[2]) && head[3] >= 1 &&
         head[3] <= 4;
}

Content inspectArray(const Source &source, const DataRequest &request) {
  return holdsLabels(source, readHeader(source), request) ? Content::Labels : Content::Images;
}

Samples readArray(const Source &source, const DataRequest &request) {
  ArrayHeader header = readHeader(source);
  checkSize(
      source, header,
      source.measure(header.bytes + arrayBytes(header.extents, header.type.bytes).value_or(0)));
  if (arrayBytes(header.extents, 1) == 0)
    fail("{}: the array is empty", source.path);
  return holdsLabels(source, header, request) ? readLabelArray(source, header)
                                              : readImageArray(source, header, request.shape);
}

bool startsLikeCifar(std::string_view head, uint64_t size) {
  return size != 0 && size % cifarRecord == 0 && static_cast<uint8_t>(head[0]) < 10;
}

Samples readCifar(const std::vector<Source> &batches, const DataRequest &request) {
  Samples samples{{3, 32, 32}};
  if (request.shape != samples.shape)
    fail("{}: CIFAR's images are 3x32x32, but the model takes {}; change the shape of its input",
         batches.front().path, formatImageShape(request.shape));
  for (const Source &batch : batches) {
    uint64_t size = batch.open()->skipRest();
    if (size % cifarRecord != 0)
      fail("{}: cut short or damaged: its {} bytes are not a whole number of CIFAR-10's {}-byte "
           "records",
           batch.path, size, cifarRecord);
    samples.count += static_cast<int64_t>(size / cifarRecord);
  }
  checkFitsInMemory(batches.front().path, static_cast<double>(samples.count) * cifarPixels);
  samples.pixels.resize(samples.count * cifarPixels);
  char *next = reinterpret_cast<char *>(samples.pixels.data());
  for (const Source &batch : batches) {
    std::unique_ptr<Stream> stream = batch.open();
    char label = 0;
    for (int record = 1; std::ssize(samples.labels) < samples.count && stream->read(&label, 1);
         ++record) {
      if (label < 0 || label > 9)
        fail("{}: record {} has the label {}, but CIFAR-10's are 0 to 9", batch.path, record,
             static_cast<uint8_t>(label));
      samples.labels.push_back(label);
      next += stream->read(next, cifarPixels);
    }
  }
  if (next != reinterpret_cast<char *>(samples.pixels.data()) + samples.pixels.size())
    fail("{}: the batches changed while they were being read", batches.front().path);
  return samples;
}

} // namespace fusec::data
