// ONNX export, and fusec import. The work is done by the built-in scripts of python/onnx-scripts,
// on the official Python package, so the program itself needs neither libonnx nor protobuf.
#include "codegen/export/Parts.h"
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

json::Object describe(const Graph &graph, NodeId id) {
  const Node &node = graph[id];
  json::Object attributes, entry{{"op", calleeOf(node)},
                                 {"name", node.name},
                                 {"inputs", json::Array(node.inputs)},
                                 {"axes", axesOf(node.shape)}};
  for (const auto &[key, value] : node.attributes)
    if (const auto *number = std::get_if<double>(&value))
      attributes[key] = *number;
    else if (key == "over" && node.op != Op::Call)
      attributes[key] = node.text(key);
  entry["attributes"] = std::move(attributes);
  json::Array sizes;
  for (const Axis &axis : node.shape)
    sizes.push_back(axis.size);
  entry["sizes"] = std::move(sizes);
  if (node.op != Op::Call)
    return entry;

  exports::Part part = exports::extractPart(graph, {id});
  for (Node &inner : part.graph.nodes)
    if (inner.role == Role::Argument)
      inner.name.clear();
    else
      inner.name =
          node.name + (inner.name.starts_with(node.callee) ? inner.name.substr(node.callee.size())
                                                           : "." + inner.name);
  entry["body"] = describe(part.graph);
  entry["arguments"] = json::Array(part.inputs);
  return entry;
}

/// A Call also holds its expansion, whose arguments are the Stored nodes without a name.
json::Object describe(const Graph &graph) {
  json::Array nodes;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id)
    nodes.push_back(describe(graph, id));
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
