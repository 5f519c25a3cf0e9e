// The ways in which a random model is compiled and compared with the interpreter.
#pragma once

#include "runtime/verify/Verify.h"
#include "test/random/RandomModel.h"

namespace fusec {

struct Trial {
  std::string device; ///< "cpu", "host" or "cuda".
  int arch = 0;       ///< A real GPU takes it only if it is older than its own.
  FuseLevel fuse = FuseLevel::All;
  Precision precision = Precision::F32;
  StepKind step = StepKind::Train;
  bool reverse = false; ///< The order of the host's threads.
  bool retuned = false; ///< With random schedules in place of the cost model's.
  bool tiled = false;   ///< Every product on tiles, however small.
  bool slabs = false;   ///< On tiles, every map is cut into slabs.

  /// As options of fusec-host, where there are any.
  [[nodiscard]] std::string description() const;
};

/// Each fusion level on each device, with the other choices taking turns from seed to seed; with
/// `every`, each architecture and precision too.
std::vector<Trial> trialsFor(uint64_t seed, const std::vector<std::string> &devices, bool every);

/// Stops at the first that fails, and leaves its index in `current`. Errors are mismatches too.
Mismatch runTrials(const RandomModel &model, uint64_t seed, std::span<const Trial> trials,
                   size_t &current);

} // namespace fusec
