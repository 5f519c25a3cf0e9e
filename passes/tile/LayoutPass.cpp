#include "passes/tile/LayoutPass.h"

#include "passes/fuse/Prepare.h"
#include "passes/tile/MinimumCut.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>
#include <deque>
#include <numeric>

namespace fusec::tiling {
namespace {

/// A pitch that all usual strides divide, many times over.
constexpr int64_t trialPitch = int64_t{256} * 27 * 25 * 49;

/// The results that keep the tensor cores of one multiprocessor busy.
constexpr int64_t warpgroupTile = int64_t{64} * 64;

/// The axis of a stage or a source that has a role. Of a stage, it may be one of the sum's.
struct Mark {
  int axis = -1;
  int64_t pitch = 0; ///< Of a cut, relative to the others of its family.
};
using Marks = std::vector<Mark>;

/// What a role on one side of a load implies for the other, or no mark.
struct Spreading {
  using Step = std::function<Mark(int reader, const Access &, Mark)>;
  Step toInput, toReader;
};

int batchAxisOf(const TensorInfo &tensor) { return findAxis(tensor.axes, "n"); }

class LayoutChooser {
public:
  LayoutChooser(const Dataflow &dataflow, const Target &target, const LayoutOptions &options)
      : dataflow(dataflow), target(target), options(options), vectors(dataflow.size()),
        channels(dataflow.size()), cuts(dataflow.size()), layouts(dataflow.size()) {}

  std::vector<Layout> run() {
    chooseVectors();
    chooseChannels();
    chooseCuts();
    return std::move(layouts);
  }

private:
  using Proposals = std::deque<std::pair<int, Mark>>;

  /// Returns the tensors that it has marked.
  std::vector<int> spread(Marks &marks, Proposals near, const Spreading &rule) const {
    std::vector<int> marked;
    Proposals far;
    auto propose = [&](int reader, int id, Mark mark) {
      if (mark.axis >= 0)
        (dataflow[reader].isMatrixProduct() ? far : near).emplace_back(id, mark);
    };
    while (!near.empty() || !far.empty()) {
      Proposals &queue = near.empty() ? far : near;
      auto [id, mark] = queue.front();
      queue.pop_front();
      if (marks[id].axis >= 0)
        continue;
      marks[marked.emplace_back(id)] = mark;
      for (const Access &access : dataflow[id].accesses)
        if (marks[access.tensor].axis < 0)
          propose(id, access.tensor, rule.toInput(id, access, mark));
      for (int reader : dataflow[id].readers)
        for (const Access &access : dataflow[reader].accesses)
          if (access.tensor == id && mark.axis < dataflow[id].rank && marks[reader].axis < 0)
            propose(reader, reader, rule.toReader(reader, access, mark));
    }
    return marked;
  }

  /// The factor whose axes a product's vector runs along, or -1.
  [[nodiscard]] int rightSide(int id) const {
    const std::optional<Contraction> &product = dataflow[id].contraction;
    int side = product && layouts[id].isBlocked() ? product->sideOf(layouts[id].vector) : -1;
    return side == Contraction::batchSide ? -1 : side;
  }

