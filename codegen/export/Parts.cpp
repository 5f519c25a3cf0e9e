#include "codegen/export/Parts.h"

#include "ir/graph/Formula.h"
#include "ir/graph/GraphBuilder.h"
#include "ir/graph/Ops.h"
#include "ir/graph/Task.h"
#include "ir/language/Model.h"
#include "ir/support/Embedded.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <cmath>

namespace fusec::exports {

Graph exportedForm(const Graph &model) {
  for (const Node &node : expandDefinitions(model).nodes)
    if (hasWholeNumbers(node))
      failAt(node.location, "to_int() and to_float() can only be exported as CUDA");
  return expandSharedLayers(model);
}

Excerpt extractExcerpt(const Graph &model, llvm::ArrayRef<NodeId> nodes) {
  Graph graph{.library = model.library};
  GraphBuilder builder(graph);
  std::map<NodeId, NodeId> moved;
  std::map<std::string, NodeId> originals;
  auto move = [&](NodeId id, Node node, const std::string &name) {
    node.name = name;
    moved[id] = builder.add(std::move(node));
    originals[graph[moved[id]].name] = id;
  };
  for (NodeId id : nodes) {
    Node node = model[id];
    for (NodeId &input : node.inputs) {
      if (model[input].op == Op::Constant)
        move(input, model[input], "constant");
      else if (!moved.contains(input))
        move(input, {.op = Op::Stored, .shape = model[input].shape, .role = Role::Argument}, "x");
      input = moved[input];
    }
    move(id, node, calleeOf(node));
  }
  graph.outputs.push_back({"y", moved[nodes.back()]});
  assignOperators(graph);

  Excerpt excerpt{expandDefinitions(graph)};
  for (const Node &node : excerpt.graph.nodes) {
    if (node.op != Op::Stored)
      continue;
    std::string owner = node.name.substr(0, node.name.find('.'));
    if (node.role == Role::Argument)
      excerpt.inputs.push_back(originals.at(owner));
    else
      excerpt.savedNames[node.name] =
          model[originals.at(owner)].name + node.name.substr(owner.size());
  }
  return excerpt;
}

Expr withoutLongs(const Expr &e) {
  if (e->args.empty())
    return e->type == Type::Long ? integer(e->integer) : e;
  std::vector<Expr> x;
  for (const Expr &arg : e->args)
    x.push_back(withoutLongs(arg));
  std::string_view name = e->prim == Prim::Call ? std::string_view(e->name) : "";
  if (name == "i64" || name == "int")
    return x[0]->type == Type::Float ? call("int", x) : x[0];
  if (name == "compare")
    return select(less(x[0], x[1]), integer(-1), select(less(x[1], x[0]), integer(1), integer(0)));
  if (name != "floor_div" && name != "floor_mod")
    return withArguments(e, std::move(x));
  Expr divisor = select(equal(x[1], integer(0)), integer(1), x[1]);
  // ONNX's quotient rounds toward zero, but its remainder has the sign of the divisor.
  Expr remainder = binary(Prim::Mod, x[0], divisor);
  return name == "floor_mod" ? remainder : (x[0] - remainder) / divisor;
}

bool isPlainLayer(const Graph &graph, const Node &node) {
  if (node.callee == "softmax") // The loss takes its place.
    return isClassifier(graph) && &graph[graph.outputs[0].value] == &node;
  if (node.callee == "linear")
    return node.shape.size() == 2;
  return isBasicLayer(node.callee) && llvm::all_of(node.attributes, [&](const auto &attribute) {
           const auto &[key, value] = attribute;
           return key != "padding_mode" && key != "ceil_mode" && key != "count_include_pad" &&
                  numbersOf(value).size() <= 2;
         });
}

std::vector<std::set<std::string>> findBatchAxes(const Graph &graph) {
  std::vector<std::set<std::string>> found;
  for (const Node &node : graph.nodes) {
    std::set<std::string> axes = {batchAxis};
    if (node.formula)
      visit(formulaOf(node).body, [&](const Expr &e) {
        for (size_t i = 0; e->prim == Prim::Load && i < e->args.size(); ++i)
          if (NodeId input = loadedNode(e);
              e->args[i]->prim == Prim::Var && found[input].contains(graph[input].shape[i].name))
            axes.insert(e->args[i]->name);
      });
    else
      for (NodeId input : node.inputs)
        for (const Axis &axis : graph[input].shape)
          if (found[input].contains(axis.name))
            axes.insert(axis.name);
    found.push_back(std::move(axes));
  }
  return found;
}

const Node &inputOf(const Graph &model) {
  return *std::ranges::find(model.nodes, Op::Input, &Node::op);
}

PythonNames::PythonNames(llvm::StringRef reserved) {
  llvm::SmallVector<llvm::StringRef> words;
  llvm::SplitString("False None True and as assert async await break class continue def del elif "
                    "else except finally for from global if import in is lambda nonlocal not or "
                    "pass raise return try while with yield",
                    words);
  llvm::SplitString(reserved, words);
  taken.insert(words.begin(), words.end());
}

std::string PythonNames::claim(std::string wanted) {
  std::ranges::replace(wanted, '.', '_');
  // Python mangles or reserves names that start with underscores.
  if (wanted.starts_with('_'))
    wanted.insert(0, "v");
  std::string name = wanted;
  for (int suffix = 2; !taken.insert(name).second; ++suffix)
    name = formatted("{}_{}", wanted, suffix);
  return name;
}

std::string pythonFloat(double value) {
  std::string text = formatted("{}", value);
  if (!std::isfinite(value))
    return "float(\"" + text + "\")";
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string camelCase(llvm::StringRef name) {
  std::string text;
  for (size_t i = 0; i < name.size(); ++i)
    if (name[i] != '_')
      text += i == 0 || name[i - 1] == '_' ? llvm::toUpper(name[i]) : name[i];
  return text.empty() || llvm::isDigit(text[0]) ? "Operator" + text : text;
}

std::string indented(const std::vector<std::string> &lines, int depth) {
  std::string text;
  for (const std::string &line : lines)
    text += std::string(line.empty() ? 0 : 4 * depth, ' ') + line + "\n";
  return text;
}

std::string replaceAll(std::string text, std::string_view from, std::string_view to) {
  for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
    text.replace(at, from.size(), to);
  return text;
}

std::string fillTemplate(const std::string &name,
                         const std::map<std::string, std::string> &values) {
  std::string text(embeddedFile("codegen/export/" + name + ".inc"));
  for (const auto &[key, value] : values)
    text = replaceAll(std::move(text), "@" + key + "@", value);
  return text;
}

} // namespace fusec::exports
