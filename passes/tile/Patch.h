// What a thread computes for one patch of a map: a tiled part's outputs, traced back to its inputs.
#pragma once

#include "passes/fuse/Fusion.h"
#include "passes/tile/CacheUse.h"
#include "passes/tile/PixelSum.h"
#include "passes/tile/Product.h"

#include <functional>

namespace fusec::tiling {

/// Of a reduction that a thread unrolls. A position among them must be exact in bf16.
constexpr int64_t mostWindowTerms = 81;
/// Of the arithmetic that a thread unrolls for one lane. NVRTC takes minutes on much more.
constexpr int64_t mostUnrolled = 1000;

/// A tiled part among the tensors of its step.
struct PartContext {
  PartContext(const PartSchedule &part, const Dataflow &dataflow, CacheUse cache = {});

  const PartSchedule &part;
  const ProductSchedule &product;
  const ThreadSchedule &threads;
  const Dataflow &dataflow;
  /// These two count a prologue as a kernel before the part.
  std::vector<StageSchedule> outputs;                ///< The stages that it stores.
  std::function<bool(const std::string &)> isStored; ///< Before the part runs: it does not list it.
  CacheUse cache;

  [[nodiscard]] const Stage &stage(const std::string &name) const {
    return *dataflow[dataflow.ids.at(name)].stage;
  }
  [[nodiscard]] bool isBlocked(const std::string &name) const {
    return dataflow[dataflow.ids.at(name)].layout().isBlocked();
  }
  [[nodiscard]] ElementType typeOf(const std::string &name) const {
    return dataflow[dataflow.ids.at(name)].type();
  }
  [[nodiscard]] Target targetOfProduct(const Target &target) const {
    return targetFor(stage(product.stage).origin, target);
  }
  [[nodiscard]] Frame frameOf(const StageSchedule &output) const;
  [[nodiscard]] bool isChannelSum(const StageSchedule &computed) const;
  /// Then a block has all the channels of one patch.
  [[nodiscard]] bool sumsChannels() const;
};

/// A part's maps may differ in size, as before and after a pooling. The grid of patches is common
/// to them, so a patch has more pixels of a larger map.
struct Grid {
  Grid(const PartContext &context, Size2D patch);

  [[nodiscard]] int64_t scale(const Frame &of, int axis) const {
    return of.pixel[axis].size / smallest[axis] * patch[axis];
  }
  [[nodiscard]] int64_t channelThreads() const { return frame.channel.size / channelsEach; }
  /// The neighbouring threads of a pass that have one vector add up their sums over its lanes.
  [[nodiscard]] int64_t lanesPerPartialSum(const ThreadSchedule &threads) const {
    return isPass ? vectorLength : threads.lanes;
  }
  /// The pixels of a map along an axis that go into one partial sum.
  [[nodiscard]] int64_t summedLength(const Frame &of, int axis,
                                     const ThreadSchedule &threads) const {
    return run[axis] * threads.chunk[axis] * scale(of, axis);
  }
  /// Of the table that an output's partial sums go to.
  [[nodiscard]] Shape tableShape(const PixelSum &sum, const ThreadSchedule &threads) const;

  Frame frame; ///< Of the first output. The others differ only in their pixels.
  Size2D patch, run, smallest, patches{1, 1};
  bool isPass, sumsChannels;
  int64_t channelsEach; ///< Of a thread. They are channelThreads() apart.
};

/// Why a part's outputs cannot share a grid whose patches are at most `mostSide` pixels high and
/// wide, or null.
const char *whyMisfit(const PartContext &context, Size2D patch, int64_t mostSide);

/// Whether a part only has sums along what is innermost in memory, so that its chunks may
/// interleave.
bool sumsInnermost(const PartContext &context);

/// The form of a part's product, with as many pixels as its outputs need.
std::optional<ProductForm> formOf(const PartContext &context, bool gathersTaps);

/// By tensor: the rows before and after its slabs that are read.
using Halos = std::map<std::string, std::array<int64_t, 2>>;
void addHalos(const PartContext &context, Halos &halos);

/// Its expressions use the variables below and the values before them.
class Patch {
public:
  Patch(const PartContext &context, Size2D patch);

