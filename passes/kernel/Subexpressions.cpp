// Gives names to the part of an address that a loop does not change, and to repeated expressions.
// A compiler finds both by itself: this is for the reader.
#include "ir/support/Index.h"
#include "passes/kernel/Passes.h"
#include "passes/kernel/Statements.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <utility>

namespace fusec::planning {
namespace {

/// Smaller integer expressions read better as they are.
constexpr int leastNodesOfIndex = 7;

int nodesOf(const Expr &root) {
  int count = 0;
  visit(root, [&](const Expr &) { ++count; });
  return count;
}

/// "conv.weight.s" and "at" give "conv_weight_at".
std::string nameAfter(llvm::StringRef array, const char *suffix) {
  if (array.endswith(".r") || array.endswith(".s"))
    array = array.drop_back(2);
  std::string name = formatted(
      "{}{}_{}", llvm::toLower(array[0]) == array[0] && llvm::isAlpha(array[0]) ? "" : "t_",
      array.str(), suffix);
  std::ranges::replace(name, '.', '_');
  return name;
}

struct Occurrence {
  Expr expression;
  int count = 0;
  bool isCertain = false; ///< It is computed once whatever the conditions around the others say.
};

void countOccurrences(const Expr &e, bool certain, std::vector<Occurrence> &found) {
  if (e->args.empty())
    return;
  auto same = llvm::find_if(found, [&](const Occurrence &o) { return sameExpr(o.expression, e); });
  Occurrence &own = same == found.end() ? found.emplace_back(Occurrence{e}) : *same;
  ++own.count;
  own.isCertain |= certain;
  bool lazy = e->prim == Prim::Select || e->prim == Prim::And || e->prim == Prim::Or;
  for (size_t i = 0; i < e->args.size(); ++i)
    countOccurrences(e->args[i], certain && (i == 0 || !lazy), found);
}

/// The largest that is repeated and `suits`, or nothing.
Expr largestRepeated(const std::vector<Occurrence> &found,
                     llvm::function_ref<bool(const Occurrence &)> suits) {
  Expr largest;
  for (const Occurrence &o : found)
    if (o.count > 1 && suits(o) && (!largest || nodesOf(o.expression) > nodesOf(largest)))
      largest = o.expression;
  return largest;
}

Expr replaced(const Expr &root, const Expr &old, const Expr &name) {
  return rewrite(root, [&](const Expr &e) { return sameExpr(e, old) ? name : e; });
}

class Namer {
public:
  explicit Namer(const Kernel &kernel) : original(namesIn(kernel)) {}

  /// `taken` has the names that this pass has declared in the scopes around.
  void run(std::vector<Statement> &scope, std::set<std::string> taken, bool inNest) {
    std::vector<Statement> done;
    Declarations lets{done, taken};
    for (Statement &s : scope) {
      if (s.kind == Statement::Kind::Store || (s.kind == Statement::Kind::Let && !s.predicated))
        nameRepeatedValues(s, lets);
      done.push_back(std::move(s));
    }
    nameRepeatedIndices(done, taken);
    for (Statement &s : std::exchange(done, {})) {
      bool unrolled = s.kind == Statement::Kind::For && s.loop == Statement::Loop::Unrolled;
      if (unrolled && !inNest)
        hoistAddresses(s, lets);
      run(s.body, taken, inNest || unrolled);
      done.push_back(std::move(s));
    }
    scope = std::move(done);
  }

private:
  struct Declarations {
    std::vector<Statement> &statements;
    std::set<std::string> &taken;
  };

  Statement declaration(const std::string &base, const Expr &value,
                        std::set<std::string> &taken) const {
    std::string name = base;
    for (int i = 2; original.contains(name) || !taken.insert(name).second; ++i)
      name = base + std::to_string(i);
    return {Statement::Kind::Let, name, {value}};
  }

  Expr declare(const std::string &base, const Expr &value, Declarations &lets) const {
    lets.statements.push_back(declaration(base, value, lets.taken));
    return variable(lets.statements.back().name, value->type);
  }

