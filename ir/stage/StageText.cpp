// The text form of stages:
//
//   operator "fc" callee="linear" line=3 group=0
//   parameter fc.bias[c=10] {saved=[10], bound=0.25}
//   stage fc[n=4, o=10] sum[c=16] = x[n, c] * w[o, c] then acc + fc.bias[o] {forward 0, boundary}
#include "ir/graph/GraphBuilder.h"
#include "ir/stage/Stage.h"
#include "ir/support/ExprParser.h"
#include "ir/support/SettingsText.h"

#include <algorithm>

namespace fusec {
namespace {

// In the order of their enum.
constexpr std::string_view stageRoles[] = {"stage",    "parameter", "statistic", "optimizer",
                                           "argument", "result",    "log"};

std::string joined(const std::vector<std::string> &items, const char *open, const char *close) {
  std::string text;
  for (const std::string &item : items)
    text += (text.empty() ? open : ", ") + item;
  return text.empty() ? text : text + close;
}

std::string printSource(const Source &source) {
  std::vector<std::string> sizes, notes;
  if (source.type != ElementType::F32)
    notes.emplace_back(typeName(source.type));
  for (int64_t size : source.storage.savedShape)
    sizes.push_back(std::to_string(size));
  if (!sizes.empty())
    notes.push_back(joined(sizes, "saved=[", "]"));
  if (source.storage.fill != 0)
    notes.push_back(formatted("fill={}", source.storage.fill));
  if (source.storage.bound != 0)
    notes.push_back(formatted("bound={}", source.storage.bound));
  if (!source.storage.initializer.empty())
    notes.push_back(formatted("initializer=\"{}\"", source.storage.initializer));
  return formatted("{} {}{}{}",
                   source.role == Role::Temporary ? "table"
                                                  : stageRoles[static_cast<int>(source.role)],
                   source.name, printShape(source.shape), joined(notes, " {", "}"));
}

std::string printLayout(const Layout &layout, const Shape &shape) {
  std::string text = formatted("layout=[vector={}, channel={}", shape[layout.vector].name,
                               shape[layout.channel].name);
  if (layout.cut >= 0)
    text += formatted(", cut={}, slabs={}, pitch={}, before={}, after={}", shape[layout.cut].name,
                      layout.slabs, layout.pitch, layout.halo[0], layout.halo[1]);
  return text + (layout.hasSigns ? ", signs]" : "]");
}

class StageParser {
public:
  explicit StageParser(IrReader &reader) : reader(reader) {}

  StageProgram run() {
    while (!reader.atEnd() && !reader.at("schedule")) {
      if (reader.accept("operator")) {
        parseOperator();
        continue;
      }
      if (reader.accept("table")) {
        parseSource(Role::Temporary);
        continue;
      }
      Role role{};
      if (!acceptOneOf(stageRoles, role))
        reader.failExpecting("'operator', 'stage' or a role such as 'parameter'");
      if (isPersistent(role) || role == Role::Argument)
        parseSource(role);
      else
        parseStage(role);
    }
    return std::move(program);
  }

private:
  template <size_t Count, typename Enum>
  bool acceptOneOf(const std::string_view (&words)[Count], Enum &found) {
    for (size_t i = 0; i < Count; ++i)
      if (reader.accept(words[i])) {
        found = static_cast<Enum>(i);
        return true;
      }
    return false;
  }

  bool acceptKey(std::string_view key) {
    if (!reader.accept(key))
      return false;
    reader.expect("=");
    return true;
  }

  /// Items with commas between them, up to `close`.
  void parseList(std::string_view close, llvm::function_ref<void()> item) {
    for (bool first = true; !reader.accept(close); first = false) {
      if (!first)
        reader.expect(",");
      item();
    }
  }

  int smallInteger() {
    Location location = reader.location();
    int64_t value = reader.integer();
    if (value < -1 || value > maxTensorElements)
      failAt(location, "the number {} is out of range", value);
    return static_cast<int>(value);
  }

  Shape parseShape() {
    Shape shape;
    reader.expect("[");
    parseList("]", [&] {
      std::string name = reader.name();
      reader.expect("=");
      shape.push_back({name, smallInteger()});
    });
    return shape;
  }

  Precision parsePrecision() {
    Precision precision{};
    if (!acceptOneOf(precisionWords, precision))
      reader.failExpecting("'f32', 'tf32', 'bf16' or 'f16'");
    return precision;
  }

  Layout parseLayout(const Shape &shape) {
    auto axis = [&] {
      Location location = reader.location();
      std::string name = reader.name();
      if (findAxis(shape, name) < 0)
        failAt(location, "{} has no axis {}", printShape(shape), name);
      return findAxis(shape, name);
    };
    Layout layout;
    reader.expect("[");
    parseList("]", [&] {
      if (acceptKey("vector"))
        layout.vector = axis();
      else if (acceptKey("channel"))
        layout.channel = axis();
      else if (acceptKey("cut"))
        layout.cut = axis();
      else if (acceptKey("slabs"))
        layout.slabs = smallInteger();
      else if (acceptKey("pitch"))
        layout.pitch = smallInteger();
      else if (acceptKey("before"))
        layout.halo[0] = smallInteger();
      else if (acceptKey("after"))
        layout.halo[1] = smallInteger();
      else if (reader.accept("signs"))
        layout.hasSigns = true;
      else
        reader.failExpecting(
            "'vector', 'channel', 'cut', 'slabs', 'pitch', 'before', 'after' or 'signs'");
    });
    return layout;
  }

