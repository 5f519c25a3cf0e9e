// A tiny synthetic data set, and writers for the formats that it can be saved in.
#pragma once

#include "ir/support/Error.h"
#include "runtime/data/Dataset.h"
#include "runtime/files/Files.h"

#include <gmock/gmock.h>
#include <png.h>
#include <zlib.h>

#include <filesystem>
#include <fstream>
#include <map>

namespace fusec::datatest {

using testing::HasSubstr;

/// Names and contents.
using Files = std::map<std::string, std::string>;

inline const DataRequest tinyRequest{{1, 4, 6}, 3};

inline Samples synthetic(int first, int count, ImageShape shape = tinyRequest.shape) {
  Samples samples{shape, count};
  for (int64_t i = first; i < first + count; ++i) {
    for (int64_t j = 0; j < shape.size(); ++j)
      samples.pixels.push_back(j % 23 == 0 ? 0 : (i * 37 + j * j * 11 + j * i) % 256);
    samples.labels.push_back(static_cast<int32_t>(i % 3));
  }
  return samples;
}

inline const Samples trainSplit = synthetic(0, 12), testSplit = synthetic(12, 6);

template <typename T, typename From>
std::string packed(const std::vector<From> &values, double scale = 1, double offset = 0) {
  std::vector<T> converted;
  converted.reserve(values.size());
  for (From value : values)
    converted.push_back(static_cast<T>(value * scale + offset));
  return {reinterpret_cast<const char *>(converted.data()), converted.size() * sizeof(T)};
}

inline std::string idx(const std::vector<int64_t> &extents, const std::string &data) {
  std::string bytes{0, 0, 8, static_cast<char>(extents.size())};
  for (int64_t extent : extents)
    for (int shift : {24, 16, 8, 0})
      bytes += static_cast<char>(extent >> shift);
  return bytes + data;
}

inline std::string idxImages(const Samples &s) {
  return idx({s.count, s.shape.height, s.shape.width}, packed<uint8_t>(s.pixels));
}
inline std::string idxLabels(const Samples &s) { return idx({s.count}, packed<uint8_t>(s.labels)); }

inline Files idxFiles(const std::string &prefix = "", const Samples &train = trainSplit,
                      const Samples &test = testSplit) {
  return {{prefix + "train-images-idx3-ubyte", idxImages(train)},
          {prefix + "train-labels-idx1-ubyte", idxLabels(train)},
          {prefix + "t10k-images-idx3-ubyte", idxImages(test)},
          {prefix + "t10k-labels-idx1-ubyte", idxLabels(test)}};
}

inline std::string npy(const std::string &type, const std::string &shape, const std::string &data) {
  std::string header =
      formatted("{{'descr': '{}', 'fortran_order': False, 'shape': ({}), }}\n", type, shape);
  return std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' + header + data;
}

inline std::string gzip(std::string bytes, int level = Z_DEFAULT_COMPRESSION) {
  z_stream state = {};
  deflateInit2(&state, level, Z_DEFLATED, MAX_WBITS + 16, 8, Z_DEFAULT_STRATEGY);
  std::string out(deflateBound(&state, bytes.size()) + 32, 0);
  state.next_in = reinterpret_cast<Bytef *>(bytes.data());
  state.avail_in = bytes.size();
  state.next_out = reinterpret_cast<Bytef *>(out.data());
  state.avail_out = out.size();
  deflate(&state, Z_FINISH);
  out.resize(state.total_out);
  deflateEnd(&state);
  return out;
}

inline std::string png(const std::vector<uint8_t> &bytes, uint32_t height, uint32_t width,
                       uint32_t format = PNG_FORMAT_GRAY) {
  png_image image{.version = PNG_IMAGE_VERSION, .width = width, .height = height, .format = format};
  std::string out(PNG_IMAGE_PNG_SIZE_MAX(image), 0);
  size_t size = out.size();
  png_image_write_to_memory(&image, out.data(), &size, 0, bytes.data(), 0, nullptr);
  return out.substr(0, size);
}

inline std::vector<uint8_t> imageAt(const Samples &samples, int64_t index) {
  auto begin = samples.pixels.begin() + index * samples.shape.size();
  return {begin, begin + samples.shape.size()};
}

/// The second's files win.
inline Files operator+(const Files &first, Files second) {
  second.insert(first.begin(), first.end());
  return second;
}

struct Folder : TemporaryFolder {
  explicit Folder(const Files &files = {}) {
    for (const auto &[name, content] : files) {
      std::filesystem::create_directories(std::filesystem::path(*this / name).parent_path());
      std::ofstream(*this / name, std::ios::binary) << content;
    }
  }

  [[nodiscard]] int64_t entryCount() const {
    return std::distance(std::filesystem::recursive_directory_iterator(path()), {});
  }
};

class ScopedVariable {
public:
  ScopedVariable(const char *name, const std::string &value) : name(name) {
    if (const char *old = std::getenv(name))
      previous = old;
    setenv(name, value.c_str(), 1);
  }
  ~ScopedVariable() { previous ? setenv(name, previous->c_str(), 1) : unsetenv(name); }

private:
  const char *name;
  std::optional<std::string> previous;
};

inline std::string errorOf(const std::function<void()> &action) {
  try {
    action();
  } catch (const Error &error) {
    return error.what();
  }
  return "no error";
}

inline Dataset load(const Files &files, const DataRequest &request = tinyRequest) {
  return loadDataset(Folder(files).path(), request);
}

inline std::string refusal(const Files &files, const DataRequest &request = tinyRequest) {
  return errorOf([&] { load(files, request); });
}

inline void expectTheSet(const Dataset &data) {
  EXPECT_EQ(data.train.count, trainSplit.count);
  EXPECT_EQ(data.train.pixels, trainSplit.pixels);
  EXPECT_EQ(data.train.labels, trainSplit.labels);
  EXPECT_EQ(data.test.pixels, testSplit.pixels);
  EXPECT_EQ(data.test.labels, testSplit.labels);
}

inline void expectTheSet(const std::map<std::string, Files> &forms) {
  for (const auto &form : forms) {
    SCOPED_TRACE(form.first);
    EXPECT_EQ(errorOf([&] { expectTheSet(load(form.second)); }), "no error");
  }
}

inline std::string joined(const std::vector<std::string> &notes) {
  std::string text;
  for (const std::string &note : notes)
    text += note + "\n";
  return text;
}

} // namespace fusec::datatest
