#include "ir/support/Index.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace fusec {
namespace {

using Range = IndexRange;

bool isByConstant(const Expr &e, Prim prim) {
  return e->prim == prim && e->args[1]->prim == Prim::Int && e->args[1]->integer > 0;
}

void add(LinearForm &sum, const LinearForm &other, int64_t scale) {
  sum.constant += other.constant * scale;
  for (const auto &term : other.terms) {
    auto *same = llvm::find_if(sum.terms, [&](auto &t) { return sameExpr(t.atom, term.atom); });
    if (same == sum.terms.end())
      sum.terms.push_back({term.atom, term.factor * scale});
    else
      same->factor += term.factor * scale;
  }
  llvm::erase_if(sum.terms, [](const auto &term) { return term.factor == 0; });
}

LinearForm single(const Expr &atom) { return {{{atom, 1}}, 0}; }

Expr toExpr(LinearForm form) {
  std::ranges::stable_sort(form.terms, std::greater(), &LinearForm::Term::factor);
  Expr sum = integer(0);
  bool constantLeads = form.constant > 0 && (form.terms.empty() || form.terms[0].factor < 0);
  if (constantLeads)
    sum = integer(std::exchange(form.constant, 0));
  for (const auto &[atom, factor] : form.terms)
    sum = factor > 0 || isInteger(sum, 0) ? sum + atom * factor : sum - atom * -factor;
  return form.constant < 0 ? sum - -form.constant : sum + form.constant;
}

class Simplifier {
public:
  explicit Simplifier(const Extents &extents) : extents(extents) {}

  LinearForm linear(const Expr &e) {
    LinearForm form;
    switch (e->prim) {
    case Prim::Int:
      return {{}, e->integer};
    case Prim::Var:
      return range(e).high == 0 ? form : single(e);
    case Prim::Neg:
      add(form, linear(e->args[0]), -1);
      return form;
    case Prim::Add:
    case Prim::Sub:
      form = linear(e->args[0]);
      add(form, linear(e->args[1]), e->prim == Prim::Add ? 1 : -1);
      while (rejoin(form)) {
      }
      return form;
    case Prim::Mul:
      return multiply(linear(e->args[0]), linear(e->args[1]));
    default:
      if (isByConstant(e, Prim::Div) || isByConstant(e, Prim::Mod))
        return divide(e->prim, linear(e->args[0]), e->args[1]->integer);
      return other(e);
    }
  }

  Expr run(const Expr &e) { return e->type == Type::Int ? toExpr(linear(e)) : runOnOperands(e); }

  Range bounds(const Expr &e) { return range(linear(e)); }

private:
  Expr runOnOperands(const Expr &e) {
    if (e->args.empty())
      return e;
    std::vector<Expr> args;
    args.reserve(e->args.size());
    for (const Expr &arg : e->args)
      args.push_back(run(arg));
    if (e->type == Type::Bool && e->prim != Prim::Call && args[0]->type == Type::Int)
      if (Expr decided = decide(e->prim, range(linear(args[0] - args[1]))))
        return decided;
    return withArguments(e, std::move(args));
  }

  static Expr decide(Prim prim, Range difference) {
    double least = prim == Prim::Less ? 0 : 1; // The least difference that makes it false.
    if (difference.low >= least || (prim == Prim::Equal && difference.high < 0))
      return boolean(false);
    if (difference.high < least && (prim != Prim::Equal || difference.low == 0))
      return boolean(true);
    return {};
  }

  LinearForm other(const Expr &e) {
    Expr atom = runOnOperands(e);
    if (atom->prim == Prim::Call && atom->name == "imin" &&
        range(linear(atom->args[0] - atom->args[1])).high <= 0)
      return linear(atom->args[0]);
    return atom->prim == e->prim ? single(atom) : linear(atom);
  }

  static LinearForm multiply(const LinearForm &a, const LinearForm &b) {
    if (!a.terms.empty() && !b.terms.empty())
      return single(toExpr(a) * toExpr(b));
    LinearForm product;
    add(product, a.terms.empty() ? b : a, a.terms.empty() ? a.constant : b.constant);
    return product;
  }

