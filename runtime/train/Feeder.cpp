#include "runtime/train/Feeder.h"

#include "runtime/train/Subscripts.h"

#include <algorithm>
#include <limits>

namespace fusec {

int64_t Feeder::bytesOf(const Samples &samples) {
  return std::ssize(samples.pixels) +
         4 * (std::ssize(samples.reals) + std::ssize(samples.fields) + samples.count);
}

int64_t Feeder::defaultBudget(Device &device) {
  // The driver needs some for itself at launches.
  return device.isDiscrete() ? device.availableBytes() / 4 * 3
                             : std::numeric_limits<int64_t>::max();
}

/// Room for whole batches, or no room if no window is needed.
static Samples makeWindow(const Samples &samples, int batch, int64_t budget) {
  // The host fills the next window while the device works on this one, so small ones do well.
  constexpr int64_t largestWindow = int64_t{64} << 20;
  if (Feeder::bytesOf(samples) <= budget || samples.count <= batch)
    return {};
  int64_t batchBytes = Feeder::bytesOf(samples) / samples.count * batch;
  Samples window{samples.shape,
                 std::max<int64_t>(std::min(budget, largestWindow) / batchBytes, 1) * batch};
  window.pixels.resize(samples.pixels.empty() ? 0 : window.count * samples.shape.size());
  window.reals.resize(samples.reals.empty() ? 0 : window.count * samples.shape.size());
  window.labels.resize(samples.labels.empty() ? 0 : window.count);
  window.fields.resize(std::ssize(samples.fields) / samples.count * window.count);
  return window;
}

Feeder::Feeder(Device &device, const Samples &samples, int batch, int64_t budget)
    : samples(samples), window(makeWindow(samples, batch, budget)),
      resident(device, streams() ? window : samples) {}

void Feeder::fillWindow(std::span<const int> order) {
  auto gather = [&](const auto &from, auto &to, int64_t size) {
    for (size_t i = 0; i < order.size() && !from.empty(); ++i)
      std::copy_n(&from[order[i] * size], size, &to[i * size]);
  };
  gather(samples.pixels, window.pixels, samples.shape.size());
  gather(samples.reals, window.reals, samples.shape.size());
  gather(samples.labels, window.labels, 1);
  gather(samples.fields, window.fields, std::ssize(samples.fields) / samples.count);
  resident.replace(window);
}

void Feeder::run(LoadedStep &step, const DataPass &pass, int first, int count) {
  if (!streams()) {
    step.beginPass(resident, pass);
    step.run(first, count);
    return checkSubscripts(step, pass, first, count);
  }
  // The kernels see the same pass, whose samples are found by their place in the window.
  DataPass windowed = pass;
  windowed.numbers = pass.order;
  int64_t start = int64_t{first} * pass.batch, total = std::ssize(pass.order);
  for (int64_t i = start; i < total; ++i)
    windowed.order[i] = static_cast<int>((i - start) % window.count);
  step.beginPass(resident, windowed);
  for (int done = 0; done < count;) {
    int steps = std::min(count - done, static_cast<int>(window.count / pass.batch));
    int64_t from = start + int64_t{done} * pass.batch;
    fillWindow(
        std::span(pass.order).subspan(from, std::min(int64_t{steps} * pass.batch, total - from)));
    step.run(first + done, steps);
    done += steps;
  }
  checkSubscripts(step, pass, first, count);
}

} // namespace fusec
