// ONNX export, and fusec import. The work is done by the built-in scripts of python/onnx-scripts,
// on the official Python package, so the program itself needs neither libonnx nor protobuf.
#include "ir/graph/Task.h"
#include "runtime/files/Python.h"
#include "runtime/train/Prediction.h"
#include "tools/fusec/Export.h"
#include "tools/fusec/GraphJson.h"
#include "tools/fusec/Options.h"
#include "tools/fusec/Report.h"
#include "tools/fusec/Terminal.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Path.h>

#include <algorithm>
#include <cmath>

namespace cl = llvm::cl;
namespace fs = llvm::sys::fs;
namespace json = llvm::json;

namespace fusec {
namespace {

void runScript(const TemporaryFolder &folder, const std::vector<std::string> &arguments) {
  runPythonScripts("python/onnx-scripts/main.py", folder, arguments,
                   "ONNX needs Python 3.10 or newer with the package onnx");
}

/// `examples` has a row for each sample under each input's name. The targets are left out.
Samples samplesOf(const Graph &model, const SavedTensors &examples) {
  DataRequest request = dataRequest(model);
  Samples samples{request.shape, model.recipe.batch};
  samples.fields.resize(samples.count * request.recordSize());
  for (const Node &node : model.nodes) {
    if (node.op == Op::Target)
      samples.missing.push_back(fieldName(node));
    if (node.op != Op::Input)
      continue;
    const SavedTensor &rows = examples.tensors.at(fieldName(node));
    if (!isInRecord(node))
      samples.reals = rows.values;
    for (int64_t i = 0; isInRecord(node) && i < samples.count; ++i)
      std::copy_n(&rows.values[i * rows.shape[1]], rows.shape[1],
                  &samples.fields[i * request.recordSize() + node.integer("offset")]);
  }
  return samples;
}

/// Runs an imported model on the CPU, and compares its outputs with those in `examples`, which go
/// by number. The tolerance is relative to an output's largest value.
void checkImport(const std::shared_ptr<const SourceFile> &source, const SavedTensors &weights,
                 const SavedTensors &examples, const std::string &path) {
  ModelOptions options;
  options.batch = examples.tensors.at("0").shape[0];
  Graph model = parseModel(source, options);
  std::unique_ptr<Device> device = openCpuDevice();
  Predictions predictions =
      predictOutputs(*device, model, {device->target}, weights, path, samplesOf(model, examples));
  constexpr double leastScale = 0.01; // Below it, an output may be all rounding errors.
  double worst = 0;
  for (size_t output = 0; output < predictions.outputs.size(); ++output) {
    const std::vector<float> &own = predictions.outputs[output].second.values;
    const std::vector<float> &expected = examples.tensors.at(std::to_string(output)).values;
    if (own.size() != expected.size())
      fail("cannot import {}: output {} would have {} values, where ONNX Runtime gives {}", path,
           output + 1, own.size(), expected.size());
    double gap = 0, scale = leastScale;
    for (size_t i = 0; i < own.size(); ++i)
      if (std::isfinite(expected[i])) {
        gap = std::isnan(own[i]) ? HUGE_VAL : std::max<double>(gap, std::abs(own[i] - expected[i]));
        scale = std::max<double>(scale, std::abs(expected[i]));
      }
    if (gap > scale * std::stod(examples.metadata.at("tolerance")))
      fail("cannot import {}: on random samples, output {} would be {:.3g} from ONNX Runtime's, "
           "whose values reach {:.3g}; --no-check writes the model all the same",
           path, output + 1, gap, scale);
    worst = std::max(worst, gap);
  }
  printDiagnostic(formatted("checked against ONNX Runtime: the outputs are within {:.1g}", worst));
}

/// --shape, with blanks between the sizes.
std::string sampleSizes(const Option<std::string> &shape) {
  llvm::SmallVector<llvm::StringRef> sizes;
  if (shape.given())
    llvm::StringRef(*shape).split(sizes, 'x');
  for (llvm::StringRef text : sizes)
    if (int size = 0; text.getAsInteger(10, size) || size < 1)
      throw UsageError("--shape takes the sizes of one sample, such as 3x32x32");
  return llvm::join(sizes, " ");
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
  Option<std::string> shape("shape", "CxHxW",
                            "The sizes of a sample, if the file leaves them open");
  Option<bool> values("values", "", "The output is numbers to predict, not scores of classes");
  Option<bool> noCheck("no-check", "", "Do not compare the result with ONNX Runtime");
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
  std::vector<std::string> arguments{"import", input, weightsPath, sampleSizes(shape)};
  if (*values)
    arguments.emplace_back("values");
  if (!*noCheck)
    arguments.emplace_back("check");
  runScript(folder, arguments);
  std::string text = readFile(folder / "model.cnn");
  auto source = makeSource(input + " as a model", text);
  SavedTensors weights = weightsFor(parseModel(source), readSafetensors(folder / "weights"), input);
  if (fs::exists(folder / "examples"))
    checkImport(source, weights, readSafetensors(folder / "examples"), input);
  writeSafetensors(weightsPath, weights);
  writeFile(modelPath, text);
  printDiagnostic(formatted("wrote {} and {}", modelPath, weightsPath));
  return 0;
}

} // namespace fusec
