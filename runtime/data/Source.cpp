#include "runtime/data/Source.h"

#include "ir/support/Error.h"
#include "runtime/data/FileName.h"
#include "runtime/data/Readers.h"
#include "runtime/files/Files.h"

#include <llvm/ADT/StringRef.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace fusec::data {
namespace {

namespace fs = std::filesystem;

constexpr size_t chunkBytes = 1 << 16;
constexpr size_t headBytes = 512;

class FileStream : public Stream {
public:
  /// With `bytes`, the path is only for messages.
  explicit FileStream(const std::string &path, const std::shared_ptr<std::string> &bytes = {})
      : path(path), bytes(bytes),
        file(bytes ? fmemopen(bytes->data(), bytes->size(), "r") : std::fopen(path.c_str(), "rbe"),
             std::fclose) {
    if (!file)
      fail("{}: {}", path, std::strerror(errno));
  }

  size_t read(char *into, size_t size) override {
    size_t got = std::fread(into, 1, size, file.get());
    if (std::ferror(file.get()))
      fail("{}: {}", path, std::strerror(errno));
    return got;
  }

private:
  std::string path;
  std::shared_ptr<std::string> bytes;
  std::unique_ptr<FILE, int (*)(FILE *)> file;
};

/// libarchive would not compare the checksum.
class GzipStream : public Stream {
public:
  GzipStream(std::unique_ptr<Stream> packed, std::string path)
      : packed(std::move(packed)), path(std::move(path)) {
    constexpr int expectGzipHeader = 16;
    if (inflateInit2(&state, MAX_WBITS + expectGzipHeader) != Z_OK)
      throw std::bad_alloc();
  }
  ~GzipStream() override { inflateEnd(&state); }

  size_t read(char *into, size_t size) override {
    size_t got = 0;
    while (got < size && hasInput()) {
      state.next_out = reinterpret_cast<Bytef *>(into + got);
      state.avail_out = std::min(size - got, chunkBytes);
      int status = inflate(&state, Z_NO_FLUSH);
      got = reinterpret_cast<char *>(state.next_out) - into;
      if (status == Z_BUF_ERROR)
        fail("{}: cut short: the gzip stream ends early; copy or download it again", path);
      if (status != Z_OK && status != Z_STREAM_END)
        fail("{}: the gzip stream is damaged: {}", path, state.msg ? state.msg : zError(status));
      betweenMembers = status == Z_STREAM_END;
      if (betweenMembers)
        inflateReset(&state);
    }
    return got;
  }

private:
  /// A gzip file may hold several members in a row, and then zeros as padding.
  bool hasInput() {
    if (state.avail_in == 0) {
      input = packed->take(chunkBytes);
      state.next_in = reinterpret_cast<Bytef *>(input.data());
      state.avail_in = input.size();
    }
    return !betweenMembers || (state.avail_in != 0 && *state.next_in != 0);
  }

  std::unique_ptr<Stream> packed;
  std::string path, input;
  z_stream state = {};
  bool betweenMembers = false;
};

Format findFormat(const Source &source, std::string_view head) {
  struct Signature {
    std::string_view magic;
    Format format;
    size_t at = 0;
  };
  static constexpr Signature signatures[] = {
      {"\x93NUMPY", Format::Npy},      {"\x89PNG", Format::Png},
      {"\xff\xd8\xff", Format::Jpeg},  {"PK\3\4", Format::Zip},
      {"PK\5\6", Format::Zip},         {"ustar", Format::Tar, 257},
      {"1AY&SY", Format::Tar, 4},      {"\3757zXZ", Format::Tar},
      {"(\xb5/\xfd", Format::Tar},     {"7z\xbc\xaf", Format::Tar},
      {"PAR1", Format::Foreign},       {"\x89HDF", Format::Foreign},
      {"\x80\2}", Format::Foreign},    {"\x80\3}", Format::Foreign},
      {"\x80\4\x95", Format::Foreign}, {"\x80\5\x95", Format::Foreign},
      {"GIF8", Format::OtherImage},    {"WEBPVP8", Format::OtherImage, 8},
      {"II*", Format::OtherImage},     {{"MM\0*", 4}, Format::OtherImage}};
  // What people end up with in place of a data file.
  static constexpr std::pair<const char *, const char *> impostors[] = {
      {"version https://git-lfs", "this is a Git LFS pointer, not the data; run 'git lfs pull'"},
      {"\x80\2(", "this is a Python pickle, but not one of CIFAR's; save the arrays as .npz"},
      {"matlab", "MATLAB files are not supported; save the arrays as .npz"},
      {"rar!", "this is a RAR archive; unpack it first"}};
  std::string start = llvm::StringRef(head).ltrim().lower();
  if (head.empty())
    fail("{}: the file is empty", source.path);
  for (auto [magic, description] : impostors)
    if (start.starts_with(magic))
      fail("{}: {}", source.path, description);
  if (start.starts_with("<!doctype") || start.starts_with("<html") || start.starts_with("<?xml"))
    fail("{}: this is a web page, probably the error page of a failed download", source.path);

  FileName name(source.name);
  if (name.isCifarBatch() || // These have no header.
      (name.extension == "bin" && startsLikeCifar(head, source.measure(source.statedSize))))
    return Format::Cifar;
  for (auto [magic, format, at] : signatures)
    if (at < head.size() && head.substr(at).starts_with(magic))
      return format;
  if (name.suggestsImage() && (head.starts_with("BM") || head.starts_with('P'))) // BMP and PGM.
    return Format::OtherImage;
  if (startsLikeIdx(head))
    return Format::Idx;
  if (head.starts_with("\xff\xfe") || head.starts_with("\xfe\xff") ||
      std::ranges::none_of(head, [](uint8_t c) { return c < '\t'; }))
    return Format::Text;
  if (startsLikeCifar(head, source.statedSize))
    return Format::Cifar;
  fail("{}: the content is not a whole array, table, CIFAR batch or image", source.path);
}

void listBelow(const fs::path &folder, const std::string &prefix, std::set<fs::path> ancestors,
               std::vector<Source> &found) {
  std::error_code error;
  if (!ancestors.insert(fs::canonical(folder, error)).second)
    return; // A link to a folder that is being listed.
  std::set<fs::path> entries = entriesOf(folder, &error);
  if (error)
    fail("{}: {}", folder.string(), error.message());
  for (const fs::path &path : entries) {
    std::string name = prefix + path.filename().string();
    if (isHidden(name) || fs::is_other(path, error))
      continue;
    if (fs::is_directory(path, error))
      listBelow(path, name + "/", ancestors, found);
    else
      found.push_back(fileSource(path, name));
  }
}

} // namespace