  /// Where two or more terms of an address are the same in all trips of an unrolled nest.
  void hoistAddresses(Statement &loop, Declarations &lets) const {
    std::set<std::string> inner{loop.name};
    visitStatements(loop.body, [&](const Statement &s) { inner.insert(s.name); });
    auto isInvariant = [&](const Expr &atom) {
      bool invariant = isPlainArithmetic(atom);
      visit(atom,
            [&](const Expr &e) { invariant &= e->prim != Prim::Var || !inner.contains(e->name); });
      return invariant;
    };
    std::vector<std::pair<Expr, Expr>> hoisted; // Each value, and its name.
    auto shortened = [&](const std::string &array, const Expr &index) {
      LinearForm form = linearForm(index, {});
      Expr base = integer(0);
      for (const auto &[atom, factor] : form.terms)
        base = isInvariant(atom) ? base + atom * factor : base;
      if (base->prim != Prim::Add)
        return index;
      base = simplify(base + form.constant, {});
      auto known = llvm::find_if(hoisted, [&](const auto &h) { return sameExpr(h.first, base); });
      if (known == hoisted.end())
        known = hoisted.insert(known, {base, declare(nameAfter(array, "at"), base, lets)});
      Expr sum = known->second;
      for (const auto &[atom, factor] : form.terms)
        if (!isInvariant(atom))
          sum = factor < 0 ? sum - atom * -factor : sum + atom * factor;
      return sum;
    };
    visitStatements(loop.body, [&](Statement &s) {
      for (Expr &arg : s.args)
        arg = rewrite(arg, [&](const Expr &e) {
          return e->prim == Prim::Load ? load(e->name, {shortened(e->name, e->args[0])}) : e;
        });
      if (s.kind == Statement::Kind::Store)
        s.args[0] = shortened(s.name, s.args[0]);
    });
  }

  void nameRepeatedValues(Statement &s, Declarations &lets) const {
    while (true) {
      std::vector<Occurrence> found;
      countOccurrences(s.args.back(), true, found);
      Expr value = largestRepeated(found, [](const Occurrence &o) {
        const Expr &e = o.expression;
        bool isShort = e->prim == Prim::Load ? e->args[0]->args.empty() : nodesOf(e) < 5;
        return o.isCertain && e->type == Type::Float && !isShort;
      });
      if (!value)
        return;
      Statement let = declaration(value->prim == Prim::Load ? nameAfter(value->name, "v") : "term",
                                  value, lets.taken);
      s.args.back() = replaced(s.args.back(), value, variable(let.name, Type::Float));
      nameRepeatedValues(let, lets);
      lets.statements.push_back(std::move(let));
    }
  }

  /// Within each run of statements that has no comment, loop or condition in it.
  void nameRepeatedIndices(std::vector<Statement> &scope, std::set<std::string> &taken) const {
    auto endsRun = [](const Statement &s) {
      return s.kind == Statement::Kind::Comment || !s.body.empty();
    };
    for (size_t first = 0; first < scope.size();) {
      size_t end = first;
      std::vector<Occurrence> found;
      for (; end < scope.size() && !endsRun(scope[end]); ++end)
        for (const Expr &arg : llvm::drop_begin(scope[end].args, accumulates(scope[end]) ? 1 : 0))
          countOccurrences(arg, true, found);
      Expr value = largestRepeated(found, [](const Occurrence &o) {
        return isPlainArithmetic(o.expression) &&
               nodesOf(o.expression) >= (o.count > 2 ? 5 : leastNodesOfIndex);
      });
      if (!value) {
        first = end + 1;
        continue;
      }
      Statement let = declaration(value->type == Type::Bool ? "within" : "offset", value, taken);
      size_t firstUser = end;
      for (size_t i = end; i-- > first;)
        for (Expr &arg : scope[i].args)
          if (Expr shorter = replaced(arg, value, variable(let.name, value->type));
              &*shorter != &*arg) {
            arg = shorter;
            firstUser = i;
          }
      scope.insert(scope.begin() + static_cast<ptrdiff_t>(firstUser), std::move(let));
    }
  }

  std::set<std::string> original;
};

} // namespace

void nameSubexpressions(Module &module) {
  forEachKernelToTidy(module, [](Kernel &kernel) { Namer(kernel).run(kernel.body, {}, false); });
}

} // namespace fusec::planning
