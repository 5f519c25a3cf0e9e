#include "passes/tile/Packing.h"

#include "passes/cost/Instructions.h"
#include "passes/fuse/Prepare.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// Each takes two of a kernel's arguments, of which NVRTC 12.0 allows 512.
constexpr size_t mostPacks = 128;

struct Pack {
  const Stage *product;
  int weights;
  double floatBytes; ///< 0 for halves.
};

std::vector<Pack> packsOf(const KernelSchedule &kernel, const Classified &classified,
                          const Dataflow &dataflow, const Target &target) {
  std::vector<Pack> packs;
  for (const PartSchedule &part : kernel.parts) {
    if (!part.tiles || classified.kindOf(part.tiles->product.stage) != StageKind::Product)
      continue;
    PartContext context(part, dataflow);
    int weights = dataflow.ids.at(formOf(context, false)->left.tensor.name);
    bool areHalves = isHalf(operandType(context.targetOfProduct(target).precision));
    packs.push_back({&context.stage(context.product.stage), weights,
                     areHalves ? 0 : 4 * static_cast<double>(dataflow[weights].elements)});
  }
  return packs;
}

/// Per tensor: whether it could be computed before all tiled kernels.
std::vector<bool> findEarly(const Classified &classified, const Dataflow &dataflow) {
  std::vector<bool> early(dataflow.size(), true);
  for (int id = 0; id < dataflow.stageCount; ++id)
    early[id] = !isPerSample(*dataflow[id].stage) &&
                !isTiled(classified.kindOf(dataflow[id].name)) &&
                llvm::all_of(dataflow[id].accesses, [&](auto &read) { return early[read.tensor]; });
  return early;
}

/// The first packing takes in a pass that only reads sources, such as the images' copy.
void joinFirstPass(std::vector<FixedKernel> &all, const Dataflow &dataflow) {
  auto isAtHand = [&](const std::string &input) { return !dataflow[dataflow.ids.at(input)].stage; };
  if (all.size() > 1 && !all[0].schedule.packs.empty() && llvm::all_of(all[1].inputs, isAtHand) &&
      all[1].schedule.packs.empty() && !all[1].schedule.parts[0].multiplies() &&
      !PartContext(all[1].schedule.parts[0], dataflow).sumsChannels()) {
    all[0].schedule.parts = std::move(all[1].schedule.parts);
    all.erase(all.begin() + 1);
  }
}

} // namespace

void addPacking(std::vector<FixedKernel> &kernels, const Classified &classified,
                const Dataflow &dataflow, const Target &target) {
  std::vector<bool> early = findEarly(classified, dataflow);
  std::vector<std::vector<Pack>> packs;
  double floatBytes = 0, cacheBytes = cacheBytesOf(target, coefficientsFor(target));
  for (const FixedKernel &kernel : kernels)
    for (const Pack &pack :
         packs.emplace_back(packsOf(kernel.schedule, classified, dataflow, target)))
      floatBytes += early[pack.weights] ? pack.floatBytes : 0;

  std::vector<FixedKernel> all{{{"pack_weights"}}};
  std::map<std::string, int> weightsOf; // By product.
  size_t shared = 0;                    // The last kernel that packs early weights.
  int count = 1;
  double bytes = 0;
  Direction direction = Direction::Forward;
  for (auto [kernel, own] : llvm::zip(kernels, packs)) {
    FixedKernel late{{"pack_" + kernel.schedule.name}};
    late.schedule.cut = "the weights of the next kernel are computed in this step";
    for (const Pack &pack : own) {
      bool isFull = all[shared].schedule.packs.size() == mostPacks;
      // So that they leave the cache to the maps, and none is saved for the backward pass.
      bool waits =
          floatBytes > cacheBytes && bytes > 0 &&
          (bytes + pack.floatBytes > cacheBytes / 4 || pack.product->origin.direction != direction);
      if (early[pack.weights] && (isFull || waits)) {
        shared = all.size();
        all.push_back({{formatted("pack_weights_{}", ++count)}});
        all.back().schedule.cut = isFull ? formatted("a kernel packs at most {} weights", mostPacks)
                                         : "floats are packed shortly before they are needed";
        bytes = 0;
      }
      if (early[pack.weights]) {
        bytes += pack.floatBytes;
        direction = pack.product->origin.direction;
      }
      FixedKernel &packer = early[pack.weights] ? all[shared] : late;
      packer.schedule.packs.push_back(pack.product->name);
      packer.inputs.insert(dataflow[weightsOf[pack.product->name] = pack.weights].name);
    }
    all.push_back(std::move(late));
    all.push_back(std::move(kernel));
  }
  // A layer's input gradient then finds the weights in the cache.
  for (FixedKernel &kernel : all)
    std::ranges::stable_sort(kernel.schedule.packs, {},
                             [&](const std::string &product) { return weightsOf[product]; });
  std::erase_if(all, [](const FixedKernel &kernel) { return !kernel.schedule.isTiled(); });
  joinFirstPass(all, dataflow);
  kernels = std::move(all);
}

} // namespace fusec::tiling
