#include "runtime/train/ResidentSamples.h"

#include <algorithm>

namespace fusec {

/// Calls `use` with each array that the samples have, and the pointer to it.
void ResidentSamples::forEachArray(const Samples &samples, const auto &use) {
  auto visit = [&](const auto &values, auto &pointer, const char *purpose) {
    if (!values.empty())
      use(std::span(values), pointer, purpose);
  };
  visit(samples.pixels, pixels, "the images");
  visit(samples.reals, reals, "the images");
  visit(samples.labels, labels, "the labels");
  visit(samples.fields, fields, "the inputs and targets");
  visit(samples.fieldBytes, fieldBytes, "the inputs and targets");
  visit(samples.stretches, stretches, "the proportions of the images");
}

void ResidentSamples::addLabels(int64_t count) {
  if (labels)
    return;
  std::vector<int> zeros(count);
  const Memory &own = memory.emplace_back(*device, count * int64_t{sizeof(int)}, "the labels");
  device->upload(own.as<void>(), zeros.data(), own.bytes());
  labels = own.as<int>();
}

ResidentSamples::ResidentSamples(Device &device, const Samples &samples)
    : fieldDivisor(samples.fieldDivisor), device(&device) {
  if (samples.onDisk) {
    int64_t size = std::max<int64_t>(windowBytes / (samples.bytes() / samples.count), 1);
    Samples window = samples.makeWindow(std::min(size, samples.count));
    *this = ResidentSamples(device, window, samples.count);
    for (int64_t first = 0; first < samples.count; first += size) {
      std::vector<int> numbers(std::min(size, samples.count - first));
      std::iota(numbers.begin(), numbers.end(), first);
      samples.gather(numbers, window);
      write(window, std::ssize(numbers), first);
    }
    return;
  }
  forEachArray(
      samples, [&]<typename T>(std::span<const T> values, const T *&pointer, const char *purpose) {
        pointer = device.isDiscrete() ? static_cast<const T *>(device.copyOf(values.data()))
                                      : values.data();
        if (pointer)
          return;
        const Memory &own = memory.emplace_back(device, values.size_bytes(), purpose);
        device.upload(own.as<void>(), values.data(), own.bytes());
        pointer = own.as<T>();
      });
  addLabels(samples.count);
}

ResidentSamples::ResidentSamples(Device &device, const Samples &window, int64_t count)
    : fieldDivisor(window.fieldDivisor), device(&device) {
  forEachArray(
      window, [&]<typename T>(std::span<const T> values, const T *&pointer, const char *purpose) {
        const Memory &own =
            memory.emplace_back(device, values.size_bytes() / window.count * count, purpose);
        pointer = own.as<T>();
      });
  addLabels(count);
}

void ResidentSamples::write(const Samples &window, int64_t count, int64_t place) {
  forEachArray(window, [&]<typename T>(std::span<const T> values, const T *pointer, const char *) {
    int64_t size = std::ssize(values) / window.count;
    device->uploadAside(const_cast<T *>(pointer) + place * size, values.data(),
                        count * size * int64_t{sizeof(T)});
  });
}

} // namespace fusec
