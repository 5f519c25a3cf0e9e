// fusec predict: classifies images with a forward-only plan.
#include "ir/graph/Task.h"
#include "runtime/files/Files.h"
#include "runtime/train/Compile.h"
#include "runtime/train/Evaluation.h"
#include "runtime/train/Provenance.h"
#include "runtime/train/Weights.h"
#include "tools/fusec/DataFlags.h"
#include "tools/fusec/Outputs.h"
#include "tools/fusec/PredictOutputs.h"
#include "tools/fusec/Report.h"
#include "tools/fusec/Terminal.h"

#include <llvm/ADT/StringExtras.h>

#include <cmath>

namespace cl = llvm::cl;
namespace json = llvm::json;

namespace fusec {
namespace {

struct Prediction {
  std::string input;
  int predicted;
  double probability;
  std::optional<int> label;
};

struct Results {
  std::vector<std::string> classNames;
  std::vector<Prediction> predictions;
  std::vector<std::vector<int64_t>> confusion; ///< [label][predicted]
  int64_t labelled = 0, right = 0;
  double lossSum = 0;

  void add(const std::string &input, const Samples &samples, const Scores &scores);
  [[nodiscard]] double accuracy() const {
    return static_cast<double>(right) / static_cast<double>(labelled);
  }
  [[nodiscard]] double loss() const { return lossSum / static_cast<double>(labelled); }
};

void Results::add(const std::string &input, const Samples &samples, const Scores &scores) {
  for (int64_t i = 0; i < samples.count; ++i) {
    int best = scores.best(i);
    Prediction prediction{samples.names.empty() ? formatted("{}[{}]", input, i) : samples.names[i],
                          best, std::exp(scores.logProbability(i, best)), std::nullopt};
    if (!std::isfinite(prediction.probability))
      fail("the scores of {} are not finite; check the weights", prediction.input);
    if (!samples.labels.empty()) {
      int label = samples.labels[i];
      prediction.label = label;
      confusion.resize(scores.classes, std::vector<int64_t>(scores.classes));
      ++confusion.at(label)[best];
      ++labelled;
      right += best == label;
      lossSum -= scores.logProbability(i, label);
    }
    predictions.push_back(std::move(prediction));
  }
}

std::vector<std::vector<std::string>> predictionRows(const Results &results) {
  std::vector<std::vector<std::string>> rows{{"input", "class", "probability"}};
  if (results.labelled > 0)
    rows[0].emplace_back("label");
  for (const Prediction &prediction : results.predictions) {
    rows.push_back({prediction.input, results.classNames[prediction.predicted],
                    formatted("{:.4f}", prediction.probability)});
    if (results.labelled > 0)
      rows.back().push_back(prediction.label ? results.classNames[*prediction.label] : "");
  }
  return rows;
}

std::string csvText(const Results &results) {
  std::string text;
  for (const std::vector<std::string> &row : predictionRows(results))
    text += llvm::join(llvm::map_range(row, csvField), ",") + "\n";
  return text;
}

std::string summary(const Results &results) {
  return formatted("accuracy {:.2f}% ({} of {}), loss {:.4f}", 100 * results.accuracy(),
                   results.right, results.labelled, results.loss());
}

void printConfusion(const Results &results) {
  std::vector<std::vector<std::string>> rows{{""}};
  for (size_t label = 0; label < results.confusion.size(); ++label) {
    rows[0].push_back(results.classNames[label]);
    rows.push_back({results.classNames[label]});
    for (int64_t count : results.confusion[label])
      rows.back().push_back(std::to_string(count));
  }
  printLine("\nConfusion matrix (a row for each label, a column for each predicted class):");
  printTable(rows, std::string(rows[0].size(), 'r'), 2);
}

json::Object resultsJson(const Results &results) {
  json::Array predictions;
  for (const Prediction &prediction : results.predictions) {
    json::Object entry{{"input", json::isUTF8(prediction.input) ? prediction.input
                                                                : json::fixUTF8(prediction.input)},
                       {"class", prediction.predicted},
                       {"probability", prediction.probability}};
    if (prediction.label)
      entry["label"] = *prediction.label;
    predictions.push_back(std::move(entry));
  }
  json::Object report{{"classes", results.classNames}, {"predictions", std::move(predictions)}};
  if (results.labelled > 0) {
    report["accuracy"] = results.accuracy();
    report["loss"] = results.loss();
    report["confusion"] = results.confusion;
  }
  return report;
}

/// The weights and the samples, read as those of training were.
struct PredictInputs {
  PredictInputs(const LoadedModel &model, DataRequest asked, const Outputs &outputs,
                const std::string &weightsPath, const std::vector<std::string> &paths)
      : weightsPath(weightsPath), paths(paths), weights(readSafetensors(weightsPath)),
        request(std::move(asked)) {
    preferAverages(weights);
    request.trainedOptions = savedDataOptions(weights);
    if (weights.metadata.contains("class.0"))
      request.classNames = savedClassNames(weights, request.classes);
    for (const std::string &path : paths) {
      loaded.push_back(loadSamples(path, request));
      outputs.spare("the data", loaded.back().files);
      for (const std::string &note : loaded.back().notes)
        printNote(note);
      checkPredictable(model.graph, loaded.back());
    }
  }

