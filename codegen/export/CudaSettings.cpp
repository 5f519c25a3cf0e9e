// A recipe's table of settings as a function in C++.
#include "codegen/export/Export.h"
#include "codegen/export/Parts.h"
#include "ir/graph/Elementwise.h"
#include "ir/language/UpdateRules.h"

namespace fusec::exports {

/// The functions of <cmath> that have another name there, or none.
static std::string inStandardCpp(const Expr &e) {
  static const std::map<std::string, const char *> spellings = {
      {"abs", "std::fabs({})"},
      {"round", "std::nearbyint({})"},
      {"rsqrt", "(1 / std::sqrt({}))"},
      {"sigmoid", "(1 / (1 + std::exp(-({}))))"},
      {"softplus", "std::log1p(std::exp({}))"},
      {"max", "std::fmax({})"},
      {"min", "std::fmin({})"}};
  if (e->prim != Prim::Call)
    return "";
  std::string arguments;
  for (const Expr &arg : e->args)
    arguments += (arguments.empty() ? "" : ", ") + printExpr(arg, inStandardCpp);
  return spellings.contains(e->name) ? replaceAll(spellings.at(e->name), "{}", arguments)
                                     : formatted("std::{}({})", e->name, arguments);
}

std::string printCppSettings(const SettingsTable &table) {
  std::string text;
  std::vector<Expr> values;
  for (const Node &node : table.formulas.nodes) {
    std::vector<Expr> operands;
    for (NodeId input : node.inputs)
      operands.push_back(values[input]);
    Expr value = node.op == Op::Stored     ? variable(node.name, Type::Float)
                 : node.op == Op::Constant ? real(node.number("value"))
                                           : asFloat(applyToElements(node.op, operands));
    std::string name = formatted("t{}", values.size());
    if (!value->args.empty())
      text += formatted("  const double {} = {};\n", name, printExpr(value, inStandardCpp));
    values.push_back(value->args.empty() ? value : variable(name, Type::Float));
  }
  for (size_t column = 0; column < table.columns.size(); ++column)
    text += formatted("  row[{}] = float({});\n", column, printExpr(values[table.columns[column]]));
  return text;
}

} // namespace fusec::exports
