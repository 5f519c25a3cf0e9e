// Images and labels in the host's memory.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fusec {

struct ImageShape {
  int64_t channels = 0, height = 0, width = 0;
  [[nodiscard]] int64_t size() const { return channels * height * width; }
  bool operator==(const ImageShape &) const = default;
};

struct Samples {
  ImageShape shape;
  int64_t count = 0;
  std::vector<uint8_t> pixels;    ///< [sample][c][h][w]; empty when `reals` holds the images.
  std::vector<float> reals;       ///< On the scale where 255 is 1, for data that is not 8-bit.
  std::vector<int32_t> labels;    ///< Empty when the samples have none.
  std::vector<std::string> names; ///< Of the image files, if that is where they came from.
  std::vector<std::string> notes; ///< From loadSamples(), for the user: that images were resized.
  std::vector<std::string> classNames; ///< From loadSamples(), as in Dataset.
};

struct Dataset {
  Samples train, test;
  std::string description;             ///< What was read, from where.
  std::vector<std::string> notes;      ///< What the user should know, such as a hold-out.
  std::vector<std::string> classNames; ///< Empty when the classes are only numbered.
};

/// What the model takes. It settles ambiguous layouts, and the data is checked against it.
struct DataRequest {
  ImageShape shape;
  int64_t classes = 0;
  uint64_t seed = 0;                   ///< For the hold-out of a set without a test split.
  std::vector<std::string> classNames; ///< Those that the model was trained with, if known.
};

/// Reads a folder, a file or a named set, and finds the format from the content.
Dataset loadDataset(const std::string &pathOrName, const DataRequest &request);

/// Reads what is to be classified: an image, a folder of images, or a data set's test split.
Samples loadSamples(const std::string &pathOrName, const DataRequest &request);

} // namespace fusec
