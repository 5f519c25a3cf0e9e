#include "passes/tile/Alignment.h"

#include "passes/fuse/Prepare.h"
#include "passes/step/Passes.h"

#include <llvm/ADT/IntEqClasses.h>
#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// The axes of pixels, which are neither vectors nor channels. Two are in one class if a load runs
/// through both whole.
class PixelClasses {
public:
  PixelClasses(const Dataflow &dataflow, std::vector<Layout> layouts)
      : dataflow(dataflow), layouts(std::move(layouts)), first{0} {
    for (const TensorInfo &tensor : dataflow.tensors)
      first.push_back(first.back() + tensor.axisCount());
    classes.grow(first.back());
    forEachLink([&](int reader, int own, int input, int dimension) {
      if (isPixel(reader, own) && isPixel(input, dimension))
        classes.join(first[reader] + own, first[input] + dimension);
    });
  }

  /// Or -1.
  [[nodiscard]] int classOf(int id, int axis) const {
    return isPixel(id, axis) ? static_cast<int>(classes.findLeader(first[id] + axis)) : -1;
  }

  [[nodiscard]] std::vector<int> pixelsOf(int id) const {
    std::vector<int> axes;
    for (int axis = 0; axis < dataflow[id].rank; ++axis)
      if (isPixel(id, axis))
        axes.push_back(axis);
    return axes;
  }

  /// The axis of a reader that runs through a dimension of its load whole, or -1.
  [[nodiscard]] int axisThrough(int reader, const Expr &load, int dimension) const {
    const Expr &index = load->args[dimension];
    int axis = index->prim == Prim::Var ? findAxis(dataflow[reader].axes, index->name) : -1;
    return axis >= 0 && dataflow[reader].axes[axis].size ==
                            dataflow[dataflow.ids.at(load->name)].axes[dimension].size
               ? axis
               : -1;
  }

  void
  forEachLink(llvm::function_ref<void(int reader, int own, int input, int dimension)> body) const {
    for (int id = 0; id < dataflow.stageCount; ++id)
      for (const Access &access : dataflow[id].accesses)
        for (int d = 0; d < std::ssize(access.load->args); ++d)
          if (int own = axisThrough(id, access.load, d); own >= 0)
            body(id, own, access.tensor, d);
  }

private:
  /// A sum's axes count, and so does the only axis of a table of values per sample.
  [[nodiscard]] bool isPixel(int id, int axis) const {
    const TensorInfo &tensor = dataflow[id];
    const Layout &layout = layouts[id];
    if (!tensor.stage || tensor.axes[axis].size == 1 || tensor.axes[axis].name == "n" ||
        findAxis(tensor.axes, "n") < 0)
      return false;
    return axis >= tensor.rank ||
           (!outlivesStep(*tensor.stage) && layout.vector == 0 && tensor.axes[0].name == "n" &&
            (axis != layout.channel || tensor.rank == 2));
  }

  const Dataflow &dataflow;
  std::vector<Layout> layouts;
  std::vector<int> first; ///< Per tensor: the number of its first axis.
  llvm::IntEqClasses classes;
};

class TokenSplitter {
public:
  TokenSplitter(const Dataflow &dataflow, const PixelClasses &classes)
      : dataflow(dataflow), classes(classes) {
    findReshapes();
    classes.forEachLink([&](int reader, int own, int input, int dimension) {
      int a = classes.classOf(reader, own), b = classes.classOf(input, dimension);
      if (a == b)
        return;
      Split &split = splits[std::max(a, b)];
      split.gain -= dataflow[input].elements; // A reshape goes between them.
      split.isPossible &=
          a < 0 || isPerSample(dataflow[input].shape()) || !dataflow[reader].reduces();
    });
    for (int id = 0; id < dataflow.stageCount; ++id)
      if (std::vector<int> pixels = classes.pixelsOf(id); pixels.size() > 1)
        for (int axis : pixels)
          splits[classes.classOf(id, axis)].isPossible = false;
    std::erase_if(splits, [](const auto &entry) {
      return entry.first < 0 || !entry.second.isPossible || entry.second.gain <= 0;
    });
  }

