// From graph nodes to stages.
#pragma once

#include "ir/graph/Formula.h"

#include <llvm/ADT/StringMap.h>

namespace fusec::step {

class Lowering {
public:
  explicit Lowering(const Graph &graph);
  StageProgram run();

  /// A node's element at the current values of its own axes, and at other indices.
  [[nodiscard]] Expr read(NodeId id) const;
  [[nodiscard]] Expr read(NodeId id, std::vector<Expr> indices) const;
  /// Adds a stage "<operator>.<suffix>" ahead of the node's own, unless its operator has an equal
  /// one already. Returns its name.
  std::string addHelper(const Node &node, const std::string &suffix, Stage stage);

  const Graph &graph;

private:
  std::string uniqueName(const std::string &name);
  void chooseNames();
  [[nodiscard]] bool canBeOutput(NodeId id) const;
  void lower(NodeId id);
  Stage formula(NodeId id);
  [[nodiscard]] Stage indexFormula(const Node &node) const;
  [[nodiscard]] bool finishesSum(NodeId id) const;
  Stage reduction(NodeId id);
  [[nodiscard]] Expr elementwise(const Node &node) const;
  [[nodiscard]] Expr condition(NodeId id) const;
  void addOutput(const Graph::Output &output);
  void addUpdate(const Graph::Update &update);
  Stage &addCopy(NodeId id, const Shape &shape, const std::string &name);

  StageProgram program;
  std::vector<int> uses;          ///< By node.
  Expr batchSize;                 ///< Its real samples.
  std::vector<std::string> names; ///< By node.
  std::vector<Expr> folded;       ///< By node: a number that is written into its users' bodies.
  std::vector<int> stageOf;       ///< By node, or -1.
  llvm::StringMap<int> suffixes;  ///< Has every name that is taken.
  std::map<std::pair<int, std::string>, std::string> helpers;
};

/// Fills in everything of the stage but its name and origin.
Stage lowerInput(Lowering &lowering, const Node &node);
Stage lowerTarget(Lowering &lowering, const Node &node);

} // namespace fusec::step
