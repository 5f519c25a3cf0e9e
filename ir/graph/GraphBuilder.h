// Appends nodes to a graph, with inferred shapes and unique names.
#pragma once

#include "ir/graph/Graph.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/StringMap.h>

namespace fusec {

using Attributes = std::map<std::string, Attribute>;

class GraphBuilder {
public:
  /// The graph may already have nodes.
  explicit GraphBuilder(Graph &graph);

  /// Adds a node named "<scope>.<operator>", with the builder's origin and location.
  NodeId add(Op op, llvm::ArrayRef<NodeId> inputs, Attributes attributes = {});
  /// Adds the node as it is, but infers its shape and puts a suffix on a name that is taken.
  NodeId add(Node node);
  /// The same under exactly this name, as rename() gives it.
  NodeId addAs(const std::string &name, Node node);
  NodeId constant(double value);

  /// Gives a node exactly this name. A node that had it gets a suffix, unless it is Stored: that
  /// is an error.
  void rename(NodeId id, const std::string &name);
  /// `name`, or "name_2" and so on: one that no node has and that was not handed out before.
  std::string uniqueName(const std::string &name);
  /// The node of this name, or null.
  [[nodiscard]] const Node *find(const std::string &name) const;

  Graph &graph;
  std::string scope;
  Origin origin;
  Location location;

private:
  llvm::StringMap<NodeId> names; ///< -1 for a name that is only reserved.
  llvm::StringMap<int> suffixes;
};

/// Checks what inferShape takes for granted: the number of inputs, and the axes of the node's
/// shape.
void checkForm(const Node &node);

/// Checks a node's inputs and attributes and returns its shape. Input, Stored, Formula and Uniform
/// nodes, those that only passes make, and calls that have a shape keep it.
Shape inferShape(const Graph &graph, const Node &node);
/// Checks a call by expanding it on stand-ins for its inputs.
Shape shapeOfCall(const Graph &graph, Node call);
/// Refuses a tensor that 32-bit indices cannot cover.
void checkElementCount(const Shape &shape, const std::string &name, const Location &location);

/// The axes of both: in the order of one that has them all, or else each in its usual place.
Shape broadcast(const Shape &a, const Shape &b, const Location &location = {});

/// "[n=64, c=16]"
std::string printShape(const Shape &shape);

/// How often each node is read, by other nodes, updates and outputs.
std::vector<int> countUses(const Graph &graph);

/// Drops the nodes that no output or update needs, except the Input, and renumbers the rest.
/// Graph::operators stays as it is.
void removeDeadNodes(Graph &graph);

} // namespace fusec
