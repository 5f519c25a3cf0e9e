#include "ir/graph/Formula.h"

#include "ir/graph/GraphBuilder.h"
#include "ir/support/ExprParser.h"
#include "ir/support/Limits.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec {

Expr loadOf(NodeId id, std::vector<Expr> subscripts) {
  return load(formatted("#{}", id), std::move(subscripts));
}

NodeId loadedNode(const Expr &load) { return std::stoi(load->name.substr(1)); }

Node formulaNode(Shape shape, Formula formula) {
  Node node{.op = Op::Formula, .shape = std::move(shape)};
  formula.body = rewrite(formula.body, [&](const Expr &e) {
    if (e->prim != Prim::Load)
      return e;
    auto input = llvm::find(node.inputs, loadedNode(e)) - node.inputs.begin();
    if (input == std::ssize(node.inputs))
      node.inputs.push_back(loadedNode(e));
    return load(formatted("x{}", input), e->args);
  });
  node.formula = std::make_shared<const Formula>(std::move(formula));
  return node;
}

Formula formulaOf(const Node &node) {
  Formula formula = *node.formula;
  formula.body = rewrite(formula.body, [&](const Expr &e) {
    return e->prim == Prim::Load ? loadOf(node.inputs[loadedNode(e)], e->args) : e;
  });
  return formula;
}

bool isProduct(const Formula &formula) {
  return formula.combiner == Combiner::Sum && formula.body->prim == Prim::Mul &&
         llvm::all_of(formula.body->args, [](const Expr &e) { return e->prim == Prim::Load; });
}

/// Stops counting when `budget` runs out, since shared parts can make a tree very large.
static bool fitsIn(const Expr &e, int &budget) {
  return --budget >= 0 &&
         llvm::all_of(e->args, [&](const Expr &arg) { return fitsIn(arg, budget); });
}

bool hasTooManyTerms(const Expr &e) {
  int budget = limits::formulaTerms;
  return !fitsIn(e, budget);
}

bool hasWholeNumbers(const Node &node) {
  bool found = node.op == Op::ToInt || node.op == Op::ToFloat;
  if (node.formula)
    visit(node.formula->body, [&](const Expr &e) {
      found |= e->prim == Prim::Call &&
               (e->name == "to_int" || e->name == "to_float" || e->name == "join_words");
    });
  return found;
}

Expr isRealSample(const std::string &index) {
  return less(variable(index), call("batch_size", {}));
}

std::string printFormula(const Formula &formula) {
  std::string text = printExpr(formula.body);
  if (formula.combiner != Combiner::None)
    text = formatted("{}{} = {}", combinerNames[static_cast<int>(formula.combiner)],
                     printShape(formula.reduction), text);
  return formula.scale == 1 ? text : formatted("{} times {}", text, formula.scale);
}

Formula parseFormula(const std::string &text, const Location &location) try {
  IrReader reader(std::make_shared<SourceFile>(SourceFile{"<formula>", text}));
  Formula formula;
  for (Combiner combiner : {Combiner::Sum, Combiner::Max, Combiner::Argmax}) {
    if (std::string_view name = combinerNames[static_cast<int>(combiner)];
        !text.starts_with(formatted("{}[", name)) || !reader.accept(name))
      continue;
    formula.combiner = combiner;
    reader.expect("[");
    do {
      formula.reduction.push_back({reader.name()});
      reader.expect("=");
      formula.reduction.back().size = reader.integer();
    } while (reader.accept(","));
    reader.expect("]");
    reader.expect("=");
  }
  formula.body = reader.expression();
  if (formula.combiner == Combiner::Sum && reader.accept("times"))
    formula.scale = reader.real();
  if (!reader.atEnd())
    reader.failExpecting("the end of the formula");
  return formula;
} catch (Error &error) {
  error.addNote(location, "in the formula of this node");
  throw;
}

void checkFormula(const Graph &graph, const Node &node) {
  if (!node.formula)
    failAt(node.location, "node '{}' has no formula", node.name);
  StageProgram program;
  for (NodeId input : node.inputs)
    program.sources.push_back({formatted("x{}", program.sources.size()), graph[input].shape});
  const Formula &formula = *node.formula;
  program.stages.push_back(
      {"formula", node.shape, formula.reduction, formula.combiner, formula.body});
  try {
    verifyStages(program);
  } catch (Error &error) {
    error.addNote(node.location, formatted("that is the formula of '{}'", node.name));
    throw;
  }
}

} // namespace fusec
