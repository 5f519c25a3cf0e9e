#include "passes/chain/Chain.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

using OutputKind = Chain::Output::Kind;

/// Of a formula with all that it recomputes.
constexpr int mostChainedLoads = 200;
/// That a thread has registers for. Any others are read where they are needed.
constexpr size_t mostTables = 2;

bool readsAny(const Expr &e, std::string_view prefix) {
  return (e->prim == Prim::Var && e->name.starts_with(prefix)) ||
         llvm::any_of(e->args, [&](const Expr &arg) { return readsAny(arg, prefix); });
}

bool sameFactor(const Chain::Factor &a, const Chain::Factor &b) {
  return a.tensor.name == b.tensor.name && a.depth == b.depth && sameExpr(a.inside, b.inside) &&
         std::ranges::equal(a.indices, b.indices, sameExpr);
}

/// A term as a product of two: what is summed in the loop, and what has to wait for its end.
struct Separated {
  Expr during, after;
  int follows = -1;
  bool isMasked = false;
};

/// Adds one output to a chain, for a choice of the axes that are its rows and its columns.
class ChainTracer {
public:
  ChainTracer(Chain chain, const Dataflow &dataflow,
              const std::function<bool(const std::string &)> &isComputed)
      : chain(std::move(chain)), dataflow(dataflow), isComputed(isComputed) {}

  /// `depth` is -1 but for a product, whose factor `side` has the scores.
  std::optional<Chain> add(const TensorInfo &tensor, int row, int column, int depth, int side) {
    const Stage &stage = *tensor.stage;
    Bindings at = bindRoles(tensor, row, column, depth);
    Chain::Output output{depth >= 0                        ? OutputKind::Product
                         : stage.combiner == Combiner::Sum ? OutputKind::Sum
                         : stage.combiner == Combiner::Max ? OutputKind::Maximum
                                                           : OutputKind::Scores,
                         &stage};
    for (const Axis &axis : stage.shape)
      output.indices.push_back(at[axis.name]);
    Expr term = traced(depth >= 0 ? stage.body->args[side] : stage.body, at);
    if (depth >= 0)
      output.streamed = addStreamed(
          factorOf(substitute(stage.body->args[1 - side], at), tensor.axes[depth].size));
    std::optional<Separated> parts = isLegal ? separate(term) : std::nullopt;
    bool adds = stage.combiner == Combiner::Sum;
    if (!parts || !readsAny(term, "#score") || (!adds && readsResult(term)) ||
        uses(term, Chain::depth->name))
      return {};
    Expr sum = variable(combinedName, Type::Float);
    output.term = parts->during;
    output.follows = parts->follows;
    // What a mask leaves out altogether may well have no finite factor.
    output.value = parts->isMasked ? select(equal(sum, real(0)), real(0), sum * parts->after)
                                   : sum * parts->after;
    if (stage.finish) {
      at[combinedName] = output.value;
      output.value = traced(stage.finish, at);
    }
    chain.outputs.push_back(output);
    return isLegal && !readsAny(output.value, "#score") ? std::optional(std::move(chain))
                                                        : std::nullopt;
  }

private:
  Bindings bindRoles(const TensorInfo &tensor, int row, int column, int depth) {
    Bindings at;
    int64_t batches = 1;
    for (int axis = tensor.axisCount() - 1; axis >= 0; --axis) {
      const auto &[name, size] = tensor.axes[axis];
      bool isBatch = axis != row && axis != column && axis != depth;
      at[name] = axis == row      ? Chain::row
                 : axis == column ? Chain::column
                 : axis == depth  ? Chain::depth
                                  : Chain::batch / batches % size;
      batches *= isBatch ? size : 1;
    }
    std::tuple sizes{batches, tensor.axes[row].size, tensor.axes[column].size};
    auto own = std::tie(chain.batches, chain.rows, chain.columns);
    isLegal = chain.outputs.empty() || own == sizes;
    own = sizes;
    extents = {{Chain::batch->name, batches},
               {Chain::row->name, chain.rows},
               {Chain::column->name, chain.columns}};
    for (auto &[name, index] : at)
      index = simplify(index, extents);
    return at;
  }

  [[nodiscard]] const TensorInfo &tensorOf(const Expr &load) const {
    return dataflow[dataflow.ids.at(load->name)];
  }

  Expr traced(const Expr &e, const Bindings &at) {
    if (e->prim == Prim::Var)
      return at.at(e->name);
    if (e->args.empty() && e->prim != Prim::Load)
      return e;
    std::vector<Expr> args;
    for (const Expr &arg : e->args)
      args.push_back(e->prim == Prim::Load ? simplify(traced(arg, at), extents) : traced(arg, at));
    return e->prim == Prim::Load ? element(tensorOf(e), args) : withArguments(e, std::move(args));
  }

