#include "ir/graph/Ops.h"
#include "ir/graph/Task.h"
#include "ir/language/Evaluator.h"
#include "ir/language/Model.h"
#include "ir/language/Recipe.h"
#include "ir/language/Sharing.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec {

static Graph expand(const Graph &graph, llvm::function_ref<bool(const Node &)> isChosen) {
  Graph result{.operators = graph.operators, .recipe = graph.recipe, .library = graph.library};
  const Library &library = graph.library ? *graph.library : *Library::builtIn();
  GraphBuilder builder(result);
  Evaluator evaluator(builder, library, /*expands=*/true);
  NodeId leftForLoss = isClassifier(graph) ? graph.outputs[0].value : -1;
  std::vector<NodeId> moved;
  for (Node node : graph.nodes) {
    for (NodeId &input : node.inputs)
      input = moved[input];
    builder.origin = node.origin;
    builder.location = node.location;
    std::string name = node.name;
    if (isCall(node) && std::ssize(moved) != leftForLoss && isChosen(node)) {
      const Definition &callee =
          library.resolve({.location = node.location, .name = calleeOf(node)});
      // An input that folded to a Constant stays a tensor, as it was when the call was checked.
      Arguments arguments = argumentsOf(result, node, callee, /*foldsConstants=*/false);
      moved.push_back(evaluator.tensor(evaluator.apply(callee, arguments, name), name));
    } else if (node.op == Op::Stored) {
      moved.push_back(builder.addAs(name, std::move(node)));
    } else {
      if (node.op == Op::Uniform)
        node.attributes["stream"] = static_cast<double>(nextRandomStream(result));
      moved.push_back(builder.add(std::move(node)));
    }
  }
  for (const Graph::Update &update : graph.updates)
    result.updates.push_back({moved[update.target], moved[update.value]});
  for (const Graph::Output &output : graph.outputs)
    result.outputs.push_back({output.name, moved[output.value], output.role});
  removeDeadNodes(result);
  mergeSharedTensors(result);
  return result;
}

Graph expandDefinitions(const Graph &graph) {
  return expand(graph, [](const Node &) { return true; });
}

Graph expandSharedLayers(const Graph &graph) {
  if (graph.recipe.shared.empty())
    return graph;
  return expand(graph, [&](const Node &call) {
    return graph.library->find(call.callee)->hasParameters &&
           llvm::any_of(graph.recipe.shared, [&](const SharedLayer &layer) {
             return llvm::any_of(std::array{layer.user, layer.owner}, [&](const std::string &line) {
               return namesTensor(line, call.name) || namesTensor(call.name, line);
             });
           });
  });
}

} // namespace fusec
