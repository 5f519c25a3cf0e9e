// The text of a module: its printer and its parser.
#include "ir/kernel/Kernel.h"
#include "ir/support/SettingsText.h"

#include <llvm/ADT/StringExtras.h>

namespace fusec {
namespace {

using Kind = Statement::Kind;

// In the order of the enumerators.
constexpr std::string_view loops[] = {"serial", "unrolled", "vector"};

constexpr int maxNesting = 200;

template <typename Items, typename Print> std::string joined(const Items &items, Print print) {
  std::string text;
  for (const auto &item : items)
    text += (text.empty() ? "" : ", ") + print(item);
  return text;
}

void printBody(const std::vector<Statement> &body, const std::string &indent, std::string &text) {
  for (const Statement &s : body) {
    text += indent + printStatement(s) + "\n";
    if (s.kind == Kind::For || s.kind == Kind::If) {
      printBody(s.body, indent + "  ", text);
      text += indent + "}\n";
    }
  }
}

std::string printBuffer(const Buffer &buffer) {
  std::string text =
      formatted("buffer {}[{}] {}", buffer.name, buffer.elements, wordFor(roleNames, buffer.role));
  if (buffer.role == Role::Temporary)
    text += formatted(" at {}", buffer.offset);
  if (buffer.type != ElementType::F32)
    text += formatted(" {}", typeName(buffer.type));
  if (!buffer.layout.empty())
    text += formatted(" layout=\"{}\"", buffer.layout);
  if (buffer.surplus != 0)
    text += formatted(" surplus={}", buffer.surplus);
  const Storage &storage = buffer.storage;
  if (storage != Storage{})
    text += formatted(" shape=[{}] fill={} bound={}",
                      joined(storage.savedShape, [](int64_t n) { return std::to_string(n); }),
                      storage.fill, storage.bound);
  if (!storage.initializer.empty())
    text += formatted(" initializer \"{}\"", storage.initializer);
  return text + "\n";
}

std::string printKernel(const Kernel &kernel) {
  std::string text = formatted(
      "\nkernel {}({})\n    {} operators=[{}]\n"
      "    blocks={} threads={} cluster={}{} shared={} bytes={} flops={}{}{} {{\n",
      kernel.name, llvm::join(kernel.arguments, ", "), wordFor(directionNames, kernel.direction),
      joined(kernel.operators, [](const std::string &name) { return '"' + name + '"'; }),
      kernel.blocks, kernel.threads, kernel.cluster,
      kernel.resident > 1 ? formatted(" resident={}", kernel.resident) : "", kernel.sharedBytes,
      kernel.bytes, kernel.flops, kernel.overlapsPrevious ? " overlaps" : "",
      kernel.sameAs.empty() ? "" : " same_as=" + kernel.sameAs);
  printBody(kernel.body, "  ", text);
  return text + "}\n";
}

/// Settings come in the printer's order, and any may be left out.
class ModuleParser : SettingsParser {
public:
  explicit ModuleParser(const std::shared_ptr<const SourceFile> &source) : SettingsParser(source) {}

  Module module() {
    Module module{target()};
    if (reader.accept("workspace"))
      module.workspaceElements = reader.integer();
    module.persistent = reader.accept("persistent");
    if (module.persistent && reader.accept("keeps"))
      module.keptFloats = reader.integer();
    while (reader.accept("buffer"))
      module.buffers.push_back(buffer());
    while (reader.accept("kernel"))
      module.kernels.push_back(kernel());
    if (!reader.atEnd())
      reader.failExpecting(module.kernels.empty() ? "'buffer' or 'kernel'" : "'kernel'");
    return module;
  }

private:
  using Variables = std::map<std::string, Type>;

  int64_t extent() {
    reader.expect("[");
    int64_t value = reader.integer();
    reader.expect("]");
    return value;
  }

  Buffer buffer() {
    Buffer buffer{reader.name(), extent()};
    expectWord(roleNames, buffer.role);
    if (reader.accept("at"))
      buffer.offset = reader.integer();
    acceptWord(elementTypeNames, buffer.type);
    setting("layout", buffer.layout);
    if (acceptKey("surplus"))
      buffer.surplus = reader.integer();
    if (acceptKey("shape"))
      list("[", "]", [&] { buffer.storage.savedShape.push_back(reader.integer()); });
    if (acceptKey("fill"))
      buffer.storage.fill = reader.real();
    if (acceptKey("bound"))
      buffer.storage.bound = reader.real();
    if (reader.accept("initializer"))
      buffer.storage.initializer = reader.string();
    return buffer;
  }

  Kernel kernel() {
    Kernel kernel{reader.name()};
    list("(", ")", [&] { kernel.arguments.push_back(reader.name()); });
    acceptWord(directionNames, kernel.direction);
    if (acceptKey("operators"))
      list("[", "]", [&] { kernel.operators.push_back(reader.string()); });
    setting("blocks", kernel.blocks);
    setting("threads", kernel.threads);
    setting("cluster", kernel.cluster);
    setting("resident", kernel.resident);
    setting("shared", kernel.sharedBytes);
    setting("bytes", kernel.bytes);
    setting("flops", kernel.flops);
    kernel.overlapsPrevious = reader.accept("overlaps");
    if (acceptKey("same_as"))
      kernel.sameAs = reader.name();
    kernel.body = body({}, 0);
    return kernel;
  }

