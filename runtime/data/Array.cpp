// The formats IDX and .npy.
#include "runtime/data/Array.h"

#include "ir/support/Error.h"
#include "runtime/data/Readers.h"
#include "runtime/data/Rows.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/ConvertUTF.h>

#include <algorithm>
#include <utility>

namespace fusec::data {
namespace {

/// NumPy's names for IDX's types, whose codes start at 8.
constexpr const char *idxTypes[] = {">u1", ">i1", nullptr, ">i2", ">i4", ">f4", ">f8"};

std::string takeHeader(Array &array, Stream &stream, uint64_t size) {
  std::string bytes = stream.take(size);
  if (bytes.size() < size)
    fail("{}: cut short: the file ends inside its header", array.source.path);
  array.headerBytes += size;
  return bytes;
}

int64_t takeNumber(Array &array, Stream &stream, size_t bytes, bool bigEndian) {
  ElementType type{ElementType::Unsigned, bytes, bigEndian};
  return static_cast<int64_t>(type.decode(takeHeader(array, stream, bytes).data()));
}

/// From a description such as "<f4".
void setType(Array &array, llvm::StringRef description) {
  llvm::StringRef code = description.ltrim("<>|=");
  bool isBigEndian = description.startswith(">");
  uint16_t size = 0;
  llvm::to_integer(code.substr(1), size, 10);
  if (isOneOf(code, {"f2", "f4", "f8"}))
    array.type = {ElementType::Float, size, isBigEndian};
  else if (isOneOf(code, {"i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1"}))
    array.type = {code[0] == 'i' ? ElementType::Signed : ElementType::Unsigned, size, isBigEndian};
  else if (size > 0 && (code[0] == 'U' || code[0] == 'S'))
    array.type = {ElementType::Unsigned, code[0] == 'U' ? 4U : 1U, isBigEndian};
  else
    fail("{}: the array holds {}; convert numbers with astype('float32'), and names with "
         "astype(str)",
         array.source.path,
         code.startswith("O") ? "pickled objects" : "'" + description.str() + "'");
  array.characters = code[0] == 'U' || code[0] == 'S' ? size : 0;
}

/// It is a Python literal: {'descr': '|u1', 'fortran_order': False, 'shape': (600, 28, 28), }
void readNpyHeader(Array &array, Stream &stream) {
  const std::string &path = array.source.path;
  int version = static_cast<uint8_t>(takeHeader(array, stream, 4)[2]);
  if (version < 1 || version > 3)
    fail("{}: version {} of the .npy format is not supported", path, version);
  std::string text =
      takeHeader(array, stream, takeNumber(array, stream, version == 1 ? 2 : 4, false));
  std::ranges::replace(text, '"', '\'');
  auto valueOf = [&](const std::string &key) {
    llvm::StringRef value = llvm::StringRef(text).split("'" + key + "'").second.ltrim(": ");
    if (value.empty())
      fail("{}: the .npy header is damaged: it has no '{}'", path, key);
    return value;
  };
  setType(array, valueOf("descr").ltrim('\'').split('\'').first);
  array.isColumnMajor = valueOf("fortran_order").front() == 'T';
  llvm::StringRef extents = valueOf("shape").ltrim('(').split(')').first.rtrim(", ");
  if (!extents.empty())
    for (llvm::StringRef extent : llvm::split(extents, ','))
      if (extent.trim(" L").getAsInteger(10, array.extents.emplace_back()))
        fail("{}: the .npy header is damaged: its shape is not a list of numbers", path);
}

size_t itemBytes(const Array &array) {
  return array.type.bytes * std::max<size_t>(array.characters, 1);
}

void checkSize(const Array &array, uint64_t size) {
  uint64_t expected = array.headerBytes + array.size() * itemBytes(array);
  if (size != expected)
    fail("{}: {}: the header announces an array of {}, which takes {} bytes, but the file has {}",
         array.source.path, size < expected ? "cut short" : "too long",
         formatExtents(array.extents), expected, size);
}

std::vector<double> decodeAll(const Array &array) {
  std::vector<double> values;
  array.forEachChunk([&](std::string_view chunk) {
    for (size_t at = 0; at < chunk.size(); at += array.type.bytes)
      values.push_back(array.type.decode(&chunk[at]));
  });
  return values;
}

} // namespace

bool startsLikeIdx(std::string_view head) {
  return head.size() >= 4 && head[0] == 0 && head[1] == 0 && head[2] >= 8 && head[2] <= 14 &&
         idxTypes[head[2] - 8] && head[3] >= 1 && head[3] <= 4;
}

Array openArray(const Source &source) {
  Array array{source};
  std::unique_ptr<Stream> stream = source.open();
  if (std::string magic = takeHeader(array, *stream, 4); startsLikeIdx(magic)) {
    setType(array, idxTypes[magic[2] - 8]);
    while (std::ssize(array.extents) < magic[3])
      array.extents.push_back(takeNumber(array, *stream, 4, true));
  } else {
    readNpyHeader(array, *stream);
  }
  if (!arrayBytes(array.extents, itemBytes(array)))
    fail("{}: the header is damaged: the shape is {}", source.path, formatExtents(array.extents));
  if (array.size() > 1 << 28) // Before memory is set aside for so much.
    checkSize(array, source.measure(source.statedSize));
  return array;
}

void Array::forEachChunk(const std::function<void(std::string_view)> &use) const {
  std::unique_ptr<Stream> stream = source.open();
  uint64_t total = stream->take(headerBytes).size();
  std::string chunk(1 << 16, 0), stored;
  while (size_t got = stream->read(chunk.data(), chunk.size())) {
    total += got;
    if (isColumnMajor)
      stored.append(chunk, 0, got);
    else
      use({chunk.data(), got - got % type.bytes});
  }
  checkSize(*this, total);
  for (int64_t i = 0, count = size(); isColumnMajor && i < count; ++i) {
    int64_t at = 0, rest = i;
    for (int64_t extent : llvm::reverse(extents))
      at = at * extent + std::exchange(rest, rest / extent) % extent;
    use({&stored[at * itemBytes(*this)], itemBytes(*this)});
  }
}

std::vector<double> Array::numbers() const {
  std::vector<double> values;
  for (const std::string &cell : cells)
    if (std::optional<double> number = parseNumber(cell))
      values.push_back(*number);
    else
      fail("{}: sample {} is {}, not a number", source.path, values.size() + 1,
           describeField(cell));
  if (characters > 0)
    fail("{}: it holds text, not numbers", source.path);
  return column > 0 ? values : decodeAll(*this);
}

std::vector<std::string> Array::texts() const {
  if (column > 0)
    return cells;
  std::vector<double> codes = decodeAll(*this);
  std::vector<std::string> texts(size());
  for (size_t i = 0; i < codes.size(); ++i) {
    auto code = static_cast<unsigned>(codes[i]);
    char bytes[UNI_MAX_UTF8_BYTES_PER_CODE_POINT + 1] = {static_cast<char>(code)}, *end = bytes;
    if (type.bytes > 1 && !llvm::ConvertCodePointToUTF8(code, end))
      fail("{}: text {} is not valid Unicode", source.path, i / characters + 1);
    texts[i / characters] += bytes;
  }
  return texts;
}

std::map<std::string, Array> readNamedArrays(const std::string &path) {
  std::error_code error;
  bool isFolder = std::filesystem::is_directory(path, error);
  std::vector<Source> files = isFolder ? listFolder(path) : std::vector{fileSource(path, "")};
  if (!isFolder && (files[0].format == Format::Zip || files[0].format == Format::Tar))
    files = listArchive(files[0]);
  else if (!isFolder && files[0].format == Format::Foreign)
    files = convertInPython(files, {});
  std::map<std::string, Array> arrays;
  for (const Source &file : files) {
    std::filesystem::path name =
        file.name.empty() ? std::filesystem::path(path).filename().string() : file.name;
    if (file.format == Format::Npy || file.format == Format::Idx)
      arrays[name.relative_path().replace_extension()] = openArray(file);
    else if (!file.fault.empty() && (file.name.empty() || name.extension() == ".npy"))
      fail("{}", file.fault);
  }
  return arrays;
}

} // namespace fusec::data