  Expr element(const TensorInfo &tensor, const std::vector<Expr> &indices) {
    if (isLegal &= ++loads <= mostChainedLoads; !isLegal)
      return real(0);
    for (size_t i = 0; i < chain.outputs.size(); ++i)
      if (const Chain::Output &own = chain.outputs[i]; own.stage == tensor.stage) {
        isLegal &= (own.kind == OutputKind::Sum || own.kind == OutputKind::Maximum) &&
                   std::ranges::equal(own.indices, indices, sameExpr);
        return Chain::result(i);
      }
    // A value may be computed ahead of the choice that guards it, so it has a guard of its own.
    Expr inside = simplify(withinShape(indices, tensor.shape()), extents);
    if (!tensor.stage || !isComputed(tensor.name))
      return lookUp(Stored(tensor.name, dataflow), indices, inside);
    Bindings at = bindAxes(tensor.shape(), indices);
    if (!tensor.reduces())
      return readsSamples(tensor.stage->body)
                 ? select(inside, traced(tensor.stage->body, at), real(0))
                 : traced(tensor.stage->body, at);
    at[combinedName] = scoreOf(tensor, at);
    return tensor.stage->finish ? traced(tensor.stage->finish, at) : at[combinedName];
  }

  Expr lookUp(const Stored &tensor, const std::vector<Expr> &indices, const Expr &inside) {
    Expr read = simplify(tensor.element(indices, inside), extents);
    auto isSame = [&](const Expr &other) { return sameExpr(other, read); };
    if (read->prim == Prim::Load && tensor.type == ElementType::F32 && !usesFloats(read->args[0]) &&
        !isPerRow(read) && !isPerColumn(read) && llvm::none_of(chain.tables, isSame) &&
        chain.tables.size() < mostTables)
      chain.tables.push_back(read);
    return read;
  }

  Expr scoreOf(const TensorInfo &product, Bindings at) {
    int summed = product.contraction ? onlyLongAxis(product, product.contraction->summed) : -1;
    if (isLegal &= summed >= 0; !isLegal)
      return real(0);
    for (const Axis &axis : product.stage->reduction)
      at[axis.name] = axis.size > 1 ? Chain::depth : integer(0);
    std::array factors{substitute(product.stage->body->args[0], at),
                       substitute(product.stage->body->args[1], at)};
    if (uses(factors[0], Chain::column->name))
      std::swap(factors[0], factors[1]);
    isLegal &= !uses(factors[0], Chain::column->name);
    chain.origin = product.stage->origin;
    int64_t depth = product.axes[summed].size;
    Chain::Score score{factorOf(factors[0], depth), addStreamed(factorOf(factors[1], depth))};
    for (size_t i = 0; i < chain.scores.size(); ++i)
      if (chain.scores[i].streamed == score.streamed &&
          sameFactor(chain.scores[i].held, score.held))
        return Chain::score(i);
    chain.scores.push_back(score);
    return Chain::score(chain.scores.size() - 1);
  }

  /// Reads through reshapes and padding, to the tensor that is stored.
  Chain::Factor factorOf(Expr load, int64_t depth) {
    Expr inside = boolean(true);
    while (isComputed(load->name) && isGuardedCopy(*tensorOf(load).stage)) {
      const Stage &copy = *tensorOf(load).stage;
      Bindings at = bindAxes(copy.shape, load->args);
      auto [inner, guard] = guardedLoad(copy);
      load = substitute(inner, at);
      inside = both(inside, substitute(guard, at));
    }
    Extents ranges = extents;
    ranges[Chain::depth->name] = depth;
    load = simplify(load, ranges);
    isLegal &= !isComputed(load->name) && depth > 1 && depth <= mostChainDepth &&
               uses(load, Chain::depth->name) && llvm::none_of(load->args, readsData);
    return {Stored(load->name, dataflow), load->args, simplify(inside, ranges), depth};
  }

  size_t addStreamed(const Chain::Factor &factor) {
    auto along = [&](const Expr &variable) {
      return llvm::count_if(factor.indices,
                            [&](const Expr &index) { return uses(index, variable->name); });
    };
    isLegal &= along(Chain::row) == 0 && along(Chain::column) == 1 &&
               !uses(factor.inside, Chain::row->name) &&
               !uses(factor.inside, Chain::column->name) &&
               llvm::any_of(factor.indices,
                            [](const Expr &index) { return sameExpr(index, Chain::column); });
    for (size_t i = 0; i < chain.streamed.size(); ++i)
      if (sameFactor(chain.streamed[i], factor))
        return i;
    chain.streamed.push_back(factor);
    return chain.streamed.size() - 1;
  }

  /// exp(x - reference) is exp(x - the maximum so far), which needs nothing of the loop's end, and
  /// the rest.
  [[nodiscard]] std::optional<Separated> separateExponential(const Expr &e) const {
    Expr difference = reductionOf(Combiner::Softmax).differenceIn(e);
    if (!difference || difference->prim != Prim::Sub || !isPerRow(difference->args[1]))
      return {};
    for (size_t i = 0; i < chain.outputs.size(); ++i)
      if (const Chain::Output &peak = chain.outputs[i]; peak.kind == OutputKind::Maximum &&
                                                        !peak.stage->finish &&
                                                        sameExpr(peak.term, difference->args[0]))
        return Separated{call("exp", {peak.term - Chain::running(i)}),
                         call("exp", {Chain::result(i) - difference->args[1]}),
                         static_cast<int>(i)};
    return {};
  }

