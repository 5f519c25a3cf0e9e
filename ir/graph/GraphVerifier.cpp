#include "ir/graph/Formula.h"
#include "ir/graph/Ops.h"
#include "ir/language/Evaluator.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringSet.h>

namespace fusec {
namespace {

void require(bool holds, const Node &node, const std::string &problem) {
  if (!holds)
    failAt(node.location, "node '{}' {}", node.name, problem);
}

void checkStorage(const Node &node) {
  bool stored = isPersistent(node.role) || node.role == Role::Argument;
  require(node.op == Op::Stored ? stored : node.role == Role::Temporary, node,
          "has the wrong role: a stored node, and only that, is a parameter, statistic, "
          "optimizer or argument");
  double saved = 1;
  for (int64_t size : node.storage.savedShape)
    saved *= size > 0 ? static_cast<double>(size) : 0;
  require(!isPersistent(node.role) || node.storage.savedShape.empty() ||
              saved == static_cast<double>(elementCount(node.shape)),
          node, "is saved with another number of elements than it has");
}

void checkEnds(const Graph &graph) {
  auto exists = [&](NodeId id) { return id >= 0 && static_cast<size_t>(id) < graph.nodes.size(); };
  std::vector<bool> updated(graph.nodes.size());
  for (auto [target, value] : graph.updates) {
    if (!exists(target) || !exists(value))
      fail("an update names a node that does not exist");
    require(isPersistent(graph[target].role), graph[target], "is updated, but is not stored");
    require(!updated[target], graph[target], "is updated twice");
    updated[target] = true;
    require(graph[target].shape == graph[value].shape, graph[target],
            formatted("is {}, but is updated with {}", printShape(graph[target].shape),
                      printShape(graph[value].shape)));
  }
  llvm::StringSet<> names;
  for (const Graph::Output &output : graph.outputs) {
    if (!exists(output.value))
      fail("the output '{}' names a node that does not exist", output.name);
    if (!names.insert(output.name).second)
      fail("there are two outputs named '{}'", output.name);
    if (output.role != Role::Result && output.role != Role::Log)
      fail("the output '{}' must be a result or a log", output.name);
  }
}

} // namespace

Shape shapeOfCall(const Graph &graph, Node call) {
  const Library &library = graph.library ? *graph.library : *Library::builtIn();
  const Definition &callee = library.resolve({.location = call.location, .name = calleeOf(call)});
  require(!callee.primitive && !callee.intrinsic && !callee.isBlock, call,
          "calls what should not be a call");
  for (const auto &[key, value] : call.attributes)
    require(callee.findArgument(key) >= 0, call, formatted("has the unknown attribute '{}'", key));
  size_t needed = 0;
  for (size_t i = 0; i < callee.arguments.size(); ++i)
    needed += i < callee.firstByName || call.attributes.contains(callee.arguments[i].name) ? 1 : 0;
  require(call.inputs.size() + call.attributes.size() == needed, call,
          formatted("needs {} inputs and attributes", needed));
  Graph scratch;
  GraphBuilder builder(scratch);
  for (NodeId &input : call.inputs)
    input = builder.add({.op = Op::Stored, .shape = graph[input].shape, .name = "x"});
  builder.location = call.location;
  Evaluator evaluator(builder, library, /*expands=*/true);
  std::string name = builder.uniqueName(call.name);
  NodeId result = evaluator.tensor(
      evaluator.apply(callee, argumentsOf(scratch, call, callee, /*foldsConstants=*/false), name),
      name);
  return scratch[result].shape;
}

void checkForm(const Node &node) {
  const OpInfo &info = opInfo(node.op);
  auto inputs = static_cast<int>(node.inputs.size());
  require(inputs >= info.minInputs && inputs <= info.maxInputs, node,
          formatted("has the wrong number of inputs for {}: {}", info.name, inputs));
  for (const Axis &axis : node.shape)
    require(axis.size >= 1 && &node.shape[findAxis(node.shape, axis.name)] == &axis, node,
            formatted("has an empty or repeated axis {}", axis.name));
}

void verifyGraph(const Graph &graph) {
  llvm::StringSet<> names;
  for (NodeId id = 0; id < static_cast<NodeId>(graph.nodes.size()); ++id) {
    const Node &node = graph[id];
    auto isNameCharacter = [](char c) { return llvm::isAlnum(c) || c == '_' || c == '.'; };
    require(!node.name.empty() && llvm::all_of(node.name, isNameCharacter), node,
            "has a malformed name");
    require(names.insert(node.name).second, node, "has the name of an earlier node");
    for (NodeId input : node.inputs)
      require(input >= 0 && input < id, node, "comes before one of its inputs");
    require(node.origin.op >= -1 && node.origin.op < static_cast<int>(graph.operators.size()), node,
            "comes from an operator that does not exist");
    checkForm(node);
    Shape shape = isCall(node) ? shapeOfCall(graph, node) : inferShape(graph, node);
    require(shape == node.shape, node,
            formatted("says it is {}, but is {}", printShape(node.shape), printShape(shape)));
    if (node.op == Op::Formula)
      checkFormula(graph, node);
    checkStorage(node);
  }
  checkEnds(graph);
}

} // namespace fusec
