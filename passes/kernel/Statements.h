// What the passes that only make kernels easier to read have in common.
#pragma once

#include "ir/kernel/Kernel.h"

#include <set>

namespace fusec::planning {

inline bool declaresVariable(const Statement &s) {
  return s.kind == Statement::Kind::Let || s.kind == Statement::Kind::For;
}

/// Whether it is integer arithmetic on variables, which may be computed anywhere at no risk.
inline bool isPlainArithmetic(const Expr &root) {
  bool plain = true;
  visit(root, [&](const Expr &e) {
    bool divides = e->prim == Prim::Div || e->prim == Prim::Mod;
    plain &= e->type != Type::Float && (e->prim != Prim::Call || e->name == "imin") &&
             (!divides || e->args[1]->prim == Prim::Int);
  });
  return plain;
}

inline std::set<std::string> namesIn(const Kernel &kernel) {
  std::set<std::string> names(kernel.arguments.begin(), kernel.arguments.end());
  visitStatements(kernel.body, [&](const Statement &s) { names.insert(s.name); });
  return names;
}

inline std::string unusedName(const std::string &base, const std::set<std::string> &taken) {
  std::string name = base;
  for (int i = 2; taken.contains(name); ++i)
    name = base + std::to_string(i);
  return name;
}

inline bool hidesAVariable(const std::vector<Statement> &statements, std::set<std::string> outer) {
  for (const Statement &s : statements) {
    if (declaresVariable(s) && !outer.insert(s.name).second)
      return true;
    if (!s.body.empty() && hidesAVariable(s.body, outer))
      return true;
    if (s.kind == Statement::Kind::For)
      outer.erase(s.name);
  }
  return false;
}

/// Calls `tidy` on the kernels of a GPU. The CPU's vector loops are printed from the form that
/// their emitter gives them, and where one variable hides another an expression cannot be moved.
inline void forEachKernelToTidy(Module &module, llvm::function_ref<void(Kernel &)> tidy) {
  for (Kernel &kernel : module.kernels)
    if (module.target.cuda && !hidesAVariable(kernel.body, {"block", "thread"}))
      tidy(kernel);
}

} // namespace fusec::planning
