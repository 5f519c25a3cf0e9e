#include "ir/graph/GraphBuilder.h"

#include "ir/graph/Ops.h"

namespace fusec {

GraphBuilder::GraphBuilder(Graph &graph) : graph(graph) {
  for (size_t id = 0; id < graph.nodes.size(); ++id)
    names[graph.nodes[id].name] = static_cast<NodeId>(id);
}

NodeId GraphBuilder::add(Op op, llvm::ArrayRef<NodeId> inputs, Attributes attributes) {
  Node node{.op = op, .attributes = std::move(attributes), .origin = origin, .location = location};
  node.inputs.assign(inputs.begin(), inputs.end());
  return add(std::move(node));
}

NodeId GraphBuilder::add(Node node) {
  if (node.name.empty())
    node.name = (scope.empty() ? "" : scope + ".") + calleeOf(node);
  std::string name = uniqueName(node.name);
  return addAs(name, std::move(node));
}

NodeId GraphBuilder::addAs(const std::string &name, Node node) {
  node.name = name;
  node.shape = inferShape(graph, node);
  node.name.clear();
  auto id = static_cast<NodeId>(graph.nodes.size());
  graph.nodes.push_back(std::move(node));
  rename(id, name);
  return id;
}

NodeId GraphBuilder::constant(double value) { return add(Op::Constant, {}, {{"value", value}}); }

void GraphBuilder::rename(NodeId id, const std::string &name) {
  if (graph[id].name == name)
    return;
  auto taken = names.find(name);
  if (NodeId other = taken == names.end() ? -1 : taken->second; other >= 0) {
    if (graph[other].op == Op::Stored)
      failAt(graph[id].location, "the name '{}' is taken by a parameter; rename one of the two",
             name);
    graph[other].name = uniqueName(name);
    names[graph[other].name] = other;
  }
  names.erase(graph[id].name);
  graph[id].name = name;
  names[name] = id;
}

std::string GraphBuilder::uniqueName(const std::string &name) {
  std::string candidate = name;
  while (!names.try_emplace(candidate, -1).second)
    candidate = formatted("{}_{}", name, ++suffixes[name] + 1);
  return candidate;
}

const Node *GraphBuilder::find(const std::string &name) const {
  auto found = names.find(name);
  return found != names.end() && found->second >= 0 ? &graph[found->second] : nullptr;
}

std::vector<int> countUses(const Graph &graph) {
  std::vector<int> uses(graph.nodes.size());
  for (const Node &node : graph.nodes)
    for (NodeId input : node.inputs)
      ++uses[input];
  for (const Graph::Update &update : graph.updates)
    ++uses[update.value];
  for (const Graph::Output &output : graph.outputs)
    ++uses[output.value];
  return uses;
}

void removeDeadNodes(Graph &graph) {
  std::vector<bool> live(graph.nodes.size());
  for (const Graph::Output &output : graph.outputs)
    live[output.value] = true;
  for (const Graph::Update &update : graph.updates)
    live[update.target] = live[update.value] = true;
  for (size_t id = live.size(); id-- > 0;) {
    if (graph.nodes[id].op == Op::Input)
      live[id] = true;
    if (live[id])
      for (NodeId input : graph.nodes[id].inputs)
        live[input] = true;
  }

  std::vector<NodeId> renumbered(live.size(), -1);
  std::vector<Node> kept;
  for (size_t id = 0; id < live.size(); ++id) {
    if (!live[id])
      continue;
    renumbered[id] = static_cast<NodeId>(kept.size());
    kept.push_back(std::move(graph.nodes[id]));
    for (NodeId &input : kept.back().inputs)
      input = renumbered[input];
  }
  graph.nodes = std::move(kept);
  for (Graph::Output &output : graph.outputs)
    output.value = renumbered[output.value];
  for (Graph::Update &update : graph.updates)
    update = {renumbered[update.target], renumbered[update.value]};
}

} // namespace fusec
