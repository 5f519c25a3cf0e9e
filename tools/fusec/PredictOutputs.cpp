#include "tools/fusec/PredictOutputs.h"

#include "runtime/files/Files.h"
#include "runtime/files/Numpy.h"
#include "tools/fusec/Report.h"
#include "tools/fusec/Terminal.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <cmath>

namespace fusec {

void OutputTable::add(const std::string &input, const Samples &samples, Predictions predictions) {
  size_t before = names.size();
  for (int64_t i = 0; i < samples.count; ++i)
    names.push_back(samples.names.empty() ? formatted("{}[{}]", input, i) : samples.names[i]);
  for (const auto &[name, tensor] : predictions.outputs)
    for (size_t i = 0; i < tensor.values.size(); ++i)
      if (!std::isfinite(tensor.values[i]))
        fail("'{}' is not finite for {}; check the weights", name,
             names[before + i / (tensor.values.size() / samples.count)]);
  if (before == 0)
    outputs = std::move(predictions.outputs);
  else
    for (auto [all, more] : llvm::zip(outputs, predictions.outputs)) {
      all.second.shape[0] += samples.count;
      llvm::append_range(all.second.values, more.second.values);
    }
  if (!predictions.figures)
    return;
  scored += samples.count;
  predictions.figures->metrics["loss"] = predictions.figures->loss;
  for (const auto &[name, value] : predictions.figures->metrics)
    sums[name] += value * static_cast<double>(samples.count);
}

void OutputTable::report(const std::string &arrays, const std::string &csv,
                         const std::string &json) const {
  if (!arrays.empty())
    writeFile(arrays,
              arrays.ends_with(".npy") ? serializeNpy(outputs[0].second) : serializeNpz(outputs));
  if (!json.empty())
    writeJson(json);
  if (!csv.empty()) {
    std::string text;
    for (std::vector<std::string> &row : rows()) {
      row[0] = csvField(row[0]);
      text += llvm::join(row, ",") + "\n";
    }
    csv == "-" ? printText(text) : writeFile(csv, text);
  } else if (arrays.empty() && json.empty() && isNarrow()) {
    std::vector<std::vector<std::string>> table = rows();
    printTable(table, "l" + std::string(table[0].size() - 1, 'r'));
  } else if (arrays.empty() && json.empty()) {
    printNote("the outputs are too large to show; write them with -o FILE.npz or --csv FILE");
  }
  if (scored > 0)
    csv == "-" ? printDiagnostic(summary()) : printText(summary() + "\n");
}

std::vector<std::vector<std::string>> OutputTable::rows() const {
  std::vector<std::vector<std::string>> table = {{"input"}};
  for (const std::string &name : names)
    table.push_back({name});
  for (const auto &[name, tensor] : outputs) {
    size_t width = tensor.values.size() / names.size();
    for (size_t i = 0; i < width; ++i)
      table[0].push_back(width == 1 ? name : name + std::to_string(i));
    for (size_t i = 0; i < tensor.values.size(); ++i)
      table[1 + i / width].push_back(formatted("{}", tensor.values[i]));
  }
  return table;
}

bool OutputTable::isNarrow() const {
  constexpr size_t mostColumns = 16;
  size_t columns = 0;
  for (const auto &[name, tensor] : outputs)
    columns += tensor.values.size() / names.size();
  return columns <= mostColumns;
}

std::string OutputTable::summary() const {
  std::string text;
  for (const auto &[name, sum] : sums)
    text += formatted("{} {:.4g}, ", name, sum / static_cast<double>(scored));
  return text + "over " + counted(scored, "sample");
}

void OutputTable::writeJson(const std::string &path) const {
  namespace json = llvm::json;
  json::Array inputs;
  for (const std::string &name : names)
    inputs.push_back(json::isUTF8(name) ? name : json::fixUTF8(name));
  json::Object tensors, report;
  for (const auto &[name, tensor] : outputs)
    tensors[name] = json::Object{{"shape", tensor.shape}, {"values", tensor.values}};
  for (const auto &[name, sum] : sums)
    report[name] = std::isfinite(sum) ? json::Value(sum / static_cast<double>(scored)) : nullptr;
  report["inputs"] = std::move(inputs);
  report["outputs"] = std::move(tensors);
  fusec::writeJson(path, std::move(report));
}

} // namespace fusec