  LinearForm divide(Prim prim, const LinearForm &dividend, int64_t divisor) {
    LinearForm whole{{}, floorDiv(dividend.constant, divisor)};
    LinearForm rest{{}, dividend.constant - whole.constant * divisor};
    for (const auto &[atom, factor] : dividend.terms)
      if (factor % divisor == 0)
        whole.terms.push_back({atom, factor / divisor});
      else
        rest.terms.push_back({atom, factor});
    Range within = range(rest);
    if (within.low < 0)
      return single(binary(prim, toExpr(dividend), integer(divisor)));
    if (within.high < static_cast<double>(divisor))
      return prim == Prim::Div ? whole : rest;
    Expr left = toExpr(rest);
    if (prim == Prim::Mod)
      return single(left % divisor);
    bool nested = isByConstant(left, Prim::Div);
    add(whole, single(nested ? left->args[0] / (left->args[1]->integer * divisor) : left / divisor),
        1);
    return whole;
  }

  /// x / d * d + x % d is x.
  bool rejoin(LinearForm &form) {
    for (auto term : form.terms) {
      if (!isByConstant(term.atom, Prim::Mod))
        continue;
      int64_t divisor = term.atom->args[1]->integer;
      LinearForm dividend = linear(term.atom->args[0]);
      LinearForm quotient = divide(Prim::Div, dividend, divisor);
      if (quotient.terms.size() != 1 || llvm::none_of(form.terms, [&](const auto &t) {
            return t.factor == term.factor * divisor && sameExpr(t.atom, quotient.terms[0].atom);
          }))
        continue;
      add(form, single(term.atom), -term.factor);
      add(form, quotient, -term.factor * divisor);
      add(form, dividend, term.factor);
      return true;
    }
    return false;
  }

  Range range(const LinearForm &form) {
    Range sum{static_cast<double>(form.constant), static_cast<double>(form.constant)};
    for (const auto &[atom, factor] : form.terms) {
      Range r = range(atom);
      auto scale = static_cast<double>(factor);
      sum.low += std::min(r.low * scale, r.high * scale);
      sum.high += std::max(r.low * scale, r.high * scale);
    }
    return sum;
  }

  Range range(const Expr &atom) {
    if (atom->prim == Prim::Var) {
      auto found = extents.find(atom->name);
      return found == extents.end() ? Range{} : Range{0, static_cast<double>(found->second - 1)};
    }
    if (isByConstant(atom, Prim::Div) || isByConstant(atom, Prim::Mod)) {
      Range r = range(linear(atom->args[0]));
      int64_t divisor = atom->args[1]->integer;
      if (r.low < 0 || r.high >= Range{}.high)
        return {};
      if (atom->prim == Prim::Mod)
        return {0, static_cast<double>(divisor - 1)};
      int64_t low = static_cast<int64_t>(r.low) / divisor;
      int64_t high = static_cast<int64_t>(r.high) / divisor;
      return {static_cast<double>(low), static_cast<double>(high)};
    }
    if (atom->prim == Prim::Call && atom->name == "int" && atom->args[0]->name == "floor_mod")
      if (const Expr &divisor = atom->args[0]->args[1]; divisor->integer > 0)
        return {0, static_cast<double>(divisor->integer - 1)};
    if (atom->prim == Prim::Call && atom->name == "imin") {
      Range a = range(linear(atom->args[0]));
      Range b = range(linear(atom->args[1]));
      return {std::min(a.low, b.low), std::min(a.high, b.high)};
    }
    return {};
  }

  const Extents &extents;
};

} // namespace

LinearForm linearForm(const Expr &index, const Extents &extents) {
  return Simplifier(extents).linear(index);
}

IndexRange rangeOf(const Expr &index, const Extents &extents) {
  return Simplifier(extents).bounds(index);
}

Expr simplify(const Expr &e, const Extents &extents) { return Simplifier(extents).run(e); }

} // namespace fusec
