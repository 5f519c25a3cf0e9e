#include "passes/tile/TileMapper.h"

#include "passes/chain/ChainSchedule.h"
#include "passes/tile/TileCost.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace fusec::tiling {
namespace {

/// Bounds on a thread's registers and on a kernel's time to compile.
constexpr size_t mostOutputs = 8, mostPartsSideBySide = 12;
constexpr int64_t mostPatchSide = 4, mostFetchesPerSum = 16;
/// Each reader that computes a value again has the code for all of its inputs.
constexpr int64_t mostRepeatedInputs = 12;

bool isProduct(StageKind kind) {
  return kind == StageKind::Product || kind == StageKind::BatchProduct;
}

class TileMapper : public Mapper {
public:
  TileMapper(const Classified &classified, const Dataflow &dataflow, const PlanOptions &options)
      : Mapper(classified.program, dataflow, options), classified(classified),
        cost(coefficientsFor(target)), waits(dataflow.size()) {
    for (int id = 0; id < dataflow.size(); ++id)
      kinds.push_back(classified.kindOf(dataflow[id].name));
    findWaitingProducts();
  }

private:
  [[nodiscard]] Need needOf(const Anchor &candidate) const override {
    int id = candidate.stage;
    const TensorInfo &tensor = dataflow[id];
    if (!isTiled(kinds[id]))
      return kinds[id] == StageKind::Cheap ? Need::Recomputed : Need::Input;
    if (kinds[id] == StageKind::Score)
      return Need::Recomputed;
    if (mustBeStored(id))
      return Need::Stored;
    if (kinds[id] == StageKind::Product)
      return Need::Owner;
    auto isWindow = [&](int stage) { return kinds[stage] == StageKind::Window; };
    if (isWindow(id) || llvm::any_of(candidate.recomputed, isWindow))
      return handsOn(id) ? Need::Recomputed : spreads(candidate) ? Need::Either : Need::Owner;
    if (masksSamples(*tensor.stage))
      return Need::Recomputed;
    if (isGuardedCopy(*tensor.stage)) // Windows would gather each element for each of their taps.
      return isBlocked(kinds[tensor.accesses[0].tensor]) &&
                     changesLanes(*tensor.stage, tensor.accesses[0].load,
                                  dataflow[tensor.accesses[0].tensor].layout()) &&
                     repeatsOf(id) > 0
                 ? Need::Owner
                 : Need::Recomputed;
    auto inputs =
        llvm::count_if(candidate.inputs, [&](int input) { return isBlocked(kinds[input]); });
    return inputs > mostRepeatedInputs && reuseOf(id).loads > 1 ? Need::Owner : Need::Either;
  }

  [[nodiscard]] bool mustBeStored(int id) const {
    const TensorInfo &tensor = dataflow[id];
    return !isBlocked(kinds[id]) || isChained(kinds[id]) ||
           classified.operands.contains(tensor.name) ||
           classified.readByOrdinary.contains(tensor.name) ||
           (tensor.stage->boundary && leavesItsLabel(id));
  }

  /// A window's reduction is computed once: by itself, or with the only stage that reads it. That
  /// may weave several together, as the input gradient of a strided filter does.
  [[nodiscard]] bool handsOn(int id) const {
    if (dataflow[id].readers.size() != 1)
      return false;
    const TensorInfo &reader = dataflow[dataflow[id].readers[0]];
    int64_t woven = 0;
    for (const Access &access : reader.accesses)
      woven += kinds[access.tensor] == StageKind::Window ? dataflow[access.tensor].elements : 0;
    return kinds[dataflow[id].readers[0]] == StageKind::Elementwise &&
           reader.elements <= std::max(dataflow[id].elements, woven) &&
           reader.stage->origin.direction == dataflow[id].stage->origin.direction &&
           !isGuardedCopy(*reader.stage);
  }

