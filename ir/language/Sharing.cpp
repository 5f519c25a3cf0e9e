#include "ir/language/Sharing.h"

#include "ir/graph/Formula.h"
#include "ir/graph/GraphBuilder.h"
#include "ir/language/Model.h"
#include "ir/language/Recipe.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec {
namespace {

/// The statement that gives a tensor away, or null.
const SharedLayer *sharingOf(const Recipe &recipe, const std::string &name) {
  auto found = llvm::find_if(
      recipe.shared, [&](const SharedLayer &layer) { return namesTensor(layer.user, name); });
  return found == recipe.shared.end() ? nullptr : &*found;
}

std::string ownersName(const SharedLayer &layer, const std::string &name) {
  return layer.owner + name.substr(layer.user.size());
}

bool haveOneShape(const Node &a, const Node &b) {
  return a.role == b.role && std::ranges::equal(a.shape, b.shape, {}, &Axis::size, &Axis::size);
}

} // namespace

void checkSharing(const Graph &model) {
  if (model.recipe.shared.empty())
    return;
  Graph apart = model;
  apart.recipe.shared.clear();
  std::map<std::string, Node> tensors;
  for (const Node &node : expandDefinitions(apart).nodes)
    if (isPersistent(node.role))
      tensors[node.name] = node;
  std::vector<std::string> names;
  llvm::append_range(names, llvm::make_first_range(tensors));
  for (const SharedLayer &layer : model.recipe.shared) {
    bool namesAny = false;
    for (const std::string &name : names) {
      if (!namesTensor(layer.user, name))
        continue;
      namesAny = true;
      std::string owner = ownersName(layer, name);
      if (sharingOf(model.recipe, name) != &layer)
        failAt(layer.location, "'{}' is shared already", name);
      if (!tensors.contains(owner))
        failAt(layer.location, "'{}' needs a tensor '{}' to share{}", name, owner,
               suggestion(owner, names));
      if (const SharedLayer *further = sharingOf(model.recipe, owner))
        failAt(layer.location, "'{}' is not a tensor of its own; line {} shares it", owner,
               further->location.line());
    }
    if (!namesAny)
      failAt(layer.location, "the model has no layer '{}' with tensors to share", layer.user);
  }
}

void mergeSharedTensors(Graph &graph) {
  if (graph.recipe.shared.empty())
    return;
  std::map<std::string, NodeId> first;
  std::map<NodeId, NodeId> next; // The latest update of a tensor so far.
  for (const Graph::Update &update : graph.updates)
    next[update.target] = update.value;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    Node &node = graph[id];
    if (!isPersistent(node.role))
      continue;
    const SharedLayer *layer = sharingOf(graph.recipe, node.name);
    auto [entry, isFirst] =
        first.try_emplace(layer ? ownersName(*layer, node.name) : node.name, id);
    NodeId kept = entry->second;
    if (isFirst)
      continue;
    if (!haveOneShape(node, graph[kept]))
      failAt(layer ? layer->location : node.location,
             "'{}' is {}, so it cannot be shared with '{}', which is {}", node.name,
             printShape(node.shape), graph[kept].name, printShape(graph[kept].shape));
    if (next.contains(kept) && next[kept] > id)
      failAt(node.location, "'{}' is read here before the layer that shares it has updated it",
             node.name);
    Node reader{.op = Op::IfTraining,
                .inputs = {next.contains(kept) ? next[kept] : kept, kept},
                .shape = node.shape,
                .name = node.name + ".shared",
                .origin = node.origin,
                .location = node.location};
    if (graph[kept].shape != node.shape) { // Axes of other names go by position.
      if (next.contains(id) || next.contains(kept))
        failAt(node.location, "'{}' and '{}' name their axes differently", node.name,
               graph[kept].name);
      Node copy = formulaNode(node.shape, {loadOf(kept, ownIndices(node.shape))});
      reader.op = copy.op;
      reader.inputs = copy.inputs;
      reader.formula = copy.formula;
    }
    node = std::move(reader);
    if (auto update = next.extract(id))
      next[kept] = update.mapped();
  }
  for (const auto &[name, id] : first)
    graph[id].name = name;
  graph.updates.clear();
  for (auto [target, value] : next)
    graph.updates.push_back({target, value});
  graph.recipe.shared.clear();
}

} // namespace fusec
