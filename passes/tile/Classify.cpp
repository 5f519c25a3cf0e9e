#include "passes/tile/Classify.h"

#include "passes/fuse/Anchors.h"
#include "passes/fuse/Prepare.h"
#include "passes/step/Passes.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

/// Instructions that a thread may spend on a value in place of one load.
constexpr int cheapCost = 8;

bool neverStored(const std::string &) { return false; }

/// If `e` is zero where `test` holds and another value elsewhere: that value.
Expr maskedBy(const Expr &e, const Expr &test) {
  if (e->prim == Prim::Select && sameExpr(e->args[0], test) && sameExpr(e->args[1], real(0)))
    return e->args[2];
  for (int side = 0; side < 2 && e->prim == Prim::Mul; ++side)
    if (sameExpr(e->args[side], select(test, real(0), real(1))))
      return e->args[1 - side];
  return {};
}

/// Builds the new program stage by stage, since a stage's kind follows from those of its inputs.
class Classifier {
public:
  Classifier(const StageProgram &original, LeastProduct least)
      : original(original), dataflow(original), least(least) {
    result.program.sources = original.sources;
    result.program.operators = original.operators;
  }

  Classified run() {
    for (int id = 0; id < dataflow.stageCount; ++id)
      place(original.stages[id], kindOf(dataflow[id]));
    step::removeDeadStages(result.program, StepKind::Train);
    return std::move(result);
  }

private:
  [[nodiscard]] bool readsBlocked(const Access &access) const {
    return isBlocked(result.kindOf(renamed(dataflow[access.tensor].name)));
  }

  [[nodiscard]] bool readsMap(const TensorInfo &tensor) const {
    return llvm::any_of(tensor.accesses, [&](const Access &access) {
      return readsBlocked(access) && Frame(shapeOf(access.load->name, dataflow)).pixels() > 1;
    });
  }

  [[nodiscard]] StageKind kindOf(const TensorInfo &tensor) const {
    const Stage &stage = *tensor.stage;
    bool uniform = llvm::all_of(tensor.accesses, [&](const Access &access) {
      return !readsBlocked(access) || isUniformLoad(access.load);
    });
    if (!uniform)
      return StageKind::Ordinary;
    if (!tensor.reduces())
      return hasFrame(stage.shape) ? elementwiseKind(tensor) : StageKind::Ordinary;
    StageKind onThreads = StageKind::Ordinary;
    std::optional<PixelSum> sum = asPixelSum(stage, dataflow);
    int64_t terms = elementCount(sum ? sum->window : stage.reduction);
    if (readsMap(tensor) && terms * tensor.bodyCost <= mostUnrolled) {
      if (sum)
        onThreads = StageKind::PixelSum;
      else if (hasFrame(stage.shape) && terms <= mostWindowTerms)
        onThreads = StageKind::Window;
    }

    auto form = productForm(stage, dataflow, neverStored, false);
    if (!form || (form->extent(rowAxis) < octet && onThreads != StageKind::Ordinary))
      return onThreads;
    if (form->extent(hAxis) * form->extent(wAxis) == 1 &&
        (2 * tensor.iterations < least.flops || (form->overSamples && terms < least.samples)))
      return StageKind::Ordinary;
    return form->overSamples ? StageKind::BatchProduct : StageKind::Product;
  }

