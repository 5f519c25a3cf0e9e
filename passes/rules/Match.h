// Finding the places where a rule applies, and putting its replacement there.
#pragma once

#include "ir/language/Evaluator.h"
#include "passes/Rules.h"

namespace fusec {

const char *keywordOf(Rule::Kind kind);
bool isKind(const std::string &name);
/// The calls and operators of an expression, arguments first.
std::vector<const Syntax *> callsOf(const Syntax &syntax);
/// The call of a pattern that has this label, or else the only one of this callee, or null.
const Syntax *findLabel(const Syntax &pattern, const std::string &name);
/// The call of the pattern that a call of the replacement names by its label or kind, or null.
const Syntax *referredTo(const Syntax &pattern, const Syntax &call);
/// Whether a call in a condition is one of single_use, size, same_shape, is and feeds.
bool isQuery(const Syntax &syntax);

/// A replacement that is ready to build: a call, or a value of the graph that was matched.
struct Replacement {
  const Definition *callee = nullptr;
  std::vector<std::optional<Replacement>> arguments;
  Operand value;
  NodeId counterpart = -1; ///< The matched node that the call stands for.
  bool takesName = false;  ///< Of the counterpart, which goes away.
};

struct Match {
  NodeId root = -1;
  Scope variables;
  std::map<const Syntax *, NodeId> calls;
  std::vector<NodeId> nodes; ///< Those of `calls`, in order and each once.
  Replacement replacement;
};

/// The place where most of a pattern matched.
struct NearestMiss {
  /// The closeness of a place that matched, but where the replacement is not possible.
  static constexpr size_t blocked = 1000;
  size_t closeness = 0;
  std::string reason, node;
  Location location;
};

class Matcher {
public:
  Matcher(const Graph &graph, const Library &library);

  /// Tries the rule with this node as the outermost call of its pattern.
  std::optional<Match> match(const Rule &rule, NodeId root, NearestMiss &miss);

private:
  struct Goal {
    const Syntax *pattern;
    Operand actual;
    std::string what; ///< "'kernel' of 'pool'"
  };

  bool solve(std::vector<Goal> goals, std::vector<Goal> deferred, Match &match);
  bool solveCall(const Goal &goal, std::vector<Goal> goals, const std::vector<Goal> &deferred,
                 Match &match);
  bool finish(const std::vector<Goal> &deferred, Match &match);
  bool holds(const Syntax &condition, const Match &match);
  [[nodiscard]] double query(const Syntax &call, const Match &match) const;
  [[nodiscard]] bool isA(NodeId id, const std::string &name) const;
  [[nodiscard]] std::string describe(const Operand &value) const;
  bool missed(size_t closeness, const std::string &reason);

  const Graph &graph;
  const Library &library;
  std::vector<std::vector<NodeId>> users; ///< Once for each use; -1 for an output or an update.
  const Rule *rule = nullptr;
  NodeId root = -1;
  NearestMiss *miss = nullptr;
  int steps = 0;
};

/// The value of an expression whose names are all bound to what is not a tensor.
std::optional<Attribute> constantOf(const Syntax &syntax, const Scope &variables,
                                    const Library &library);

/// Sets Match::replacement, or says why the rule cannot be applied there.
std::string planReplacement(const Rule &rule, Match &match, const Graph &graph,
                            const Library &library, const std::vector<std::vector<NodeId>> &users);

/// The graph after replacing matches that do not overlap, in the order of their roots. `texts`
/// receives each replacement as an expression.
Graph replaceMatches(const Graph &graph, const Library &library, const Rule &rule,
                     llvm::ArrayRef<Match> matches, std::vector<std::string> &texts);

/// A node as an expression, down to the nodes that are not `inside`.
std::string showNode(const Graph &graph, const Library &library, NodeId id,
                     llvm::function_ref<bool(NodeId)> inside, int depth = 0);

} // namespace fusec
