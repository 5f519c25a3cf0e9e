// Where a sweep's runs are saved as they end.
#pragma once

#include "runtime/sweep/Wave.h"

namespace fusec::sweep {

struct Folders {
  std::string runs;    ///< For records and checkpoints. Empty: in the user's cache.
  std::string weights; ///< Empty if they are not wanted.
  std::string logits;  ///< For what is kept of each sample. Empty: beside the records.
};

/// The files of one run. A path is empty if that file is not wanted.
struct RunFiles {
  std::string key, record, checkpoint, weights, samples;

  /// What is saved of the run, if its wanted files are there too, and its weights say of the data
  /// what `data` does.
  [[nodiscard]] std::optional<Record> load(const Metadata &data) const;
  /// Null if there is none.
  [[nodiscard]] std::shared_ptr<const SavedTensors> loadCheckpoint() const;
  void save(const Outcome &outcome) const;
  void removeCheckpoint() const;
};

class Store {
public:
  /// Makes the folders, and throws an Error if one cannot be written.
  explicit Store(Folders wanted);

  /// `name` is for the files that a user will look for.
  [[nodiscard]] RunFiles filesOf(const std::string &key, const std::string &name,
                                 const RunOptions &options) const;

  Folders folders;
};

} // namespace fusec::sweep
