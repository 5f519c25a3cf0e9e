// Lowers the kernels of a schedule that work on tiles.
#pragma once

#include "passes/Planner.h"
#include "passes/cost/Coefficients.h"
#include "passes/tile/Patch.h"

#include <set>

namespace fusec::tiling {

class TiledKernels {
public:
  /// Throws an Error at the first part whose settings do not suit its stages.
  TiledKernels(const ScheduledProgram &program, const Dataflow &dataflow);

  /// The cycles of a kernel of one part, for any coefficients.
  [[nodiscard]] std::function<double(const Coefficients &)> estimatorOf(size_t k) const;
  /// Returns the buffers that it writes, other than tables. The kernel before writes `pending`.
  std::vector<Buffer> lower(size_t k, const std::set<std::string> &pending, Kernel &kernel,
                            KernelReport &report) const;

private:
  [[nodiscard]] PartContext contextOf(const PartSchedule &part) const { return {part, dataflow}; }
  [[nodiscard]] std::string packedName(const std::string &product) const;
  [[nodiscard]] int64_t wordsOf(const std::string &tensor) const;
  void lowerStreams(size_t k, const std::set<std::string> &pending, Kernel &kernel,
                    KernelReport &report, std::vector<Buffer> &made) const;
  void lowerChain(const PartSchedule &part, Kernel &kernel, KernelReport &report,
                  std::vector<Buffer> &made) const;
  void describeStages(const PartSchedule &part, Kernel &kernel, KernelReport &report,
                      std::vector<Buffer> &made) const;
  void addInputs(const PartContext &context, Kernel &kernel) const;
  void lowerProducts(size_t k, Kernel &kernel) const;
  void describe(const PartContext &context, Kernel &kernel, KernelReport &report,
                std::vector<Buffer> &made) const;

  const ScheduledProgram &program;
  const Dataflow &dataflow;
  std::vector<CacheUse> cacheUses;
  std::map<std::string, size_t> storedBy; ///< The kernel that writes a stage.
  std::map<std::string, size_t> packedBy; ///< The kernel that packs a product's weights.
  std::map<std::string, const PartSchedule *> products;
};

} // namespace fusec::tiling
