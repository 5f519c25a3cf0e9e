// Samples by their numbers, whether they are in memory or on the disk.
#include "runtime/data/ImageCache.h"
#include "runtime/data/Readers.h"
#include "runtime/device/Parallel.h"

#include <zlib.h>

#include <algorithm>

namespace fusec {

/// Calls `use` with each array that has the same number of values for every sample.
static void forEachSampleArray(const auto &use) {
  use(&Samples::pixels), use(&Samples::reals), use(&Samples::labels);
  use(&Samples::fields), use(&Samples::fieldBytes), use(&Samples::stretches);
}

std::span<char> Samples::imageBytes() {
  if (pixels.empty())
    return {reinterpret_cast<char *>(reals.data()), reals.size() * sizeof(float)};
  return {reinterpret_cast<char *>(pixels.data()), pixels.size()};
}

int64_t Samples::bytes() const {
  int64_t total = onDisk ? count * onDisk->imageBytes : 0;
  forEachSampleArray(
      [&](auto array) { total += static_cast<int64_t>(std::span(this->*array).size_bytes()); });
  return total;
}

bool Samples::areWhole(int64_t recordSize) const {
  return (std::ssize(pixels) + std::ssize(reals) + std::ssize(rows) * shape.size()) ==
             count * shape.size() &&
         std::ssize(fields) + std::ssize(fieldBytes) == count * recordSize &&
         (stretches.empty() || std::ssize(stretches) == count);
}

Samples Samples::makeWindow(int64_t size) const {
  Samples window{shape, size};
  window.fieldDivisor = fieldDivisor;
  forEachSampleArray(
      [&](auto array) { (window.*array).resize(std::ssize(this->*array) / count * size); });
  if (onDisk && onDisk->holdsReals)
    window.reals.resize(size * shape.size());
  else if (onDisk)
    window.pixels.resize(size * shape.size());
  return window;
}

void Samples::gather(std::span<const int> numbers, Samples &window) const {
  constexpr int64_t bytesPerJob = 1 << 20;
  size_t perJob = bytesPerJob / std::max<int64_t>(bytes() / count, 1) + 1;
  inParallel((numbers.size() + perJob - 1) / perJob, [&](size_t job) {
    for (size_t i = job * perJob; i < std::min((job + 1) * perJob, numbers.size()); ++i) {
      forEachSampleArray([&](auto array) {
        int64_t size = std::ssize(this->*array) / count;
        std::copy_n((this->*array).data() + numbers[i] * size, size,
                    (window.*array).data() + i * size);
      });
      if (onDisk)
        onDisk->read(rows[numbers[i]], &window.imageBytes()[i * onDisk->imageBytes]);
    }
  });
}

Samples Samples::inMemory() const {
  if (!onDisk)
    return *this;
  data::checkFitsInMemory(names.at(0), static_cast<double>(bytes()));
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  Samples held = makeWindow(count);
  gather(all, held);
  return held;
}

uint32_t Samples::checksum() const {
  uLong sum = 0;
  auto add = [&](const auto &values) {
    if (!values.empty())
      sum = crc32_z(sum, reinterpret_cast<const Bytef *>(values.data()),
                    values.size() * sizeof(values[0]));
  };
  std::vector<char> image(onDisk ? onDisk->imageBytes : 0);
  for (int32_t row : rows) {
    onDisk->read(row, image.data());
    add(image);
  }
  add(pixels), add(reals), add(labels), add(fields);
  std::vector<float> record(fieldBytes.size() / std::max<int64_t>(count, 1));
  for (auto byte = fieldBytes.begin(); byte != fieldBytes.end(); add(record))
    for (float &value : record)
      value = static_cast<float>(*byte++) / fieldDivisor;
  add(stretches);
  return sum;
}

} // namespace fusec
