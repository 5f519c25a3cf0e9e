#include "runtime/data/Source.h"

#include "ir/support/Error.h"
#include "runtime/data/FileName.h"
#include "runtime/data/Readers.h"
#include "runtime/files/Elements.h"
#include "runtime/files/Files.h"

#include <llvm/ADT/StringRef.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>

namespace fusec::data {
namespace {

namespace fs = std::filesystem;

constexpr size_t chunkBytes = 1 << 16;
constexpr size_t headBytes = 512;

class FileStream : public Stream {
public:
  explicit FileStream(const std::string &path)
      : path(path), file(std::fopen(path.c_str(), "rbe"), std::fclose) {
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
  std::unique_ptr<FILE, int (*)(FILE *)> file;
};

class MemoryStream : public Stream {
public:
  explicit MemoryStream(std::shared_ptr<const std::string> bytes) : bytes(std::move(bytes)) {}

  size_t read(char *into, size_t size) override {
    size_t got = bytes->copy(into, size, position);
    position += got;
    return got;
  }

private:
  std::shared_ptr<const std::string> bytes;
  size_t position = 0;
};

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

bool isGzip(std::string_view head) { return head.starts_with("\x1f\x8b\x08"); }

/// The last four bytes of a gzip file state the unpacked size.
uint64_t statedGzipSize(const std::string &path, uint64_t packedSize) {
  std::array<char, 4> trailer = {};
  std::ifstream(path, std::ios::binary).seekg(-4, std::ios::end).read(trailer.data(), 4);
  auto size = static_cast<uint64_t>(ElementType{ElementType::Unsigned, 4}.decode(trailer.data()));
  return size <= packedSize * maxDeflateRatio ? size : 0;
}

/// What people end up with in place of a data file; null if it is none of those.
const char *describeImpostor(std::string_view head) {
  static constexpr std::pair<std::string_view, const char *> known[] = {
      {"version https://git-lfs", "this is a Git LFS pointer, not the data; run 'git lfs pull'"},
      {"\x80\x02}", "this is a Python pickle; use CIFAR's binary version, or save it as .npz"},
      {"\x80\x02(", "this is a Python pickle; save the arrays as .npz"},
      {"\x80\x04\x95", "this is a Python pickle; save the arrays as .npz"},
      {"\x89HDF", "HDF5 is not supported; save the arrays as .npz"},
      {"MATLAB", "MATLAB files are not supported; save the arrays as .npz"},
      {"PAR1", "Parquet is not supported; save the arrays as .npz"},
      {"BZh", "it is compressed with bzip2; unpack it first"},
      {"\3757zXZ", "it is compressed with xz; unpack it first"},
      {"(\xb5/\xfd", "it is compressed with zstd; unpack it first"},
      {"7z\xbc\xaf", "this is a 7-Zip archive; unpack it first"},
      {"Rar!", "this is a RAR archive; unpack it first"}};
  if (head.empty())
    return "the file is empty";
  for (auto [magic, description] : known)
    if (head.starts_with(magic))
      return description;
  std::string start = llvm::StringRef(head).ltrim().lower();
  if (start.starts_with("<!doctype") || start.starts_with("<html") || start.starts_with("<?xml"))
    return "this is a web page, probably the error page of a failed download";
  return nullptr;
}

bool isText(std::string_view head) {
  return head.starts_with("\xff\xfe") || head.starts_with("\xfe\xff") ||
         std::ranges::none_of(head, [](uint8_t c) { return c < '\t'; });
}

Format findFormat(const Source &source, std::string_view head) {
  constexpr size_t tarMagicAt = 257;
  if (const char *description = describeImpostor(head))
    fail("{}: {}", source.path, description);
  if (FileName(source.name).isCifarBatch()) // These have no header.
    return Format::Cifar;
  if (head.starts_with("\x93NUMPY"))
    return Format::Npy;
  if (head.starts_with("\x89PNG"))
    return Format::Png;
  if (head.starts_with("\xff\xd8\xff"))
    return Format::Jpeg;
  if (head.starts_with("PK\3\4") || head.starts_with("PK\5\6"))
    return Format::Zip;
  if (head.size() > tarMagicAt && head.substr(tarMagicAt).starts_with("ustar"))
    return Format::Tar;
  if (startsLikeIdx(head))
    return Format::Idx;
  if (isText(head))
    return Format::Text;
  if (startsLikeCifar(head, source.statedSize))
    return Format::Cifar;
  fail("{}: the content is not IDX, CSV, NumPy, a CIFAR batch, PNG or JPEG", source.path);
}

void listBelow(const fs::path &folder, const std::string &prefix, std::set<fs::path> ancestors,
               std::vector<Source> &found) {
  std::error_code error;
  if (!ancestors.insert(fs::canonical(folder, error)).second)
    return; // A link to a folder that is being listed.
  std::set<fs::path> entries;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error))
    entries.insert(at->path());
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

Source identified(Source source) {
  try {
    std::string head = source.open()->take(headBytes);
    // Some servers compress a .gz file once more.
    for (int layer = 0; layer < 2 && isGzip(head); ++layer) {
      std::error_code error;
      bool isOnDisk = layer == 0 && fs::is_regular_file(source.path, error);
      source.statedSize = isOnDisk ? statedGzipSize(source.path, source.statedSize) : 0;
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
  auto shared = std::make_shared<const std::string>(std::move(bytes));
  return identified(
      {path, name, shared->size(), [shared] { return std::make_unique<MemoryStream>(shared); }});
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
