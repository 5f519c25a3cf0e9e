// fusec doctor: what was found on this machine, and what to do about the rest.
#include "runtime/data/Fetch.h"
#include "runtime/device/Cache.h"
#include "runtime/device/Host.h"
#include "runtime/device/cpu/HostCompiler.h"
#include "runtime/device/cuda/Cuda.h"
#include "tools/fusec/Command.h"
#include "tools/fusec/Terminal.h"

namespace fusec {

/// Whether `describe` found it.
static bool show(const char *what, const std::function<std::string()> &describe) {
  try {
    printLine("{:<14}{}", what, describe());
    return true;
  } catch (const Error &error) {
    printLine("{:<14}missing: {}", what, causeOf(error));
    return false;
  }
}

static std::string describeGpu() {
  std::unique_ptr<Device> gpu = openCudaDevice();
  const Target &target = gpu->target;
  return formatted("{}, {} multiprocessors, {} of shared memory per block, {} free", gpu->name,
                   target.processors, formatBytes(static_cast<double>(target.sharedBytes)),
                   formatBytes(static_cast<double>(gpu->availableBytes())));
}

static std::string describeCpu() {
  return formatted("{}, {}, {} free", hostCpuName(), counted(usableHostThreads(), "thread"),
                   formatBytes(static_cast<double>(availableHostBytes())));
}

static std::string describeCache() {
  const Cache &cache = Cache::user();
  if (!cache.problem().empty())
    fail("{}", cache.problem());
  return formatted("{}, {} of {} used", cache.folder(),
                   formatBytes(static_cast<double>(cache.usedBytes())),
                   formatBytes(static_cast<double>(cache.maxBytes())));
}

int doctorCommand(const Invocation &invocation) {
  invocation.parse();
  show("fusec", [] { return FUSEC_VERSION; });
  show("CPU", describeCpu);
  bool hasCompiler = show("C++ compiler", [] { return HostCompiler().description(); });
  bool hasGpu = show("NVIDIA driver", describeDriver) && show("GPU", describeGpu);
  show("NVRTC", describeNvrtc);
  show("CUPTI", describeCupti);
  show("cache", describeCache);
  show("fetched data", fetchedSetsFolder);
  if (!hasGpu && !hasCompiler)
    fail("nothing can run here: a model needs either a GPU with NVRTC, or a C++ compiler");
  printLine("\nModels run on the {}.", hasGpu ? "GPU" : "CPU");
  return 0;
}

} // namespace fusec
