// Takes out the loops, conditions and names that only the way of emitting has put in.
#include "ir/support/Index.h"
#include "passes/kernel/Passes.h"
#include "passes/kernel/Statements.h"

#include <llvm/ADT/ArrayRef.h>

namespace fusec::planning {
namespace {

int countIn(llvm::ArrayRef<Statement> statements, llvm::function_ref<bool(const Expr &)> counts) {
  int count = 0;
  visitStatements(statements, [&](const Statement &s) {
    for (const Expr &arg : s.args)
      visit(arg, [&](const Expr &e) { count += counts(e) ? 1 : 0; });
  });
  return count;
}

int usesOf(const std::string &name, llvm::ArrayRef<Statement> statements) {
  return countIn(statements,
                 [&](const Expr &e) { return e->prim == Prim::Var && e->name == name; });
}

int divisionsIn(llvm::ArrayRef<Statement> statements) {
  return countIn(statements,
                 [](const Expr &e) { return e->prim == Prim::Div || e->prim == Prim::Mod; });
}

bool isUnrolledFromZero(const Statement &s) {
  return s.kind == Statement::Kind::For && s.loop == Statement::Loop::Unrolled && s.extent == 1 &&
         isInteger(s.args[0], 0) && s.args[1]->prim == Prim::Int && s.args[1]->integer > 0;
}

/// Two unrolled loops become one if their body only uses the row-major position of both.
void mergeLoops(Statement &outer, const std::string &name) {
  const Statement &inner = outer.body[0];
  int64_t length = inner.args[1]->integer, total = outer.args[1]->integer * length;
  const std::string merged = "#";
  Bindings indices{{outer.name, variable(merged) / length},
                   {inner.name, variable(merged) % length}};
  std::vector<Statement> body = inner.body;
  visitStatements(body, [&](Statement &s) {
    for (Expr &arg : s.args)
      if (Expr changed = substitute(arg, indices); &*changed != &*arg)
        arg = simplify(changed, {{merged, total}});
  });
  if (divisionsIn(body) > divisionsIn(inner.body))
    return;
  visitStatements(body, [&](Statement &s) {
    for (Expr &arg : s.args)
      arg = substitute(arg, {{merged, variable(name)}});
  });
  outer.name = name;
  outer.args[1] = integer(total);
  outer.body = std::move(body);
}

/// Drops integers that are never used, and writes out those that only give another a second name.
void dropNeedlessNames(std::vector<Statement> &scope) {
  constexpr int mostUsesOfAlias = 2;
  for (size_t i = scope.size(); i-- > 0;) {
    const Statement &let = scope[i];
    if (let.kind != Statement::Kind::Let || !isPlainArithmetic(let.args[0]))
      continue;
    auto rest = llvm::MutableArrayRef<Statement>(scope).drop_front(i + 1);
    if (usesOf(let.name, rest) > (let.args[0]->prim == Prim::Var ? mostUsesOfAlias : 0))
      continue;
    visitStatements(rest, [&](Statement &s) {
      for (Expr &arg : s.args)
        arg = substitute(arg, {{let.name, let.args[0]}});
    });
    scope.erase(scope.begin() + static_cast<ptrdiff_t>(i));
  }
}

/// `position` is a name that the kernel does not use.
void mergeWithin(std::vector<Statement> &scope, const std::string &position) {
  for (Statement &s : scope) {
    mergeWithin(s.body, position);
    if (s.body.size() != 1)
      continue;
    if (isUnrolledFromZero(s) && isUnrolledFromZero(s.body[0])) {
      bool taken = false; // By a loop further in, which has been merged before.
      visitStatements(s.body[0].body,
                      [&](const Statement &inner) { taken |= inner.name == position; });
      mergeLoops(s, taken ? s.name : position);
    } else if (s.kind == Statement::Kind::If && s.body[0].kind == Statement::Kind::If) {
      Statement inner = std::move(s.body[0]);
      s.args[0] = both(s.args[0], inner.args[0]);
      s.body = std::move(inner.body);
    }
  }
  dropNeedlessNames(scope);
}

} // namespace

void mergeNests(Module &module) {
  forEachKernelToTidy(
      module, [](Kernel &kernel) { mergeWithin(kernel.body, unusedName("e", namesIn(kernel))); });
}

} // namespace fusec::planning
