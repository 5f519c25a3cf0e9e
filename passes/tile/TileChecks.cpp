#include "passes/tile/TileChecks.h"

#include "ir/graph/GraphBuilder.h"
#include "passes/tile/PassSearch.h"
#include "passes/tile/Prologue.h"
#include "passes/tile/Tables.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

constexpr int64_t longestPatch = 16, mostUnroll = 64, mostChunkSide = 1 << 16;

class PartChecker {
public:
  PartChecker(const PartContext &context, const Target &target)
      : context(context), part(context.part), target(target) {}

  void check(bool isPacked) const {
    require(hasTiles(target), "tiles need sm_80 or newer");
    require(!context.outputs.empty(), "the part stores nothing");
    std::optional<ProductForm> form;
    if (part.multiplies()) {
      form = productForm(context.stage(context.product.stage), context.dataflow, context.isStored,
                         context.product.gathersTaps);
      require(form.has_value(), "'{}' is not a product that tiles can take in this way",
              context.product.stage);
      for (const Operand &operand : form->slicesInSlots())
        checkOperand(operand);
      if (!form->sumsVectors)
        require(isPacked, "no kernel before this one packs the weights of '{}'",
                context.product.stage);
    }
    if (form && form->sumsVectors)
      require(context.outputs.size() == 1 && context.outputs[0].name == context.product.stage &&
                  !context.outputs[0].tables.empty(),
              "a product over vectors has one output: its own sum");
    else
      checkPatches();
    if (!context.product.prologue.empty())
      requireNo(whyNoPrologue(context));
    if (form)
      requireNo(whyIllegal(*formOf(context, context.product.gathersTaps), context.product,
                           context.targetOfProduct(target)));
    checkHalos();
    for (const StageSchedule &output : context.outputs)
      for (const std::string &table : output.tables)
        require(shapeOf(table, context.dataflow) == tableShape(context, output),
                "with these sizes, '{}' must have the shape {}", table,
                printShape(tableShape(context, output)));
  }

private:
  template <typename... Args>
  void require(bool holds, fmt::format_string<Args...> pattern, Args &&...arguments) const {
    if (!holds)
      failAt(part.location, pattern, std::forward<Args>(arguments)...);
  }

  void requireNo(const char *objection) const { require(!objection, "{}", objection); }

  void checkOperand(const Operand &operand) const {
    Stored needed = operand.tensor;
    needed.type = operandType(context.targetOfProduct(target).precision);
    require(context.isStored(needed.name) && context.typeOf(needed.name) == needed.type &&
                Stored(needed.name, context.dataflow).layout == needed.layout,
            "'{}' multiplies '{}', which no earlier kernel stores with the lanes of {}",
            context.product.stage, needed.name, needed.describe());
  }

  void checkHalos() const {
    Halos halos;
    addHalos(context, halos);
    for (const auto &[tensor, needed] : halos) {
      const auto &halo = context.stage(tensor).layout.halo;
      require(halo[0] >= needed[0] && halo[1] >= needed[1],
              "'{}' needs a halo of {} rows before and {} after", tensor, needed[0], needed[1]);
    }
  }

  void checkOutput(const StageSchedule &output) const {
    const Stage &stage = context.stage(output.name);
    if (output.tables.empty())
      return require(frameOfStage(stage, context.dataflow) && stage.updates.empty() &&
                         stage.role != Role::Log && stage.type != ElementType::I64,
                     "'{}' cannot be stored in this way", stage.name);
    auto sum = asPixelSum(stage, context.dataflow);
    require(sum && !stage.finish && output.name != context.product.stage,
            "'{}' is not such a sum over pixels", stage.name);
  }

  void checkComputed(const TensorInfo &tensor) const {
    bool isSummed = llvm::any_of(context.outputs, [&](const StageSchedule &output) {
      return output.name == tensor.name && !output.tables.empty();
    });
    require(isSummed ? tensor.readers.empty()
                     : tensor.name == context.product.stage ||
                           elementCount(tensor.stage->reduction) <= mostWindowTerms,
            "'{}' is too long a reduction for a thread, and no earlier kernel stores it",
            tensor.name);
  }

  void checkPatches() const {
    const ThreadSchedule &threads = context.threads;
    for (const StageSchedule &output : context.outputs)
      checkOutput(output);
    for (const StageSchedule &stage : part.stages)
      if (context.isChannelSum(stage))
        require(frameOfChannelSum(context.stage(stage.name), context.dataflow) &&
                    !part.multiplies(),
                "without tables, '{}' must be a sum over channels, in a pass", stage.name);
      else
        checkComputed(context.dataflow[context.dataflow.ids.at(stage.name)]);
    for (int axis : {0, 1})
      require(threads.patch[axis] >= 1 &&
                  threads.patch[axis] <= (part.multiplies() ? 1 : longestPassPatch) &&
                  threads.unroll[axis] >= 1 && threads.unroll[axis] <= mostUnroll &&
                  threads.chunk[axis] >= 1 && threads.chunk[axis] <= mostChunkSide &&
                  threads.chunk[axis] % threads.unroll[axis] == 0,
              "a patch is 1 to {} pixels long (in a product 1), and a chunk is whole unrolled "
              "loops of 1 to {} patches",
              longestPassPatch, mostUnroll);
    requireNo(whyMisfit(context, threads.patch, longestPatch));
    require(part.multiplies() || (!threads.earlyLookups && !threads.earlyFetches),
            "only the epilogue of a product can load early");
    require(!threads.interleaved || (sumsInnermost(context) && threads.patch[1] == 1),
            "only sums over channels can be interleaved, in patches of one column");
    require(!threads.earlyFetches || threads.unroll == threads.chunk,
            "with early_fetches, a chunk is unrolled whole");
    Patch patch(context, threads.patch);
    require(threads.lanes == 2 ||
                (!part.multiplies() &&
                 (threads.lanes == 4 || threads.lanes == PatchLoad(patch, context).mostLanes)),
            "a thread has 2 lanes; without a product also 4, or on halves 8");
    require(passThreads({patch, context}, threads) <= mostBlockThreads,
            "with so few lanes, a block has too few threads for all the channels");
    require(patch.isLocal || !context.sumsChannels(),
            "all the channels of a block must read the same totals");
    if (!part.multiplies())
      return;
    require(patch.isLocal, "an output needs sums of '{}' that other threads hold",
            context.product.stage);
    for (int axis : {0, 1})
      require(threads.chunk[axis] *
                      patch.grid.scale(Frame(context.stage(context.product.stage)), axis) ==
                  context.product.perUnit[hAxis + axis],
              "a thread's chunk must cover just its unit's pixels");
  }

  const PartContext &context;
  const PartSchedule &part;
  const Target &target;
};

} // namespace

void checkPart(const PartContext &context, const Target &target, bool isPacked) {
  PartChecker(context, target).check(isPacked);
}

} // namespace fusec::tiling
