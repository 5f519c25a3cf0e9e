// ONNX export, and fusec import. The work is done by the built-in scripts of python/onnx-scripts,
// on the official Python package, so the program itself needs neither libonnx nor protobuf.
#include "ir/graph/Task.h"
#include "runtime/files/Python.h"
#include "tools/fusec/Export.h"
#include "tools/fusec/GraphJson.h"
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

} // namespace

std::string exportOnnx(const Graph &model, const SavedTensors &weights) {
  TemporaryFolder folder;
  json::Object description = graphJson(model);
  description["classifies"] = isClassifier(model);
  json::Array outputs;
  for (const Graph::Output &output : model.outputs)
    outputs.push_back(json::Array{output.name.substr(output.name.find('.') + 1), output.value});
  description["outputs"] = std::move(outputs);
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
