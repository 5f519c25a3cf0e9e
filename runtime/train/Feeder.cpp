#include "runtime/train/Feeder.h"

#include "runtime/train/Subscripts.h"

#include <algorithm>
#include <future>
#include <limits>
#include <utility>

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
  int64_t most = ResidentSamples::windowBytes / (device.isDiscrete() ? 1 : 32);
  int64_t batches = std::min(budget / 2, most) / batchBytes;
  return samples.makeWindow(std::max<int64_t>(batches, 1) * batch);
}

Feeder::Feeder(Device &device, const Samples &samples, int batch, int64_t budget)
    : samples(samples), device(device), windows{windowFor(device, samples, batch, budget)},
      resident(streams() ? ResidentSamples(device, windows[0], 2 * windows[0].count)
                         : ResidentSamples(device, samples)) {
  if (device.isDiscrete())
    windows[1] = windows[0];
}

void Feeder::run(LoadedStep &step, const DataPass &pass, int first, int count) {
  if (!streams()) {
    step.beginPass(resident, pass);
    step.run(first, count);
    return checkSubscripts(step, pass, first, count);
  }
  // The kernels see the same pass, whose samples are found by their place in the two windows. Those
  // grow by a batch each time, so that the device has little to wait for at the start.
  struct Piece {
    int first, steps;
    int64_t place;
    std::span<const int> numbers;
  };
  std::vector<Piece> pieces;
  DataPass windowed = pass;
  windowed.numbers = std::exchange(windowed.order, std::vector<int>(pass.order.size()));
  int64_t room = windows[0].count;
  for (int next = first; next < first + count; next += pieces.back().steps) {
    auto steps = static_cast<int>(
        std::min<int64_t>({first + count - next, room / pass.batch, std::ssize(pieces) + 1}));
    int64_t start = int64_t{next} * pass.batch, place = std::ssize(pieces) % 2 * room;
    int64_t size = std::min(int64_t{steps} * pass.batch, std::ssize(pass.order) - start);
    std::iota(&windowed.order[start], &windowed.order[start] + size, place);
    pieces.push_back({next, steps, place, std::span(pass.order).subspan(start, size)});
  }
  // While the device works on one piece, the next is copied to it and a third is gathered.
  auto windowOf = [&](size_t i) -> Samples & { return windows[device.isDiscrete() ? i % 2 : 0]; };
  auto gather = [&](size_t i) {
    return std::async(device.isDiscrete() ? std::launch::async : std::launch::deferred, [&, i] {
      if (i < pieces.size())
        samples.gather(pieces[i].numbers, windowOf(i));
    });
  };
  std::future<void> gathered = gather(0);
  step.beginPass(resident, windowed);
  device.wait(); // Earlier steps may read either window.
  for (size_t i = 0; i < pieces.size(); ++i) {
    gathered.get();
    gathered = gather(i + 1);
    resident.write(windowOf(i), std::ssize(pieces[i].numbers), pieces[i].place);
    device.wait();
    step.run(pieces[i].first, pieces[i].steps);
  }
  checkSubscripts(step, pass, first, count);
}

} // namespace fusec
