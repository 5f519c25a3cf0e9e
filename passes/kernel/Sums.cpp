// The error of a serial sum grows with its length: a million terms of 0.7 lose three digits. So a
// long one goes block by block. After each block the running sum moves into a total, and keeps what
// that addition rounded away.
#include "ir/support/Index.h"
#include "passes/kernel/Passes.h"
#include "passes/kernel/Statements.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace fusec::planning {
namespace {

using Statements = std::vector<Statement>;

/// A block of equal terms, the worst case, is off by about 2e-6.
constexpr double blockTerms = 128;
/// BLAS libraries add longer runs of products, and a large tile has no registers to spare.
constexpr double productTerms = 256, cpuTileTerms = 1024, gpuTileTerms = 4096;
constexpr int64_t smallestTile = 16;
/// Sums of fewer blocks stay as they are.
constexpr double fewestBlocks = 4;
/// The CPU's longer loops over lanes are not unrolled, which would move the sums into memory.
constexpr int64_t mostLanes = 64;

bool names(const Expr &root, Prim prim, const std::string &name) {
  return (root->prim == prim && root->name == name) ||
         llvm::any_of(root->args, [&](const Expr &arg) { return names(arg, prim, name); });
}

double tripsOf(const Statement &loop) {
  return static_cast<double>(ceilDiv(loop.args[1]->integer - loop.args[0]->integer, loop.extent));
}

/// The sums in one array of registers.
class BlockedSum {
public:
  BlockedSum(const Statement &array, bool cuda, std::set<std::string> &taken)
      : array(array.name), extent(array.extent), cuda(cuda), taken(taken) {}

  void run(Statements &scope) {
    for (size_t i = 0; i < scope.size(); ++i) {
      double terms = termsOf(scope[i]);
      if (terms <= fewestBlocks * blockTerms)
        continue;
      if (scope[i].kind != Statement::Kind::For || !onlyAdds(scope[i])) {
        run(scope[i].body);
        continue;
      }
      block = !addsProducts(scope[i]) ? blockTerms
              : extent < smallestTile ? productTerms
              : cuda                  ? gpuTileTerms
                                      : cpuTileTerms;
      if (terms > fewestBlocks * block)
        scope[i] = blocked(std::move(scope[i]));
    }
  }

private:
  [[nodiscard]] bool adds(const Statement &s) const { return s.name == array && accumulates(s); }

  /// How many terms a statement adds to one element.
  [[nodiscard]] double termsOf(const Statement &s) const {
    double terms = adds(s) ? 1 : 0;
    for (const Statement &inner : s.body)
      terms += termsOf(inner);
    if (s.kind != Statement::Kind::For || terms == 0)
      return terms;
    bool movesOn = false;
    visitStatements(s.body, [&](const Statement &inner) {
      movesOn |= adds(inner) && names(inner.args[0], Prim::Var, s.name);
    });
    return movesOn ? terms : terms * tripsOf(s);
  }

  [[nodiscard]] bool onlyAdds(const Statement &s) const {
    auto reads = [&](const Expr &e) { return names(e, Prim::Load, array); };
    if (adds(s))
      return !reads(s.args[1]->args[1]);
    return s.name != array && llvm::none_of(s.args, reads) &&
           llvm::all_of(s.body, [&](const Statement &inner) { return onlyAdds(inner); });
  }

  [[nodiscard]] bool addsProducts(const Statement &loop) const {
    bool multiplies = false;
    visitStatements(loop.body, [&](const Statement &s) {
      if (const Expr &term = adds(s) ? s.args[1]->args[1] : Expr())
        multiplies |= term->prim == Prim::Mul && !sameExpr(term->args[0], term->args[1]);
    });
    return multiplies;
  }

  std::string fresh(const std::string &name) {
    return *taken.insert(unusedName(name, taken)).first;
  }

  void forEachElement(Statements &scope, llvm::function_ref<Statements(const Expr &)> body) {
    if (extent == 1)
      return llvm::append_range(scope, body(integer(0)));
    std::string lane = fresh("element");
    for (int64_t first = 0; first < extent; first += mostLanes)
      scope.push_back({Statement::Kind::For,
                       lane,
                       {integer(0), integer(std::min(mostLanes, extent - first))},
                       1,
                       0,
                       cuda ? Statement::Loop::Unrolled : Statement::Loop::Vector,
                       body(variable(lane) + first)});
  }

  void endBlock(Statements &scope) {
    forEachElement(scope, [&](const Expr &i) -> Statements {
      Expr sum = load(array, {i}), total = load(totals, {i}),
           next = variable(fresh("next"), Type::Float);
      Expr isFinite = less(call("abs", {next}), real(HUGE_VAL));
      return {{Statement::Kind::Let, next->name, {total + sum}},
              {Statement::Kind::Store, array, {i, select(isFinite, sum - (next - total), real(0))}},
              {Statement::Kind::Store, totals, {i, next}}};
    });
  }

  /// Ends a block wherever a statement would otherwise add too many terms in a row.
  void cut(Statement &s) {
    double terms = 0;
    for (const Statement &inner : s.body)
      terms += termsOf(inner);
    bool isLoop = s.kind == Statement::Kind::For;
    if (terms > block) {
      for (Statement &inner : s.body)
        if (termsOf(inner) > block)
          cut(inner);
    }
    if (!isLoop || termsOf(s) == terms)
      return;
    auto trips = static_cast<int64_t>(tripsOf(s)), most = static_cast<int64_t>(block / terms);
    if (most < 2 || s.loop != Statement::Loop::Serial)
      return endBlock(s.body);
    int64_t length = most;
    while (length > most / 2 && trips % length != 0)
      --length;
    bool isEven = length > most / 2 && s.args[0]->prim == Prim::Int;
    Statement outer{Statement::Kind::For, fresh(s.name + "_block"), s.args,
                    (isEven ? length : most) * s.extent};
    Expr start = variable(outer.name), span = integer(outer.extent);
    s.args = {start, start + (isEven ? span : call("imin", {span, s.args[1] - start}))};
    outer.body.push_back(std::move(s));
    endBlock(outer.body);
    s = std::move(outer);
  }

  Statement blocked(Statement loop) {
    totals = fresh(array + ".total");
    Statements body = {{Statement::Kind::Registers, totals, {}, extent}};
    forEachElement(body, [&](const Expr &i) -> Statements {
      return {{Statement::Kind::Store, totals, {i, real(0)}}};
    });
    cut(loop);
    body.push_back(std::move(loop));
    forEachElement(body, [&](const Expr &i) -> Statements {
      return {{Statement::Kind::Store, array, {i, load(array, {i}) + load(totals, {i})}}};
    });
    return {.kind = Statement::Kind::If, .args = {boolean(true)}, .body = std::move(body)};
  }

  std::string array, totals;
  int64_t extent;
  bool cuda;
  double block = 0;
  std::set<std::string> &taken;
};

void blockSumsIn(Statements &scope, bool cuda, std::set<std::string> &taken) {
  for (Statement &s : scope) {
    blockSumsIn(s.body, cuda, taken);
    if (s.kind == Statement::Kind::Registers)
      BlockedSum(s, cuda, taken).run(scope);
  }
}

} // namespace

void blockSums(Module &module) {
  for (Kernel &kernel : module.kernels) {
    std::set<std::string> taken = namesIn(kernel);
    blockSumsIn(kernel.body, module.target.cuda, taken);
  }
}

} // namespace fusec::planning
