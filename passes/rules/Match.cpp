#include "passes/rules/Match.h"

#include "ir/graph/Ops.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec {

std::optional<Attribute> constantOf(const Syntax &syntax, const Scope &variables,
                                    const Library &library) {
  bool known = true;
  visitSyntax(syntax, [&](const Syntax &part) {
    if (part.kind == Syntax::Kind::Name)
      known &= variables.contains(part.name) && !variables.at(part.name).isTensor();
    else if (part.kind == Syntax::Kind::Call)
      known &= part.label.empty() && (isOperatorSymbol(part.name) || library.find(part.name));
  });
  if (!known)
    return {};
  return evaluateConstant(syntax, variables, library);
}

Matcher::Matcher(const Graph &graph, const Library &library)
    : graph(graph), library(library), users(graph.nodes.size()) {
  for (size_t id = 0; id < graph.nodes.size(); ++id)
    for (NodeId input : graph.nodes[id].inputs)
      users[input].push_back(static_cast<NodeId>(id));
  for (const Graph::Output &output : graph.outputs)
    users[output.value].push_back(-1);
  for (const Graph::Update &update : graph.updates)
    users[update.value].push_back(-1);
}

std::optional<Match> Matcher::match(const Rule &tried, NodeId at, NearestMiss &nearest) {
  if (!isA(at, tried.pattern->name))
    return {};
  rule = &tried;
  root = at;
  miss = &nearest;
  steps = 0;
  Match match{.root = root};
  if (!solve({{rule->pattern.get(), Operand::tensor(root)}}, {}, match))
    return {};
  return match;
}

bool Matcher::isA(NodeId id, const std::string &name) const {
  const Definition *definition = id < 0 ? nullptr : library.definitionOf(graph[id]);
  return definition && (definition->name == name || definition->is(name));
}

std::string Matcher::describe(const Operand &value) const {
  if (!value.isTensor())
    return printAttribute(value.attribute);
  return formatted("'{}' ({})", graph[value.node].name, calleeOf(graph[value.node]));
}

bool Matcher::missed(size_t closeness, const std::string &reason) {
  if (closeness > miss->closeness)
    *miss = {closeness, reason, graph[root].name, graph[root].location};
  return false;
}

/// Works through the goals, last first. It goes back only at + and *, which match either way round.
bool Matcher::solve(std::vector<Goal> goals, std::vector<Goal> deferred, Match &match) {
  constexpr int mostSteps = 10'000;
  if (++steps > mostSteps)
    failAt(rule->location, "the pattern of '{}' fits '{}' in too many ways; make it smaller",
           rule->name, graph[root].name);
  while (!goals.empty()) {
    Goal goal = std::move(goals.back());
    goals.pop_back();
    const Syntax &pattern = *goal.pattern;
    if (pattern.kind == Syntax::Kind::Name) {
      auto [bound, isNew] = match.variables.emplace(pattern.name, goal.actual);
      if (bound->second != goal.actual)
        return missed(match.calls.size(),
                      formatted("'{}' stands for both {} and {}", pattern.name,
                                describe(bound->second), describe(goal.actual)));
    } else if (!goal.actual.isTensor()) {
      deferred.push_back(std::move(goal)); // It may use variables that are not bound yet.
    } else if (pattern.kind == Syntax::Kind::Call && isA(goal.actual.node, pattern.name)) {
      return solveCall(goal, std::move(goals), deferred, match);
    } else {
      bool isOperator = pattern.kind != Syntax::Kind::Call || isOperatorSymbol(pattern.name);
      return missed(match.calls.size(),
                    formatted("{} is {}, not {}", goal.what, describe(goal.actual),
                              isOperator ? printSyntax(pattern) : pattern.name));
    }
  }
  return finish(deferred, match);
}

