// ONNX export, and fusec import. The work is done by the built-in scripts of python/onnx-scripts,
// on the official Python package, so the program itself needs neither libonnx nor protobuf.
#include "codegen/export/Parts.h"
#include "ir/graph/Ops.h"
#include "ir/support/Embedded.h"
#include "runtime/device/Host.h"
#include "runtime/files/Files.h"
#include "tools/fusec/Export.h"
#include "tools/fusec/Options.h"
#include "tools/fusec/Report.h"
#include "tools/fusec/Terminal.h"

#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Path.h>
#include <llvm/Support/Program.h>

namespace cl = llvm::cl;
namespace fs = llvm::sys::fs;
namespace json = llvm::json;

namespace fusec {
namespace {

std::string findPython() {
  std::string chosen = environment("FUSEC_PYTHON");
  // Where pip installed the program into a virtual environment, that one's Python comes first.
  std::string folder = llvm::sys::path::parent_path(fs::getMainExecutable("fusec", nullptr)).str();
  if (chosen.empty() && fs::exists(folder + "/../pyvenv.cfg") && fs::exists(folder + "/python3"))
    return folder + "/python3";
  auto path = llvm::sys::findProgramByName(chosen.empty() ? "python3" : chosen);
  if (!path || !fs::can_execute(*path))
    fail("ONNX needs Python 3.10 or newer with the package onnx, but {} was not found; install "
         "both, or set $FUSEC_PYTHON to a Python that has it",
         chosen.empty() ? "python3" : "$FUSEC_PYTHON, '" + chosen + "',");
  return *path;
}

/// Runs main.py on the files in `folder`. It prints its own notes, and leaves an error in a file.
void runScript(const TemporaryFolder &folder, const std::vector<std::string> &arguments) {
  for (const EmbeddedFile &file : embeddedFiles())
    if (file.path.starts_with("python/onnx-scripts/"))
      writeFile(folder / llvm::sys::path::filename(file.path).str(), file.text);
  std::string python = findPython(), script = folder / "main.py", problem;
  std::vector<llvm::StringRef> words{python, script, folder.path()};
  words.insert(words.end(), arguments.begin(), arguments.end());
  int status = llvm::sys::ExecuteAndWait(python, words, {}, {}, 0, 0, &problem);
  if (fs::exists(folder / "error"))
    fail("{}", readFile(folder / "error"));
  if (status != 0)
    fail("{} failed: {}", python, status < 0 ? problem : formatted("exit status {}", status));
}

json::Object describe(const Graph &graph);

json::Object describe(const Graph &graph, NodeId id) {
  const Node &node = graph[id];
  json::Object attributes, entry{{"op", calleeOf(node)},
                                 {"name", node.name},
                                 {"inputs", json::Array(node.inputs)},
                                 {"axes", exports::lettersOf(node.shape)}};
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
