#include "runtime/train/Ceilings.h"

#include "ir/support/Embedded.h"
#include "runtime/train/LoadedStep.h"

#include <algorithm>

namespace fusec {
namespace {

/// The constants of codegen/prelude/ceilings.inc. Sizes are in floats.
struct Sizes {
  Sizes(const Target &target, int64_t cacheBytes)
      : blocks(int64_t{target.processors} * 8), threads(target.cuda ? 256 : 1) {
    constexpr int64_t mib = 1 << 20;
    int64_t unit = blocks * threads * (target.cuda ? 4 : 64);
    auto floats = [&](int64_t bytes) { return std::max<int64_t>(bytes / 4 / unit, 1) * unit; };
    large = floats(std::clamp(8 * cacheBytes, 64 * mib, (target.cuda ? 512 : 256) * mib));
    small = floats(target.cuda ? cacheBytes / 4 : std::min(cacheBytes / 4, 4 * mib));
    passes = std::max<int64_t>(large / small, 1);
  }

  int64_t blocks, threads, large, small, passes, rounds = 8192;
};

} // namespace

std::string ceilingsSource(const Target &target, int64_t cacheBytes) {
  Sizes sizes(target, cacheBytes);
  return formatted("#define CUDA {:d}\n#define PRECISION {}\n"
                   "constexpr int blocks = {}, threads = {}, large = {}, small = {}, passes = {}, "
                   "rounds = {};\n{}",
                   target.cuda, static_cast<int>(target.precision), sizes.blocks, sizes.threads,
                   sizes.large, sizes.small, sizes.passes, sizes.rounds,
                   embeddedFile("codegen/prelude/ceilings.inc"));
}

Ceilings measureCeilings(Device &device, Precision precision) {
  Module module{device.target};
  module.target.precision = precision;
  Sizes sizes(module.target, device.cacheBytes);
  module.buffers = {{"from", sizes.large, Role::Argument}, {"to", sizes.large, Role::Result}};
  for (const char *name : {"copy_memory", "read_cache", "multiply_add", "multiply_tiles"})
    if (module.kernels.size() < 3 || precision != Precision::F32)
      module.kernels.push_back({.name = name,
                                .arguments = {"from", "to"},
                                .blocks = sizes.blocks,
                                .threads = static_cast<int>(sizes.threads)});
  LoadedStep step(
      device, module,
      {.executable = device.compile(module, ceilingsSource(module.target, device.cacheBytes))});
  step.write("from", std::vector<float>(sizes.large, 0.5F));

  // The best of a few, since a ceiling is what can be reached.
  std::vector<double> best(module.kernels.size(), 1e30);
  for (int trial = 0; trial < 5; ++trial) {
    KernelTimes times = step.timeKernels(device.isDiscrete() ? 10 : 1, /*profiler=*/false);
    for (size_t i = 0; i < best.size(); ++i)
      best[i] = std::min(best[i], times.microseconds[i]);
  }
  auto billions = [&](size_t kernel, int64_t count) {
    return static_cast<double>(count) / best[kernel] / 1e3;
  };
  int64_t rounds = sizes.blocks * sizes.threads * sizes.rounds;
  int chains = module.target.cuda ? 16 : 128, depth = precision == Precision::Tf32 ? 8 : 16;
  return {billions(0, 8 * sizes.large), billions(1, 4 * sizes.small * sizes.passes),
          billions(2, 2 * rounds * chains),
          precision == Precision::F32 ? 0 : billions(3, rounds / 32 * 2 * 16 * 8 * depth)};
}

} // namespace fusec