  void noteDifferences(const Graph &model, const std::vector<std::string> &unused) const {
    for (const std::string &name : unused)
      if (!weights.metadata.contains("fusec_checkpoint"))
        printNote(formatted("{} holds '{}', which this model does not use", weightsPath, name));
    if (auto difference = compareNetworks(describeNetwork(model), weights, weightsPath))
      printDiagnostic("warning: " + *difference);
  }

  std::string weightsPath;
  std::vector<std::string> paths;
  SavedTensors weights;
  DataRequest request;
  std::vector<Samples> loaded;
};

OutputTable computeOutputs(const OpenedDevice &opened, const LoadedModel &model,
                           const PredictInputs &inputs) {
  OutputTable table;
  for (size_t i = 0; i < inputs.paths.size(); ++i) {
    Predictions predictions =
        predictOutputs(*opened.device, model.graph, {opened.target(), model.fuse}, inputs.weights,
                       inputs.weightsPath, inputs.loaded[i]);
    if (i == 0)
      inputs.noteDifferences(model.graph, predictions.unused);
    table.add(inputs.paths[i], inputs.loaded[i], std::move(predictions));
  }
  return table;
}

Results predict(const OpenedDevice &opened, const LoadedModel &model, const PredictInputs &given) {
  const auto &[weightsPath, inputs, weights, request, loaded] = given;
  auto batch = static_cast<int>(model.graph.recipe.batch);
  int64_t steps = 1, classes = model.graph[model.graph.outputs[0].value].shape[1].size;
  for (const Samples &samples : loaded)
    steps = std::max(steps, (samples.count + batch - 1) / batch);

  Device &device = *opened.device;
  CompiledStep compiled = compileStep(device, predictionsOf(model.graph), StepKind::Evaluate,
                                      {opened.target(), model.fuse});
  LoadedStep step(device, std::move(compiled.plan.module),
                  {static_cast<int>(steps), nullptr, std::move(compiled.executable)});
  given.noteDifferences(model.graph, writeTensors(step, Contents::Weights, weights, weightsPath));

  Results results{savedClassNames(weights, classes)};
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (request.classNames.empty() && std::ssize(loaded[i].classNames) == request.classes)
      results.classNames = loaded[i].classNames;
    Feeder feeder(device, loaded[i], batch, Feeder::defaultBudget(device));
    results.add(inputs[i], loaded[i],
                classify(step, feeder, batch, classes, model.graph.recipe.views));
  }
  return results;
}

} // namespace

int predictCommand(const Invocation &invocation) {
  cl::opt<std::string> path(cl::Positional, cl::desc("MODEL"), cl::Required);
  cl::list<std::string> operands(cl::Positional, cl::desc("INPUT..."));
  ModelFlags modelFlags;
  DataFlags dataFlags;
  DeviceFlags deviceFlags;
  Option<std::string> load("load", "file", "The weights, from --save or --checkpoint");
  Option<std::string> data("data", "path|name", "A data set: the same as an INPUT");
  Option<std::string> csv("csv", "file", "Write the predictions as CSV; - is standard output");
  Option<std::string> json("json", "file", "Write the results as JSON");
  Option<std::string> arrays("o", "file", "Write the outputs themselves, as .npz or .npy");
  invocation.parse();
  std::vector<std::string> inputs(operands.begin(), operands.end());
  if (data.given())
    inputs.push_back(*data);
  if (!load.given() || inputs.empty())
    throw UsageError("predict needs --load FILE, and images, folders or data sets to classify");
  deviceFlags.validate(invocation);
  LoadedModel model = modelFlags.load(path);
  deviceFlags.follow(model.graph.recipe);
  bool csvToStdout = *csv == "-";
  Outputs outputs = csvToStdout ? Outputs({&json, &arrays}) : Outputs({&csv, &json, &arrays});
  if (arrays.given() && !(*arrays).ends_with(".npz") &&
      !((*arrays).ends_with(".npy") && model.graph.outputs[0].name == "output"))
    throw UsageError("-o takes an .npz file, or for a model with one output an .npy file");
  outputs.spare(model);
  outputs.spare("the weights", *load);
  std::string csvPath = csvToStdout ? "" : *csv;

  OpenedDevice device = deviceFlags.open(invocation);
  printDiagnostic("device: " + device.description());
  PredictInputs given(model, dataFlags.applyTo(dataRequest(model.graph)), outputs, *load, inputs);
  if (arrays.given() || !isClassifier(model.graph)) {
    computeOutputs(device, model, given).report(*arrays, *csv, *json);
    return 0;
  }
  Results results = predict(device, model, given);
  if (!csvPath.empty())
    writeFile(csvPath, csvText(results));
  if (json.given())
    writeJson(*json, resultsJson(results));
  if (csvToStdout)
    printText(csvText(results));
  else if (csvPath.empty())
    printTable(predictionRows(results), "llrl");

  if (results.labelled > 0 && csvToStdout) {
    printDiagnostic(summary(results));
  } else if (results.labelled > 0) {
    printConfusion(results);
    printLine("\n{}", summary(results));
  }
  return 0;
}

} // namespace fusec
