// The readers of single files. Labels that are text come back as indices into Samples::classNames.
#pragma once

#include "runtime/data/FileName.h"
#include "runtime/data/Source.h"

#include <string_view>

namespace fusec::data {

/// What a file holds.
enum class Content { Images, Labels, Both };

/// Samples with the values of their file. settleScale() scales all splits of a set alike.
struct StoredSamples : Samples {
  std::string path;
  bool isUint16 = false, isScaled = false; ///< Image files have a scale each, and come scaled.
  std::string labelColumn;                 ///< Its number, if it had to be told from the values.
  std::vector<Split> splits;               ///< Of each sample, if a column says.
};

// IDX and .npy. The functions without "Stored" scale a file by itself.
bool startsLikeIdx(std::string_view head);
Content inspectArray(const Source &source, const DataRequest &request);
StoredSamples readStoredArray(const Source &source, const DataRequest &request);
Samples readArray(const Source &source, const DataRequest &request);

// The binary batches of CIFAR-10 and CIFAR-100.
bool startsLikeCifar(std::string_view head, uint64_t size);
Samples readCifar(const std::vector<Source> &batches, const DataRequest &request);

// CSV and its relatives.
Content inspectTable(const Source &source, const DataRequest &request);
StoredSamples readStoredTable(const Source &source, const DataRequest &request);
Samples readTable(const Source &source, const DataRequest &request);

/// What to do with an image file that is not of the model's shape.
enum class Misfit { Refuse, Adapt };

/// Image files, without labels, and scaled. Of the request, only the options count.
Samples readImages(const std::vector<const Source *> &files, ImageShape shape, Misfit misfit,
                   const DataRequest &request = {});

/// Has Python's libraries turn Foreign files into arrays, tables or folders of images, which are
/// named as if those were archives. An OtherImage becomes a PNG under its own name.
std::vector<Source> convertInPython(const std::vector<Source> &files, const DataRequest &request);

/// Moves a tenth of the samples to the result, for a set without a test split, and notes that.
StoredSamples holdOut(StoredSamples &train, uint64_t seed, const std::string &path);

/// "1x28x28"
std::string formatImageShape(ImageShape shape);
/// Fails, naming the file, if this machine cannot hold that much.
void checkFitsInMemory(const std::string &path, double bytes);
/// A label as an integer. `place` is called only to report one that is not.
int32_t wholeLabel(double value, const std::function<std::string()> &place);
/// Sets the labels and the class names from each sample's class.
void setNamedLabels(Samples &samples, const Names &names);
/// Replaces each label, be it a name or a number, by its place in `classes`.
void relabel(Samples &samples, const Names &classes, const std::string &path);

} // namespace fusec::data
