#include "passes/tile/PrologueSearch.h"

#include "ir/support/Parallel.h"
#include "passes/tile/Prologue.h"
#include "passes/tile/TileMapper.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// A product's kernel with the pass that was another.
struct Joined {
  size_t pass;
  Group group;
  PartSchedule part;
};

class PrologueSearch {
public:
  PrologueSearch(const std::vector<KernelGroups> &groups, const std::vector<FixedKernel> &kernels,
                 const Classified &classified, const Dataflow &dataflow, const PlanOptions &options)
      : groups(groups), kernels(kernels), classified(classified), dataflow(dataflow),
        options(options) {
    for (size_t k = 0; k < kernels.size(); ++k) {
      for (const std::string &input : kernels[k].inputs)
        readers[input].push_back(k);
      const PartSchedule &part = partOf(k);
      if (groups[k].size() == 1 && part.tiles && !part.multiplies())
        if (PartContext pass(part, dataflow); pass.outputs.size() == 1)
          passes[pass.outputs[0].name] = k;
    }
  }

  /// Nothing unless the kernel is one product, and the first to read all that a pass stores.
  [[nodiscard]] std::optional<Joined> join(size_t k) const {
    const std::vector<PartSchedule> &parts = kernels[k].schedule.parts;
    if (parts.size() > 1 || !parts[0].multiplies() ||
        classified.kindOf(parts[0].tiles->product.stage) != StageKind::Product)
      return {};
    Operand right = formOf({parts[0], dataflow}, false)->right;
    const std::string &operand = right.tensor.name;
    auto pass = passes.find(operand);
    if (pass == passes.end() || !right.others.empty() || right.isMasked ||
        readers.at(operand)[0] != k || classified.readByOrdinary.contains(operand) ||
        labelOf(operand) != labelOf(parts[0].tiles->product.stage))
      return {};
    std::map<int, Ownership> stages;
    for (size_t from : {pass->second, k})
      for (auto [stage, ownership] : llvm::zip(groups[from][0].stages, groups[from][0].ownership))
        stages[stage] = ownership;
    if (readers.at(operand).size() == 1)
      stages[dataflow.ids.at(operand)] = Ownership::Owned;
    Joined joined{pass->second, groupOf(stages)};
    joined.group.cut = groups[pass->second][0].cut;
    joined.part = partOnTiles(joined.group, classified, dataflow);
    joined.part.tiles->product.prologue = operand;
    return joined;
  }

  /// Why the two stay apart, or "".
  std::string whyApart(size_t k, const Joined &joined, TileSearch &search, bool isAsked) const {
    const std::string &operand = joined.part.tiles->product.prologue;
    if (const char *misfit = whyNoPrologue({joined.part, dataflow}))
      return formatted("{} is a pass of its own: {}", operand, misfit);
    double together = search.cyclesAlone(joined.part);
    if (std::isinf(together))
      return formatted("the inputs of {} do not fit in its slots", operand);
    double ratio =
        isAsked
            ? 0
            : together / (search.cyclesAlone(partOf(joined.pass)) + search.cyclesAlone(partOf(k)));
    return ratio < 1 ? ""
                     : formatted("with {} as its prologue, it would take an estimated {:.2f} times "
                                 "as long as the two do",
                                 operand, ratio);
  }

private:
  [[nodiscard]] const PartSchedule &partOf(size_t k) const { return kernels[k].schedule.parts[0]; }
  [[nodiscard]] int labelOf(const std::string &stage) const {
    return fusionLabel(classified.program, dataflow[dataflow.ids.at(stage)].stage->origin,
                       options.fuse);
  }

  const std::vector<KernelGroups> &groups;
  const std::vector<FixedKernel> &kernels;
  const Classified &classified;
  const Dataflow &dataflow;
  const PlanOptions &options;
  std::map<std::string, size_t> passes; ///< By the one stage that they store.
  std::map<std::string, std::vector<size_t>> readers;
};

} // namespace

void takePrologues(std::vector<KernelGroups> &groups, std::vector<FixedKernel> &kernels,
                   const Classified &classified, const Dataflow &dataflow,
                   const PlanOptions &options, TileSearch &search, std::optional<bool> asked) {
  if (asked == false)
    return;
  PrologueSearch prologues(groups, kernels, classified, dataflow, options);
  std::vector<std::optional<Joined>> joined(kernels.size());
  std::vector<std::string> reasons(kernels.size());
  onThreads(kernels.size(), [&](size_t k) {
    if ((joined[k] = prologues.join(k)))
      reasons[k] = prologues.whyApart(k, *joined[k], search, asked.has_value());
  });
  for (size_t k = 0; k < kernels.size(); ++k) {
    KernelSchedule &kernel = kernels[k].schedule;
    if (!reasons[k].empty()) {
      kernel.cut = reasons[k];
    } else if (std::optional<Joined> &both = joined[k]) {
      groups[both->pass].clear();
      kernels[both->pass] = {};
      groups[k] = {both->group};
      kernel = {.parts = {both->part}, .cut = both->group.cut};
      kernels[k].inputs = inputsOf(kernel, dataflow);
    }
  }
  std::erase_if(groups, [](const KernelGroups &of) { return of.empty(); });
  std::erase_if(kernels, [](const FixedKernel &kernel) { return kernel.schedule.parts.empty(); });
}

} // namespace fusec::tiling
