#include "passes/tile/Classify.h"

#include "passes/chain/Chain.h"
#include "passes/fuse/PartialSums.h"
#include "passes/fuse/Prepare.h"
#include "passes/step/Passes.h"
#include "passes/tile/Rectifiers.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// Builds the new program stage by stage, since a stage's kind follows from those of its inputs.
class Classifier {
public:
  Classifier(StageProgram program, const Target &target, LeastProduct least,
             std::optional<bool> slabs, Scores scores, const std::set<std::string> &slices)
      : original(std::move(program)), dataflow(original), target(target), least(least),
        scores(std::move(scores)), slices(slices) {
    result.program.sources = original.sources;
    result.program.operators = original.operators;
    std::vector<Layout> layouts =
        chooseLayouts(dataflow, target, {least.flops, slabs, this->scores.outputs});
    for (int id = 0; id < dataflow.size(); ++id)
      if (layouts[id].isBlocked())
        result.wanted[dataflow[id].name] = layouts[id];
    for (const auto &[name, layout] : this->scores.outputs)
      if (layout.isBlocked())
        result.wanted[name] = layout;
  }

  Classified run() {
    for (int id = 0; id < dataflow.stageCount; ++id) {
      Stage &stage = original.stages[id];
      if (scores.recomputed.contains(stage.name) || scores.outputs.contains(stage.name)) {
        placeInChain(stage, dataflow[id]);
        continue;
      }
      std::optional<ProductForm> form = productForm(
          stage, dataflow, [](const std::string &) { return true; }, false,
          [&](const std::string &name) { return wantedFor(name); });
      StageKind kind = kindOf(dataflow[id], form);
      if (slices.contains(stage.name) && (kind == StageKind::Cheap || isBlocked(kind))) {
        kind = kind == StageKind::Cheap ? StageKind::Elementwise : kind;
        result.operands.insert(stage.name);
      }
      if (isBlocked(kind))
        stage.layout = wantedFor(stage.name);
      if (kind == StageKind::Cheap && followsRows(dataflow[id]))
        perRow.insert(stage.name);
      place(stage, kind, form);
    }
    step::removeDeadStages(result.program, StepKind::Train);
    return std::move(result);
  }

private:
  [[nodiscard]] bool readsBlocked(const Access &access) const {
    return isBlocked(result.kindOf(renamed(dataflow[access.tensor].name)));
  }

  [[nodiscard]] Layout wantedFor(const std::string &tensor) const {
    auto found = result.wanted.find(tensor);
    return found == result.wanted.end() ? Layout() : found->second;
  }

  [[nodiscard]] bool isMap(const std::string &tensor) const {
    return Frame(shapeOf(tensor, dataflow), wantedFor(tensor)).pixels() > 1;
  }

  /// A chain or a pass computes such a stage for each row, and so can go on from its own
  /// reductions.
  [[nodiscard]] bool followsRows(const TensorInfo &tensor) const {
    return !outlivesStep(*tensor.stage) &&
           llvm::none_of(tensor.accesses,
                         [&](const Access &access) { return readsBlocked(access); }) &&
           llvm::any_of(tensor.accesses, [&](const Access &access) {
             return perRow.contains(access.load->name) &&
                    dataflow[access.tensor].elements == tensor.elements;
           });
  }

  [[nodiscard]] StageKind reductionKind(const TensorInfo &tensor) const {
    if (llvm::none_of(tensor.accesses, [&](const Access &access) {
          return readsBlocked(access) && isMap(access.load->name);
        }))
      return StageKind::Ordinary;
    std::optional<PixelSum> sum = asPixelSum(*tensor.stage, dataflow);
    int64_t terms = elementCount(tensor.stage->reduction);
    bool isWindow = wantedFor(tensor.name).isBlocked() && terms <= mostWindowTerms &&
                    terms * tensor.bodyCost <= mostUnrolled;
    // Beyond two cache lines of channels, threads do better to share them out.
    isWindow &= !sum || !sum->sumsChannels || terms <= 2 * vectorLength;
    if (sum && !(isWindow && (sum->isRearranged || tensor.stage->combiner == Combiner::Max)))
      return elementCount(sum->window) * tensor.bodyCost <= mostUnrolled ? StageKind::PixelSum
                                                                         : StageKind::Ordinary;
    return isWindow ? StageKind::Window : StageKind::Ordinary;
  }

