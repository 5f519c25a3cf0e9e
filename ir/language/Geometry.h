// A draw that moves one input or target moves all that have its axes.
#pragma once

#include "ir/language/Evaluator.h"

#include <set>

namespace fusec {

/// Watches a model's statements as they are read. A move is a call of a `geometric` definition
/// that depends on a draw. The model's moves form one chain, which every tensor goes through before
/// it meets one that has: by the model's own calls, or else by copies of them.
class Geometry {
public:
  explicit Geometry(GraphBuilder &builder) : builder(builder), graph(builder.graph) {}

  /// Calls `read` while the names in the statement stand for moved tensors.
  void follow(const ModelStatement &statement, Scope &scope, llvm::function_ref<void()> read);
  /// After the last statement: fails unless everything moves alike, and marks each input
  /// that is `cropped`, since photos of any size suit it.
  void check();
  /// On the finished model: gives all calls of one move the same random numbers, and an input's
  /// `flip` and `shift` to the other inputs and targets.
  void shareDraws();

private:
  struct Facts {
    std::set<NodeId> sources; ///< The inputs and targets with an axis w that lead to it.
    size_t moves = 0;         ///< How much of the chain lies behind it.
    bool isRandom = false, isLearned = false;
  };
  struct Move {
    std::vector<NodeId> calls;       ///< The first is the one that the others follow.
    std::map<NodeId, NodeId> copies; ///< By the tensor that each moves.
    std::set<NodeId> sources;        ///< Of the model's own calls.
    bool isRepeated = false;         ///< One source has two draws here, as two views have.
  };

  void learnOfNewNodes();
  void addMove(NodeId call);
  [[nodiscard]] bool isMove(const Node &node) const;
  [[nodiscard]] bool calls(const Definition &definition,
                           llvm::function_ref<bool(const Definition &)> fits) const;
  [[nodiscard]] bool isLeftBehind(NodeId id, const Move &move) const;
  NodeId copyMove(NodeId id, size_t place, const std::string &name, const Location &location);
  void checkNothingIsLeftBehind() const;

  GraphBuilder &builder;
  Graph &graph;
  std::vector<Facts> facts;
  std::vector<Move> chain;
  std::map<std::string, size_t> places; ///< In the chain, of the calls that share random numbers.
};

} // namespace fusec