  void parseOperator() {
    Operator op{.name = reader.string(), .group = static_cast<int>(program.operators.size())};
    if (acceptKey("callee"))
      op.callee = reader.string();
    if (acceptKey("line"))
      op.line = smallInteger();
    if (acceptKey("group"))
      op.group = smallInteger();
    if (acceptKey("rule"))
      op.rule = reader.string();
    program.operators.push_back(std::move(op));
  }

  void parseSource(Role role) {
    Source source{reader.name(), parseShape(), role};
    if (reader.accept("{"))
      parseList("}", [&] {
        if (acceptKey("fill")) {
          source.storage.fill = reader.real();
        } else if (acceptKey("bound")) {
          source.storage.bound = reader.real();
        } else if (acceptKey("initializer")) {
          source.storage.initializer = reader.string();
        } else if (acceptKey("saved")) {
          reader.expect("[");
          parseList("]", [&] { source.storage.savedShape.push_back(smallInteger()); });
        } else if (!acceptOneOf(elementTypeNames, source.type)) {
          reader.failExpecting("a type, 'saved', 'fill', 'bound' or 'initializer'");
        }
      });
    program.sources.push_back(std::move(source));
  }

  void parseStage(Role role) {
    Stage stage{.name = reader.name(), .shape = parseShape(), .role = role};
    if (acceptOneOf(combinerNames, stage.combiner))
      stage.reduction = parseShape();
    reader.expect("=");
    stage.body = reader.expression();
    if (reader.accept("then"))
      stage.finish = reader.expression({{combinedName, Type::Float}});
    if (reader.accept("{"))
      parseList("}", [&] {
        if (acceptOneOf(directionNames, stage.origin.direction))
          stage.origin.op = smallInteger();
        else if (acceptKey("precision"))
          stage.origin.precision = parsePrecision();
        else if (reader.accept("boundary"))
          stage.boundary = true;
        else if (acceptKey("updates"))
          stage.updates = reader.name();
        else if (acceptKey("layout"))
          stage.layout = parseLayout(stage.shape);
        else if (!acceptOneOf(elementTypeNames, stage.type))
          reader.failExpecting(
              "a type, 'forward', 'backward', 'update', 'boundary', 'updates' or 'layout'");
      });
    program.stages.push_back(std::move(stage));
  }

  IrReader &reader;
  StageProgram program;
};

} // namespace

std::string printFormula(const Stage &stage) {
  std::string text = stage.name + printShape(stage.shape);
  if (stage.combiner != Combiner::None)
    text += formatted(" {}{}", combinerNames[static_cast<int>(stage.combiner)],
                      printShape(stage.reduction));
  text += " = " + printExpr(stage.body);
  if (stage.finish)
    text += " then " + printExpr(stage.finish);
  return text;
}

std::string printStage(const Stage &stage) {
  std::vector<std::string> notes;
  if (stage.type != ElementType::F32)
    notes.emplace_back(typeName(stage.type));
  if (stage.layout.isBlocked())
    notes.push_back(printLayout(stage.layout, stage.shape));
  if (stage.origin.precision)
    notes.push_back(formatted("precision={}", wordFor(precisionWords, *stage.origin.precision)));
  if (stage.origin.op >= 0 || stage.origin.direction != Direction::Forward)
    notes.push_back(formatted("{} {}", directionNames[static_cast<int>(stage.origin.direction)],
                              stage.origin.op));
  if (stage.boundary)
    notes.emplace_back("boundary");
  if (!stage.updates.empty())
    notes.push_back("updates=" + stage.updates);
  return formatted("{} {}{}", stageRoles[static_cast<int>(stage.role)], printFormula(stage),
                   joined(notes, " {", "}"));
}

std::string printStages(const StageProgram &program) {
  std::string text;
  for (const Operator &op : program.operators)
    text += formatted("operator \"{}\" callee=\"{}\" line={} group={}{}\n", op.name, op.callee,
                      op.line, op.group, op.rule.empty() ? "" : " rule=\"" + op.rule + "\"");
  for (const Source &source : program.sources)
    text += printSource(source) + "\n";
  Origin current;
  for (const Stage &stage : program.stages) {
    if (stage.origin != current && stage.origin.op >= 0 &&
        stage.origin.op < std::ssize(program.operators))
      text += formatted("\n# {}, {}\n", program.operators[stage.origin.op].name,
                        directionNames[static_cast<int>(stage.origin.direction)]);
    current = stage.origin;
    text += printStage(stage) + "\n";
  }
  return text;
}

StageProgram parseStages(const std::shared_ptr<const SourceFile> &source) {
  IrReader reader(source);
  StageProgram program = parseStages(reader);
  if (!reader.atEnd())
    failAt(reader.location(), "this text is a schedule, and stages alone were expected");
  return program;
}

StageProgram parseStages(IrReader &reader) { return StageParser(reader).run(); }

} // namespace fusec