  [[nodiscard]] StageKind kindOf(const TensorInfo &tensor,
                                 const std::optional<ProductForm> &form) const {
    if (tensor.stage->type == ElementType::I64 ||
        llvm::any_of(tensor.accesses, [&](const Access &access) {
          return readsBlocked(access) && llvm::any_of(access.load->args, readsData);
        }))
      return StageKind::Ordinary;
    if (!tensor.reduces() && followsRows(tensor))
      return StageKind::Cheap;
    if (!tensor.reduces())
      return wantedFor(tensor.name).isBlocked() ? elementwiseKind(tensor) : StageKind::Ordinary;
    StageKind onThreads = reductionKind(tensor);
    if (!form || (form->extent(rowAxis) < vectorLength && onThreads != StageKind::Ordinary))
      return onThreads;
    if (form->extent(hAxis) * form->extent(wAxis) == 1 &&
        (2 * tensor.iterations < least.flops ||
         (form->sumsVectors && elementCount(tensor.stage->reduction) < least.samples)))
      return StageKind::Ordinary;
    return form->sumsVectors ? StageKind::BatchProduct : StageKind::Product;
  }

  [[nodiscard]] StageKind elementwiseKind(const TensorInfo &tensor) const {
    auto tables = llvm::count_if(tensor.accesses, [&](const Access &access) {
      const Stage *read = dataflow[access.tensor].stage;
      return read && isPerSample(*read) && !readsBlocked(access);
    });
    if (llvm::any_of(tensor.accesses, [&](const Access &access) { return readsBlocked(access); }))
      // Such as a softmax: it would only go back and forth between the layouts.
      return isMap(tensor.name) || tables == 0 ? StageKind::Elementwise : StageKind::Ordinary;
    bool cheap = isMap(tensor.name) ||
                 (tensor.bodyCost <= cheapStageCost && tablesBehind(*tensor.stage).size() <= 1);
    return cheap && !outlivesStep(*tensor.stage) ? StageKind::Cheap : StageKind::Ordinary;
  }

  /// The stages per sample that a thread would load to compute this one.
  [[nodiscard]] std::set<std::string> tablesBehind(const Stage &stage) const {
    std::set<std::string> tables;
    visitLoads(stage, [&](const Expr &load) {
      const Stage *read = dataflow[dataflow.ids.at(load->name)].stage;
      if (!read || !isPerSample(*read))
        return;
      StageKind kind = result.kindOf(load->name);
      if (kind == StageKind::Cheap ||
          (kind == StageKind::Elementwise && !result.operands.contains(load->name)))
        tables.merge(tablesBehind(*read));
      else
        tables.insert(load->name);
    });
    return tables;
  }

  [[nodiscard]] std::string renamed(const std::string &name) const {
    auto found = values.find(name);
    return found == values.end() ? name : found->second;
  }

  [[nodiscard]] ElementType typeFor(const Origin &origin) const {
    return operandType(targetFor(origin, target).precision);
  }

  void append(Stage stage, StageKind kind) {
    result.kinds[stage.name] = kind;
    if (stage.layout.isBlocked())
      stage.type = typeFor(stage.origin);
    positions[stage.name] = result.program.stages.size();
    result.program.stages.push_back(std::move(stage));
  }

