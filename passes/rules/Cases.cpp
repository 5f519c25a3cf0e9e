// Small graphs that a rule's pattern matches, drawn at random, for checking the rule on its own.
#include "ir/graph/Ops.h"
#include "ir/language/Model.h"
#include "passes/rules/Match.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <cmath>
#include <random>
#include <set>

namespace fusec {
namespace {

/// A rule that the usual attempts cannot satisfy gets more of them, with larger tensors.
constexpr unsigned usualAttempts = 2000, mostAttempts = 40'000;

/// The numbers that a rule mentions, and their neighbours: its condition may need them.
std::vector<double> numbersOf(const Rule &rule) {
  std::vector<double> numbers;
  for (const auto &syntax : {rule.pattern, rule.condition})
    if (syntax)
      visitSyntax(*syntax, [&](const Syntax &part) {
        if (const auto *number = std::get_if<double>(&part.literal);
            number && part.kind == Syntax::Kind::Literal)
          numbers.insert(numbers.end(), {*number, *number, *number + 1, *number - 1, 2 * *number});
      });
  return numbers;
}

class CaseBuilder {
public:
  /// The first attempts are the plainest; `turn` goes round the members of a kind.
  CaseBuilder(const Rule &rule, const RuleSet &set, unsigned attempt, size_t turn, bool anyAxes)
      : rule(rule), library(*set.library), numbers(numbersOf(rule)), random(attempt),
        plain(attempt < 6), mostElements(attempt < usualAttempts ? 1 << 15 : 1 << 20),
        turn(turn), graph{.library = set.library} {
    static const int64_t sizes[][4] = {{1, 1, 2, 2}, {2, 2, 4, 4}, {2, 3, 5, 5}, {3, 4, 6, 7},
                                       {3, 4, 0, 0}, {2, 4, 8, 8}, {2, 6, 9, 12}};
    for (int axis = 0; axis < 4; ++axis) {
      int64_t size = sizes[attempt % std::size(sizes)][axis];
      if (size > 0 && !numbers.empty() && oneIn(4))
        size = static_cast<int64_t>(std::clamp<double>(pick(numbers), 1, 1 << 20));
      if (size > 0)
        shape.push_back({{"nchw"[axis]}, size});
    }
    if (shape.size() == 4 && oneIn(2))
      shape[3].size = shape[2].size;
    if (anyAxes && shape.size() == 4 && oneIn(2))
      shape = pick<Shape>({{shape[0], shape[1], shape[3]},
                           {shape[0], {"t", shape[3].size}, shape[1]},
                           {shape[0], shape[1], {"d", shape[2].size}, shape[2], shape[3]}});
    graph.recipe.batch = shape[0].size;
  }

  /// Throws an Error where the draw makes no valid graph.
  std::optional<RuleCase> build() {
    Operand root = instantiate(*rule.pattern, /*wantsTensor=*/true);
    if (!root.isTensor() || llvm::any_of(graph.nodes, [&](const Node &node) {
          return elementCount(node.shape) > mostElements;
        }))
      return {};
    graph.outputs.push_back({variables.contains("y") ? "rule.result" : "y", root.node});
    NearestMiss ignored;
    std::optional<Match> match =
        Matcher(graph, library).match(inAnySurroundings(), root.node, ignored);
    if (!match)
      return {};
    std::vector<std::string> texts, shapes;
    Graph after = replaceMatches(graph, library, rule, *match, texts);
    for (const Node &node : graph.nodes)
      if (node.role == Role::Argument)
        shapes.push_back(node.name + " = " + printShape(node.shape));
    std::string before = showNode(graph, library, root.node, [](NodeId) { return true; });
    assignOperators(graph);
    assignOperators(after);
    return RuleCase{formatted("{} => {} with {}", before, texts[0], llvm::join(shapes, ", ")),
                    graph, std::move(after)};
  }

private:
  bool oneIn(unsigned n) { return !plain && random() % n == 0; }
  template <typename T> T pick(const std::vector<T> &choices) {
    return choices[random() % choices.size()];
  }

  /// What else reads a value does not change what either side computes, and an input can hold
  /// anything. So those questions of the condition are answered at random.
  Rule inAnySurroundings() {
    Rule answered = rule;
    if (!rule.condition)
      return answered;
    Syntax condition = *rule.condition;
    visitSyntax(condition, [&](Syntax &part) {
      if (isQuery(part) && (part.name == "feeds" || part.name == "single_use" ||
                            (part.name == "is" && part.args[1].name == "input")))
        part = {.location = part.location, .literal = static_cast<double>(random() % 2)};
    });
    answered.condition = std::make_shared<Syntax>(std::move(condition));
    return answered;
  }

  /// A rule may rely on what made a variable, so that is built too if the condition asks.
  Operand drawVariable(const std::string &name) {
    std::vector<std::string> makers{""};
    if (rule.condition)
      visitSyntax(*rule.condition, [&](const Syntax &part) {
        if (isQuery(part) && part.name == "is" && part.args[0].name == name &&
            part.args[1].name != "input")
          makers.push_back(part.args[1].name);
      });
    std::string maker = makers.size() > 1 ? pick(makers) : "";
    if (maker.empty())
      return drawTensor(name);
    Syntax call{Syntax::Kind::Call, rule.location, maker};
    call.args.push_back({Syntax::Kind::Name, rule.location, name + "_source"});
    return instantiate(call, /*wantsTensor=*/true);
  }

