// A segmenter's predictions as image files.
#pragma once

#include "runtime/train/Prediction.h"

namespace fusec {

/// Writes a palette PNG of class numbers for each sample, named after its image.
class MaskWriter {
public:
  /// Throws an Error unless the model's first output has scores of classes for each pixel.
  MaskWriter(const Graph &model, std::string folder);

  /// Names the masks of an input. Throws an Error if two would be one file, or one would be an
  /// input.
  void add(const std::string &input, const Samples &samples);
  /// The samples must be those of the next call of add() that has not been written.
  void write(Predictor &predictor, const Samples &samples);

  std::vector<std::string> paths;

private:
  std::string folder, output;
  Shape shape;
  std::map<std::string, std::string> sources; ///< By path.
  size_t written = 0;
};

} // namespace fusec
