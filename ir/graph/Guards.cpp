#include "ir/graph/Guards.h"

#include <llvm/ADT/STLExtras.h>

#include <cmath>

namespace fusec {

bool isOnIndices(const Expr &e) {
  return e->type != Type::Float && (e->prim != Prim::Call || !findFunction(e->name)->readsStep) &&
         llvm::all_of(e->args, [](const Expr &arg) { return isOnIndices(arg); });
}

std::set<std::string> variablesOf(const Expr &e) {
  std::set<std::string> names;
  visit(e, [&](const Expr &part) {
    if (part->prim == Prim::Var)
      names.insert(part->name);
  });
  return names;
}

Expr negation(const Expr &condition) {
  // With NaN, neither a < b nor b <= a holds.
  if (condition->args.size() != 2 || !isOnIndices(condition))
    return select(condition, boolean(false), boolean(true));
  const Expr &a = condition->args[0], &b = condition->args[1];
  switch (condition->prim) {
  case Prim::Less:
    return lessEqual(b, a);
  case Prim::LessEqual:
    return less(b, a);
  case Prim::Equal:
    return either(less(a, b), less(b, a));
  case Prim::And:
    return either(negation(a), negation(b));
  default:
    return both(negation(a), negation(b));
  }
}

void addGuards(Guards &guards, const Expr &condition) {
  if (condition->prim == Prim::And)
    for (const Expr &operand : condition->args)
      addGuards(guards, operand);
  else if (!isInteger(condition, 1))
    guards.push_back(condition);
}

Expr guarded(llvm::ArrayRef<Expr> guards, const Expr &value, double otherwise) {
  // Those on indices come first, by themselves: they are what makes the other loads safe.
  Expr onIndices = boolean(true), onData = boolean(true);
  for (const Expr &guard : guards) {
    Expr &all = isOnIndices(guard) ? onIndices : onData;
    all = both(all, guard);
  }
  return select(onIndices, select(onData, value, real(otherwise)), real(otherwise));
}

Expr slackOf(const Expr &comparison) {
  if ((comparison->prim != Prim::Less && comparison->prim != Prim::LessEqual) ||
      comparison->args[0]->type != Type::Int)
    return {};
  return comparison->args[1] - comparison->args[0] - (comparison->prim == Prim::Less ? 1 : 0);
}

bool followsDirectly(const Expr &claim, llvm::ArrayRef<Expr> guards, const Extents &extents) {
  Expr slack = slackOf(claim);
  if (!slack)
    return isInteger(simplify(claim, extents), 1);
  return rangeOf(slack, extents).low >= 0 || llvm::any_of(guards, [&](const Expr &guard) {
           Expr given = isOnIndices(guard) ? slackOf(guard) : Expr();
           return given && rangeOf(slack - given, extents).low >= 0;
         });
}

bool follows(const Expr &claim, llvm::ArrayRef<Expr> guards, const Extents &extents,
             Bindings *counterexample) {
  if (followsDirectly(claim, guards, extents))
    return true;
  constexpr double mostPoints = 1 << 18;
  auto pointsOf = [&](const std::set<std::string> &names) {
    double points = 1;
    for (const std::string &name : names)
      points *= extents.contains(name) ? static_cast<double>(extents.at(name)) : HUGE_VAL;
    return points;
  };
  std::set<std::string> own = variablesOf(claim), names = own;
  Expr holds = boolean(true);
  for (const Expr &guard : guards) {
    std::set<std::string> joint = variablesOf(guard);
    bool related = llvm::any_of(joint, [&](const std::string &name) { return own.contains(name); });
    joint.insert(names.begin(), names.end());
    if (related && isOnIndices(guard) && (joint == names || pointsOf(joint) <= mostPoints)) {
      names = std::move(joint);
      holds = both(holds, guard);
    }
  }
  if (pointsOf(names) > mostPoints)
    return false;
  for (int64_t point = 0, points = static_cast<int64_t>(pointsOf(names)); point < points; ++point) {
    Bindings values;
    int64_t rest = point;
    for (const std::string &name : names) {
      values[name] = integer(rest % extents.at(name));
      rest /= extents.at(name);
    }
    if (!isInteger(substitute(claim, values), 1) && !isInteger(substitute(holds, values), 0)) {
      if (counterexample)
        *counterexample = std::move(values);
      return false;
    }
  }
  return true;
}

bool staysInside(const Graph &graph, const Expr &body, const Extents &extents,
                 const Guards &guards) {
  for (size_t i = 0; i < body->args.size(); ++i) {
    const Expr &arg = body->args[i];
    Guards inner = guards;
    if (i > 0 && (body->prim == Prim::Select || body->prim == Prim::And || body->prim == Prim::Or))
      addGuards(inner, i == 2 || body->prim == Prim::Or ? negation(body->args[0]) : body->args[0]);
    if (!staysInside(graph, arg, extents, inner))
      return false;
    if (body->prim == Prim::Load &&
        !(follows(lessEqual(integer(0), arg), guards, extents) &&
          follows(less(arg, integer(graph[loadedNode(body)].shape[i].size)), guards, extents)))
      return false;
  }
  return true;
}

} // namespace fusec