  Attribute drawAttribute(const std::string &name, const std::optional<Attribute> &usual) {
    static const std::map<std::string, std::vector<double>> typical = {
        {"kernel", {2, 3, 1, 4, 5}},
        {"stride", {1, 2, 3}},
        {"padding", {0, 1, 2}},
        {"channels", {2, 4, 3}},
        {"features", {3, 1, 4}},
        {"groups", {1, 2, 3}},
        {"bias", {0, 1}},
        {"dilation", {1, 2}},
        {"ceil_mode", {0, 1}},
        {"count_include_pad", {1, 0}},
        {"p", {0.5, 0.25, 0}}};
    if (name == "padding_mode" || name == "mode")
      return pick<std::string>({"zeros", "reflect", "replicate"});
    if (name == "along")
      return pick<std::string>({"c", "h", "w"});
    if (name == "over" || (usual && std::holds_alternative<std::string>(*usual)))
      return pick<std::string>({"hw", "chw", "nhw", "nchw", "n", "c", "h", "w"});
    if (!numbers.empty() && oneIn(3))
      return pick(numbers);
    if (typical.contains(name))
      return plain ? typical.at(name)[0] : pick(typical.at(name));
    return usual && (plain || oneIn(3)) ? *usual : pick<double>({0.5, 2, -1, 1, 3, 0.01, 0});
  }

  Operand drawTensor(const std::string &name) {
    Shape axes = shape;
    // Later variables may be numbers, or broadcast.
    if (!variables.empty() && oneIn(4))
      return drawAttribute("", {});
    if (!variables.empty() && oneIn(4))
      llvm::erase_if(axes, [&](const Axis &) { return oneIn(2); });
    return Operand::tensor(
        builder.addAs(name, {.op = Op::Stored, .shape = axes, .role = Role::Argument}));
  }

  const Definition &calleeFor(const Syntax &call) {
    std::vector<const Definition *> members;
    for (const auto &[name, definition] : library.definitions)
      if (definition->is(call.name))
        members.push_back(definition.get());
    if (members.empty())
      return library.resolve(call);
    return *members[std::exchange(turn, random()) % members.size()];
  }

  bool takesTensor(const Definition &callee, size_t index) {
    if (callee.primitive)
      return static_cast<int>(index) < opInfo(*callee.primitive).minInputs;
    if (isBasicLayer(callee.name))
      return index == 0;
    // A definition does not say, so both are tried.
    return index == 0 || (!callee.arguments[index].fallback && random() % 2 == 0);
  }

  Operand instantiate(const Syntax &pattern, bool wantsTensor, const std::string &name = "",
                      const std::optional<Attribute> &usual = {}) {
    if (pattern.kind == Syntax::Kind::Literal)
      return pattern.literal;
    if (pattern.kind == Syntax::Kind::Name) {
      if (!variables.contains(pattern.name))
        variables.emplace(pattern.name,
                          wantsTensor ? drawVariable(pattern.name) : drawAttribute(name, usual));
      return variables[pattern.name];
    }
    const Definition &callee = calleeFor(pattern);
    std::vector<const Syntax *> written = bindArguments(callee, pattern);
    Arguments arguments(written.size());
    for (size_t i = 0; i < written.size(); ++i) {
      const auto &[argument, fallback] = callee.arguments[i];
      std::optional<Attribute> standard = defaultOf(callee, i, arguments, library);
      if (written[i])
        arguments[i] =
            instantiate(*written[i], wantsTensor && takesTensor(callee, i), argument, standard);
      else if (!fallback || oneIn(i >= callee.firstByName ? 6 : 3))
        arguments[i] = drawAttribute(argument, standard);
    }
    std::string what = callee.primitive ? std::string(opInfo(*callee.primitive).name) : callee.name;
    return evaluator.apply(callee, arguments, builder.uniqueName(what));
  }

  const Rule &rule;
  const Library &library;
  std::vector<double> numbers;
  std::mt19937 random;
  bool plain;
  int64_t mostElements;
  size_t turn;
  Shape shape;
  Scope variables;
  Graph graph;
  GraphBuilder builder{graph};
  Evaluator evaluator{builder, library};
};

int64_t sizeOf(const RuleCase &example) {
  int64_t elements = 0;
  for (const Node &node : example.before.nodes)
    elements += node.role == Role::Argument ? elementCount(node.shape) : 0;
  return elements;
}

} // namespace

std::vector<RuleCase> ruleCases(const Rule &rule, const RuleSet &rules, int count) {
  constexpr size_t fewestCases = 3;
  std::vector<RuleCase> cases;
  std::set<std::string> seen;
  std::optional<Error> lastError;
  size_t turn = 0;
  bool anyAxes = false;
  for (unsigned attempt = 0; attempt < mostAttempts && std::ssize(cases) < count; ++attempt) {
    if (attempt >= usualAttempts && cases.size() >= fewestCases)
      break;
    // What no image suits may be a rule on signals, tokens or volumes.
    anyAxes |= attempt == usualAttempts / 10 && cases.empty();
    // A member of a kind that cannot meet the condition must not hold up the others.
    turn += attempt % 16 == 15 ? 1 : 0;
    try {
      std::optional<RuleCase> drawn = CaseBuilder(rule, rules, attempt, turn, anyAxes).build();
      if (drawn && seen.insert(drawn->description).second) {
        cases.push_back(std::move(*drawn));
        ++turn;
      }
    } catch (const Error &error) {
      lastError = error;
    }
  }
  if (cases.empty()) {
    Error error(rule.location, formatted("cannot check '{}': no small example fits its pattern, "
                                         "its condition and its replacement",
                                         rule.name));
    if (lastError)
      error.addNote({}, formatted("one attempt ended with: {}", lastError->what()));
    throw Error(error);
  }
  std::ranges::stable_sort(cases, {}, sizeOf);
  return cases;
}

} // namespace fusec
