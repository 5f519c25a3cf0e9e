// Finds the data set among the files that a path leads to.
#pragma once

#include "runtime/data/Readers.h"

#include <map>

namespace fusec::data {

/// One split of a set, not yet read.
struct SplitFiles {
  std::string imagesPath; ///< A file or a folder.
  std::string labelsPath; ///< The same or another; empty without labels.
  std::function<StoredSamples(const DataRequest &)> read;
};

struct Collection {
  std::map<Split, SplitFiles> splits;
  Names classNames; ///< From a list that comes with the set.
  Names notes, files;
};

enum class Purpose { Training, Prediction };

/// Fails unless there is at least one split. If the path is a file, those beside it that are named
/// as its labels or its test split are included.
Collection collect(const std::string &path, const DataRequest &request, Purpose purpose);

/// Image files, in a folder per class, in a folder per split or not.
Collection collectImageFolders(std::vector<Source> files, const DataRequest &request,
                               Purpose purpose);

} // namespace fusec::data
