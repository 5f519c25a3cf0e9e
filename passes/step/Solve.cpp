// Solves the subscripts of a load for its indices. What cannot be solved is summed over, under a
// test that the subscript is the wanted one. If it is data, that test is a key: see
// ir/stage/Keys.h.
#include "ir/stage/Keys.h"
#include "passes/step/Formulas.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace fusec::step {
namespace {

class Solver {
public:
  Solver(const Shape &target, const Shape &outputs, const Shape &reduction,
         Contribution contribution, bool isProduct)
      : target(target), indices(outputs), guards(std::move(contribution.guards)),
        term(contribution.term), isProduct(isProduct) {
    indices.append(reduction);
    extents = extentsOf(indices);
    for (const Axis &axis : indices)
      unknown.insert(axis.name);
    for (const Axis &axis : outputs)
      wholeOutputs.insert(axis.name);

    // That the load is inside its tensor goes without saying, once it is solved for.
    Guards inside;
    for (size_t i = 0; i < target.size(); ++i) {
      const Expr &subscript = contribution.load->args[i];
      extents[wanted(i)] = target[i].size;
      equations.push_back({subscript, variable(wanted(i))});
      inside.insert(inside.end(),
                    {lessEqual(integer(0), subscript), less(subscript, integer(target[i].size))});
    }
    std::erase_if(guards, [&](const Expr &guard) {
      return isOnIndices(guard) && followsDirectly(guard, inside, extents);
    });
    std::stable_partition(equations.begin(), equations.end(), [](const Equation &equation) {
      return equation.left->prim == Prim::Var;
    });
  }

  Formula run() {
    while (!equations.empty())
      solveFirst();
    Shape outputs = indices;
    llvm::erase_if(outputs, [&](const Axis &axis) { return !wholeOutputs.contains(axis.name); });
    for (const std::string &name : eliminateKeyedIndices(outputs, guards, term, extents))
      indices.erase(indices.begin() + findAxis(indices, name));
    for (const Axis &axis : Shape(indices)) {
      narrow(axis.name);
      if (isProduct && runsBackward(axis.name))
        reverse(axis.name);
      if (!isProduct && extents[axis.name] == 1)
        eliminate(axis.name, integer(0));
    }
    std::erase_if(guards,
                  [&](const Expr &guard) { return isInteger(fusec::simplify(guard, extents), 1); });
    Expr body = guarded(guards, term);
    return withFinalNames(isProduct ? body : fusec::simplify(body, extents));
  }

private:
  struct Equation {
    Expr left, right; ///< Only `left` has unknowns.
  };

  /// The variable of the target's axis, which no index of the formula can be called.
  [[nodiscard]] std::string wanted(size_t axis) const { return "@" + target[axis].name; }

  [[nodiscard]] bool hasUnknown(const Expr &e) const {
    return llvm::any_of(variablesOf(e),
                        [&](const std::string &name) { return unknown.contains(name); });
  }

  void replace(const std::string &name, const Expr &value) {
    Bindings binding = {{name, value}};
    for (Equation &equation : equations)
      equation = {substitute(equation.left, binding), substitute(equation.right, binding)};
    for (Expr &guard : guards)
      guard = substitute(guard, binding);
    term = substitute(term, binding);
  }

  void eliminate(const std::string &name, const Expr &value) {
    replace(name, value);
    unknown.erase(name);
    indices.erase(indices.begin() + findAxis(indices, name));
  }

  void resize(const std::string &name, int64_t size) {
    extents[name] = indices[findAxis(indices, name)].size = size;
  }
  void reverse(const std::string &name) {
    replace(name, integer(extents[name] - 1) - variable(name));
  }

  /// A new index, after the one that it comes from.
  Expr addIndex(const std::string &after, int64_t size) {
    std::string name = formatted("{}'{}", after.substr(0, after.find('\'')), extents.size());
    indices.insert(indices.begin() + findAxis(indices, after) + 1, {name, size});
    extents[name] = size;
    return variable(name);
  }

  /// These come before the formula's own guards, whose loads may count on them.
  void require(std::initializer_list<Expr> conditions) {
    for (const Expr &condition : conditions)
      guards.insert(guards.begin() + required++, condition);
  }
  void requireWithin(const Expr &index, int64_t size) {
    require({lessEqual(integer(0), index), less(index, integer(size))});
  }

