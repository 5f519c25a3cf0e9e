#include "ir/language/Geometry.h"

#include "ir/graph/Axes.h"
#include "ir/graph/Ops.h"
#include "ir/graph/Task.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace fusec {
namespace {

/// How a tensor lies on an image.
enum class Fit {
  Unrelated,
  Same,
  Rows,   ///< The same, but as [n, c, w]: `target(shape=[height, width])` has those axes.
  Mirrors ///< It has another size, so only a mirror means the same for both.
};

int64_t extentOf(const Shape &shape, const char *axis) {
  int at = findAxis(shape, axis);
  return at < 0 ? 0 : shape[at].size;
}

bool hasClasses(const Node &node) { return node.op == Op::Target && node.integer("classes") > 0; }

Fit fitOf(const Node &node, const Shape &image) {
  int64_t height = extentOf(image, "h"), width = extentOf(image, "w");
  int64_t h = extentOf(node.shape, "h"), w = extentOf(node.shape, "w");
  if (w == 0)
    return Fit::Unrelated;
  if (h > 0 || height == 0)
    return h == height && w == width ? Fit::Same : Fit::Mirrors;
  int64_t rows = hasClasses(node) ? 0 : extentOf(node.shape, "c");
  if (rows == height && w == width)
    return Fit::Rows;
  return w == width || rows * width == w * height ? Fit::Mirrors : Fit::Unrelated;
}

/// Fails unless what moves `image` can move `node` too.
void checkCanFollow(const Node &node, const Node &image, bool onlyMirrors, const std::string &move,
                    const Location &location) {
  // Other proportions suggest that the axes are not height and width, as with channels last.
  int64_t h = extentOf(node.shape, "h"), w = extentOf(node.shape, "w");
  bool isSkewed = node.op != Op::Input && h > 0 &&
                  h * extentOf(image.shape, "w") != w * extentOf(image.shape, "h");
  Fit fit = fitOf(node, image.shape);
  if (fit == Fit::Unrelated || (fit == Fit::Mirrors && (!onlyMirrors || isSkewed)))
    failAt(location,
           "{} moves '{}', which is {}, and cannot move '{}' with it, which is {}; give them one "
           "height and width",
           move, fieldName(image), printShape(image.shape), fieldName(node),
           printShape(node.shape));
}

void shareInputFlags(Graph &graph) {
  auto isSource = [](const Node &node) { return node.op == Op::Input || node.op == Op::Target; };
  std::optional<Node> image;
  double flip = 0, shift = 0;
  for (const Node &node : graph.nodes) {
    if (node.op != Op::Input || (node.number("flip") == 0 && node.number("shift") == 0))
      continue;
    if (shift > 0 && node.number("shift") > 0 && node.number("shift") != shift)
      failAt(node.location, "all inputs move alike, but another has shift={}", shift);
    flip = std::max(flip, node.number("flip"));
    shift = std::max(shift, node.number("shift"));
    image = image.value_or(node);
  }
  for (Node &node : graph.nodes)
    if (image && isSource(node) && fitOf(node, image->shape) != Fit::Unrelated) {
      checkCanFollow(node, *image, shift == 0, shift == 0 ? "flip" : "shift", image->location);
      if (node.op == Op::Target)
        node.attributes["moves"] = 1.0;
      else
        node.attributes["flip"] = flip, node.attributes["shift"] = shift;
    }
}

/// Blending is no move, since labels have to blend too, but only those that are one-hot can.
void checkBlendsAreShared(const Graph &graph) {
  std::vector<int> uses = countUses(graph);
  bool hasTargets =
      !statesLoss(graph) || std::ranges::count(graph.nodes, Op::Target, &Node::op) > 0;
  for (const Node &node : graph.nodes)
    if (hasTargets && (node.callee == "mixup" || node.callee == "cutmix") &&
        graph.library->definitionOf(node)->builtIn && node.inputs.size() == 2 &&
        uses[node.inputs[1]] == 1 && graph[node.inputs[1]].callee.starts_with(node.callee + "_"))
      failAt(node.location,
             "{0} blends the samples but not their targets; give both the same share, as in "
             "'loss cross_entropy(scores, {0}(label, share))'",
             node.callee);
}

} // namespace