  /// Whether its windows spread smaller maps over it with few terms. Reading those again may then
  /// cost less than storing it.
  [[nodiscard]] bool spreads(const Anchor &candidate) const {
    int64_t elements = dataflow[candidate.stage].elements, terms = 0;
    std::vector<int> stages = candidate.recomputed;
    stages.push_back(candidate.stage);
    for (int id : stages) {
      if (kinds[id] != StageKind::Window)
        continue;
      terms += dataflow[id].iterations;
      for (const Access &access : dataflow[id].accesses)
        if (2 * dataflow[access.tensor].elements > elements)
          return false;
    }
    return static_cast<double>(terms) <= cost.keptByte * static_cast<double>(elements) &&
           repeatsOf(candidate.stage) == 0;
  }

  /// How often threads would compute each element for windows that read it, perhaps through
  /// padding. A patch of 4 x 4 pixels shares what its windows have in common.
  [[nodiscard]] double repeatsOf(int id) const {
    double repeats = 0;
    for (int reader : dataflow[id].readers) {
      const TensorInfo &info = dataflow[reader];
      double overlap =
          static_cast<double>(info.iterations) / static_cast<double>(dataflow[id].elements);
      if (isGuardedCopy(*info.stage) && isBlocked(kinds[reader]))
        repeats += repeatsOf(reader);
      else if ((kinds[reader] == StageKind::Window || kinds[reader] == StageKind::PixelSum) &&
               overlap > 1.5)
        repeats += std::pow((std::sqrt(overlap) + 3) / 4, 2);
    }
    return repeats;
  }

  [[nodiscard]] Reuse reuseOf(int id) const override {
    if (double repeats = repeatsOf(id); repeats > 0)
      return {cost.rereads, repeats};
    auto [others, sums] = readersOf(id);
    return {static_cast<double>(others + std::min<int64_t>(sums, 1))}; // Sums share their part.
  }

  /// How many read it, also through reshapes: those that are no sums over pixels, and those that
  /// are.
  [[nodiscard]] std::pair<int64_t, int64_t> readersOf(int id) const {
    int64_t others = 0, sums = 0;
    for (int reader : dataflow[id].readers) {
      const TensorInfo &info = dataflow[reader];
      if (kinds[reader] == StageKind::Elementwise && info.stage->body->prim == Prim::Load &&
          info.elements == dataflow[id].elements && !mustBeStored(reader)) {
        auto [furtherOthers, furtherSums] = readersOf(reader);
        others += furtherOthers;
        sums += furtherSums;
      } else {
        ++(kinds[reader] == StageKind::PixelSum ? sums : others);
      }
    }
    return {others, sums};
  }

  /// Filters' gradients wait until the end, where they fill the device together. Each alone would
  /// have to be split into many more partial sums.
  void findWaitingProducts() {
    std::set<int> labels;
    for (int id = 0; id < dataflow.stageCount; ++id)
      if (kinds[id] == StageKind::BatchProduct)
        labels.insert(fusionLabel(program, dataflow[id].stage->origin, level));
    // Only those with one label can share a launch.
    bool mayShare = level == FuseLevel::All || (level == FuseLevel::Rules && labels.size() == 1);
    std::vector<bool> feedsPart(dataflow.size());
    for (int id = dataflow.stageCount - 1; id >= 0; --id) {
      feedsPart[id] = llvm::any_of(dataflow[id].readers, [&](int reader) {
        return feedsPart[reader] || isTiled(kinds[reader]);
      });
      waits[id] = kinds[id] == StageKind::BatchProduct && !feedsPart[id] && mayShare;
    }
  }

  [[nodiscard]] Turn turnOf(int id) const override {
    return waits[id] ? Turn::FinalSum : Turn::Step;
  }

  /// Or -1.
  [[nodiscard]] int productOf(const Group &group) const {
    auto found = llvm::find_if(group.stages, [&](int id) { return isProduct(kinds[id]); });
    return found == group.stages.end() ? -1 : *found;
  }