bool Matcher::solveCall(const Goal &goal, std::vector<Goal> goals,
                        const std::vector<Goal> &deferred, Match &match) {
  const Syntax &call = *goal.pattern;
  const Node &node = graph[goal.actual.node];
  const Definition &callee = *library.definitionOf(node);
  match.calls[&call] = goal.actual.node;
  for (const Syntax &arg : call.args)
    if (!arg.keyword.empty() && callee.findArgument(arg.keyword) < 0)
      return missed(match.calls.size(),
                    formatted("{} has no '{}'", describe(goal.actual), arg.keyword));

  std::vector<const Syntax *> patterns = bindArguments(callee, call);
  Arguments actual = argumentsOf(graph, node, callee);
  for (size_t i = patterns.size(); i-- > 0;) {
    const std::string &name = callee.arguments[i].name;
    if (patterns[i] && actual[i])
      goals.push_back(
          {patterns[i], *actual[i],
           formatted("{} of '{}'", node.attributes.contains(name) ? "'" + name + "'" : "an input",
                     node.name)});
    else if (patterns[i] || (actual[i] && actual[i]->isTensor()))
      return missed(match.calls.size(), formatted("the pattern and {} differ in the input '{}'",
                                                  describe(goal.actual), name));
  }
  if ((node.op == Op::Add || node.op == Op::Mul) && actual[0] != actual[1]) {
    if (Match attempt = match; solve(goals, deferred, attempt)) {
      match = std::move(attempt);
      return true;
    }
    std::swap(goals.back().actual, goals[goals.size() - 2].actual);
  }
  return solve(std::move(goals), deferred, match);
}

bool Matcher::finish(const std::vector<Goal> &deferred, Match &match) {
  size_t closeness = match.calls.size() + 1;
  for (const Goal &goal : deferred)
    if (constantOf(*goal.pattern, match.variables, library) != goal.actual.attribute)
      return missed(closeness, formatted("{} is {}, not {}", goal.what, describe(goal.actual),
                                         printSyntax(*goal.pattern)));
  if (rule->condition && !holds(*rule->condition, match))
    return false;
  for (const auto &[call, id] : match.calls)
    if (!llvm::is_contained(match.nodes, id))
      match.nodes.push_back(id);
  llvm::sort(match.nodes);
  if (!rule->replacement)
    return true;
  if (std::string problem = planReplacement(*rule, match, graph, library, users); !problem.empty())
    return missed(NearestMiss::blocked, problem);
  if (!match.replacement.callee && match.replacement.value.node == root)
    return missed(closeness + 2, "the replacement is what is already there");
  return true;
}

double Matcher::query(const Syntax &call, const Match &match) const {
  auto nodeOf = [&](const Syntax &name) {
    if (match.variables.contains(name.name))
      return match.variables.at(name.name).node;
    auto found = match.calls.find(findLabel(*rule->pattern, name.name));
    return found == match.calls.end() ? -1 : found->second;
  };
  auto shapeOf = [&](NodeId id) { return id < 0 ? Shape{} : graph[id].shape; };
  NodeId id = nodeOf(call.args[0]);
  const Syntax &second = call.args.back();
  if (call.name == "size") {
    int axis = findAxis(shapeOf(id), second.name);
    return axis < 0 ? 0 : static_cast<double>(graph[id].shape[axis].size);
  }
  if (call.name == "same_shape")
    return shapeOf(id) == shapeOf(nodeOf(second));
  if (call.name == "is")
    return isA(id, second.name);
  if (call.name == "feeds")
    return id >= 0 && llvm::any_of(users[id], [&](NodeId user) { return isA(user, second.name); });
  return id < 0 || llvm::all_of(users[id], [&](NodeId user) { return user == users[id][0]; });
}

bool Matcher::holds(const Syntax &condition, const Match &match) {
  if (condition.kind == Syntax::Kind::Call && condition.name == "and")
    return holds(condition.args[0], match) && holds(condition.args[1], match);
  std::string facts;
  Syntax answered = condition;
  visitSyntax(answered, [&](Syntax &part) {
    if (!isQuery(part))
      return;
    double answer = query(part, match);
    if (part.name == "size")
      facts += formatted(", {} is {}", printSyntax(part), answer);
    part = {.location = part.location, .literal = answer};
  });
  std::optional<Attribute> value = constantOf(answered, match.variables, library);
  if (value && *value != Attribute(0.0))
    return true;
  visitSyntax(answered, [&](const Syntax &part) {
    if (part.kind == Syntax::Kind::Name && match.variables.contains(part.name))
      facts += formatted(", {} is {}", part.name, describe(match.variables.at(part.name)));
  });
  return missed(match.calls.size() + 2,
                formatted("the condition '{}' does not hold{}", printSyntax(condition),
                          facts.empty() ? "" : ":" + facts.substr(1)));
}

} // namespace fusec
