// Zip (and so .npz) and tar archives, as lists of files.
#include "ir/support/Error.h"
#include "runtime/data/Source.h"

#include <llvm/ADT/StringRef.h>
#include <minizip/unzip.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <numeric>

namespace fusec::data {
namespace {

/// An archive on the disk or, if it lies inside another file, in memory.
struct ZipFile {
  std::string path;
  std::shared_ptr<const std::string> bytes;
};

using ZipHandle = std::unique_ptr<void, int (*)(unzFile)>;

ZipHandle openZip(const ZipFile &file) {
  zlib_filefunc64_def functions = {};
  fill_fopen64_filefunc(&functions);
  functions.zopen64_file = [](void *, const void *opened, int) -> void * {
    const auto &[path, bytes] = *static_cast<const ZipFile *>(opened);
    return bytes ? fmemopen(const_cast<char *>(bytes->data()), bytes->size(), "r")
                 : std::fopen(path.c_str(), "rbe");
  };
  ZipHandle zip(unzOpen2_64(&file, &functions), unzClose);
  if (!zip)
    fail("{}: the zip archive is cut short or damaged: its table of contents is missing",
         file.path);
  return zip;
}

class ZipStream : public Stream {
public:
  ZipStream(ZipFile archive, unz64_file_pos position, std::string memberPath)
      : archive(std::move(archive)), zip(openZip(this->archive)), path(std::move(memberPath)) {
    unz_file_info64 info = {};
    check(unzGoToFilePos64(zip.get(), &position));
    check(unzGetCurrentFileInfo64(zip.get(), &info, nullptr, 0, nullptr, 0, nullptr, 0));
    if (info.flag & 1)
      fail("{}: it is encrypted; unpack the archive first", path);
    if (info.compression_method != 0 && info.compression_method != Z_DEFLATED)
      fail("{}: zip method {} is not supported; unpack the archive first", path,
           info.compression_method);
    check(unzOpenCurrentFile(zip.get()));
    left = info.uncompressed_size;
  }

  size_t read(char *into, size_t size) override {
    size_t got = 0;
    while (got < size && left != 0) {
      int count = unzReadCurrentFile(zip.get(), into + got, std::min<size_t>(size - got, 1 << 20));
      check(count > 0 ? UNZ_OK : UNZ_BADZIPFILE);
      got += count;
      left -= count;
      if (left == 0)
        check(unzCloseCurrentFile(zip.get()));
    }
    return got;
  }

private:
  void check(int status) const {
    if (status != UNZ_OK)
      fail("{}: the zip archive is damaged: {}", path,
           status == UNZ_CRCERROR ? "the checksum does not match" : "this file cannot be unpacked");
  }

  ZipFile archive;
  ZipHandle zip;
  std::string path;
  uint64_t left = 0;
};

bool isListed(const std::string &member) {
  return !member.empty() && !member.ends_with('/') && !isHidden(member);
}

std::vector<Source> listZip(const Source &archive) {
  std::error_code error;
  uint64_t archiveSize = std::filesystem::file_size(archive.path, error);
  ZipFile file{archive.path};
  if (error || archiveSize != archive.statedSize) {
    file.bytes = std::make_shared<const std::string>(archive.open()->takeRest());
    archiveSize = file.bytes->size();
  }
  ZipHandle zip = openZip(file);
  std::vector<Source> members;
  for (int status = unzGoToFirstFile(zip.get()); status != UNZ_END_OF_LIST_OF_FILE;
       status = unzGoToNextFile(zip.get())) {
    unz_file_info64 info = {};
    unz64_file_pos position = {};
    std::array<char, 4096> text = {};
    if (status != UNZ_OK || unzGetFilePos64(zip.get(), &position) != UNZ_OK ||
        unzGetCurrentFileInfo64(zip.get(), &info, text.data(), text.size() - 1, nullptr, 0, nullptr,
                                0) != UNZ_OK)
      fail("{}: the zip archive is empty, or its table of contents is damaged", archive.path);
    std::string member = text.data();
    std::ranges::replace(member, '\\', '/');
    if (!isListed(member))
      continue;
    std::string path = archive.path + "/" + member;
    bool isCredible = info.uncompressed_size <= archiveSize * maxDeflateRatio;
    members.push_back(identified(
        {path, archive.name + "/" + member, isCredible ? info.uncompressed_size : 0,
         [file, position, path] { return std::make_unique<ZipStream>(file, position, path); }}));
  }
  return members;
}

constexpr size_t tarBlock = 512;

struct TarHeader {
  std::string name;
  uint64_t size = 0;
  char type = 0;
};

TarHeader parseTarHeader(std::string block, const std::string &path) {
  auto field = [&](size_t at, size_t size) {
    return llvm::StringRef(block).substr(at, size).split('\0').first;
  };
  TarHeader header{.name = field(0, 100).str(), .type = block[156]};
  if (field(257, 6) == "ustar" && !field(345, 155).empty())
    header.name = field(345, 155).str() + "/" + header.name;
  unsigned checksum = 0;
  bool isMalformed = field(124, 12).trim().getAsInteger(8, header.size) ||
                     field(148, 8).trim().getAsInteger(8, checksum);
  block.replace(148, 8, 8, ' ');
  if (isMalformed || checksum != std::accumulate(block.begin(), block.end(), 0U,
                                                 [](unsigned sum, uint8_t c) { return sum + c; }))
    fail("{}: the tar archive is damaged: a header does not match its checksum", path);
  return header;
}

/// A tar archive can only be read from its start, so its files are held in memory.
std::vector<Source> listTar(const Source &archive) {
  std::unique_ptr<Stream> stream = archive.open();
  auto take = [&](uint64_t size) {
    std::string bytes = stream->take(size);
    if (bytes.size() < size)
      fail("{}: cut short: the tar archive ends early; copy or download it again", archive.path);
    bytes.shrink_to_fit();
    return bytes;
  };
  std::vector<Source> members;
  std::string longName;
  for (std::string block = take(tarBlock); block[0] != 0; block = take(tarBlock)) {
    TarHeader header = parseTarHeader(block, archive.path);
    std::string content = take(header.size);
    take(-header.size % tarBlock);
    std::string member = longName.empty() ? header.name : longName;
    longName.clear();
    if (header.type == 'L') // GNU tar and POSIX each put a long name in a record of its own.
      longName = llvm::StringRef(content).split('\0').first.str();
    else if (header.type == 'x')
      longName = llvm::StringRef(content).split(" path=").second.split('\n').first.str();
    else if (header.type == '1' || header.type == '2')
      members.push_back(
          {.path = archive.path + "/" + member,
           .name = archive.name + "/" + member,
           .fault = archive.path + "/" + member + ": it is a link; unpack the archive first"});
    else if ((header.type == '0' || header.type == 0) && isListed(member))
      members.push_back(memorySource(std::move(content), archive.path + "/" + member,
                                     archive.name + "/" + member));
  }
  stream->skipRest();
  return members;
}

} // namespace

std::vector<Source> listArchive(const Source &archive) {
  std::vector<Source> members = archive.format == Format::Zip ? listZip(archive) : listTar(archive);
  std::ranges::sort(members, {}, &Source::name);
  return members;
}

} // namespace fusec::data