  void solveFirst() {
    Equation equation = equations.front();
    if (equation.left->prim == Prim::Var && hasUnknown(equation.left)) {
      equations.erase(equations.begin());
      if (equation.right->prim != Prim::Var ||
          extents[equation.right->name] > extents[equation.left->name])
        requireWithin(equation.right, extents[equation.left->name]);
      return eliminate(equation.left->name, equation.right);
    }
    LinearForm form = linearForm(equation.left, extents);
    if (solveRotation(equation) || splitByRemainder())
      return;
    for (const auto &[atom, factor] : form.terms)
      if (atom->prim != Prim::Var)
        for (const std::string &name : variablesOf(atom))
          unknown.erase(name);
    for (const auto &[atom, factor] : form.terms)
      if (factor < 0 && hasUnknown(atom))
        return reverse(atom->name);

    equations.erase(equations.begin());
    Expr value = equation.right;
    std::vector<LinearForm::Term> terms;
    for (const LinearForm::Term &part : form.terms)
      if (hasUnknown(part.atom))
        terms.push_back(part);
      else
        value = value - part.atom * part.factor;
    solveLinear(std::move(terms), offsetBy(value, -form.constant));
  }

  /// (i + shift) % m names each element at most once if i has no more than m values.
  bool solveRotation(const Equation &equation) {
    Expr left = fusec::simplify(equation.left, extents);
    if (left->prim != Prim::Mod || left->type != Type::Int || !isOnIndices(left))
      return false;
    LinearForm dividend = linearForm(left->args[0], extents);
    int64_t m = left->args[1]->integer;
    if (dividend.terms.size() != 1 || dividend.constant < 0)
      return false;
    auto [index, factor] = dividend.terms[0];
    if (factor != 1 || index->prim != Prim::Var || !hasUnknown(index) || extents[index->name] > m)
      return false;
    equations.erase(equations.begin());
    Expr value = (equation.right + (m - dividend.constant % m)) % m;
    requireWithin(equation.right, m);
    requireWithin(value, extents[index->name]);
    eliminate(index->name, value);
    return true;
  }

  /// Makes the sum of the terms, whose factors are positive, equal to `value`.
  void solveLinear(std::vector<LinearForm::Term> terms, Expr value) {
    if (terms.empty())
      return require({equal(value, integer(0))});
    std::ranges::stable_sort(terms, std::greater(), [&](const LinearForm::Term &part) {
      return std::pair(part.factor, extents[part.atom->name]);
    });
    // In a product, a window slides the other way, over a gradient with zeros between its elements.
    // Not along an index that the other factor reads too: that has no zeros to be read instead.
    auto isOutput = [&](const LinearForm::Term &part) {
      int readers = 0;
      visit(term, [&](const Expr &e) {
        readers += e->prim == Prim::Load && llvm::is_contained(variablesOf(e), part.atom->name);
      });
      return wholeOutputs.contains(part.atom->name) && readers <= 1;
    };
    bool slides = isProduct && llvm::count_if(terms, isOutput) == 1;
    auto chosen = slides ? llvm::find_if(terms, isOutput) : terms.begin();
    std::string name = chosen->atom->name;
    int64_t stride = chosen->factor, size = extents[name], reach = 0;
    terms.erase(chosen);
    Expr rest = integer(0);
    for (const auto &[atom, factor] : terms) {
      rest = rest + atom * factor;
      reach += factor * (extents[atom->name] - 1);
    }

    if (slides || terms.empty()) {
      for (const LinearForm::Term &part : terms)
        unknown.erase(part.atom->name);
      value = value - rest;
      requireWithin(value, (size - 1) * stride + 1);
      require({equal(value % stride, integer(0))});
      return eliminate(name, value / stride);
    }
    // This many windows can hold an element: the last that starts at or before it, and those
    // before.
    int64_t windows = reach / stride + 1;
    if (windows >= size) {
      unknown.erase(name);
      return solveLinear(std::move(terms), value - variable(name) * stride);
    }
    Expr back = windows == 1 ? integer(0) : addIndex(terms.front().atom->name, windows);
    require({lessEqual(integer(0), value)});
    requireWithin(value / stride - back, size);
    eliminate(name, value / stride - back);
    solveLinear(std::move(terms), value % stride + back * stride);
  }

