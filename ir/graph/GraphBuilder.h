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

/// Checks a node's inputs and attributes and returns its shape. Input, Stored and Call nodes, and
/// those that only passes make, keep the shape they have.
Shape inferShape(const Graph &graph, const Node &node);

/// The axes of both; activation axes come in the order n, c, h, w.
Shape broadcast(const Shape &a, const Shape &b, const Location &location = {});

/// "[n=64, c=16]"
std::string printShape(const Shape &shape);

/// Drops the nodes that no output or update needs, except the Input, and renumbers the rest.
/// Graph::operators stays as it is.
void removeDeadNodes(Graph &graph);

} // namespace fusec