  [[nodiscard]] std::string refusal(const Group &to, const Anchor &anchor) const override {
    if (isProduct(kinds[anchor.stage]))
      return "a product's tiles read what many blocks compute";
    if (bool chains = llvm::any_of(to.stages, [&](int id) { return isChained(kinds[id]); });
        chains || isChained(kinds[anchor.stage]))
      return chains == isChained(kinds[anchor.stage])
                 ? ""
                 : "a chain's warps hold whole rows of its results";
    int product = productOf(to);
    // Only a pass gains from sharing an input, and only from one that is large.
    auto isAtHand = [&](int input) {
      return isBlocked(kinds[input]) && llvm::any_of(to.stages, [&](int stage) {
               return stage == input ||
                      (product < 0 && llvm::is_contained(dataflow[input].readers, stage));
             });
    };
    return (product < 0 || kinds[product] == StageKind::Product) &&
                   llvm::any_of(anchor.inputs, isAtHand)
               ? ""
               : "they have no map in common";
  }

  [[nodiscard]] bool hasWindows(int id) const {
    return kinds[id] == StageKind::Window ||
           (kinds[id] == StageKind::PixelSum &&
            !asPixelSum(*dataflow[id].stage, dataflow)->window.empty());
  }

  /// Why a thread of a group's part lacks what a stage needs of the part's own values, or null.
  /// The part stores the stages that are at least `stored`.
  [[nodiscard]] const char *whyMisfit(const Group &group, const Anchor &anchor,
                                      Ownership stored) const {
    std::map<int, Ownership> stages{{anchor.stage, Ownership::Stored}};
    for (auto [stage, ownership] : llvm::zip(group.stages, group.ownership))
      stages.try_emplace(stage, ownership >= stored ? Ownership::Stored : ownership);
    for (int stage : anchor.recomputed)
      stages.try_emplace(stage, Ownership::Recomputed);
    PartSchedule part = partOnTiles(groupOf(stages), classified, dataflow);
    PartContext context(part, dataflow);
    if (context.outputs.size() > mostOutputs)
      return "a thread has no registers for more outputs";
    int64_t windows =
        llvm::count_if(llvm::make_first_range(stages), [&](int id) { return hasWindows(id); });
    if (context.sumsChannels() && (part.multiplies() || windows > 0))
      return "a block has too few threads to add up all the channels";
    if (const char *misfit = tiling::whyMisfit(context, {1, 1}, mostPatchSide))
      return misfit;
    Patch patch(context, {1, 1});
    if (!patch.isLocal)
      return "it reads what other threads compute";
    PatchLoad load(patch, context);
    if (!part.multiplies()) // Windows need room to grow, since larger patches share their loads.
      return windows > 1 && streamingRegisters(load, {}) > mostThreadRegisters / 2
                 ? "a thread has no registers for the windows of both"
                 : nullptr;
    // An epilogue's few warps move data at half a pass's speed. That is worth a launch, and a pass
    // over the product's own size, but not one over a map several times as large.
    auto own =
        std::ranges::find(context.outputs, dataflow[anchor.stage].name, &StageSchedule::name);
    // Nor do its threads share the loads of the windows that a filter's gradient sums.
    bool pays =
        !(kinds[anchor.stage] == StageKind::PixelSum && hasWindows(anchor.stage)) &&
        load.fetches <= mostFetchesPerSum * patch.count(Patch::Value::Kind::Product) &&
        (context.frameOf(*own).pixels() <= Frame(context.stage(context.product.stage)).pixels() ||
         TileCost(target, cost).moving(load.uniqueBytes) < 3 * cost.shortKernel);
    return pays ? nullptr : "an epilogue would move its data more slowly than a pass does";
  }

