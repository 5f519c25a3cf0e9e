// What the fuzzers of data files share.
#pragma once

#include "ir/support/Error.h"
#include "runtime/data/Readers.h"
#include "runtime/files/Files.h"

#include <cstdlib>
#include <fstream>

namespace fusec::data {

/// The shapes of the files in test/data, and one with channels and stated options.
inline const DataRequest fuzzedRequests[] = {
    {{1, 4, 6}, 3},
    {{3, 2, 4}, 2},
    {{3, 1, 2}, 2, 0, {}, {16, PixelLayout::ChannelsLast, "2", "", "val", true}}};

/// Models whose data is found by name: a table's classes and a regression, and an image's mask.
inline const DataRequest fuzzedFieldRequests[] = {
    {.shape = {2, 1, 1},
     .classes = 3,
     .fields = {{"x", {2}},
                {"label", {}, Field::Place::Labels, 0, true, false, 3},
                {"price", {}, Field::Place::Record, 0, true}}},
    {.shape = {3, 2, 4},
     .fields = {{"image", {3, 2, 4}},
                {"mask", {2, 4}, Field::Place::Record, 0, true, false, 3, 255}}}};

/// The trainer indexes these arrays without checks.
inline void checkSizes(const Samples &samples, const DataRequest &request) {
  auto values = static_cast<int64_t>(samples.pixels.size() + samples.reals.size());
  if (samples.count < 1 || (values != 0 && values != samples.count * samples.shape.size()) ||
      (!samples.labels.empty() && std::ssize(samples.labels) != samples.count) ||
      std::ssize(samples.fields) + std::ssize(samples.fieldBytes) !=
          samples.count * request.recordSize())
    std::abort();
}

/// A reader may refuse its input with an Error, and in no other way.
inline void readOrRefuse(const std::function<Samples()> &read, const DataRequest &request = {}) {
  try {
    checkSizes(read(), request);
  } catch (const Error &) {
    return;
  }
}

/// The same for a reader of single files, whose values are then scaled.
inline void scaleOrRefuse(const std::function<StoredSamples(const DataRequest &)> &read,
                          const DataRequest &request) {
  readOrRefuse([&] {
    StoredSamples samples = read(request);
    settleScale(samples, request);
    return samples;
  });
}

/// Reads the bytes as a file, to train on and to predict.
inline void loadOrRefuse(std::string_view bytes, const DataRequest &request) {
  static const TemporaryFolder folder;
  setenv("FUSEC_PYTHON", "/nonexistent", 0); // Its formats are not fusec's to read.
  std::string path = folder / "fuzzed";
  std::ofstream(path, std::ios::binary) << bytes;
  auto train = [&] {
    Dataset data = loadDataset(path, request);
    checkSizes(data.test, request);
    return data.train;
  };
  readOrRefuse(train, request);
  readOrRefuse([&] { return loadSamples(path, request); }, request);
}

} // namespace fusec::data
