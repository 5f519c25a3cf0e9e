// The options that say how to read a data set.
#pragma once

#include "runtime/data/Dataset.h"
#include "tools/fusec/Options.h"

namespace fusec {

struct DataFlags {
  /// `request` with what these state. Throws a UsageError for a bad value.
  [[nodiscard]] DataRequest applyTo(DataRequest request) const;

  Option<double> scale{"scale", "number", "The stored value that the model sees as 1",
                       dataCategory};
  Option<std::string> layout{
      "layout", "chw|hwc",
      "Whether the channels in a flat row follow one another, or are interleaved", dataCategory};
  Option<std::string> labelColumn{"label-column", "name|number|first|last",
                                  "The column of a table that holds the labels", dataCategory};
  Option<std::string> trainSplit{"train-split", "name", "The split to train on", dataCategory};
  Option<std::string> testSplit{"test-split", "name", "The split to test with", dataCategory};
  Option<bool> resize{
      "resize", "", "Fit image files of other sizes or colours to the model's input", dataCategory};
};

} // namespace fusec