  /// Nothing if no axis is split.
  std::vector<Stage> run() {
    for (int id = 0; id < dataflow.stageCount && !splits.empty(); ++id) {
      Stage stage = *dataflow[id].stage;
      Bindings merged;
      stage.shape = splitAxes(id, 0, dataflow[id].rank, merged);
      stage.reduction = splitAxes(id, dataflow[id].rank, dataflow[id].axisCount(), merged);
      for (Expr *formula : {&stage.body, &stage.finish})
        if (*formula) {
          Expr read = rewrite(
              *formula, [&](const Expr &e) { return e->prim == Prim::Load ? reread(id, e) : e; });
          if (!merged.empty() || !sameExpr(read, *formula))
            *formula = simplify(substitute(read, merged), extentsOf(stage));
        }
      stages.push_back(std::move(stage));
    }
    return std::move(stages);
  }

private:
  struct Split {
    int64_t width = 0;
    int64_t gain = 0; ///< In elements that are reshaped.
    bool isPossible = true;
  };

  void findReshapes() {
    auto note = [&](int id, int axis, int64_t width) {
      Split &split = splits[classes.classOf(id, axis)];
      int64_t size = dataflow[id].axes[axis].size;
      if (width > 1 && width < size && size % width == 0 &&
          (split.width == 0 || split.width == width))
        split = {width, split.gain + dataflow[id].elements};
    };
    for (int id = 0; id < dataflow.stageCount; ++id)
      for (const Access &access : dataflow[id].accesses)
        for (int d = 0; d < std::ssize(access.subscripts); ++d) {
          const auto &[terms, offset, irregular] = access.subscripts[d];
          if (irregular || offset != 0)
            continue;
          if (terms.size() == 1 && terms[0].factor == 1)
            note(id, terms[0].axis, terms[0].divisor);
          if (terms.size() == 2 && terms[0].divisor * terms[1].divisor == 1)
            for (int minor : {0, 1})
              if (terms[minor].factor == 1 &&
                  terms[1 - minor].factor == dataflow[id].axes[terms[minor].axis].size)
                note(access.tensor, d, terms[1 - minor].factor);
        }
  }

  /// Or 0, also for no axis.
  [[nodiscard]] int64_t widthOf(int id, int axis) const {
    auto found = axis < 0 ? splits.end() : splits.find(classes.classOf(id, axis));
    return found == splits.end() ? 0 : found->second.width;
  }

  static void appendSplit(const Axis &axis, int64_t width, Shape &shape, Bindings &merged) {
    if (width == 0)
      return shape.push_back(axis);
    shape.append({{axis.name + "_row", axis.size / width}, {axis.name + "_column", width}});
    merged[axis.name] = variable(axis.name + "_row") * width + variable(axis.name + "_column");
  }

  Shape splitAxes(int id, int begin, int end, Bindings &merged) const {
    Shape shape;
    for (int axis = begin; axis < end; ++axis)
      appendSplit(dataflow[id].axes[axis], widthOf(id, axis), shape, merged);
    return shape;
  }

  static std::vector<Expr> splitIndices(llvm::ArrayRef<Expr> indices,
                                        llvm::ArrayRef<int64_t> widths) {
    std::vector<Expr> split;
    for (auto [index, width] : llvm::zip(indices, widths))
      llvm::append_range(split, width == 0 ? std::vector{index}
                                           : std::vector{index / width, index % width});
    return split;
  }

  /// Products and sums go by plain subscripts. So one whose axes differ from those of its input
  /// reads a copy that has them.
  Expr reread(int reader, const Expr &read) {
    int input = dataflow.ids.at(read->name);
    std::vector<int64_t> given, wanted;
    for (int d = 0; d < std::ssize(read->args); ++d) {
      int own = classes.axisThrough(reader, read, d);
      given.push_back(widthOf(input, d));
      wanted.push_back(own >= 0 && dataflow[reader].reduces() ? widthOf(reader, own) : given[d]);
    }
    auto [copy, isNew] = copies.try_emplace({input, wanted}, read->name);
    if (isNew && wanted != given) {
      Shape shape;
      Bindings merged;
      for (auto [axis, width] : llvm::zip(dataflow[input].shape(), wanted))
        appendSplit(axis, width, shape, merged);
      copy->second = freshName(formatted("{}.reshaped{}", read->name, copies.size()), dataflow);
      Stage &made = stages.emplace_back(Stage{copy->second, shape});
      Expr element = load(read->name, splitIndices(ownIndices(dataflow[input].shape()), given));
      made.body = simplify(substitute(element, merged), extentsOf(shape));
      made.origin = dataflow[reader].stage->origin;
    }
    return load(copy->second, splitIndices(read->args, wanted));
  }