  /// Why two chains gain nothing from one loop, or null.
  [[nodiscard]] const char *whyNotOneLoop(const Merge &merge) const {
    auto chain = [&](const Group &group) {
      return chainOf(partOnTiles(group, classified, dataflow), dataflow);
    };
    std::optional<Chain> merged = chain(merge.merged), to = chain(merge.to),
                         alone = chain(merge.alone);
    if (!merged || !to || !alone)
      return "it needs the end of that loop, or takes other rows";
    if (merged->scores.size() == to->scores.size() + alone->scores.size())
      return "their loops have no scores in common";
    return fitsRegisters(*merged, target) ? nullptr : "a thread has no registers for both";
  }

  [[nodiscard]] const char *whyApart(const Merge &merge) const {
    return isChained(kinds[merge.anchor.stage])
               ? whyNotOneLoop(merge)
               : whyMisfit(merge.to, merge.anchor, Ownership::Owned);
  }

  double gainOf(const Merge &merge) override { return whyApart(merge) ? 0 : cost.tiledLaunch; }

  [[nodiscard]] std::string whyNoGain(const Merge &merge) const override {
    const char *misfit = whyApart(merge);
    return misfit ? misfit : "";
  }

  [[nodiscard]] bool mayStoreInstead(const Group &group, const Anchor &later) const override {
    // What lies within an operator, such as an exponential, may be beyond the range of f16.
    const Stage &stage = *dataflow[later.stage].stage;
    bool mayOverflow = stage.type == ElementType::F16 && !stage.boundary &&
                       stage.origin.direction == Direction::Forward;
    return kinds[later.stage] == StageKind::Elementwise && !mayOverflow &&
           !whyMisfit(group, later, Ownership::Stored);
  }

  bool mayRunBeside(const Group &group, const KernelGroups &others) override {
    int product = productOf(group), leader = productOf(others[0]);
    return product >= 0 && leader >= 0 && kinds[product] == kinds[leader] &&
           others.size() < mostPartsSideBySide &&
           dataflow[product].stage->origin.precision == dataflow[leader].stage->origin.precision;
  }

  const Classified &classified;
  const Coefficients &cost;
  std::vector<StageKind> kinds;
  std::vector<bool> waits;
};

/// Stages join a part as if all that it owns were stored. A small output makes a thread's patch
/// large, and a later stage may rely on that.
void storeToStayLocal(Group &group, const Classified &classified, const Dataflow &dataflow) {
  if (!llvm::is_contained(group.ownership, Ownership::Owned))
    return;
  PartSchedule part = partOnTiles(group, classified, dataflow);
  if (!part.multiplies())
    return;
  if (PartContext context(part, dataflow); !Patch(context, {1, 1}).isLocal)
    std::ranges::replace(group.ownership, Ownership::Owned, Ownership::Stored);
}

} // namespace

Fusion fuseForTiles(const Classified &classified, const Dataflow &dataflow,
                    const PlanOptions &options) {
  TileMapper mapper(classified, dataflow, options);
  Fusion fusion = fuseStages(mapper);
  for (KernelGroups &groups : fusion.kernels)
    for (Group &group : groups)
      storeToStayLocal(group, classified, dataflow);
  return fusion;
}

PartSchedule partOnTiles(const Group &group, const Classified &classified,
                         const Dataflow &dataflow) {
  PartSchedule part{.tiles = TileSchedule()};
  for (auto [id, ownership] : llvm::zip(group.stages, group.ownership)) {
    const Stage &stage = *dataflow[id].stage;
    StageKind kind = classified.kindOf(stage.name);
    StageSchedule &entry = part.stages.emplace_back(StageSchedule{stage.name, ownership});
    if (isChained(kind)) {
      entry.ownership = Ownership::Stored;
      part.chain.emplace();
    }
    if (isProduct(kind))
      part.tiles->product.stage = stage.name;
    if (kind == StageKind::PixelSum || kind == StageKind::BatchProduct)
      for (std::string_view partial : reductionOf(stage.combiner).partialNames)
        entry.tables.push_back(freshName(formatted("{}.{}", stage.name, partial), dataflow));
  }
  if (part.chain)
    part.tiles.reset();
  return part;
}

} // namespace fusec::tiling
