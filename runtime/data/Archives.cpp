// Archives (and so .npz) as lists of files, through libarchive.
#include "ir/support/Error.h"
#include "runtime/data/Source.h"

#include <llvm/ADT/ScopeExit.h>

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <clocale>

namespace fusec::data {
namespace {

/// Reads the member that next() has moved to.
class ArchiveReader : public Stream {
public:
  /// Without `bytes`, the archive is on the disk.
  ArchiveReader(const std::string &path, const std::shared_ptr<const std::string> &bytes)
      : path(path), bytes(bytes) {
    for (auto support : {archive_read_support_format_zip_seekable, archive_read_support_format_tar,
                         archive_read_support_format_7zip, archive_read_support_format_raw,
                         archive_read_support_filter_bzip2, archive_read_support_filter_xz,
                         archive_read_support_filter_zstd})
      support(handle.get());
    check(bytes ? archive_read_open_memory(handle.get(), bytes->data(), bytes->size())
                : archive_read_open_filename(handle.get(), path.c_str(), 1 << 16));
  }

  /// Moves to the next member, and gives its name; false at the end.
  bool next(std::string &name) {
    // libarchive converts names to the locale's encoding, which would be ASCII.
    static const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
    auto restore = llvm::make_scope_exit([previous = uselocale(utf8)] { uselocale(previous); });
    int status = archive_read_next_header(handle.get(), &entry);
    if (status == ARCHIVE_EOF)
      return false;
    check(status < ARCHIVE_WARN || !archive_entry_pathname(entry) ? ARCHIVE_FATAL : ARCHIVE_OK);
    bool isBare = archive_format(handle.get()) == ARCHIVE_FORMAT_RAW;
    check(isBare && archive_filter_count(handle.get()) == 1 ? ARCHIVE_FATAL : ARCHIVE_OK);
    name = isBare ? std::filesystem::path(path).stem().string() : archive_entry_pathname(entry);
    std::ranges::replace(name, '\\', '/');
    return true;
  }

  size_t read(char *into, size_t size) override {
    size_t got = 0;
    for (la_ssize_t count = 1; got < size && count > 0; got += count)
      check(count = archive_read_data(handle.get(), into + got, size - got));
    return got;
  }

  archive_entry *entry = nullptr;

private:
  void check(la_ssize_t status) const {
    const char *cause = archive_error_string(handle.get());
    if (status < 0)
      fail("{}: the archive is cut short, damaged or encrypted: {}", path,
           cause ? cause : "its table of contents is missing");
  }

  std::string path;
  std::shared_ptr<const std::string> bytes;
  std::unique_ptr<archive, int (*)(archive *)> handle{archive_read_new(), archive_read_free};
};

} // namespace

std::vector<Source> listArchive(const Source &archive) {
  // An archive is read from its start, so members are held in memory, but for a zip's large ones.
  constexpr int64_t largeBytes = 1 << 22;
  auto bytes = archive.isOnDisk() ? nullptr
                                  : std::make_shared<const std::string>(archive.open()->takeRest());
  ArchiveReader reader(archive.path, bytes);
  std::vector<Source> members;
  std::string member;
  for (int index = 0; reader.next(member); ++index) {
    auto openAgain = [=, path = archive.path] {
      auto again = std::make_unique<ArchiveReader>(path, bytes);
      std::string skipped;
      for (int i = 0; i <= index; ++i)
        again->next(skipped);
      return again;
    };
    std::string path = archive.path + "/" + member, name = archive.name + "/" + member;
    if (isHidden(member) || archive_entry_filetype(reader.entry) == AE_IFDIR)
      continue;
    if (archive_entry_hardlink(reader.entry) || archive_entry_symlink(reader.entry))
      members.push_back(
          {.path = path, .name = name, .fault = path + ": it is a link; unpack the archive first"});
    else if (archive.format == Format::Zip && archive_entry_size(reader.entry) > largeBytes)
      members.push_back(identified({path, name, 0, openAgain}));
    else
      members.push_back(memorySource(reader.takeRest(), path, name));
  }
  std::ranges::sort(members, {}, &Source::name);
  return members;
}

} // namespace fusec::data
