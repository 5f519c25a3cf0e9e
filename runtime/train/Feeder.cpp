#include "runtime/train/Feeder.h"

#include "runtime/train/Subscripts.h"

#include <algorithm>
#include <limits>

namespace fusec {

int64_t Feeder::bytesOf(const Samples &samples) {
  return samples.bytes() + (samples.labels.empty() ? 4 * samples.count : 0);
}

int64_t Feeder::defaultBudget(Device &device) {
  // The driver needs some for itself at launches.
  return device.isDiscrete() ? device.availableBytes() / 4 * 3
                             : std::numeric_limits<int64_t>::max();
}

/// Room for whole batches, or no room if no window is needed.
static Samples windowFor(Device &device, const Samples &samples, int batch, int64_t budget) {
  // What is on the disk does not fit in the host's memory.
  bool fits = Feeder::bytesOf(samples) <= budget && (device.isDiscrete() || !samples.onDisk);
  if (fits || samples.count <= batch)
    return {};
  int64_t batchBytes = Feeder::bytesOf(samples) / samples.count * batch;
  // The host has nothing to overlap, and its memory is what is short.
  int64_t most = ResidentSamples::windowBytes / (device.isDiscrete() ? 1 : 8);
  int64_t batches = std::min(budget / 2, most) / batchBytes;
  return samples.makeWindow(std::max<int64_t>(batches, 1) * batch);
}

Feeder::Feeder(Device &device, const Samples &samples, int batch, int64_t budget)
    : samples(samples), device(device), window(windowFor(device, samples, batch, budget)),
      resident(streams() ? ResidentSamples(device, window, 2 * window.count)
                         : ResidentSamples(device, samples)) {}

void Feeder::run(LoadedStep &step, const DataPass &pass, int first, int count) {
  if (!streams()) {
    step.beginPass(resident, pass);
    step.run(first, count);
    return checkSubscripts(step, pass, first, count);
  }
  // The kernels see the same pass, whose samples are found by their place in the two windows.
  DataPass windowed = pass;
  windowed.numbers = pass.order;
  int64_t start = int64_t{first} * pass.batch, total = std::ssize(pass.order);
  for (int64_t i = start; i < total; ++i)
    windowed.order[i] = static_cast<int>((i - start) % (2 * window.count));
  step.beginPass(resident, windowed);
  device.wait(); // Earlier steps may read either window.
  auto stepsAtOnce = static_cast<int>(window.count / pass.batch);
  for (int done = 0; done < count; done += stepsAtOnce) {
    // One window is filled while the device works on the other.
    int steps = std::min(count - done, stepsAtOnce);
    int64_t offset = int64_t{done} * pass.batch;
    int64_t size = std::min(int64_t{steps} * pass.batch, total - start - offset);
    samples.gather(std::span(pass.order).subspan(start + offset, size), window);
    resident.write(window, size, offset % (2 * window.count));
    device.wait();
    step.run(first + done, steps);
  }
  checkSubscripts(step, pass, first, count);
}

} // namespace fusec
