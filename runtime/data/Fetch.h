// Downloads data sets. Nothing else in fusec touches the network.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace fusec {

struct RemoteFile {
  std::string name;
  uint64_t bytes = 0;
  std::string sha256;
  std::string unpackedSha256; ///< Recognises a mirror's copy that was compressed anew.
};

struct RemoteSet {
  std::string name;
  std::vector<std::string> mirrors; ///< URLs of folders, tried in order.
  std::vector<RemoteFile> files;
};

const std::vector<RemoteSet> &remoteSets();

/// Where `fusec fetch` keeps sets by default, a folder each.
std::string fetchedSetsFolder();

struct FetchObserver {
  std::function<void(const RemoteFile &, uint64_t received)> progress;
  std::function<void(const std::string &)> note;
};

/// Downloads the files that are missing from `folder` or damaged, and returns how many those were.
/// None of them shows until all have arrived and match their checksums.
int fetch(const RemoteSet &set, const std::string &folder, const FetchObserver &observer);

} // namespace fusec
