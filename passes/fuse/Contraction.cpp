#include "passes/fuse/Contraction.h"

#include "passes/fuse/Rewriting.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {

Contraction::Contraction(const std::array<Expr, 2> &factors, const Shape &outputs,
                         const Shape &sums) {
  int rank = static_cast<int>(outputs.size());
  for (int axis = 0; axis < rank; ++axis) {
    bool first = uses(factors[0], outputs[axis].name),
         second = uses(factors[1], outputs[axis].name);
    sides[first == second ? batchSide : second ? 1 : 0].push_back(axis);
  }
  for (int axis = 0; axis < std::ssize(sums); ++axis)
    summed.push_back(rank + axis);

  for (int side : {0, 1})
    for (const Expr &index : factors[side]->args) {
      LinearForm form = linearForm(index, {});
      if (form.terms.size() != 2 || llvm::any_of(form.terms, [&](const auto &term) {
            return term.atom->prim != Prim::Var || term.factor < 1 ||
                   llvm::count_if(factors[side]->args,
                                  [&](const Expr &e) { return uses(e, term.atom->name); }) > 1;
          }))
        continue;
      if (findAxis(outputs, form.terms[0].atom->name) < 0)
        std::swap(form.terms[0], form.terms[1]);
      int outer = findAxis(outputs, form.terms[0].atom->name);
      if (int inner = findAxis(sums, form.terms[1].atom->name); outer >= 0 && inner >= 0)
        windows.push_back({side, outer, rank + inner, form.terms[0].factor, form.terms[1].factor});
    }
}

int Contraction::sideOf(int axis) const {
  return llvm::is_contained(sides[0], axis)   ? 0
         : llvm::is_contained(sides[1], axis) ? 1
                                              : batchSide;
}

} // namespace fusec::planning
