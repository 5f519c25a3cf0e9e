// Rule files, and the engine that applies them to a graph whose definitions are not expanded yet.
#pragma once

#include "ir/graph/Graph.h"

#include <optional>

namespace fusec {

struct Syntax;

struct Rule {
  enum class Kind {
    Replace, ///< Changes the model on purpose.
    Rewrite, ///< Claims the same function.
    Fuse,
  };
  Kind kind = Kind::Replace;
  std::string name;
  Location location;
  bool fromMode = false;
  std::shared_ptr<const Syntax> pattern, replacement, condition; ///< The last two may be null.
};

struct RuleSet {
  std::optional<int> mode;
  std::vector<Rule> rules;
  std::shared_ptr<const Library> library; ///< With the definitions that the rule files add.
  std::vector<std::string> filesWithoutRules;
};

/// The rules of a mode (0 to 3), then those of each file. `library` is the model's
/// (Graph::library), or null for the built-in definitions alone. `constants` override the files'
/// own, whose names `declared` gains; other names are passed over.
RuleSet parseRules(std::optional<int> mode,
                   const std::vector<std::shared_ptr<const SourceFile>> &files,
                   const std::shared_ptr<const Library> &library = nullptr,
                   const std::map<std::string, std::string> &constants = {},
                   std::vector<std::string> *declared = nullptr);

struct RuleReport {
  struct Firing {
    std::string rule;
    Rule::Kind kind;
    std::vector<std::string> operators; ///< The names of those that matched, inputs first.
    int line;                           ///< In the model.
    std::string text; ///< "replace use_gelu at line 5: layernorm(relu(conv)) => layernorm(...)"
  };
  struct Miss {
    std::string rule;
    std::string reason;  ///< The nearest miss, in one line.
    std::string warning; ///< With places and carets, ready for standard error.
  };
  std::vector<Firing> fired;
  /// The user's rules that never fired, and a mode that left a pair alone or found none.
  std::vector<Miss> missed;
};

/// Applies the mode's `replace` rules until none matches, then the user's `replace` and `rewrite`
/// rules in the same way, then every `fuse` rule, which sets Operator::group and Operator::rule.
RuleReport applyRules(Graph &graph, const RuleSet &rules);

/// Both sides of a rule as small graphs, not yet expanded. They have the same Role::Argument nodes,
/// named after the pattern's variables, and one Role::Result. After expansion, parameters that
/// stand for each other have the same name. An unsound rule may give results of different shapes.
struct RuleCase {
  std::string description; ///< "maxpool2d(gelu(x), kernel=2) with x = [n=1, c=1, h=2, w=2]"
  Graph before, after;
};

/// Up to `count` different cases of a `rewrite`, smallest first, over shapes, attribute values and
/// members of kinds that meet its condition. The same on every run. Throws if there is none.
std::vector<RuleCase> ruleCases(const Rule &rule, const RuleSet &rules, int count = 24);

} // namespace fusec
