#include "passes/Planner.h"

#include "passes/emit/Assemble.h"
#include "passes/plan/Estimate.h"
#include "passes/plan/Prepare.h"

#include <llvm/ADT/STLExtras.h>

#include <optional>

namespace fusec {
namespace {

using namespace planning;

constexpr size_t mostPhases = 6;
/// One kernel for many steps: 0 where it is expected to pay, 1 wherever it can be, 2 never.
constexpr const char *persistentChoice = "persistent";

/// What the kernels would have to share as the phases of one, if the device can hold each at once.
std::optional<Constraints> persistentConstraints(const Fusion &fusion, const Digest &digest,
                                                 const Target &target) {
  if (target.arch < 90 || fusion.kernels.size() > mostPhases || fusion.kernels.size() < 2 ||
      !fusion.kernels.back()[0].late)
    return {};
  Constraints shared{threadsOfSharedKernel, 1, target.processors};
  for (const KernelGroups &groups : fusion.kernels)
    for (const Group &group : groups) {
      if (group.late)
        continue;
      if (group.partition.blocks() > target.processors)
        return {};
      shared.cluster = std::max(shared.cluster, group.partition.cluster());
      for (int stage : group.stages)
        if (digest[stage].elements > 32 * group.partition.blocks() * threadsOfSharedKernel)
          shared.threads = 2 * threadsOfSharedKernel;
    }
  shared.mostBlocks -=
      shared.mostBlocks % (shared.cluster > 2 ? 4 * shared.cluster : shared.cluster);
  return shared;
}

/// A grid barrier costs less than a launch, but two launches overlap about as well, and leave each
/// kernel its own registers and size of block. So it takes several short kernels to gain.
bool persistencePays(const Fusion &fusion) {
  return fusion.kernels.size() > 3 && llvm::all_of(fusion.kernels, [](const KernelGroups &groups) {
           return groups[0].partition.cycles < (groups[0].late ? 1.8 : 5) * launchCycles;
         });
}

} // namespace

const std::vector<TuningChoice> &tuningChoices() {
  static const std::vector<TuningChoice> choices{{persistentChoice, 3}};
  return choices;
}

Plan planKernels(StageProgram program, const PlanOptions &options) {
  isolateUpdates(program);
  inlineWithinOperators(program);
  snapshotOldValues(program);
  splitSums(program, options.target);
  Digest digest(program);
  Fusion fusion = fuseStages(program, digest, options.fuse, options.target);

  auto choice = options.tuning.choices.find(persistentChoice);
  int asked = choice == options.tuning.choices.end() ? 0 : choice->second;
  auto shared = persistentConstraints(fusion, digest, options.target);
  if (shared && (asked == 0 ? persistencePays(fusion) : asked == 1) &&
      options.fuse == FuseLevel::All && !options.stageClocks) {
    Plan plan = assemble(program, digest, fusion, options, shared);
    if (llvm::all_of(plan.module.kernels,
                     [&](const Kernel &kernel) { return kernel.blocks <= shared->mostBlocks; }))
      return plan;
  }
  return assemble(program, digest, fusion, options);
}

} // namespace fusec
