// Reading files, and writing them so that a crash or a full disk never leaves half of one.
#pragma once

#include <exception>
#include <string>
#include <string_view>

namespace fusec {

std::string readFile(const std::string &path);

/// Replaces `path` atomically and durably: on any failure the previous file is untouched.
/// A symbolic link is followed, and a device or pipe such as /dev/stdout is written directly.
void writeFile(const std::string &path, std::string_view content);

/// Adds to the end of a regular file, durably.
void appendToFile(const std::string &path, std::string_view content);

/// Fails now if writeFile(path) would, short of a full disk. It leaves nothing behind.
void checkWritable(const std::string &path);

/// writeFile() in pieces. Nothing shows at the path until commit().
class AtomicFile {
public:
  explicit AtomicFile(std::string path);
  AtomicFile(const AtomicFile &) = delete;
  AtomicFile &operator=(const AtomicFile &) = delete;
  ~AtomicFile();

  void append(std::string_view bytes);
  void commit();

private:
  [[noreturn]] void failWithErrno() const;

  std::string path;    ///< As the user gave it.
  std::string target;  ///< With links resolved; empty for a device or pipe.
  std::string staging; ///< Empty while the file has no name.
  int descriptor = -1;
};

/// A new private folder, removed with its content on destruction.
class TemporaryFolder {
public:
  /// Inside `parent`, or the system's folder for temporary files.
  explicit TemporaryFolder(const std::string &parent = "");
  TemporaryFolder(const TemporaryFolder &) = delete;
  TemporaryFolder &operator=(const TemporaryFolder &) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::string &path() const { return folder; }
  std::string operator/(const std::string &name) const { return folder + "/" + name; }

private:
  std::string folder;
};

/// $XDG_CACHE_HOME/fusec or ~/.cache/fusec, unless $FUSEC_CACHE names another. It may not exist.
std::string userCacheFolder();
/// Creates it, for this user alone, if it is missing. A failure shows when it is written to.
void makeUserCacheFolder();

/// In hexadecimal.
std::string sha256(const std::string &bytes);

/// An error's message without its "error: ", to be quoted in another.
std::string causeOf(const std::exception &error);

} // namespace fusec