  std::vector<Statement> body(Variables variables, int depth) {
    if (depth > maxNesting)
      failAt(reader.location(), "statements may be nested at most {} deep", maxNesting);
    std::vector<Statement> statements;
    reader.expect("{");
    while (!reader.accept("}"))
      statements.push_back(statement(variables, depth));
    return statements;
  }

  Statement statement(Variables &variables, int depth) {
    if (reader.at("//")) {
      std::string line = reader.restOfLine();
      return {Kind::Comment, llvm::StringRef(line).ltrim('/').trim().str()};
    }
    if (reader.peek().kind != IrToken::Kind::Name)
      reader.failExpecting("a statement or '}'");
    std::string word = reader.name();
    if (word == "for" && !reader.at("["))
      return loop(variables, depth);
    if (word == "if" && !reader.at("[")) {
      Statement s{Kind::If, "", {reader.expression(variables)}};
      s.body = body(variables, depth + 1);
      return s;
    }
    Statement s = simpleStatement(word, variables);
    reader.expect(";");
    return s;
  }

  Statement loop(Variables variables, int depth) {
    Statement s{Kind::For, reader.name()};
    for (const char *bound : {"from", "to"}) {
      reader.expect(bound);
      s.args.push_back(reader.expression(variables));
    }
    s.extent = reader.accept("by") ? reader.integer() : 1;
    acceptWord(loops, s.loop);
    variables.erase(s.name);
    s.body = body(std::move(variables), depth + 1);
    return s;
  }

  Statement simpleStatement(const std::string &word, Variables &variables) {
    if (reader.accept("[")) {
      Expr index = reader.expression(variables);
      reader.expect("]");
      reader.expect("=");
      return {Kind::Store, word, {index, reader.expression(variables)}};
    }
    if (word == "let") {
      Statement s{Kind::Let, reader.name()};
      reader.expect("=");
      s.args = {reader.expression(variables)};
      s.predicated = reader.accept("predicated");
      variables[s.name] = s.args[0]->type;
      return s;
    }
    if (word == "registers" || word == "shared") {
      Statement s{word == "shared" ? Kind::Shared : Kind::Registers, reader.name(), {}, extent()};
      acceptWord(elementTypeNames, s.type);
      if (s.kind == Kind::Registers)
        return s;
      reader.expect("at");
      s.offset = reader.integer();
      if (reader.accept("cluster_sum"))
        list("(", ")", [&] { s.args.push_back(reader.expression(variables)); });
      return s;
    }
    Statement s{Kind::Intrinsic, word};
    list("(", ")", [&] { s.args.push_back(reader.expression(variables)); });
    return s;
  }
};

} // namespace

std::string printStatement(const Statement &s) {
  auto arg = [&](size_t i) { return printExpr(s.args.at(i)); };
  auto arguments = [&] { return joined(s.args, [](const Expr &e) { return printExpr(e); }); };
  std::string type = s.type == ElementType::F32 ? "" : formatted(" {}", typeName(s.type));
  switch (s.kind) {
  case Kind::Comment:
    return "// " + llvm::join(llvm::split(s.name, '\n'), " ");
  case Kind::Let:
    return formatted("let {} = {}{};", s.name, arg(0), s.predicated ? " predicated" : "");
  case Kind::Registers:
    return formatted("registers {}[{}]{};", s.name, s.extent, type);
  case Kind::Shared:
    return formatted("shared {}[{}]{} at {}{};", s.name, s.extent, type, s.offset,
                     s.args.empty() ? "" : " cluster_sum(" + arguments() + ")");
  case Kind::Store:
    return formatted("{}[{}] = {};", s.name, arg(0), arg(1));
  case Kind::For:
    return formatted("for {} from {} to {}{}{} {{", s.name, arg(0), arg(1),
                     s.extent == 1 ? "" : formatted(" by {}", s.extent),
                     s.loop == Statement::Loop::Serial ? ""
                                                       : formatted(" {}", wordFor(loops, s.loop)));
  case Kind::If:
    return formatted("if ({}) {{", arg(0));
  default:
    return formatted("{}({});", s.name, arguments());
  }
}

std::vector<ElementType> argumentTypes(const Kernel &kernel, const Module &module) {
  std::vector<ElementType> types(kernel.arguments.size());
  for (const Buffer &buffer : module.buffers)
    if (auto found = std::ranges::find(kernel.arguments, buffer.name);
        isHalf(buffer.type) && found != kernel.arguments.end())
      types[found - kernel.arguments.begin()] = buffer.type;
  return types;
}

std::string printModule(const Module &module) {
  std::string text =
      formatted("{}\nworkspace {}\n", printTarget(module.target), module.workspaceElements);
  if (module.persistent)
    text += module.keptFloats > 0 ? formatted("persistent keeps {}\n", module.keptFloats)
                                  : "persistent\n";
  for (const Buffer &buffer : module.buffers)
    text += printBuffer(buffer);
  for (const Kernel &kernel : module.kernels)
    text += printKernel(kernel);
  return text;
}

Module parseModule(const std::shared_ptr<const SourceFile> &source) {
  return ModuleParser(source).module();
}

} // namespace fusec