  void place(Stage stage, StageKind kind, const std::optional<ProductForm> &form) {
    if (kind == StageKind::Elementwise)
      testRectifiedValues(stage);
    redirectLoads(stage, [&](const std::string &name) { return renamed(name); });
    if (kind == StageKind::Elementwise)
      storeWhatChangesLanes(stage);
    if (kind == StageKind::Product || kind == StageKind::BatchProduct)
      readStoredOperands(stage, *form);
    if (kind == StageKind::PixelSum || kind == StageKind::BatchProduct)
      return placeSum(std::move(stage), kind);
    if (kind == StageKind::Ordinary && dataflow[dataflow.ids.at(stage.name)].isMatrixProduct())
      readUnblocked(stage);
    if (kind == StageKind::Ordinary)
      keepInputs(stage);
    placeResult(std::move(stage), kind);
  }

  void placeResult(Stage stage, StageKind kind) {
    if (!isBlocked(kind) || !outlivesStep(stage))
      return append(std::move(stage), kind);

    // What the caller reads is in row-major order.
    std::string value = values[stage.name] = freshName(stage.name + ".value", dataflow);
    Stage copy = copyOf(value, stage.shape, std::exchange(stage.name, value),
                        std::exchange(stage.role, Role::Temporary), stage.origin);
    copy.updates = std::exchange(stage.updates, {});
    result.wanted[value] = stage.layout;
    append(std::move(stage), kind);
    bool direct = copy.role == Role::Result;
    if (!direct)
      keepInputs(copy);
    append(std::move(copy), direct ? StageKind::Export : StageKind::Ordinary);
  }

  /// Its factors get their vectors along the rows or the columns of the scores. Whatever else it
  /// reads element by element is in memory, unless it is cheap.
  void placeInChain(Stage &original, const TensorInfo &tensor) {
    bool isScore = scores.recomputed.contains(original.name);
    original.layout = isScore ? Layout() : scores.outputs.at(original.name);
    Stage stage = original;
    redirectLoads(stage, [&](const std::string &name) { return renamed(name); });
    std::set<std::string> factors;
    for (int side = 0; side < 2 && tensor.isMatrixProduct(); ++side) {
      std::vector<Expr> both = stage.body->args;
      if (scores.recomputed.contains(both[side]->name))
        continue;
      const Contraction &product = *tensor.contraction;
      int own = isScore ? onlyLongAxis(tensor, product.sides[side]) : stage.layout.channel,
          summed = onlyLongAxis(tensor, product.summed);
      auto along = [&](int axis) {
        const std::vector<Expr> &indices = both[side]->args;
        return static_cast<int>(
            llvm::find_if(indices,
                          [&](const Expr &index) { return uses(index, tensor.axes[axis].name); }) -
            indices.begin());
      };
      Layout layout{along(isScore ? own : summed), along(isScore ? summed : own)};
      both[side] =
          load(*factors.insert(withLanes(both[side]->name, layout, stage.origin, true)).first,
               both[side]->args);
      stage.body = withArguments(stage.body, both);
    }
    visitLoads(stage, [&](const Expr &load) {
      if (isBlocked(result.kindOf(load->name)) && !factors.contains(load->name) &&
          !scores.recomputed.contains(load->name))
        result.operands.insert(load->name);
    });
    StageKind kind = isScore                    ? StageKind::Score
                     : stage.layout.isBlocked() ? StageKind::Chained
                                                : StageKind::RowSum;
    if (kind == StageKind::RowSum)
      perRow.insert(stage.name);
    placeResult(std::move(stage), kind);
  }

  /// Null for a source. Appending a stage moves it.
  [[nodiscard]] const Stage *placed(const std::string &tensor) const {
    auto position = positions.find(tensor);
    return position == positions.end() ? nullptr : &result.program.stages[position->second];
  }