  const Dataflow &dataflow;
  const PixelClasses &classes;
  std::map<int, Split> splits; ///< By class.
  std::map<std::pair<int, std::vector<int64_t>>, std::string> copies;
  std::vector<Stage> stages;
};

/// Two classes have the order in which they first meet. Returns whether any axes moved.
bool orderPixels(StageProgram &program, const Dataflow &dataflow, const PixelClasses &classes) {
  std::set<std::pair<int, int>> orders;
  std::map<std::string, std::vector<int>> swapped;
  for (int id = 0; id < dataflow.stageCount; ++id)
    if (std::vector<int> pixels = classes.pixelsOf(id); pixels.size() == 2) {
      int a = classes.classOf(id, pixels[0]), b = classes.classOf(id, pixels[1]);
      if (a != b && orders.contains({b, a}))
        swapped[dataflow[id].name] = pixels;
      else
        orders.emplace(a, b);
    }
  if (swapped.empty())
    return false;
  for (Stage &stage : program.stages) {
    if (auto own = swapped.find(stage.name); own != swapped.end())
      std::swap(stage.shape[own->second[0]], stage.shape[own->second[1]]);
    for (Expr *formula : {&stage.body, &stage.finish})
      if (*formula)
        *formula = rewrite(*formula, [&](const Expr &e) {
          auto read = e->prim == Prim::Load ? swapped.find(e->name) : swapped.end();
          if (read == swapped.end())
            return e;
          std::vector<Expr> indices = e->args;
          std::swap(indices[read->second[0]], indices[read->second[1]]);
          return load(e->name, indices);
        });
  }
  return true;
}

/// A sum for each sample suits vectors of samples. With other vectors it has a frame of its own.
void joinSumsOverSamples(StageProgram &program, const Dataflow &dataflow,
                         const std::vector<Layout> &layouts) {
  auto isPlainSum = [](const Stage &stage) { return stage.combiner == Combiner::Sum; };
  for (int id = 0; id < dataflow.stageCount; ++id) {
    const TensorInfo &inner = dataflow[id];
    if (!isPlainSum(*inner.stage) || inner.stage->finish || inner.isMatrixProduct() ||
        inner.readers.size() != 1 || outlivesStep(*inner.stage) ||
        llvm::none_of(inner.accesses, [&](const Access &access) {
          int vector = layouts[access.tensor].vector;
          return vector > 0 &&
                 findAxis(inner.stage->reduction, access.load->args[vector]->name) >= 0;
        }))
      continue;
    Stage &outer = program.stages[inner.readers[0]];
    if (!isPlainSum(outer) || outer.body->prim != Prim::Load || outer.body->name != inner.name ||
        outer.reduction.size() != 1 || outer.reduction[0].name != "n" ||
        llvm::any_of(inner.stage->reduction,
                     [&](const Axis &axis) { return extentsOf(outer).contains(axis.name); }))
      continue;
    outer.body = substitute(inner.stage->body, bindAxes(inner.stage->shape, outer.body->args));
    outer.reduction.append(inner.stage->reduction);
  }
}

} // namespace

void alignFrames(StageProgram &program, const Target &target, const LayoutOptions &options) {
  std::optional<Dataflow> dataflow;
  std::vector<Layout> layouts;
  auto analyze = [&] {
    dataflow.emplace(program);
    layouts = chooseLayouts(*dataflow, target, options);
    for (const auto &[name, layout] : options.given) // A chain's outputs keep their axes.
      layouts[dataflow->ids.at(name)] = layout;
  };
  analyze();
  if (auto split = TokenSplitter(*dataflow, PixelClasses(*dataflow, layouts)).run();
      !split.empty()) {
    program.stages = std::move(split);
    analyze();
  }
  if (orderPixels(program, *dataflow, PixelClasses(*dataflow, layouts)))
    analyze();
  joinSumsOverSamples(program, *dataflow, layouts);
  step::removeDeadStages(program, StepKind::Train);
}

} // namespace fusec::tiling
