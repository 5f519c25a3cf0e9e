#include "runtime/files/Safetensors.h"

#include "ir/support/Error.h"
#include "runtime/files/Elements.h"
#include "runtime/files/Files.h"

#include <llvm/Support/JSON.h>

#include <algorithm>
#include <bit>

namespace fusec {
namespace {

static_assert(std::endian::native == std::endian::little, "values are written as they are held");

namespace json = llvm::json;

constexpr const char *metadataKey = "__metadata__";
constexpr const char *versionKey = "fusec_format";
constexpr size_t lengthBytes = 8;

std::optional<NumberFormat> elementType(const std::string &dtype) {
  using enum NumberFormat::Kind;
  static const std::map<std::string, NumberFormat> types = {
      {"F64", {Float, 8}},      {"F32", {Float, 4}},    {"F16", {Float, 2}},
      {"I64", {Signed, 8}},     {"I32", {Signed, 4}},   {"I16", {Signed, 2}},
      {"U64", {Unsigned, 8}},   {"U32", {Unsigned, 4}}, {"U16", {Unsigned, 2}},
      {"I8", {Signed, 1}},      {"U8", {Unsigned, 1}},  {"BOOL", {Unsigned, 1}},
      {"BF16", {BrainFloat, 2}}};
  auto found = types.find(dtype);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

/// LLVM's parser recurses, so the depth of nesting is checked first.
bool isNestedTooDeeply(std::string_view text) {
  constexpr int maxDepth = 16;
  int depth = 0;
  bool inString = false;
  for (size_t i = 0; i < text.size() && depth <= maxDepth; ++i) {
    if (text[i] == '"')
      inString = !inString;
    else if (inString)
      i += text[i] == '\\';
    else
      depth += (text[i] == '[' || text[i] == '{') - (text[i] == ']' || text[i] == '}');
  }
  return depth > maxDepth;
}

std::optional<std::vector<int64_t>> naturalNumbers(const json::Array *list) {
  if (!list)
    return std::nullopt;
  std::vector<int64_t> numbers;
  for (const json::Value &value : *list) {
    auto number = value.getAsNumber();
    if (!number || !(*number >= 0 && *number < 0x1p53) || !value.getAsInteger())
      return std::nullopt;
    numbers.push_back(static_cast<int64_t>(*number));
  }
  return numbers;
}

class Parser {
public:
  Parser(std::string_view bytes, const std::string &path) : data(bytes), path(path) {}

  SavedTensors parse() {
    json::Object header = takeHeader();
    SavedTensors saved;
    if (const json::Value *metadata = header.get(metadataKey))
      saved.metadata = parseMetadata(*metadata);
    std::vector<Slice> slices;
    for (const auto &[name, entry] : header)
      if (name != metadataKey)
        slices.push_back(parseSlice(name.str(), entry));
    checkCoverage(slices);
    for (const Slice &slice : slices)
      saved.tensors[slice.name] = decode(slice);
    return saved;
  }

private:
  struct Slice {
    size_t begin, end;
    std::string name, dtype;
    std::vector<int64_t> shape;
    NumberFormat type;
  };

  json::Object takeHeader() {
    if (data.size() <= lengthBytes)
      fail("{}: not a safetensors file: it has only {} bytes", path, data.size());
    if (data[lengthBytes] != '{') {
      if (data.starts_with("PK") || data.starts_with('\x80'))
        fail("{}: this is a zip or pickle file, as torch.save writes; save the weights with "
             "safetensors.torch.save_file(model.state_dict(), path)",
             path);
      fail("{}: not a safetensors file: it does not start with a length and a JSON header", path);
    }
    double length = NumberFormat{NumberFormat::Unsigned, lengthBytes}.decode(data.data());
    data.remove_prefix(lengthBytes);
    if (length > static_cast<double>(data.size()))
      fail("{}: cut short: the header takes {:.0f} bytes, but {} are left", path, length,
           data.size());
    std::string_view text = data.substr(0, static_cast<size_t>(length));
    data.remove_prefix(text.size());
    if (isNestedTooDeeply(text))
      fail("{}: the header is damaged: it is nested too deeply", path);
    auto header = json::parse(llvm::StringRef(text.data(), text.size()));
    if (!header)
      fail("{}: the header is damaged: {}", path, llvm::toString(header.takeError()));
    return std::move(*header->getAsObject());
  }

  [[nodiscard]] std::map<std::string, std::string> parseMetadata(const json::Value &value) const {
    std::map<std::string, std::string> metadata;
    json::Path::Root root;
    if (!value.getAsNull() && !json::fromJSON(value, metadata, root))
      fail("{}: the header is damaged: the metadata is not a map of strings", path);
    if (auto stated = metadata.find(versionKey); stated != metadata.end()) {
      int version = 0;
      if (llvm::StringRef(stated->second).getAsInteger(10, version) || version < 1)
        fail("{}: the header is damaged: '{}' is not a format version", path, stated->second);
      if (version > savedFormatVersion)
        fail(
            "{}: it has format version {}, but this fusec ({}) reads up to version {}; use a newer "
            "fusec",
            path, version, FUSEC_VERSION, savedFormatVersion);
    }
    return metadata;
  }

  [[nodiscard]] Slice parseSlice(const std::string &name, const json::Value &value) const {
    const json::Object *entry = value.getAsObject();
    if (!entry)
      fail("{}: the header is damaged: '{}' does not describe a tensor", path, name);
    auto dtype = entry->getString("dtype");
    auto shape = naturalNumbers(entry->getArray("shape"));
    auto offsets = naturalNumbers(entry->getArray("data_offsets"));
    if (!dtype || !shape || !offsets || offsets->size() != 2)
      fail("{}: the header is damaged: tensor '{}' has no valid {}", path, name,
           !dtype   ? "dtype"
           : !shape ? "shape"
                    : "data_offsets");
    auto type = elementType(dtype->str());
    if (!type)
      fail("{}: tensor '{}' has the unsupported type {}; save it as F32, F16, BF16 or F64", path,
           name, dtype->str());
    int64_t begin = offsets->front(), end = offsets->back();
    if (arrayBytes(*shape, type->bytes) != end - begin)
      fail("{}: tensor '{}' is {} {}, which does not match its {} bytes", path, name, dtype->str(),
           formatExtents(*shape), end - begin);
    return {
        static_cast<size_t>(begin), static_cast<size_t>(end), name, dtype->str(), *shape, *type};
  }

  /// The format has each byte of the data belong to exactly one tensor.
  void checkCoverage(std::vector<Slice> &slices) const {
    std::ranges::sort(slices, {}, [](const Slice &s) { return std::pair(s.begin, s.end); });
    size_t covered = 0;
    for (const Slice &slice : slices) {
      if (slice.begin != covered)
        fail("{}: the header is damaged: tensor '{}' {}", path, slice.name,
             slice.begin < covered ? "overlaps another" : "comes after a gap");
      if (slice.end > data.size())
        fail("{}: cut short: tensor '{}' ends at byte {} of the data, which has {}", path,
             slice.name, slice.end, data.size());
      covered = slice.end;
    }
    if (covered != data.size())
      fail("{}: {} stray bytes follow the last tensor", path, data.size() - covered);
  }

  [[nodiscard]] SavedTensor decode(const Slice &slice) const {
    SavedTensor tensor{slice.shape, {}, slice.dtype};
    tensor.values.reserve((slice.end - slice.begin) / slice.type.bytes);
    for (size_t at = slice.begin; at < slice.end; at += slice.type.bytes)
      tensor.values.push_back(static_cast<float>(slice.type.decode(&data[at])));
    return tensor;
  }

  std::string_view data;
  const std::string &path;
};

std::string validUtf8(const std::string &text) {
  return json::isUTF8(text) ? text : json::fixUTF8(text);
}

} // namespace

SavedTensors parseSafetensors(std::string_view bytes, const std::string &path) {
  return Parser(bytes, path).parse();
}

std::string serializeSafetensors(const SavedTensors &saved) {
  json::Object metadata{{"format", "pt"}};
  for (const auto &[key, value] : saved.metadata)
    metadata[validUtf8(key)] = validUtf8(value);
  metadata[versionKey] = std::to_string(savedFormatVersion);

  json::Object header{{metadataKey, std::move(metadata)}};
  std::string data;
  for (const auto &[name, tensor] : saved.tensors) {
    if (arrayBytes(tensor.shape, 1) != std::ssize(tensor.values))
      fail("tensor '{}' of shape {} has {} values", name, formatExtents(tensor.shape),
           tensor.values.size());
    int64_t begin = std::ssize(data);
    data.append(reinterpret_cast<const char *>(tensor.values.data()),
                tensor.values.size() * sizeof(float));
    header[validUtf8(name)] = json::Object{{"dtype", "F32"},
                                           {"shape", json::Array(tensor.shape)},
                                           {"data_offsets", json::Array{begin, std::ssize(data)}}};
  }

  std::string text;
  llvm::raw_string_ostream(text) << json::Value(std::move(header));
  text.append(-text.size() % lengthBytes, ' '); // Aligns the data.
  uint64_t length = text.size();
  return std::string(reinterpret_cast<const char *>(&length), lengthBytes) + text + data;
}

SavedTensors readSafetensors(const std::string &path) {
  return parseSafetensors(readFile(path), path);
}

void writeSafetensors(const std::string &path, const SavedTensors &saved) {
  writeFile(path, serializeSafetensors(saved));
}

} // namespace fusec
