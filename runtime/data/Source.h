// Files wherever they lie: on the disk, compressed, or inside an archive.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <vector>

namespace fusec::data {

class Stream {
public:
  virtual ~Stream() = default;
  /// Returns less than `size` only at the end. Checksums are verified on reaching it.
  virtual size_t read(char *into, size_t size) = 0;

  /// Up to `size` bytes. Memory grows with what is there, not with what is asked for.
  std::string take(uint64_t size);
  std::string takeRest() { return take(UINT64_MAX); }
  uint64_t skipRest();
};

/// Tar stands for any archive but zip. Python's libraries read Foreign data and an OtherImage.
enum class Format { Unknown, Idx, Npy, Cifar, Text, Png, Jpeg, Zip, Tar, Foreign, OtherImage };

struct Source {
  std::string path;        ///< For messages: "sets/mnist.npz/x_train.npy".
  std::string name;        ///< The end of the path, below the folder that the user gave.
  uint64_t statedSize = 0; ///< Unpacked, according to the container; 0 if it does not say.
  std::function<std::unique_ptr<Stream>()> open;
  Format format = Format::Unknown;
  std::string fault; ///< With Format::Unknown: why it cannot be read, starting with the path.

  /// The true size. It is counted unless the container states the expected one.
  [[nodiscard]] uint64_t measure(uint64_t expected) const;
  /// Whether `path` can be opened for the same bytes.
  [[nodiscard]] bool isOnDisk() const;
};

/// These look through gzip and find the format.
Source fileSource(const std::string &path, const std::string &name);
Source memorySource(std::string bytes, const std::string &path, const std::string &name);
Source identified(Source source);

/// What a folder holds directly. Without `error`, one that cannot be listed is empty.
std::set<std::filesystem::path> entriesOf(const std::filesystem::path &folder,
                                          std::error_code *error = nullptr);
/// Every file in and below a folder, sorted, without hidden ones.
std::vector<Source> listFolder(const std::string &folder);
/// The same for an archive. A file in bzip2, xz or zstd is an archive of one.
std::vector<Source> listArchive(const Source &archive);

/// Whether a file manager would hide this relative path.
bool isHidden(const std::string &name);
bool haveSameContent(const Source &a, const Source &b);

/// Deflate's best compression ratio, which bounds what a small file can truthfully claim to hold.
constexpr uint64_t maxDeflateRatio = 1032;

} // namespace fusec::data