  /// A block brings a product's factors on chip while it works, which takes runs of floats. So the
  /// part that makes a map also stores it in that way.
  void readUnblocked(Stage &product) {
    redirectLoads(product, [&](const std::string &tensor) {
      if (!isBlocked(result.kindOf(tensor)) || Frame(*placed(tensor)).pixels() == 1)
        return tensor;
      std::string name = freshName(tensor + ".by_pixel", dataflow);
      const Stage &blocked = *placed(tensor);
      if (result.wanted.try_emplace(name, blocked.layout).second)
        append(copyOf(tensor, blocked.shape, name, Role::Temporary, blocked.origin),
               StageKind::Export);
      return name;
    });
  }

  /// The one blocked tensor that a stage only copies or scales, or null.
  [[nodiscard]] const Stage *copiedOrScaledBy(const Stage &stage) const {
    if (result.kindOf(stage.name) != StageKind::Elementwise)
      return nullptr;
    std::vector<Expr> factors =
        stage.body->prim == Prim::Mul ? stage.body->args : std::vector{stage.body};
    if (llvm::any_of(factors,
                     [](const Expr &e) { return e->prim != Prim::Load && !e->args.empty(); }))
      return nullptr;
    std::erase_if(factors, [&](const Expr &e) {
      return e->prim != Prim::Load || !isBlocked(result.kindOf(e->name));
    });
    return factors.size() == 1 ? placed(factors[0]->name) : nullptr;
  }

  /// Where the vector changes its axis, each input is read lane by lane. So a large one is computed
  /// before, by whole vectors.
  void storeWhatChangesLanes(const Stage &stage) {
    const Coefficients &cost = coefficientsFor(target);
    visitLoads(stage, [&](const Expr &load) {
      const Stage *input = placed(load->name);
      if (!input || !input->layout.isBlocked() || !changesLanes(stage, load, input->layout))
        return;
      while (const Stage *behind = copiedOrScaledBy(*input))
        input = behind;
      auto bytes = static_cast<double>(2 * elementCount(stage.shape) * elementBytes(input->type));
      if (result.kindOf(input->name) == StageKind::Elementwise &&
          bytes > cost.tiledLaunch * cost.streamBytesPerCycle * target.processors)
        result.operands.insert(input->name);
    });
  }

  /// An ordinary part reads a tensor in any layout, but does not compute a blocked one.
  void keepInputs(const Stage &stage) {
    visitLoads(stage, [&](const Expr &load) {
      if (isBlocked(result.kindOf(load->name)))
        result.readByOrdinary.insert(load->name);
    });
  }

  void readStoredOperands(Stage &product, const ProductForm &form) {
    std::vector<Expr> factors = product.body->args;
    for (const Operand *operand : {&form.left, &form.right}) {
      Expr &factor = factors[operand->side];
      if (operand == &form.right || form.sumsVectors)
        factor = load(withLanes(factor->name, operand->tensor.layout, product.origin, false),
                      factor->args);
      else
        keepForPacking(factor->name);
    }
    product.body = withArguments(product.body, factors);
  }

  /// Weights are packed from any layout, and through any guarded copy.
  void keepForPacking(const std::string &tensor) {
    if (!isBlocked(result.kindOf(tensor)))
      return;
    if (isGuardedCopy(*placed(tensor)))
      visitLoads(*placed(tensor), [&](const Expr &behind) { keepForPacking(behind->name); });
    else
      result.operands.insert(tensor);
  }

  [[nodiscard]] Stored behind(const std::string &name) const {
    return {name, placed(name) ? placed(name)->shape : shapeOf(name, dataflow), wantedFor(name)};
  }

  /// Behind a chain's copy are scores, which only a chain can compute.
  [[nodiscard]] std::vector<View> viewsBehind(const std::string &tensor,
                                              const Layout &layout) const {
    StageKind kind = result.kindOf(tensor);
    if (!placed(tensor) || kind == StageKind::Export || isChained(kind))
      return {};
    return viewsOf(*placed(tensor), layout, [&](const std::string &name) { return behind(name); });
  }

