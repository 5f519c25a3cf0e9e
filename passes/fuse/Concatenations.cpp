#include "passes/fuse/Concatenations.h"

#include "passes/fuse/Rewriting.h"
#include "passes/step/Passes.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {
namespace {

/// A term of a sum, which is zero outside [begin, end) along one axis.
struct PaddedSlice {
  Expr load;
  std::string axis = {};
  int64_t begin = 0, end = maxTensorElements;
};

/// Returns whether `test` is such a bound.
bool narrow(PaddedSlice &slice, const Expr &test) {
  if ((test->prim != Prim::Less && test->prim != Prim::LessEqual && test->prim != Prim::Equal) ||
      test->args[0]->type != Type::Int)
    return false;
  LinearForm excess = linearForm(test->args[0] - test->args[1], {});
  if (excess.terms.size() != 1)
    return false;
  const auto &[atom, sign] = excess.terms[0];
  if (atom->prim != Prim::Var || std::abs(sign) != 1 ||
      (!slice.axis.empty() && slice.axis != atom->name))
    return false;
  slice.axis = atom->name;
  int64_t last = -sign * (excess.constant + (test->prim == Prim::Less ? 1 : 0));
  if (sign > 0 || test->prim == Prim::Equal)
    slice.end = std::min(slice.end, last + 1);
  if (sign < 0 || test->prim == Prim::Equal)
    slice.begin = std::max(slice.begin, last);
  return true;
}

/// Returns whether all the terms of `e` are slices. `known` has the sums that consist of them.
bool addSlices(const Expr &e, PaddedSlice slice, const std::map<std::string, Stage> &known,
               std::vector<PaddedSlice> &slices) {
  if (e->prim == Prim::Add)
    return addSlices(e->args[0], slice, known, slices) &&
           addSlices(e->args[1], slice, known, slices);
  if (e->prim == Prim::Select)
    return sameExpr(e->args[2], real(0)) &&
           llvm::all_of(conjuncts(e->args[0]),
                        [&](const Expr &test) { return narrow(slice, test); }) &&
           addSlices(e->args[1], slice, known, slices);
  if (e->prim != Prim::Load)
    return false;
  if (auto padded = known.find(e->name); padded != known.end() && slice.axis.empty())
    return addSlices(substitute(padded->second.body, bindAxes(padded->second.shape, e->args)),
                     slice, known, slices);
  slice.load = e;
  return !slices.emplace_back(slice).axis.empty();
}

} // namespace

void findConcatenations(StageProgram &program) {
  std::map<std::string, Stage> known;
  for (Stage &stage : program.stages) {
    std::vector<PaddedSlice> slices;
    if (stage.combiner != Combiner::None || stage.finish || stage.type != ElementType::F32 ||
        stage.body->prim == Prim::Load || !addSlices(stage.body, {}, known, slices))
      continue;
    std::ranges::sort(slices, {}, &PaddedSlice::begin);
    int64_t size = extentsOf(stage.shape)[slices[0].axis];
    bool overlaps = false, hasGaps = slices[0].begin > 0 || slices.back().end < size;
    Expr joined = slices.back().load;
    for (size_t i = slices.size() - 1; i-- > 0;) {
      overlaps |= slices[i].axis != slices[i + 1].axis || slices[i].end > slices[i + 1].begin;
      hasGaps |= slices[i].end < slices[i + 1].begin;
      joined =
          select(less(variable(slices[i].axis), integer(slices[i].end)), slices[i].load, joined);
    }
    if (!overlaps && hasGaps)
      known[stage.name] = stage;
    else if (!overlaps)
      stage.body = simplify(joined, extentsOf(stage.shape));
  }
  step::removeDeadStages(program, StepKind::Train);
}

} // namespace fusec::planning