  /// `h` and `w` count patches. Only `n`, along the vector's axis, and the slab differ between
  /// lanes.
  static inline const Expr vector = variable("#vector"), n = variable("#n"), c = variable("#c");
  static inline const std::array<Expr, 2> position{variable("#h"), variable("#w")};
  static bool differsByLane(const Expr &e) {
    return uses(e, n->name) || uses(e, slabVariable->name);
  }
  static Expr outer(size_t axis) { return variable(formatted("#outer{}", axis)); }
  static Expr valueNumber(size_t number) { return variable(formatted("#{}", number), Type::Float); }

  struct Value {
    enum class Kind {
      Fetch,   ///< Vector `expr` of a blocked tensor, or zeros unless `wanted`.
      Lookup,  ///< `expr` reads one element, and is the same in all patches.
      Product, ///< The sum that the tensor cores left for `pixel` of the patch.
      Formula, ///< `expr`.
      Total,   ///< The sum of `expr` over the threads of a block, which have all the channels.
    };
    Kind kind;
    std::string tensor;
    Expr expr, wanted;
    Size2D pixel{};
    int round = 0;       ///< How many totals have to be taken, one after the other, to know it.
    bool isSign = false; ///< A fetch of 1 for what is above zero, and else 0.
  };

  /// An element of an output, or a term of its sum.
  struct Result {
    size_t output;
    /// Of the vector if it is blocked, and else of the element. Of a term, in the sum's window.
    std::vector<Expr> indices;
    Expr inside, value;
    Expr inLane; ///< Whether the lane has an element. One that it has not is zero, or left out.
    int64_t channel = 0; ///< Among the thread's.
  };

  /// Calls `visitor` with the number of each value that `e` uses.
  static void forEachUse(const Expr &e, llvm::function_ref<void(size_t)> visitor);

  [[nodiscard]] int64_t count(Value::Kind kind) const;
  /// Instructions for one lane.
  [[nodiscard]] int64_t cost() const;

  Grid grid;
  std::vector<Value> values;
  std::vector<Result> results;
  /// Whether the part's product and outputs are only read within the patch that computes them, and
  /// all channels read the same totals.
  bool isLocal = true;
  /// A patch this many times as large would turn its subscripts' remainders into constants.
  Size2D divisors{1, 1};
  Halos halos;
  /// Of blocked tensors that are read lane by lane: the bytes of the vectors that one lane touches,
  /// and how many neighbouring pixels touch the same.
  int64_t gatheredBytes = 0;
  Size2D sharing{vectorLength, vectorLength};

private:
  [[nodiscard]] Expr ownChannel(int64_t number) const;
  void traceOutput(size_t output, int64_t channel);
  Expr evaluate(const Expr &e, const Bindings &bindings);
  Expr element(const std::string &tensor, std::vector<Expr> indices);
  void noteGather(const Stored &tensor, const Expr &along);
  Expr compute(const Stage &stage, const std::vector<Expr> &indices);
  Expr reduce(const Stage &stage, Bindings bindings);
  Expr addUpChannels(const Stage &stage, Bindings bindings);
  Expr fetch(const std::string &tensor, std::vector<Expr> indices, Expr guard, bool isSign = false);
  Size2D pixelInPatch(const Stage &stage, const std::vector<Expr> &indices);
  Expr add(Value value);
  [[nodiscard]] bool isOwn(const std::string &tensor) const;
  [[nodiscard]] bool isFetched(const std::string &tensor) const;
  std::vector<Expr> evaluateIndices(const Expr &load, const Bindings &bindings);

  const PartContext &context;
  Extents extents;
  bool storesHalves = false;
  int64_t multiplyAdds = 0;          ///< Of its windows. Each is one instruction.
  Expr own;                          ///< A lane's index along the axis of its vector.
  std::map<std::string, Expr> known; ///< By the text of what was asked for.
};

/// Calls `visitor` with each combination of indices of `shape`, in row-major order.
void forEachIndex(const Shape &shape, llvm::function_ref<void(const std::vector<Expr> &)> visitor);

} // namespace fusec::tiling