  /// Whether all that lies behind a tensor is stored anyway, with these lanes.
  [[nodiscard]] bool isInMemory(const std::string &tensor, const Layout &layout,
                                ElementType type) const {
    StageKind kind = result.kindOf(tensor);
    if (!isBlocked(kind) || !placed(tensor)->layout.hasLanesOf(layout) ||
        placed(tensor)->type != type)
      return false;
    std::vector<View> views = viewsBehind(tensor, layout);
    return kind == StageKind::Chained || result.operands.contains(tensor) ||
           (!views.empty() && llvm::all_of(views, [&](const View &view) {
             return isInMemory(view.load->name, view.layout, type);
           }));
  }

  /// The tensor itself if it has the lanes of `layout` and the type that `product` takes, and else
  /// a copy that has. A product reads through padding and the like, so there it is what lies behind
  /// that is copied. Only tiles read through a concatenation.
  std::string withLanes(const std::string &tensor, const Layout &layout, const Origin &product,
                        bool isChainFactor) {
    Stage copy = placed(tensor) ? *placed(tensor) : Stage();
    StageKind kind = result.kindOf(tensor);
    bool suits = isBlocked(kind) && copy.layout.hasLanesOf(layout);
    std::vector<View> views = viewsBehind(tensor, layout);
    if (!isChainFactor && views.size() > 1 && isInMemory(tensor, layout, typeFor(product)))
      return tensor;
    const View *view = views.size() == 1 ? views.data() : nullptr;
    if (view) {
      std::string inner = withLanes(view->load->name, view->layout, product, isChainFactor);
      suits &= inner == view->load->name;
      redirectLoads(copy, [&](const std::string &) { return inner; });
    } else {
      suits &= copy.type == typeFor(product);
      copy = copyOf(tensor, behind(tensor).shape, "", Role::Temporary, copy.origin);
    }
    copy.name = tensor;
    for (int number = 1; !suits; ++number) {
      copy.name =
          freshName(tensor + (number > 1 ? formatted(".blocked{}", number) : ".blocked"), dataflow);
      if (result.wanted.try_emplace(copy.name, layout).second) {
        copy.layout = layout;
        copy.boundary = false;
        copy.origin.precision = product.precision;
        append(copy, StageKind::Elementwise);
      }
      suits =
          wantedFor(copy.name).hasLanesOf(layout) && placed(copy.name)->type == typeFor(product);
    }
    if (!view)
      result.operands.insert(copy.name);
    return copy.name;
  }

  /// x <= 0 exactly where relu(x) <= 0. A product keeps the latter in memory anyway.
  void testRectifiedValues(Stage &stage) const {
    stage.body = rewrite(stage.body, [&](const Expr &e) {
      if (!testedBy(e))
        return e;
      const TensorInfo &tested = dataflow[dataflow.ids.at(e->args[0]->name)];
      if (!tested.stage || (!tested.reduces() && tablesBehind(*tested.stage).size() == 1))
        return e; // It follows from one tensor, which is likely to be read anyway.
      for (int reader : tested.readers)
        if (const Stage &other = *dataflow[reader].stage;
            result.operands.contains(other.name) && rectifies(other, *tested.stage))
          return lessEqual(load(other.name, e->args[0]->args), real(0));
      return e;
    });
  }

