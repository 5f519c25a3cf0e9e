// fusec predict, for outputs that are numbers and not classes.
#pragma once

#include "runtime/train/Prediction.h"

namespace fusec {

/// The outputs for all of the command's inputs, one after another.
class OutputTable {
public:
  void add(const std::string &input, const Samples &samples, Predictions predictions);

  /// To the files that are named, and else to standard output, which is also the CSV file "-".
  void report(const std::string &arrays, const std::string &csv, const std::string &json) const;

private:
  /// A row for each sample, and a column for each element.
  [[nodiscard]] std::vector<std::vector<std::string>> rows() const;
  /// Whether the rows can be read on a terminal.
  [[nodiscard]] bool isNarrow() const;
  /// The loss and metrics, over the samples that have targets.
  [[nodiscard]] std::string summary() const;
  void writeJson(const std::string &path) const;

  std::vector<std::string> names;
  std::vector<std::pair<std::string, SavedTensor>> outputs;
  std::map<std::string, double> sums;
  int64_t scored = 0;
};

} // namespace fusec
