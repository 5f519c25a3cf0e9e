// Compiled code and tuning results, kept between runs.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fusec {

/// A private folder of checksummed entries, which any number of threads and processes may share.
/// A damaged entry is a miss, and the least recently used go when the folder is full. If the folder
/// is unusable, entries last until the process ends, and problem() says why.
class Cache {
public:
  /// Everything that the result depends on: source, options, architecture, compiler version.
  /// fusec's own version is added.
  using Key = std::vector<std::string>;

  Cache(const std::string &folder, uint64_t maxBytes);
  ~Cache();

  /// Below userCacheFolder(), holding $FUSEC_CACHE_MB (512) MiB. Prints its problem(), if any,
  /// once.
  static Cache &user();

  /// The entry, made by `build` on a miss. If `build` throws, nothing is stored.
  std::string bytes(const Key &key, const std::function<std::string()> &build);

  /// The entry as a file that can be passed to dlopen, at a path that is unique to the key and
  /// lasts as long as this cache. On a miss, `build` creates the file `output`, in a folder of its
  /// own that it may also use for scratch files.
  std::string file(const Key &key, const std::function<void(const std::string &output)> &build);

  std::optional<std::string> find(const Key &key);
  void store(const Key &key, const std::string &content);

  [[nodiscard]] const std::string &folder() const;
  [[nodiscard]] uint64_t usedBytes() const;
  [[nodiscard]] uint64_t maxBytes() const;
  /// Why entries are not being kept; empty if they are.
  [[nodiscard]] std::string problem() const;

private:
  struct State;
  std::unique_ptr<State> state;
};

} // namespace fusec