  /// A product's vector is an axis of one factor alone. In a product of two activations the batch
  /// is not, so there it is the one that fills its vectors best.
  [[nodiscard]] int anchorOfVector(const TensorInfo &tensor) const {
    int batch = batchAxisOf(tensor), best = -1;
    if (!tensor.isMatrixProduct() || 2 * tensor.iterations < options.leastFlops ||
        batch >= tensor.rank ||
        (batch >= 0 && tensor.contraction->sideOf(batch) != Contraction::batchSide))
      return -1;
    // A result of few tiles leaves the device idle, and only a sum over vectors can be split.
    auto lengthOf = [&](const Contraction::Axes &axes) {
      return std::accumulate(axes.begin(), axes.end(), int64_t{1}, [&](int64_t length, int axis) {
        return length * tensor.axes[axis].size;
      });
    };
    const auto &[sides, summed, windows] = *tensor.contraction;
    if (tensor.elements < target.processors * warpgroupTile &&
        lengthOf(summed) > lengthOf(sides[0]) + lengthOf(sides[1]))
      for (int axis : llvm::reverse(summed))
        if (tensor.axes[axis].size % vectorLength == 0 &&
            dimensionThatIs(tensor, tensor.accesses[0], axis) >= 0 &&
            dimensionThatIs(tensor, tensor.accesses[1], axis) >= 0)
          return axis;
    auto filled = [&](int axis) {
      int64_t size = tensor.axes[axis].size;
      return static_cast<double>(size) / static_cast<double>(roundUp(size, vectorLength));
    };
    for (int axis = 0; axis < tensor.rank; ++axis)
      if (int side = tensor.contraction->sideOf(axis);
          side != Contraction::batchSide &&
          dimensionThatIs(tensor, tensor.accesses[side], axis) >= 0)
        best = best < 0 || filled(axis) > filled(best) ? axis : best;
    return best;
  }

  /// The dimension of a load that an axis runs through whole, or -1.
  [[nodiscard]] int dimensionThatIs(const TensorInfo &reader, const Access &access,
                                    int axis) const {
    for (int d = 0; d < std::ssize(access.load->args); ++d)
      if (sameExpr(access.load->args[d], variable(reader.axes[axis].name)) &&
          dataflow[access.tensor].axes[d].size == reader.axes[axis].size)
        return d;
    return -1;
  }

  /// A vector has spread as far as it can. But it had better change back to samples where the
  /// fewest elements have to change their lanes, as before a wide layer that a convolution reads.
  void yieldToSamples(const Proposals &anchors) {
    if (anchors.empty())
      return;
    int source = dataflow.size(), sink = source + 1;
    Edges edges(sink + 1);
    auto nodeOf = [&](int id) {
      return vectors[id].axis < 0 && isPerSample(dataflow[id].shape()) ? sink : id;
    };
    auto join = [&](int a, int b, int64_t elements) {
      edges[a][b] += elements;
      edges[b][a] += elements;
    };
    for (const auto &[id, mark] : anchors)
      edges[source][id] = edges[id][source] = INT64_MAX / 4;
    for (int id = 0; id < dataflow.stageCount; ++id)
      for (const Access &access : dataflow[id].accesses)
        if (const TensorInfo &input = dataflow[access.tensor];
            batchAxisOf(dataflow[id]) >= 0 && isPerSample(input.shape()))
          join(nodeOf(id), nodeOf(access.tensor),
               std::min(input.elements, dataflow[id].iterations));
    std::vector<bool> yields = minimumCut(std::move(edges), source, sink);
    for (int id = 0; id < dataflow.size(); ++id)
      if (yields[id])
        vectors[id] = {};
  }

  void chooseVectors() {
    std::vector<bool> isUpdate = findUpdateStages(dataflow);
    auto accepted = [&](int id, int axis) {
      const TensorInfo &tensor = dataflow[id];
      if (axis < 0 || (tensor.stage && isUpdate[id]))
        return Mark();
      if (!tensor.isMatrixProduct())
        return Mark{axis};
      int side = tensor.contraction->sideOf(axis), batch = batchAxisOf(tensor);
      bool leavesBatch = batch >= 0 && tensor.contraction->sideOf(batch) == 1 - side;
      return side == Contraction::batchSide || leavesBatch ? Mark() : Mark{axis};
    };
    Spreading rule{
        [&](int reader, const Access &access, Mark mark) {
          return accepted(access.tensor, dimensionThatIs(dataflow[reader], access, mark.axis));
        },
        [&](int reader, const Access &access, Mark mark) {
          int axis = findAxis(dataflow[reader].axes, access.load->args[mark.axis]->name);
          bool isWhole = axis >= 0 && dimensionThatIs(dataflow[reader], access, axis) == mark.axis;
          return accepted(reader, isWhole ? axis : -1);
        }};
    Proposals anchors;
    for (const auto &[name, layout] : options.given)
      if (layout.isBlocked() && dataflow[dataflow.ids.at(name)].reduces())
        anchors.emplace_back(dataflow.ids.at(name), Mark{layout.vector});
    spread(vectors, anchors, rule);
    for (int id = 0; id < dataflow.stageCount; ++id)
      if (int axis = anchorOfVector(dataflow[id]); axis >= 0 && !isUpdate[id])
        spread(vectors, {anchors.emplace_back(id, Mark{axis})}, rule);
    yieldToSamples(anchors);
    for (int id = 0; id < dataflow.size(); ++id) {
      int axis = vectors[id].axis;
      if (axis < 0 || axis >= dataflow[id].rank)
        axis = batchAxisOf(dataflow[id]) == 0 && (axis < 0 || !dataflow[id].isMatrixProduct()) ? 0
                                                                                               : -1;
      layouts[id].vector = dataflow[id].rank >= 2 ? axis : -1;
    }
  }