bool Geometry::calls(const Definition &definition,
                     llvm::function_ref<bool(const Definition &)> fits) const {
  const Library &library = definition.builtIn ? *Library::builtIn() : *graph.library;
  std::set<const Definition *> seen = {&definition};
  for (std::vector<const Definition *> open = {&definition}; !open.empty();) {
    const Definition &next = *open.back();
    if (open.pop_back(); fits(next))
      return true;
    for (const ModelStatement &statement : next.body)
      visitSyntax(statement.value, [&](const Syntax &part) {
        const Definition *callee =
            part.kind == Syntax::Kind::Call ? library.find(part.name) : nullptr;
        if (callee && seen.insert(callee).second)
          open.push_back(callee);
      });
  }
  return false;
}

bool Geometry::isMove(const Node &node) const {
  auto isGeometric = [](const Definition &definition) { return definition.is("geometric"); };
  auto varies = [](const Definition &definition) {
    return definition.name == "random" || definition.name == "pass_number" ||
           definition.name == "_aspect";
  };
  if (node.op != Op::Call || facts[node.inputs[0]].sources.empty())
    return false;
  const Definition &definition = *graph.library->definitionOf(node);
  return calls(definition, isGeometric) &&
         (calls(definition, varies) || llvm::any_of(llvm::drop_begin(node.inputs),
                                                    [&](NodeId id) { return facts[id].isRandom; }));
}

void Geometry::learnOfNewNodes() {
  while (facts.size() < graph.nodes.size()) {
    auto id = static_cast<NodeId>(facts.size());
    const Node &node = graph[id];
    Facts own{.isRandom = node.op == Op::Uniform, .isLearned = node.op == Op::Stored};
    if ((node.op == Op::Input || node.op == Op::Target) && extentOf(node.shape, "w") > 0)
      own.sources = {id};
    for (NodeId input : node.inputs) {
      own.sources.insert(facts[input].sources.begin(), facts[input].sources.end());
      own.moves = std::max(own.moves, facts[input].moves);
      own.isRandom |= facts[input].isRandom;
      own.isLearned |= facts[input].isLearned;
    }
    if (const Definition *definition = isCall(node) ? graph.library->definitionOf(node) : nullptr) {
      own.isLearned |= definition->hasParameters;
      // A choice for each sample takes only its batch from its argument.
      if (node.shape.size() == 1 && calls(*definition, [](auto &d) { return d.name == "random"; }))
        own = {.isRandom = true};
    }
    if (isMove(node)) {
      own = facts[node.inputs[0]];
      ++own.moves;
    }
    facts.push_back(own);
    if (isMove(node))
      addMove(id);
  }
}

void Geometry::addMove(NodeId call) {
  const Facts &own = facts[call];
  chain.resize(std::max(chain.size(), own.moves));
  Move &move = chain[own.moves - 1];
  bool isCopy = llvm::is_contained(llvm::make_second_range(move.copies), call);
  if (!isCopy && llvm::any_of(own.sources, [&](NodeId id) { return move.sources.contains(id); })) {
    move.isRepeated = true;
    return;
  }
  move.calls.push_back(call);
  if (!isCopy)
    move.sources.insert(own.sources.begin(), own.sources.end());
}

/// Whether it comes from a source that lies on the moved image, and that the model has not moved.
bool Geometry::isLeftBehind(NodeId id, const Move &move) const {
  const Shape &image = graph[graph[chain[0].calls[0]].inputs[0]].shape;
  return llvm::any_of(facts[id].sources, [&](NodeId source) {
    return !facts[move.calls[0]].sources.contains(source) &&
           fitOf(graph[source], image) != Fit::Unrelated;
  });
}

