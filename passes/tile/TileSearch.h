// Chooses the tile sizes of a launch's parts, by their estimated time.
#pragma once

#include "passes/tile/Candidates.h"

#include <mutex>

namespace fusec::tiling {

class TileSearch {
public:
  /// Unless `sparse` says so, the estimates decide whether 2:4 weights get sparse instructions.
  TileSearch(const Target &target, const Dataflow &dataflow, std::optional<bool> sparse = {})
      : target(target), cost(target, coefficientsFor(target)), dataflow(dataflow), sparse(sparse) {}

  /// Takes the schedules of this `rank` by time, and returns how many ranks there are. Several
  /// threads may call it at once.
  int schedule(std::vector<PartSchedule> &parts, int rank);
  /// Of a kernel with this part alone, at its best. Infinite if no tiles fit.
  double cyclesAlone(const PartSchedule &part);

private:
  [[nodiscard]] int mostWarpsFor(llvm::ArrayRef<PartSchedule> parts) const;
  [[nodiscard]] PartContext contextOf(const PartSchedule &part) const { return {part, dataflow}; }
  /// For a part that has so many multiprocessors, and at most so many warps that multiply.
  const Candidates &productCandidates(const PartSchedule &part, int64_t processors, int mostWarps);
  [[nodiscard]] Candidates searchProduct(const PartContext &context, const PatchLoad &load,
                                         int64_t processors, int mostWarps, bool isSparse) const;
  [[nodiscard]] Candidates weighSparse(const Candidates &dense, const Candidates &packed) const;
  std::vector<Candidates> shareDevice(const std::vector<PartSchedule> &parts, bool sumsVectors);
  /// Returns the cycles of the kernel, and of moving its partial sums.
  double chooseRuns(std::vector<PartSchedule> &parts, const Candidates &chosen) const;

  const Target &target;
  TileCost cost;
  const Dataflow &dataflow;
  std::optional<bool> sparse;
  std::mutex mutex;
  /// Equal layers are searched once.
  std::map<std::string, std::pair<std::once_flag, Candidates>> searched;
};

} // namespace fusec::tiling