  /// Of a product's result: the axes that could be its rows. A group's channels are among them.
  [[nodiscard]] Contraction::Axes rowsOf(int id, int side) const {
    const TensorInfo &tensor = dataflow[id];
    Contraction::Axes rows = tensor.contraction->sides[1 - side];
    for (const Subscript &subscript : tensor.accesses[side].subscripts)
      for (const Subscript::Term &term : subscript.terms)
        if (term.divisor > 1 &&
            llvm::is_contained(tensor.contraction->sides[Contraction::batchSide], term.axis))
          rows.push_back(term.axis);
    llvm::erase_if(rows, [&](int axis) { return tensor.axes[axis].size < vectorLength; });
    return rows;
  }

  /// What a product says about its channel and its operand's: `sure` where it leaves no choice.
  void anchorChannels(int id, int side, Proposals &sure, Proposals &likely) const {
    const TensorInfo &tensor = dataflow[id];
    const Contraction &product = *tensor.contraction;
    Contraction::Axes rows = rowsOf(id, side), summed;
    if (rows.size() == 1)
      sure.emplace_back(id, Mark{rows[0]});
    for (int axis = 0; axis < tensor.rank; ++axis)
      if (rows.empty() ? product.sideOf(axis) != side : axis == std::ranges::min(rows))
        likely.emplace_back(id, Mark{axis});
    const Access &operand = tensor.accesses[side];
    for (int d = 0; d < std::ssize(operand.subscripts); ++d) {
      auto has = [&](llvm::ArrayRef<int> axes) {
        return llvm::any_of(
            axes, [&](int axis) { return uses(operand.load->args[d], tensor.axes[axis].name); });
      };
      if (d == layouts[operand.tensor].vector || has(product.sides[side]))
        continue;
      likely.emplace_back(operand.tensor, Mark{d});
      if (has(product.summed))
        summed.push_back(d);
    }
    if (summed.size() == 1 && !rows.empty())
      sure.emplace_back(operand.tensor, Mark{summed[0]});
  }