NodeId Geometry::copyMove(NodeId id, size_t place, const std::string &name,
                          const Location &location) {
  const Node leader = graph[chain[place].calls[0]], image = graph[leader.inputs[0]];
  const Definition &definition = *graph.library->definitionOf(leader);
  if (!definition.is("geometric"))
    failAt(leader.location,
           "'{0}' would leave '{1}' behind; call its moves on lines of the model, or if it does "
           "nothing but move pixels, end its signature with ': geometric'",
           definition.name, name);
  if (chain[place].isRepeated)
    failAt(location, "'{}' cannot follow {}, since its image is moved in two ways", name,
           definition.name);
  if (facts[id].isLearned || extentOf(graph[id].shape, "w") == 0)
    failAt(location, "{} on line {} would leave '{}' behind; move the inputs before they are used",
           definition.name, leader.location.line(), name);
  bool onlyMirrors =
      definition.builtIn && (leader.callee.ends_with("_flip") || leader.callee == "mirror");
  checkCanFollow(graph[id], image, onlyMirrors, definition.name, leader.location);
  bool isRows = !onlyMirrors && fitOf(graph[id], image.shape) == Fit::Rows;

  Evaluator evaluator(builder, *graph.library);
  auto reshaped = [&](const char *how, NodeId tensor) {
    return !isRows ? tensor
                   : evaluator
                         .apply(*Library::builtIn()->find(how), {Operand::tensor(tensor)},
                                builder.uniqueName(name + "." + how))
                         .node;
  };
  builder.location = leader.location;
  NodeId tensor = reshaped("_rows_as_image", id);
  if (!chain[place].copies.contains(id)) {
    Arguments arguments = argumentsOf(graph, leader, definition);
    arguments[0] = Operand::tensor(tensor);
    // A target may hold class numbers, which must not be blended.
    if (int nearest = definition.findArgument("nearest"); nearest >= 0)
      arguments[nearest] =
          Attribute(llvm::any_of(facts[id].sources,
                                 [&](NodeId source) { return graph[source].op == Op::Target; })
                        ? 1.0
                        : 0.0);
    chain[place].copies[id] =
        evaluator.apply(definition, arguments, builder.uniqueName(name + "." + leader.callee)).node;
  }
  NodeId moved = reshaped("_image_as_rows", chain[place].copies[id]);
  learnOfNewNodes();
  return moved;
}

void Geometry::follow(const ModelStatement &statement, Scope &scope,
                      llvm::function_ref<void()> read) {
  Scope used;
  std::set<std::pair<std::string, std::string>> written; // The callees around each name.
  visitSyntax(statement.value, [&](const Syntax &part) {
    auto found = part.kind == Syntax::Kind::Name ? scope.find(part.name) : scope.end();
    if (!chain.empty() && found != scope.end() && found->second.isTensor())
      used.insert(*found);
    if (!chain.empty() && part.kind == Syntax::Kind::Call && !part.args.empty())
      visitSyntax(part.args[0],
                  [&](const Syntax &inner) { written.emplace(part.name, inner.name); });
  });
  // The moved image itself is a target where it meets what a network made of it.
  bool meetsResult = llvm::any_of(used, [&](const auto &entry) {
    const Facts &other = facts[entry.second.node];
    return other.isLearned && other.moves == chain.size() &&
           (statement.kind != ModelStatement::Kind::Let ||
            extentOf(graph[entry.second.node].shape, "w") > 0);
  });
  for (const auto &[name, value] : used)
    for (NodeId &id = scope[name].node; facts[id].moves < chain.size();) {
      size_t place = facts[id].moves;
      const Node &leader = graph[chain[place].calls[0]];
      bool isOwnTarget = meetsResult && !chain[place].isRepeated && !facts[id].isLearned &&
                         !facts[id].sources.empty() &&
                         fitOf(graph[id], graph[leader.inputs[0]].shape) == Fit::Same;
      if (written.contains({leader.callee, name}) ||
          !(isOwnTarget || isLeftBehind(id, chain[place])))
        break;
      id = copyMove(id, place, name, statement.location);
    }
  builder.location = statement.location;
  read();
  for (const auto &[name, value] : used)
    scope[name] = value;
  learnOfNewNodes();
}

