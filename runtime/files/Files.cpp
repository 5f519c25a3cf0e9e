#include "runtime/files/Files.h"

#include "ir/support/Error.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/SHA256.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <random>

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

namespace fusec {
namespace {

namespace fs = std::filesystem;

/// Unlike fs::canonical, this follows a link to a file that does not exist yet.
std::string followLinks(fs::path path) {
  constexpr int maxLinks = 40;
  std::error_code error;
  for (int i = 0; i < maxLinks && fs::is_symlink(path, error); ++i)
    path = path.parent_path() / fs::read_symlink(path, error);
  return path;
}

std::string folderOf(const fs::path &path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

std::string stagingName(const std::string &target) {
  std::random_device random;
  return formatted("{}/.fusec-{:08x}{:08x}.part", folderOf(target), random(), random());
}

std::string pathOfDescriptor(int descriptor) { return formatted("/proc/self/fd/{}", descriptor); }

/// A file without a name vanishes even on kill -9. Returns -1 where the system has none.
int openUnnamed(const std::string &folder) {
  int descriptor = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (descriptor >= 0 && access(pathOfDescriptor(descriptor).c_str(), F_OK) != 0) {
    close(descriptor);
    return -1;
  }
  return descriptor;
}

/// The standard stream that is redirected to this file, or -1.
int standardStreamAt(const struct stat &file) {
  for (int descriptor : {STDOUT_FILENO, STDERR_FILENO}) {
    struct stat stream = {};
    if (fstat(descriptor, &stream) == 0 && stream.st_dev == file.st_dev &&
        stream.st_ino == file.st_ino)
      return descriptor;
  }
  return -1;
}

} // namespace

std::string readFile(const std::string &path) {
  std::unique_ptr<FILE, int (*)(FILE *)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file)
    fail("cannot read {}: {}", path, std::strerror(errno));
  std::string content;
  std::array<char, 1 << 16> chunk;
  while (!std::feof(file.get())) {
    content.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file.get()));
    if (std::ferror(file.get()))
      fail("cannot read {}: {}", path, std::strerror(errno));
  }
  return content;
}

void writeFile(const std::string &path, std::string_view content) {
  AtomicFile file(path);
  file.append(content);
  file.commit();
}

void appendToFile(const std::string &path, std::string_view content) {
  std::unique_ptr<FILE, int (*)(FILE *)> file(std::fopen(path.c_str(), "abe"), std::fclose);
  if (!file || std::fwrite(content.data(), 1, content.size(), file.get()) != content.size() ||
      std::fflush(file.get()) != 0 || (fsync(fileno(file.get())) != 0 && errno != EINVAL))
    fail("cannot write {}: {}", path, std::strerror(errno));
}

void checkWritable(const std::string &path) {
  // Opening a pipe would wait for its reader, and closing it would end the reader's input.
  std::error_code error;
  if (!fs::is_fifo(path, error))
    AtomicFile(path).append("");
}

AtomicFile::AtomicFile(std::string givenPath) : path(std::move(givenPath)) {
  if (path.empty())
    fail("cannot write to an empty path");
  struct stat previous = {};
  bool exists = stat(path.c_str(), &previous) == 0;
  if (exists ? access(path.c_str(), W_OK) != 0 : errno != ENOENT)
    failWithErrno();

  if (int stream = exists ? standardStreamAt(previous) : -1; stream >= 0) {
    std::fflush(nullptr);
    descriptor = dup(stream);
  } else if (exists && !S_ISREG(previous.st_mode)) {
    descriptor = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    target = followLinks(path);
    std::error_code error;
    if (!fs::is_directory(folderOf(target), error))
      fail("cannot write {}: the folder {} does not exist", path, folderOf(target));
    descriptor = openUnnamed(folderOf(target));
    if (descriptor < 0) {
      staging = stagingName(target);
      descriptor = open(staging.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    }
    if (descriptor >= 0 && exists)
      fchmod(descriptor, previous.st_mode & 0777);
  }
  if (descriptor < 0)
    failWithErrno();
}

AtomicFile::~AtomicFile() {
  close(descriptor);
  if (!staging.empty())
    unlink(staging.c_str());
}

void AtomicFile::failWithErrno() const { fail("cannot write {}: {}", path, std::strerror(errno)); }

void AtomicFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written >= 0)
      bytes.remove_prefix(written);
    else if (errno != EINTR)
      failWithErrno();
  }
}

void AtomicFile::commit() {
  if (target.empty())
    return;
  if (fsync(descriptor) != 0 && errno != EINVAL)
    failWithErrno();
  if (staging.empty()) {
    staging = stagingName(target);
    if (linkat(AT_FDCWD, pathOfDescriptor(descriptor).c_str(), AT_FDCWD, staging.c_str(),
               AT_SYMLINK_FOLLOW) != 0)
      failWithErrno();
  }
  if (rename(staging.c_str(), target.c_str()) != 0)
    failWithErrno();
  staging.clear();
  // The new name survives a power cut only once its folder is on the disk.
  if (int folder = open(folderOf(target).c_str(), O_RDONLY | O_CLOEXEC); folder >= 0) {
    fsync(folder);
    close(folder);
  }
}

TemporaryFolder::TemporaryFolder(const std::string &parent) {
  std::error_code error;
  fs::path place = parent.empty() ? fs::temp_directory_path(error) : fs::path(parent);
  if (error)
    place = "/tmp";
  folder = fs::absolute(place, error) / "fusec-XXXXXX";
  if (!mkdtemp(folder.data()))
    fail("cannot create a folder in {}: {}{}", place.string(), std::strerror(errno),
         parent.empty() ? "; set TMPDIR to a writable folder" : "");
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(folder, ignored);
}

std::string userCacheFolder() {
  for (auto [variable, below] :
       {std::pair{"FUSEC_CACHE", ""}, {"XDG_CACHE_HOME", "/fusec"}, {"HOME", "/.cache/fusec"}})
    if (const char *value = std::getenv(variable); value && *value)
      return std::string(value) + below;
  const passwd *user = getpwuid(geteuid());
  return user ? formatted("{}/.cache/fusec", user->pw_dir) : formatted("/tmp/fusec-{}", geteuid());
}

void makeUserCacheFolder() {
  std::error_code ignored;
  if (fs::create_directories(userCacheFolder(), ignored))
    fs::permissions(userCacheFolder(), fs::perms::owner_all, ignored);
}

std::string sha256(const std::string &bytes) {
  return llvm::toHex(llvm::SHA256::hash(llvm::arrayRefFromStringRef(bytes)), /*LowerCase=*/true);
}

std::string causeOf(const std::exception &error) {
  constexpr std::string_view prefix = "error: ";
  std::string message = error.what();
  return message.starts_with(prefix) ? message.substr(prefix.size()) : message;
}

} // namespace fusec
