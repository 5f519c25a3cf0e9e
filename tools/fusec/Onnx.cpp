// ONNX export, and fusec import. The work is done by the built-in scripts of python/onnx-scripts,
// on the official Python package, so the program itself needs neither libonnx nor protobuf.
#include "codegen/export/Parts.h"
#include "ir/graph/Formula.h"
#include "ir/graph/Ops.h"
#include "runtime/files/Python.h"
#include "tools/fusec/Export.h"
#include "tools/fusec/Options.h"
#include "tools/fusec/Report.h"
#include "tools/fusec/Terminal.h"

#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Path.h>

namespace cl = llvm::cl;
namespace fs = llvm::sys::fs;
namespace json = llvm::json;

namespace fusec {
namespace {

void runScript(const TemporaryFolder &folder, const std::vector<std::string> &arguments) {
  runPythonScripts("python/onnx-scripts/main.py", folder, arguments,
                   "ONNX needs Python 3.10 or newer with the package onnx");
}

json::Object describe(const Graph &graph);

json::Object describe(const Shape &shape) {
  json::Array axes, sizes;
  for (const Axis &axis : shape) {
    axes.push_back(axis.name);
    sizes.push_back(axis.size);
  }
  return json::Object{{"axes", std::move(axes)}, {"sizes", std::move(sizes)}};
}

json::Object describe(const Expr &e) {
  // In the order of Prim and of Type.
  static constexpr const char *prims[] = {
      "number", "number", "index", "load",       "add",   "sub", "mul", "div",
      "mod",    "neg",    "less",  "less_equal", "equal", "and", "or",  "select"};
  static constexpr const char *types[] = {"int", "float", "bool"};
  json::Array args;
  for (const Expr &arg : e->args)
    args.push_back(describe(arg));
  return json::Object{
      {"op", e->prim == Prim::Call ? e->name : prims[static_cast<int>(e->prim)]},
      {"type", types[static_cast<int>(e->type)]},
      {"name", e->name},
      {"input", e->prim == Prim::Load ? loadedNode(e) : -1},
      {"value", formatted("{}", static_cast<double>(e->integer) + e->real)}, // JSON lacks inf.
      {"args", std::move(args)}};
}

json::Object describe(const Formula &formula) {
  json::Object entry = describe(formula.reduction);
  entry["body"] = describe(formula.body);
  entry["combiner"] = std::string(combinerNames[static_cast<int>(formula.combiner)]);
  entry["product"] = isProduct(formula);
  entry["scale"] = formula.scale;
  return entry;
}

json::Object describe(const Graph &graph, NodeId id) {
  const Node &node = graph[id];
  json::Object attributes, entry = describe(node.shape);
  entry["op"] = calleeOf(node);
  entry["name"] = node.name;
  entry["inputs"] = json::Array(node.inputs);
  if (node.op == Op::Uniform)
    entry["line"] = node.location.line();
  for (const auto &[key, value] : node.attributes)
    if (const auto *number = std::get_if<double>(&value))
      attributes[key] = *number;
    else if (!std::holds_alternative<std::string>(value))
      attributes[key] = json::Array(numbersOf(value));
    else if (key == "over" && !isCall(node))
      attributes[key] = json::Array(splitAxes(node.text(key)));
  entry["attributes"] = std::move(attributes);
  if (node.formula)
    entry["formula"] = describe(*node.formula);
  if (!isCall(node) || exports::isPlainLayer(graph, node))
    return entry;

  std::string callee = calleeOf(node);
  exports::Part part = exports::extractPart(graph, {id});
  for (Node &inner : part.graph.nodes)
    if (inner.role == Role::Argument)
      inner.name.clear();
    else
      inner.name = node.name + (inner.name.starts_with(callee) ? inner.name.substr(callee.size())
                                                               : "." + inner.name);
  entry["body"] = describe(part.graph);
  entry["arguments"] = json::Array(part.inputs);
  return entry;
}

/// A Call also holds its expansion, whose arguments are the Stored nodes without a name.
json::Object describe(const Graph &graph) {
  json::Array nodes;
  for (const std::set<std::string> &axes : exports::findBatchAxes(graph)) {
    json::Object entry = describe(graph, static_cast<NodeId>(nodes.size()));
    entry["batch"] = json::Array(axes);
    nodes.push_back(std::move(entry));
  }
  return json::Object{{"nodes", std::move(nodes)}, {"result", graph.outputs[0].value}};
}

} // namespace

std::string exportOnnx(const Graph &model, const SavedTensors &weights) {
  TemporaryFolder folder;
  json::Object description = describe(model);
  description["version"] = FUSEC_VERSION;
  writeJson(folder / "model.json", std::move(description));
  writeSafetensors(folder / "weights", weights);
  runScript(folder, {"export"});
  return readFile(folder / "model.onnx");
}

int importCommand(const Invocation &invocation) {
  cl::opt<std::string> input(cl::Positional, cl::Required, cl::desc("NET.onnx"));
  Option<std::string> output("o", "file", "The model file to write");
  Option<std::string> save("save", "file",
                           "The weights to write (default: beside it, as .safetensors)");
  invocation.parse();
  if (!output.given())
    throw UsageError("import needs -o MODEL");
  std::string modelPath = outputPath(output), weightsPath = outputPath(save);
  if (!save.given()) {
    llvm::SmallString<128> beside(modelPath);
    llvm::sys::path::replace_extension(beside, "safetensors");
    checkWritable(weightsPath = std::string(beside));
  }
  if (modelPath == weightsPath || fs::equivalent(modelPath, input) ||
      fs::equivalent(weightsPath, input))
    throw UsageError("the input, the model and its weights need three different files");

  TemporaryFolder folder;
  runScript(folder, {"import", input, weightsPath});
  std::string text = readFile(folder / "model.cnn");
  Graph model = parseModel(makeSource(input + " as a model", text));
  writeSafetensors(weightsPath, weightsFor(model, readSafetensors(folder / "weights"), input));
  writeFile(modelPath, text);
  printDiagnostic(formatted("wrote {} and {}", modelPath, weightsPath));
  return 0;
}

} // namespace fusec
