#include "passes/tile/CacheUse.h"

#include "passes/cost/Coefficients.h"
#include "passes/schedule/Interleave.h"
#include "passes/tile/Patch.h"

namespace fusec::tiling {
namespace {

struct Traffic {
  std::set<std::string> read;
  double bytes = 0;
};

Traffic trafficOf(const KernelSchedule &kernel, const Dataflow &dataflow) {
  Traffic traffic{inputsOf(kernel, dataflow)};
  std::set<std::string> moved = traffic.read;
  for (const PartSchedule &part : kernel.parts)
    for (const StageSchedule &stage : part.stages)
      if (stage.ownership == Ownership::Stored)
        for (const std::string &name : stage.written())
          moved.insert(name);
  for (const std::string &name : moved)
    traffic.bytes += 4 * static_cast<double>(Stored(name, dataflow).words());
  return traffic;
}

/// Whether its blocks go through the samples in order.
bool followsSamples(const KernelSchedule &kernel, const Dataflow &dataflow) {
  if (kernel.parts.empty() || !kernel.parts[0].tiles)
    return false;
  const PartSchedule &part = kernel.parts[0];
  return kernel.parts.size() == 1 || !part.multiplies() ||
         !formOf({part, dataflow}, false)->sumsVectors;
}

} // namespace

std::vector<CacheUse> planCacheUse(const ScheduledProgram &program, const Dataflow &dataflow) {
  const Coefficients &cost = coefficientsFor(program.target);
  std::vector<Traffic> traffic;
  traffic.reserve(program.kernels.size());
  for (const KernelSchedule &kernel : program.kernels)
    traffic.push_back(trafficOf(kernel, dataflow));
  std::vector<CacheUse> uses(traffic.size());
  // Kernels that look alike, and follow such, go the same way, so that equal layers still share
  // their code.
  std::map<std::tuple<double, double, int64_t>, bool> directions;
  double before = 0;
  bool wentBackwards = true;
  for (size_t k = 0; k < uses.size(); ++k) {
    const KernelSchedule &kernel = program.kernels[k];
    if (fitsCache(traffic[k].bytes, program.target, cost) || !followsSamples(kernel, dataflow))
      continue;
    uses[k].backwards = wentBackwards = directions
                                            .try_emplace({std::exchange(before, traffic[k].bytes),
                                                          traffic[k].bytes, kernel.parts[0].cycles},
                                                         !wentBackwards)
                                            .first->second;
    uses[k].inOrder = true;
    uses[k].spent = traffic[k].read;
    double between = 0;
    for (size_t later = k + 1; later < uses.size() && fitsCache(between, program.target, cost);
         between += traffic[later++].bytes)
      for (const std::string &name : traffic[later].read)
        uses[k].spent.erase(name);
  }
  return uses;
}

} // namespace fusec::tiling