/// As where a move and the other tensor are on one line.
void Geometry::checkNothingIsLeftBehind() const {
  for (auto [node, own] : llvm::zip(graph.nodes, facts))
    for (NodeId input : node.inputs)
      if (size_t place = facts[input].moves; place < own.moves && node.op != Op::IfTraining &&
                                             !isMove(node) && isLeftBehind(input, chain[place]))
        failAt(node.location, "{} leaves '{}' behind; give it a line of its own above this one",
               graph[chain[place].calls[0]].callee, fieldName(graph[input]));
}

void Geometry::check() {
  checkNothingIsLeftBehind();
  checkBlendsAreShared(graph);
  auto isCrop = [](const Definition &definition) { return definition.name == "_resized_crop"; };
  for (auto [node, own] : llvm::zip(graph.nodes, facts))
    if (isMove(node) && calls(*graph.library->definitionOf(node), isCrop))
      for (NodeId source : own.sources)
        if (graph[source].op == Op::Input)
          graph[source].attributes["cropped"] = 1.0;
  auto settings = [&](NodeId id) {
    Attributes attributes = graph[id].attributes;
    attributes.erase("nearest");
    return std::tuple(graph[id].callee, attributes,
                      std::vector(graph[id].inputs.begin() + 1, graph[id].inputs.end()));
  };
  for (size_t place = 0; place < chain.size(); ++place)
    for (const std::vector<NodeId> &all = chain[place].calls; NodeId call : all) {
      const Definition &definition = *graph.library->definitionOf(graph[call]);
      if (settings(call) != settings(all[0]) || (all.size() > 1 && chain[place].isRepeated))
        failAt(graph[call].location,
               "all inputs and targets move alike, but this differs from {} on line {}",
               graph[all[0]].callee, graph[all[0]].location.line());
      if (definition.findArgument("nearest") >= 0 &&
          llvm::any_of(facts[call].sources, [&](NodeId id) { return hasClasses(graph[id]); }))
        graph[call].attributes["nearest"] = 1.0;
      if (all.size() > 1 && calls(definition, [](auto &d) { return d.name == "random"; }))
        places[graph[call].name] = place;
    }
}

/// Calls that share random numbers are replaced by their bodies, with one node for each draw.
void Geometry::shareDraws() {
  shareInputFlags(graph);
  if (places.empty())
    return;

  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  GraphBuilder rebuilt(graph);
  Evaluator evaluator(rebuilt, *graph.library, /*expands=*/true);
  std::vector<NodeId> now;
  std::map<std::pair<size_t, int>, NodeId> draws; // By the move, and their order in its body.
  for (Node &node : nodes) {
    for (NodeId &input : node.inputs)
      input = now[input];
    auto place = places.find(node.name);
    if (place == places.end()) {
      now.push_back(rebuilt.addAs(node.name, node));
      continue;
    }
    const Definition &definition = *graph.library->definitionOf(node);
    auto first = static_cast<NodeId>(graph.nodes.size());
    rebuilt.location = node.location;
    now.push_back(
        evaluator.apply(definition, argumentsOf(graph, node, definition), node.name).node);
    std::map<NodeId, NodeId> shared;
    for (NodeId id = first; id < std::ssize(graph.nodes); ++id) {
      for (NodeId &input : graph[id].inputs)
        input = shared.contains(input) ? shared[input] : input;
      if (graph[id].op != Op::Uniform)
        continue;
      NodeId draw = draws.try_emplace({place->second, shared.size()}, id).first->second;
      if (graph[draw].shape != graph[id].shape)
        failAt(node.location,
               "{} draws {} for one tensor and {} for another, so they cannot move alike",
               node.callee, printShape(graph[draw].shape), printShape(graph[id].shape));
      shared[id] = draw;
    }
  }
  for (Graph::Output &output : graph.outputs)
    output.value = now[output.value];
  for (Graph::Update &update : graph.updates)
    update = {now[update.target], now[update.value]};
}

} // namespace fusec
