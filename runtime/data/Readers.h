// The readers of single files. Labels that are text come back as indices into Samples::classNames.
#pragma once

#include "runtime/data/Dataset.h"
#include "runtime/data/FileName.h"
#include "runtime/data/Source.h"

#include <string_view>

namespace fusec::data {

/// What a file holds.
enum class Content { Images, Labels, Both };

// IDX and .npy.
bool startsLikeIdx(std::string_view head);
Content inspectArray(const Source &source, const DataRequest &request);
Samples readArray(const Source &source, const DataRequest &request);

// CIFAR's binary batches.
bool startsLikeCifar(std::string_view head, uint64_t size);
Samples readCifar(const std::vector<Source> &batches, const DataRequest &request);

// CSV and its relatives.
Content inspectTable(const Source &source, const DataRequest &request);
Samples readTable(const Source &source, const DataRequest &request);

/// What to do with an image file that is not of the model's shape.
enum class Misfit { Refuse, Adapt };

/// PNG and JPEG files, without labels.
Samples readImages(const std::vector<const Source *> &files, ImageShape shape, Misfit misfit);

/// "1x28x28"
std::string formatImageShape(ImageShape shape);
/// Fails, naming the file, if this machine cannot hold that much.
void checkFitsInMemory(const std::string &path, double bytes);
/// A label as an integer. `place` is called only to report one that is not.
int32_t wholeLabel(double value, const std::function<std::string()> &place);

} // namespace fusec::data
