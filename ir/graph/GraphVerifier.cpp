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

/// Checks the Calls by making them again, from stand-ins for their inputs.
class CallChecker {
public:
  explicit CallChecker(const Graph &graph)
      : graph(graph), library(graph.library ? *graph.library : *Library::builtIn()) {}

  Shape shapeOf(Node call) {
    const Definition &callee = library.resolve({.location = call.location, .name = call.callee});
    require(!callee.primitive && !callee.isBlock, call, "calls what should not be a call");
    for (const auto &[key, value] : call.attributes)
      require(callee.findArgument(key) >= 0, call,
              formatted("has the unknown attribute '{}'", key));
    require(call.inputs.size() + call.attributes.size() == callee.arguments.size(), call,
            formatted("needs {} inputs and attributes", callee.arguments.size()));
    for (NodeId &input : call.inputs)
      input = builder.add({.op = Op::Stored, .shape = graph[input].shape});
    builder.location = call.location;
    Operand result =
        evaluator.apply(callee, argumentsOf(scratch, call, callee), builder.uniqueName(call.name));
    return scratch[result.node].shape;
  }

private:
  const Graph &graph;
  const Library &library;
  Graph scratch;
  GraphBuilder builder{scratch};
  Evaluator evaluator{builder, library};
};

void checkLayer(const Graph &graph, const Node &node) {
  if ((node.op != Op::Conv2d && node.op != Op::Linear) || node.inputs.size() == 1)
    return;
  Graph scratch;
  GraphBuilder builder(scratch);
  Node bare = node;
  bare.inputs = {builder.add({.op = Op::Stored, .shape = graph[node.inputs[0]].shape})};
  addLayerParameters(builder, bare, node.name);
  require(bare.inputs.size() == node.inputs.size(), node, "disagrees with its attribute 'bias'");
  for (size_t i = 1; i < node.inputs.size(); ++i)
    require(graph[node.inputs[i]].shape == scratch[bare.inputs[i]].shape, node,
            formatted("needs the shape {} for '{}'", printShape(scratch[bare.inputs[i]].shape),
                      graph[node.inputs[i]].name));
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
  CallChecker calls(graph);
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
    Shape shape = node.op == Op::Call ? calls.shapeOf(node) : inferShape(graph, node);
    require(shape == node.shape, node,
            formatted("says it is {}, but is {}", printShape(node.shape), printShape(shape)));
    checkLayer(graph, node);
    checkStorage(node);
  }
  checkEnds(graph);
}

} // namespace fusec