  [[nodiscard]] std::optional<Separated> separateChoice(const Expr &e) const {
    const Expr &condition = e->args[0];
    int arm = sameExpr(e->args[2], real(0)) ? 1 : sameExpr(e->args[1], real(0)) ? 2 : 0;
    std::optional<Separated> parts = arm > 0 ? separate(e->args[arm]) : std::nullopt;
    if (!parts || (readsResult(condition) && !isPerRow(condition)))
      return {};
    Expr &chosen = readsResult(condition) ? parts->after : parts->during;
    chosen = arm == 1 ? select(condition, chosen, real(0)) : select(condition, real(0), chosen);
    parts->isMasked |= !readsResult(condition);
    return parts;
  }

  [[nodiscard]] std::optional<Separated> separate(const Expr &e) const {
    if (!readsResult(e))
      return Separated{e, real(1)};
    if (isPerRow(e))
      return Separated{real(1), e};
    if (e->prim == Prim::Select)
      return separateChoice(e);
    if (e->prim != Prim::Mul && e->prim != Prim::Div)
      return separateExponential(e);
    std::optional<Separated> a = separate(e->args[0]), b = separate(e->args[1]);
    if (!a || !b || (b->follows >= 0 && (a->follows >= 0 || e->prim == Prim::Div)))
      return {};
    return Separated{binary(e->prim, a->during, b->during), binary(e->prim, a->after, b->after),
                     std::max(a->follows, b->follows), a->isMasked || b->isMasked};
  }

  Chain chain;
  const Dataflow &dataflow;
  const std::function<bool(const std::string &)> &isComputed;
  Extents extents;
  bool isLegal = true;
  int loads = 0;
};

/// Tries the roles that an output's axes could have.
std::optional<Chain> withOutput(const Chain &chain, const TensorInfo &tensor,
                                const Dataflow &dataflow,
                                const std::function<bool(const std::string &)> &isComputed) {
  auto add = [&](int row, int column, int depth = -1, int side = 0) {
    bool differ =
        row != column && column >= 0 && tensor.axes[row].size > 1 && tensor.axes[column].size > 1;
    return differ ? ChainTracer(chain, dataflow, isComputed).add(tensor, row, column, depth, side)
                  : std::nullopt;
  };
  const Layout &layout = tensor.layout();
  if (!tensor.reduces())
    return layout.isBlocked() ? add(layout.vector, layout.channel) : std::nullopt;
  if (tensor.stage->combiner != Combiner::Sum && tensor.stage->combiner != Combiner::Max)
    return {};
  std::vector<int> summed;
  for (int axis = tensor.rank; axis < tensor.axisCount(); ++axis)
    summed.push_back(axis);
  int column = onlyLongAxis(tensor, summed);
  if (layout.isBlocked()) {
    int side =
        tensor.contraction ? tensor.contraction->sideOf(layout.vector) : Contraction::batchSide;
    return side == Contraction::batchSide ? std::nullopt
                                          : add(layout.vector, column, layout.channel, side);
  }
  for (int row = tensor.rank - 1; row >= 0; --row)
    if (std::optional<Chain> longer = add(row, column))
      return longer;
  return {};
}

} // namespace

bool readsResult(const Expr &e) { return readsAny(e, "#result"); }

bool isPerRow(const Expr &e) {
  return !uses(e, Chain::column->name) && !readsAny(e, "#score") && !readsAny(e, "#running");
}

bool isPerColumn(const Expr &e) {
  return !uses(e, Chain::row->name) && !readsAny(e, "#score") && !readsAny(e, "#running");
}

int onlyLongAxis(const TensorInfo &tensor, llvm::ArrayRef<int> axes) {
  auto isLong = [&](int axis) { return tensor.axes[axis].size > 1; };
  return llvm::count_if(axes, isLong) == 1 ? *llvm::find_if(axes, isLong) : -1;
}

std::optional<Chain> Chain::of(llvm::ArrayRef<const Stage *> outputs, const Dataflow &dataflow,
                               const std::function<bool(const std::string &)> &isComputed) {
  std::optional<Chain> chain = Chain();
  for (size_t i = 0; i < outputs.size() && chain; ++i)
    chain = withOutput(*chain, dataflow[dataflow.ids.at(outputs[i]->name)], dataflow, isComputed);
  return chain;
}

bool Chain::hasPairsOfColumns(const Expr &load) const {
  Extents extents{{batch->name, batches}, {row->name, rows}, {column->name, columns}};
  auto at = [&](int64_t within) {
    return substitute(load->args[0], {{column->name, column * vectorLength + within}});
  };
  for (int64_t first = 0; first < vectorLength; first += 2)
    if (!isInteger(simplify(at(first + 1) - at(first), extents), 1) ||
        !isInteger(simplify(at(first) % 2, extents), 0))
      return false;
  return true;
}

} // namespace fusec::tiling