std::string Stream::take(uint64_t size) {
  std::string bytes;
  while (bytes.size() < size) {
    size_t before = bytes.size();
    size_t wanted = std::min<uint64_t>(size - before, std::clamp(before, headBytes, chunkBytes));
    bytes.resize(before + wanted);
    bytes.resize(before + read(&bytes[before], wanted));
    if (bytes.size() < before + wanted)
      break;
  }
  return bytes;
}

uint64_t Stream::skipRest() {
  std::array<char, chunkBytes> chunk;
  uint64_t skipped = 0;
  while (size_t got = read(chunk.data(), chunk.size()))
    skipped += got;
  return skipped;
}

uint64_t Source::measure(uint64_t expected) const {
  return expected != 0 && statedSize == expected ? expected : open()->skipRest();
}

bool Source::isOnDisk() const {
  std::error_code error;
  return fs::file_size(path, error) == statedSize;
}

Source identified(Source source) {
  try {
    std::string head = source.open()->take(headBytes);
    // Some servers compress a .gz file once more.
    for (int layer = 0; layer < 2 && head.starts_with("\x1f\x8b\x08"); ++layer) {
      source.statedSize = 0;
      source.open = [packed = source.open, path = source.path] {
        return std::make_unique<GzipStream>(packed(), path);
      };
      head = source.open()->take(headBytes);
    }
    source.format = findFormat(source, head);
  } catch (const Error &error) {
    source.fault = causeOf(error);
  }
  return source;
}

Source fileSource(const std::string &path, const std::string &name) {
  std::error_code error;
  if (fs::is_fifo(path, error))
    return memorySource(readFile(path), path, name);
  uint64_t size = fs::file_size(path, error);
  return identified(
      {path, name, error ? 0 : size, [path] { return std::make_unique<FileStream>(path); }});
}

Source memorySource(std::string bytes, const std::string &path, const std::string &name) {
  auto shared = std::make_shared<std::string>(std::move(bytes));
  return identified(
      {path, name, shared->size(), [=] { return std::make_unique<FileStream>(path, shared); }});
}

std::set<fs::path> entriesOf(const fs::path &folder, std::error_code *error) {
  std::error_code ignored;
  return {fs::directory_iterator(folder, error ? *error : ignored), {}};
}

std::vector<Source> listFolder(const std::string &folder) {
  std::vector<Source> found;
  listBelow(folder, "", {}, found);
  return found;
}

bool isHidden(const std::string &name) {
  return std::ranges::any_of(fs::path(name), [](const std::string &part) {
    return (part.starts_with('.') && part != ".") || part == "__MACOSX" || part == "lost+found";
  });
}

bool haveSameContent(const Source &a, const Source &b) {
  std::unique_ptr<Stream> first = a.open(), second = b.open();
  for (;;) {
    std::string chunk = first->take(chunkBytes);
    if (chunk != second->take(chunkBytes))
      return false;
    if (chunk.empty())
      return true;
  }
}

} // namespace fusec::data