  void chooseChannels() {
    auto accepted = [&](int id, int reader, int axis) {
      bool isAnchor = rightSide(reader) >= 0;
      return isAnchor || axis == layouts[id].vector || !layouts[id].isBlocked() ? Mark()
                                                                                : Mark{axis};
    };
    Spreading rule{[&](int reader, const Access &access, Mark mark) {
                     int last = -1;
                     for (int d = 0; d < std::ssize(access.load->args); ++d)
                       last = uses(access.load->args[d], dataflow[reader].axes[mark.axis].name)
                                  ? d
                                  : last;
                     return accepted(access.tensor, reader, last);
                   },
                   [&](int reader, const Access &access, Mark mark) {
                     const Subscript::Term *fastest = nullptr;
                     for (const Subscript::Term &term : access.subscripts[mark.axis].terms)
                       if (term.axis < dataflow[reader].rank &&
                           (!fastest || std::abs(term.factor) < std::abs(fastest->factor)))
                         fastest = &term;
                     return accepted(reader, reader, fastest ? fastest->axis : -1);
                   }};
    Proposals sure, likely;
    for (int id = 0; id < dataflow.stageCount; ++id)
      if (int side = rightSide(id); side >= 0)
        anchorChannels(id, side, sure, likely);
    spread(channels, sure, rule);
    spread(channels, likely, rule);
    for (int id = 0; id < dataflow.size(); ++id) {
      Layout &layout = layouts[id];
      if (!layout.isBlocked())
        continue;
      int last = dataflow[id].rank - 1, side = rightSide(id);
      layout.channel = channels[id].axis >= 0 ? channels[id].axis : last - (layout.vector == last);
      if (Contraction::Axes rows = side < 0 ? Contraction::Axes() : rowsOf(id, side);
          !rows.empty() && !llvm::is_contained(rows, layout.channel))
        layout.channel = std::ranges::min(rows);
    }
  }

  /// The pitch of a subscript whose axis has `trialPitch`, or 0 if it has none.
  [[nodiscard]] static int64_t pitchOf(const TensorInfo &reader, const Expr &index, int axis) {
    Lanes lanes{{}, reader.axes[axis], 2, trialPitch};
    for (const LinearForm::Term &term :
         linearForm(lanes.inSlabs(index, extentsOf(reader.axes)), {}).terms)
      if (sameExpr(term.atom, slabVariable))
        return std::max<int64_t>(term.factor, 0);
    return 0;
  }

  /// `mark.pitch * times / over`, if that is a whole number and the axis can be cut.
  [[nodiscard]] Mark scaled(int id, Mark mark, int64_t times, int64_t over) const {
    constexpr int64_t mostPitch = int64_t{1} << 40;
    int64_t common = std::gcd(times, over);
    const Layout &layout = layouts[id];
    bool isFree = mark.axis >= dataflow[id].rank ? mark.axis != batchAxisOf(dataflow[id])
                                                 : followsBatch(id) && mark.axis != layout.vector &&
                                                       mark.axis != layout.channel;
    if (!isFree || times == 0 || over == 0 || mark.pitch % (over / common) != 0 ||
        mark.pitch / (over / common) > mostPitch / (times / common))
      return {};
    return {mark.axis, mark.pitch / (over / common) * (times / common)};
  }

  [[nodiscard]] bool followsBatch(int id) const {
    return layouts[id].vector == 0 && batchAxisOf(dataflow[id]) == 0;
  }

  [[nodiscard]] Mark cutOfReader(int reader, const Access &access, Mark mark) const {
    const TensorInfo &tensor = dataflow[reader];
    const Expr &index = access.load->args[mark.axis];
    // Of a window's two axes it is the pixel, which a filter's gradient sums and a layer keeps.
    auto merit = [&](int axis) {
      return std::pair((axis < tensor.rank) == followsBatch(reader), pitchOf(tensor, index, axis));
    };
    int best = -1;
    for (const Subscript::Term &term : access.subscripts[mark.axis].terms)
      best = best < 0 || merit(term.axis) > merit(best) ? term.axis : best;
    return best < 0 ? Mark() : scaled(reader, {best, mark.pitch}, trialPitch, merit(best).second);
  }

