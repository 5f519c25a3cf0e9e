// The readers of single files, and what they share: samples as stored, and their scale and layout.
#pragma once

#include "ir/support/Error.h"
#include "runtime/data/FileName.h"
#include "runtime/data/Source.h"

namespace fusec::data {

/// Samples with the values of their file, until settleScale(). Labels that are text are indices
/// into `classNames`.
struct StoredSamples : Samples {
  std::string path;
  bool isUint16 = false, isScaled = false; ///< Image files have a scale each, and come scaled.
  bool isNumberedFromOne = false;          ///< Known to be, whichever labels occur.
  std::string labelColumn;                 ///< Its number, if it had to be told from the values.
  std::vector<Split> splits;               ///< Of each sample, if a column says.

  /// Sets memory aside for `count` images.
  void reserve();
  /// Values are kept as bytes for as long as they fit, and then as floats.
  void add(double value);
  void addBytes(std::string_view bytes);
};

/// What a file holds.
struct Content {
  bool hasImages = false, hasLabels = false;
};

// IDX and .npy.
Content inspectArray(const Source &source, const DataRequest &request);
StoredSamples readArray(const Source &source, const DataRequest &request);

// The binary batches of CIFAR-10 and CIFAR-100.
bool startsLikeCifar(std::string_view head, uint64_t size);
StoredSamples readCifar(const std::vector<Source> &batches, const DataRequest &request);

// CSV and its relatives.
Content inspectTable(const Source &source, const DataRequest &request);
StoredSamples readTable(const Source &source, const DataRequest &request);

/// Image files, with the class of each or of none.
StoredSamples readImages(const std::vector<Source> &files, const Names &classes,
                         const DataRequest &request);

/// Divides by `scale`. 8-bit images become bytes on whatever scale they were saved, so that each
/// form of a data set trains to the same weights.
void rescale(StoredSamples &samples, double scale);
/// Rescales all splits alike, with a note in the first. Returns the scale that new data needs, or 0
/// if these are plain images, whose usual forms are told apart without it.
double settleScale(const std::vector<StoredSamples *> &splits, const DataRequest &request);
/// Transposes each run of values that makes a matrix of this size.
void transpose(Samples &samples, int64_t rows, int64_t columns);
/// Brings the pixels from that layout into [sample][c][h][w] order.
void settleLayout(StoredSamples &samples, PixelLayout layout);

/// A label as an integer. `place` is called only to report one that is not.
int32_t wholeLabel(double value, const std::function<std::string()> &place);
/// Sets the labels and the class names from each sample's class.
void setNamedLabels(Samples &samples, const Names &names);
/// Replaces each label, be it a name or a number, by its place in `classes`.
void relabel(Samples &samples, const Names &classes, const std::string &path);
/// Moves a tenth of the samples to the result, for a set without a test split, and notes that.
StoredSamples holdOut(StoredSamples &train, uint64_t seed, const std::string &path);

/// "1x28x28"
std::string formatImageShape(ImageShape shape);
/// Fails, naming the file, if this machine cannot hold that much.
void checkFitsInMemory(const std::string &path, double bytes);

/// Tells the user what was assumed or left out.
template <typename... Args>
void note(Names &notes, fmt::format_string<Args...> pattern, Args &&...arguments) {
  notes.push_back(formatArguments(pattern, fmt::make_format_args(arguments...)));
}

} // namespace fusec::data
