// fusec predict: classifies images with a forward-only plan.
#include "ir/graph/Task.h"
#include "runtime/files/Files.h"
#include "runtime/report/Masks.h"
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
  std::map<std::pair<int, int>, int64_t> confusion; ///< By label and predicted class.
  int64_t labelled = 0, right = 0;
  double lossSum = 0;

  /// `scores` are those of the samples from `first` on.
  void add(const std::string &input, const Samples &samples, int64_t first, const Scores &scores);
  /// [label][predicted]
  [[nodiscard]] std::vector<std::vector<int64_t>> matrix() const;
  [[nodiscard]] double accuracy() const {
    return static_cast<double>(right) / static_cast<double>(labelled);
  }
  [[nodiscard]] double loss() const { return lossSum / static_cast<double>(labelled); }
};

void Results::add(const std::string &input, const Samples &samples, int64_t first,
                  const Scores &scores) {
  for (int64_t row = 0; row < std::ssize(scores.logits) / scores.classes; ++row) {
    int64_t i = first + row;
    int best = scores.best(row);
    Prediction prediction{samples.names.empty() ? formatted("{}[{}]", input, i) : samples.names[i],
                          best, std::exp(scores.logProbability(row, best)), std::nullopt};
    if (!std::isfinite(prediction.probability))
      fail("the scores of {} are not finite; check the weights", prediction.input);
    if (!samples.labels.empty()) {
      int label = samples.labels[i];
      prediction.label = label;
      ++confusion[{label, best}];
      ++labelled;
      right += best == label;
      lossSum -= scores.logProbability(row, label);
    }
    predictions.push_back(std::move(prediction));
  }
}

std::vector<std::vector<int64_t>> Results::matrix() const {
  std::vector counts(classNames.size(), std::vector<int64_t>(classNames.size()));
  for (const auto &[pair, count] : confusion)
    counts.at(pair.first)[pair.second] = count;
  return counts;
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

void printCommonestMistakes(const Results &results) {
  constexpr size_t mostRows = 20;
  std::multimap<int64_t, std::pair<int, int>, std::greater<>> mistakes;
  for (const auto &[pair, count] : results.confusion)
    if (pair.first != pair.second)
      mistakes.emplace(count, pair);
  std::vector<std::vector<std::string>> rows{{"samples", "label", "predicted"}};
  for (const auto &[count, pair] : mistakes)
    if (rows.size() <= mostRows)
      rows.push_back(
          {std::to_string(count), results.classNames[pair.first], results.classNames[pair.second]});
  if (mistakes.empty())
    return;
  printLine("\nThe commonest mistakes:");
  printTable(rows, "rll", 2);
}

void printConfusion(const Results &results) {
  constexpr size_t mostClasses = 32; // That a terminal has room for.
  if (results.classNames.size() > mostClasses)
    return printCommonestMistakes(results);
  std::vector<std::vector<int64_t>> matrix = results.matrix();
  std::vector<std::vector<std::string>> rows{{""}};
  for (size_t label = 0; label < matrix.size(); ++label) {
    rows[0].push_back(results.classNames[label]);
    rows.push_back({results.classNames[label]});
    for (int64_t count : matrix[label])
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
    constexpr size_t mostClasses = 1000; // Beyond it, the matrix would dwarf the predictions.
    if (results.classNames.size() <= mostClasses)
      report["confusion"] = results.matrix();
  }
  return report;
}

/// The weights and the samples, read as those of training were.
struct PredictInputs {
  PredictInputs(const LoadedModel &model, DataRequest asked, const Outputs &outputs,
                SavedTensors saved, const std::string &weightsPath,
                const std::vector<std::string> &paths)
      : weightsPath(weightsPath), paths(paths), weights(std::move(saved)),
        request(withRecordedData(std::move(asked), weights.metadata)) {
    for (const std::string &path : paths) {
      loaded.push_back(loadSamples(path, request));
      outputs.spare("the data", loaded.back().files);
      for (const std::string &note : loaded.back().notes)
        printNote(note);
      checkPredictable(model.graph, loaded.back());
    }
  }

  void loadInto(Predictor &predictor, bool withNotes = true) const {
    for (const std::string &name : predictor.load(weights, weightsPath))
      if (withNotes && !weights.metadata.contains("fusec_checkpoint"))
        printNote(formatted("{} holds '{}', which this model does not use", weightsPath, name));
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
  std::map<bool, Predictor> predictors; // By whether the samples have their targets.
  for (size_t i = 0; i < inputs.paths.size(); ++i) {
    const Samples &samples = inputs.loaded[i];
    bool judges = hasTargets(model.graph, samples);
    auto [place, isNew] = predictors.try_emplace(judges, *opened.device, model.graph,
                                                 PlanOptions{opened.target(), model.fuse}, judges);
    if (isNew)
      inputs.loadInto(place->second, /*withNotes=*/i == 0);
    table.add(inputs.paths[i], samples, place->second.predict(samples));
  }
  return table;
}

void writeMasks(const OpenedDevice &opened, const LoadedModel &model, const PredictInputs &inputs,
                const std::string &folder) {
  MaskWriter writer(model.graph, folder);
  for (size_t i = 0; i < inputs.paths.size(); ++i)
    writer.add(inputs.paths[i], inputs.loaded[i]);
  Predictor predictor(*opened.device, model.graph, {opened.target(), model.fuse}, /*judges=*/false);
  inputs.loadInto(predictor);
  for (const Samples &samples : inputs.loaded)
    writer.write(predictor, samples);
  printDiagnostic(formatted("wrote {} to {}", counted(std::ssize(writer.paths), "mask"), folder));
}

Results predict(const OpenedDevice &opened, const LoadedModel &model, const PredictInputs &given) {
  int64_t classes = model.graph[model.graph.outputs[0].value].shape[1].size;
  Predictor predictor(*opened.device, model.graph, {opened.target(), model.fuse}, /*judges=*/false);
  given.loadInto(predictor);
  Results results{savedClassNames(given.weights.metadata, classes)};
  for (size_t i = 0; i < given.paths.size(); ++i) {
    const Samples &samples = given.loaded[i];
    if (given.request.classNames.empty() && std::ssize(samples.classNames) == classes)
      results.classNames = samples.classNames;
    predictor.run(samples, [&](int64_t first, int64_t, Logs logs) {
      results.add(given.paths[i], samples, first, {classes, std::move(logs.at("logits"))});
    });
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
  Option<std::string> masks("masks", "folder",
                            "Write a segmenter's classes as a PNG for each sample");
  ForceFlag force;
  invocation.parse();
  std::vector<std::string> inputs(operands.begin(), operands.end());
  if (data.given())
    inputs.push_back(*data);
  if (!load.given() || inputs.empty())
    throw UsageError("predict needs --load FILE, and images, folders or data sets to classify");
  if (masks.given() && masks.empty())
    throw UsageError("--masks needs a folder");
  deviceFlags.validate(invocation);
  SavedTensors weights = resultOf(readSafetensors(*load));
  LoadedModel model = *force ? modelFlags.load(path) : modelFlags.loadTrained(path, weights, *load);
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
  PredictInputs given(model, dataFlags.applyTo(dataRequest(model.graph)), outputs,
                      std::move(weights), *load, inputs);
  if (masks.given()) {
    writeMasks(device, model, given, *masks);
    if (!arrays.given() && !csv.given() && !json.given())
      return 0;
  }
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