  /// Where the first equation divides unknowns by d, makes the quotient and the remainder the
  /// unknowns in place of one of them. The largest d goes first, so that the others come out even.
  bool splitByRemainder() {
    Expr best;
    LinearForm::Term chosen{};
    auto consider = [&](const Expr &e) {
      if ((e->prim != Prim::Div && e->prim != Prim::Mod) || e->type != Type::Int ||
          !isOnIndices(e) || (best && best->args[1]->integer >= e->args[1]->integer) ||
          !rangeOf(e->args[0], extents).isKnown())
        return;
      LinearForm dividend = linearForm(e->args[0], extents);
      if (llvm::any_of(dividend.terms,
                       [](const auto &part) { return part.atom->prim != Prim::Var; }))
        return;
      int64_t largest = 0;
      for (const LinearForm::Term &part : dividend.terms)
        if (part.factor == 1 && hasUnknown(part.atom) && extents[part.atom->name] > largest) {
          largest = extents[part.atom->name];
          chosen = part;
          best = e;
        }
    };
    auto search = [&](const Equation &equation) {
      visit(fusec::simplify(equation.left, extents), consider);
    };
    search(equations.front());
    constexpr int mostSplits = 32;
    if (!best || ++splits > mostSplits)
      return false;
    llvm::for_each(equations, search);

    Expr dividend = best->args[0];
    std::string name = chosen.atom->name;
    int64_t divisor = best->args[1]->integer;
    Expr even = fusec::simplify(equal(dividend % divisor, integer(0)), extents);
    bool isEven = llvm::any_of(
        guards, [&](const Expr &guard) { return sameExpr(fusec::simplify(guard, extents), even); });
    int64_t most = std::max<int64_t>(0, static_cast<int64_t>(rangeOf(dividend, extents).high));
    Expr remainder = isEven ? integer(0) : addIndex(name, divisor),
         quotient = addIndex(name, most / divisor + 1);
    unknown.insert(quotient->name);
    if (!isEven)
      unknown.insert(remainder->name);
    Expr value =
        fusec::simplify(quotient * divisor + remainder - (dividend - chosen.atom), extents);
    requireWithin(value, extents[name]);
    eliminate(name, value);
    // Guards on the dividend alone are decided now, or will be once the quotient is known.
    for (Expr &guard : guards)
      guard = fusec::simplify(guard, extents);
    for (Equation &equation : equations)
      equation.left = fusec::simplify(equation.left, extents);
    return true;
  }

  /// Shortens a sum to the values that the guards on its index alone let through.
  void narrow(const std::string &name) {
    int64_t first = 0, last = extents[name] - 1;
    for (const Expr &guard : guards) {
      Expr slack = isOnIndices(guard) ? slackOf(guard) : Expr();
      LinearForm form = slack ? linearForm(slack, extents) : LinearForm();
      if (form.terms.size() != 1 || !sameExpr(form.terms[0].atom, variable(name)))
        continue;
      if (int64_t factor = form.terms[0].factor; factor > 0)
        first = std::max(first, -floorDiv(form.constant, factor));
      else
        last = std::min(last, floorDiv(form.constant, -factor));
    }
    if (first > last || name == batchAxis)
      return;
    replace(name, variable(name) + first);
    resize(name, last - first + 1);
  }

  /// Whether the gradient, which is a product's first factor, is read at falling subscripts.
  [[nodiscard]] bool runsBackward(const std::string &name) const {
    Expr gradient = term;
    while (gradient->prim != Prim::Load && !gradient->args.empty())
      gradient = gradient->args[0];
    return llvm::any_of(gradient->args, [&](Expr subscript) {
      if (subscript->prim == Prim::Div)
        subscript = Expr(subscript->args[0]);
      return llvm::any_of(linearForm(subscript, extents).terms, [&](const LinearForm::Term &part) {
        return part.factor < 0 && sameExpr(part.atom, variable(name));
      });
    });
  }

  [[nodiscard]] Formula withFinalNames(const Expr &body) const {
    Formula formula{.combiner = indices.empty() ? Combiner::None : Combiner::Sum};
    Bindings names;
    for (size_t i = 0; i < target.size(); ++i)
      names[wanted(i)] = variable(target[i].name);
    Shape taken = target;
    for (const Axis &axis : indices) {
      std::string name = axis.name.substr(0, axis.name.find('\''));
      taken.push_back(
          {freshAxis(name == "c" && findAxis(target, name) >= 0 ? "o" : name, taken), axis.size});
      formula.reduction.push_back(taken.back());
      names[axis.name] = variable(taken.back().name);
    }
    formula.body = substitute(body, names);
    return formula;
  }

  const Shape &target;
  Shape indices;                      ///< Those that are left, which the gradient sums over.
  std::set<std::string> unknown;      ///< Those of them that an equation may still decide.
  std::set<std::string> wholeOutputs; ///< Those that are axes of the formula's result.
  Extents extents;
  std::vector<Equation> equations;
  Guards guards;
  Expr term;
  bool isProduct;
  int required = 0, splits = 0;
};

} // namespace

Formula solveForLoad(const Shape &target, const Shape &outputs, const Shape &reduction,
                     Contribution contribution, bool isProduct) {
  return Solver(target, outputs, reduction, std::move(contribution), isProduct).run();
}

} // namespace fusec::step