  [[nodiscard]] StageKind elementwiseKind(const TensorInfo &tensor) const {
    bool isMap = Frame(tensor.stage->shape).pixels() > 1;
    auto tables = llvm::count_if(tensor.accesses, [&](const Access &access) {
      const Stage *read = dataflow[access.tensor].stage;
      return read && isPerSample(*read) && !readsBlocked(access);
    });
    if (llvm::any_of(tensor.accesses, [&](const Access &access) { return readsBlocked(access); }))
      // Such as a softmax: it would only go back and forth between the layouts.
      return isMap || tables == 0 ? StageKind::Elementwise : StageKind::Ordinary;
    bool cheap = isMap || (tensor.bodyCost <= cheapCost && tablesBehind(*tensor.stage).size() <= 1);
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

  void append(Stage stage, StageKind kind) {
    result.kinds[stage.name] = kind;
    positions[stage.name] = result.program.stages.size();
    result.program.stages.push_back(std::move(stage));
  }

  void place(Stage stage, StageKind kind) {
    if (kind == StageKind::Elementwise)
      testRectifiedValues(stage);
    redirectLoads(stage, [&](const std::string &name) { return renamed(name); });
    if (kind == StageKind::PixelSum || kind == StageKind::BatchProduct)
      return placeSum(std::move(stage), kind);
    if (kind == StageKind::Product)
      stage.body = withBlockedOperands(stage.body);
    if (kind == StageKind::Ordinary)
      readExports(stage);
    if (!isBlocked(kind) || !outlivesStep(stage))
      return append(std::move(stage), kind);

    // What the caller reads is in row-major order.
    std::string value = values[stage.name] = freshName(stage.name + ".value", dataflow);
    Stage copy = copyOf(value, stage.shape, std::exchange(stage.name, value),
                        std::exchange(stage.role, Role::Temporary), stage.origin);
    copy.updates = std::exchange(stage.updates, {});
    append(std::move(stage), kind);
    bool direct = copy.role == Role::Result;
    if (!direct)
      readExports(copy);
    append(std::move(copy), direct ? StageKind::Export : StageKind::Ordinary);
  }

  /// Returns the copy's name. Each tensor gets one of a kind.
  std::string addCopy(const std::string &tensor, const char *suffix, StageKind kind,
                      Origin origin) {
    std::string name = freshName(tensor + suffix, dataflow);
    auto position = positions.find(tensor);
    const Stage *stage =
        position == positions.end() ? nullptr : &result.program.stages[position->second];
    if (!result.kinds.contains(name))
      append(copyOf(tensor, stage ? stage->shape : shapeOf(tensor, dataflow), name, Role::Temporary,
                    stage && kind == StageKind::Export ? stage->origin : origin),
             kind);
    return name;
  }

  void readExports(Stage &stage) {
    redirectLoads(stage, [&](const std::string &name) {
      return isBlocked(result.kindOf(name)) ? addCopy(name, ".floats", StageKind::Export, {})
                                            : name;
    });
  }

  Expr withBlockedOperands(const Expr &body) {
    return rewrite(body, [&](const Expr &e) {
      return e->prim == Prim::Load && isUniformLoad(e) ? load(blockedVersion(e->name), e->args) : e;
    });
  }

  /// A product reads through padding and the like. What lies behind that must be blocked.
  std::string blockedVersion(const std::string &tensor) {
    auto position = positions.find(tensor);
    Stage stage = position == positions.end() ? Stage() : result.program.stages[position->second];
    bool isView = stage.body && isGuardedCopy(stage) && !outlivesStep(stage) &&
                  result.kindOf(tensor) != StageKind::Export;
    if (isView)
      visit(stage.body, [&](const Expr &e) {
        isView &= e->prim == Prim::Load ? isUniformLoad(e)
                                        : e->prim != Prim::Select || !uses(e->args[0], "n");
      });
    if (!isView) {
      std::string name = isBlocked(result.kindOf(tensor))
                             ? tensor
                             : addCopy(tensor, ".blocked", StageKind::Elementwise, stage.origin);
      return *result.operands.insert(name).first;
    }
    Expr body = withBlockedOperands(stage.body);
    if (sameExpr(body, stage.body))
      return tensor;
    std::string name = stage.name = freshName(tensor + ".blocked", dataflow);
    stage.body = body;
    stage.boundary = false;
    if (!result.kinds.contains(name))
      append(std::move(stage), StageKind::Elementwise);
    return name;
  }

  /// x <= 0 exactly where relu(x) <= 0. A product keeps the latter in memory anyway.
  void testRectifiedValues(Stage &stage) const {
    stage.body = rewrite(stage.body, [&](const Expr &e) {
      if (e->prim != Prim::LessEqual || e->args[0]->prim != Prim::Load ||
          !sameExpr(e->args[1], real(0)))
        return e;
      const TensorInfo &tested = dataflow[dataflow.ids.at(e->args[0]->name)];
      if (!tested.stage || (!tested.reduces() && tablesBehind(*tested.stage).size() == 1))
        return e; // It follows from one tensor, which is likely to be read anyway.
      Expr x = load(tested.name, ownIndices(tested.stage->shape));
      Expr relu = select(lessEqual(x, real(0)), real(0), x);
      for (int reader : tested.readers) {
        const Stage &other = *dataflow[reader].stage;
        if (other.shape != tested.stage->shape || !sameExpr(other.body, relu))
          continue;
        if (result.operands.contains(other.name))
          return lessEqual(load(other.name, e->args[0]->args), real(0));
        if (Expr maximum = maximumBehind(stage, e, dataflow[reader]))
          return lessEqual(maximum, real(0));
      }
      return e;
    });
  }

  /// If `stage` is the gradient of a max pooling of `pooled` where `test` fails, and else zero: the
  /// window's maximum, which is the element itself wherever that gradient is not zero.
  [[nodiscard]] Expr maximumBehind(const Stage &stage, const Expr &test,
                                   const TensorInfo &pooled) const {
    Expr masked = maskedBy(stage.body, test);
    if (!masked || masked->prim != Prim::Load ||
        !std::ranges::equal(masked->args, test->args[0]->args, sameExpr))
      return {};
    const Stage *gradient = dataflow[dataflow.ids.at(masked->name)].stage;
    if (!gradient || gradient->combiner != Combiner::None)
      return {};
    Expr inside = boolean(true),
         e = substitute(gradient->body, bindAxes(gradient->shape, masked->args));
    for (; e->prim == Prim::Select && sameExpr(e->args[2], real(0)); e = e->args[1])
      for (const Expr &condition : conjuncts(e->args[0])) {
        if (!readsData(condition)) {
          inside = both(inside, condition);
          continue;
        }
        if (condition->prim != Prim::Equal || condition->args[0]->prim != Prim::Load)
          return {};
        const Expr &position = condition->args[0];
        const Stage *argmax = dataflow[dataflow.ids.at(position->name)].stage;
        for (int reader : pooled.readers)
          if (const Stage &max = *dataflow[reader].stage;
              argmax && argmax->combiner == Combiner::Argmax && max.combiner == Combiner::Max &&
              !max.finish && max.shape == argmax->shape && max.reduction == argmax->reduction &&
              max.body->prim == Prim::Load && sameExpr(max.body, argmax->body))
            return select(inside, load(max.name, position->args), real(0));
        return {};
      }
    return {};
  }

  /// If the terms are (x - centre)^2 with one centre for all pixels: x - centre.
  [[nodiscard]] Expr deviationIn(const Stage &sum, const PixelSum &over) const {
    if (over.overSamples || sum.body->prim != Prim::Mul ||
        !sameExpr(sum.body->args[0], sum.body->args[1]))
      return {};
    Expr deviation = sum.body->args[0];
    if (deviation->prim == Prim::Load && result.kindOf(deviation->name) == StageKind::Elementwise) {
      const Stage &stage = result.program.stages[positions.at(deviation->name)];
      deviation = substitute(stage.body, bindAxes(stage.shape, deviation->args));
    }
    if (deviation->prim != Prim::Sub || deviation->args[0]->prim != Prim::Load)
      return {};
    const Expr &x = deviation->args[0], &centre = deviation->args[1];
    // It must give the sum the same frame.
    bool alike = sum.body->args[0]->prim != Prim::Load ||
                 std::ranges::equal(x->args, sum.body->args[0]->args, sameExpr);
    return alike && isBlocked(result.kindOf(x->name)) && !uses(centre, over.frame.pixel[0].name) &&
                   !uses(centre, over.frame.pixel[1].name)
               ? deviation
               : Expr();
  }

  void placeSum(Stage stage, StageKind kind) {
    Stage terms{freshName(stage.name + ".terms", dataflow), stage.shape, stage.reduction,
                Combiner::Sum, stage.body};
    terms.origin = stage.origin;
    FinalSum final;
    if (kind == StageKind::BatchProduct) {
      terms.body = withBlockedOperands(terms.body);
    } else if (Expr deviation = deviationIn(
                   stage, *asPixelSum(*dataflow[dataflow.ids.at(stage.name)].stage, dataflow))) {
      terms.body = deviation->args[0];
      final.centre = deviation->args[1];
    }
    // A mean and a variance share their terms.
    auto same = llvm::find_if(result.program.stages, [&](const Stage &other) {
      return other.origin == terms.origin && result.kindOf(other.name) == kind &&
             other.shape == terms.shape && other.reduction == terms.reduction &&
             sameExpr(other.body, terms.body);
    });
    final.terms = same == result.program.stages.end() ? terms.name : same->name;
    if (final.terms == terms.name)
      append(std::move(terms), kind);
    stage.body = load(final.terms, ownIndices(stage.shape));
    if (final.centre)
      stage.body = stage.body + final.centre;
    readExports(stage);
    if (final.centre)
      final.centre = stage.body->prim == Prim::Add ? stage.body->args[1] : final.centre;
    result.finalSums[stage.name] = final;
    append(std::move(stage), StageKind::Ordinary);
  }

  const StageProgram &original;
  Dataflow dataflow;
  LeastProduct least;
  Classified result;
  std::map<std::string, size_t> positions;
  std::map<std::string, std::string> values; ///< The new names of results that are blocked.
};

} // namespace

Classified classify(const StageProgram &program, LeastProduct least) {
  return Classifier(program, least).run();
}

} // namespace fusec::tiling