  /// If the terms are those of the second reduction of a pair, with one reference for all pixels:
  /// x - reference.
  [[nodiscard]] Expr differenceIn(const Stage &sum, const PixelSum &over,
                                  const Reduction &pair) const {
    if (over.sumsVectors || sum.combiner != Combiner::Sum)
      return {};
    Expr read; // The load that the sum's frame goes by.
    auto opened = [&](const Expr &e) {
      if (!e || e->prim != Prim::Load || result.kindOf(e->name) != StageKind::Elementwise)
        return e;
      read = read ? read : e;
      return substitute(placed(e->name)->body, bindAxes(placed(e->name)->shape, e->args));
    };
    Expr difference = opened(pair.differenceIn(opened(sum.body)));
    if (!difference || difference->prim != Prim::Sub || difference->args[0]->prim != Prim::Load)
      return {};
    const Expr &x = difference->args[0], &reference = difference->args[1];
    bool alike = !read || (std::ranges::equal(x->args, read->args, sameExpr) &&
                           wantedFor(x->name) == wantedFor(read->name));
    return alike && isBlocked(result.kindOf(x->name)) &&
                   llvm::none_of(sum.reduction,
                                 [&](const Axis &axis) { return uses(reference, axis.name); })
               ? difference
               : Expr();
  }

  /// An earlier stage of the same operator whose first result is that of `terms`, or null.
  Stage *findTerms(const Stage &terms, StageKind kind) {
    Extents extents = extentsOf(terms);
    auto same = llvm::find_if(result.program.stages, [&](const Stage &other) {
      return other.origin == terms.origin && result.kindOf(other.name) == kind &&
             reductionOf(other.combiner).first == terms.combiner && other.shape == terms.shape &&
             other.reduction == terms.reduction &&
             sameExpr(simplify(other.body, extents), simplify(terms.body, extents));
    });
    return same == result.program.stages.end() ? nullptr : &*same;
  }

  /// A mean and a variance share their pass, and so do a maximum and a sum of exponentials.
  std::optional<FinalSum> asSecondOfPair(const Stage &stage) {
    PixelSum over = *asPixelSum(*dataflow[dataflow.ids.at(stage.name)].stage, dataflow);
    for (Combiner pair : {Combiner::Moments, Combiner::Softmax})
      if (Expr difference = differenceIn(stage, over, reductionOf(pair))) {
        Stage terms = termsOf(stage, "");
        terms.combiner = reductionOf(pair).first;
        terms.body = difference->args[0];
        if (Stage *first = findTerms(terms, StageKind::PixelSum)) {
          first->combiner = pair;
          return FinalSum{first->name, difference->args[1]};
        }
      }
    return {};
  }

  void placeSum(Stage stage, StageKind kind) {
    std::optional<FinalSum> final =
        kind == StageKind::PixelSum ? asSecondOfPair(stage) : std::nullopt;
    if (const Stage &stated = *dataflow[dataflow.ids.at(stage.name)].stage;
        !final && kind == StageKind::PixelSum && !outlivesStep(stage) &&
        frameOfChannelSum(stated, dataflow)) {
      perRow.insert(stage.name);
      return append(std::move(stage), StageKind::ChannelSum);
    }
    if (!final) {
      Stage terms = termsOf(stage, freshName(stage.name + ".terms", dataflow));
      const Stage *same = findTerms(terms, kind);
      final = {same ? same->name : terms.name};
      if (!same)
        append(std::move(terms), kind);
    }
    stage.body = load(final->terms, ownIndices(stage.shape));
    if (final->reference)
      stage.body = stage.body + final->reference;
    keepInputs(stage);
    result.finalSums[stage.name] = *final;
    append(std::move(stage), StageKind::Ordinary);
  }

  StageProgram original; ///< Its stages get their layouts as they are placed.
  Dataflow dataflow;
  const Target &target;
  LeastProduct least;
  Scores scores;
  const std::set<std::string> &slices;
  std::set<std::string> perRow; ///< Reductions of scores or over channels, and formulas on those.
  Classified result;
  std::map<std::string, size_t> positions;
  std::map<std::string, std::string> values; ///< The new names of results that are blocked.
};

} // namespace

Classified classify(StageProgram program, const Target &target, LeastProduct least,
                    std::optional<bool> slabs, Scores scores, const std::set<std::string> &slices) {
  return Classifier(std::move(program), target, least, slabs, std::move(scores), slices).run();
}

} // namespace fusec::tiling