  void chooseCuts() {
    Spreading rule{[&](int reader, const Access &access, Mark mark) {
                     const TensorInfo &tensor = dataflow[reader];
                     for (int d = 0; d < std::ssize(access.load->args); ++d)
                       if (const Expr &index = access.load->args[d];
                           uses(index, tensor.axes[mark.axis].name))
                         if (int64_t pitch = pitchOf(tensor, index, mark.axis); pitch > 0)
                           return scaled(access.tensor, {d, mark.pitch}, pitch, trialPitch);
                     return Mark();
                   },
                   [&](int reader, const Access &access, Mark mark) {
                     return cutOfReader(reader, access, mark);
                   }};
    for (int id = 0; id < dataflow.stageCount; ++id) {
      const TensorInfo &tensor = dataflow[id];
      int side = rightSide(id), longest = -1;
      if (side < 0 || !followsBatch(id) ||
          !options.slabs.value_or(tensor.axes[0].size % vectorLength != 0))
        continue;
      for (int axis : tensor.contraction->sides[side])
        if (axis != 0 && axis != layouts[id].channel &&
            tensor.axes[axis].size > (longest < 0 ? 1 : tensor.axes[longest].size))
          longest = axis;
      if (longest >= 0 && cuts[id].axis < 0)
        cutFamily(spread(cuts, {{id, {longest, trialPitch}}}, rule), tensor.axes[0].size);
    }
  }

  /// The time that one lane takes for all of a family's rows, if each slab's pitch is `unit` times
  /// the least that its family allows.
  [[nodiscard]] double cyclesPerLane(const std::vector<int> &family, int64_t slabs,
                                     int64_t unit) const {
    const Coefficients &cost = coefficientsFor(target);
    const MatrixInstruction &instruction = *findInstruction(target);
    double cycles = 0;
    for (int id : family) {
      const TensorInfo &tensor = dataflow[id];
      if (!tensor.stage || isGuardedCopy(*tensor.stage))
        continue;
      int64_t size = tensor.axes[cuts[id].axis].size, pitch = cuts[id].pitch * unit;
      double rows = slabs == 1 ? static_cast<double>(size)
                               : static_cast<double>(std::max(pitch, size - (slabs - 1) * pitch)) +
                                     cost.slabBorder;
      double whole =
          tensor.contraction
              ? static_cast<double>(tensor.iterations) /
                    (cost.*instruction.rate * instruction.speed)
              : static_cast<double>(tensor.elements * elementBytes(operandType(target.precision))) /
                    cost.streamBytesPerCycle;
      cycles += whole * rows / static_cast<double>(size);
    }
    return cycles;
  }

  /// Maps whose rows follow from each other's are cut alike. A sum needs slabs that do not overlap.
  void cutFamily(const std::vector<int> &family, int64_t batch) {
    int64_t common = 0;
    for (int id : family)
      common = std::gcd(common, cuts[id].pitch);
    for (int id : family)
      cuts[id].pitch /= common;
    auto time = [&](int64_t slabs, int64_t unit) {
      return static_cast<double>(roundUp(batch * slabs, vectorLength)) *
             cyclesPerLane(family, slabs, unit);
    };
    std::tuple<double, int64_t, int64_t> best{options.slabs ? INFINITY : time(1, 0), 1, 0};
    for (int64_t slabs = 2; slabs <= vectorLength; slabs *= 2) {
      int64_t forSums = 1, forAll = 1;
      for (int id : family) {
        int64_t unit = ceilDiv(dataflow[id].axes[cuts[id].axis].size, slabs * cuts[id].pitch);
        forAll = std::max(forAll, unit);
        forSums = cuts[id].axis < dataflow[id].rank ? forSums : std::max(forSums, unit);
      }
      for (int64_t unit = forSums; unit <= forAll; unit += ceilDiv(unit, 16))
        best = std::min(best, {time(slabs, unit), slabs, unit});
    }
    auto [cycles, slabs, unit] = best;
    for (int id : family)
      if (Layout &layout = layouts[id]; slabs > 1 && cuts[id].axis < dataflow[id].rank)
        layout = {layout.vector, layout.channel, cuts[id].axis, slabs, cuts[id].pitch * unit};
  }

  const Dataflow &dataflow;
  const Target &target;
  const LayoutOptions &options;
  Marks vectors, channels, cuts;
  std::vector<Layout> layouts;
};

} // namespace

std::vector<Layout> chooseLayouts(const Dataflow &dataflow, const Target &target,
                                  const LayoutOptions &options) {
  return LayoutChooser(dataflow, target, options).run();
}

} // namespace fusec::tiling
