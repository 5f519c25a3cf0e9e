// fusec doctor: what was found on this machine, and what to do about the rest.
#include "ir/language/Model.h"
#include "runtime/data/Fetch.h"
#include "runtime/device/Cache.h"
#include "runtime/device/Host.h"
#include "runtime/device/cpu/HostCompiler.h"
#include "runtime/device/cuda/Cuda.h"
#include "runtime/verify/Verify.h"
#include "tools/fusec/Command.h"
#include "tools/fusec/Terminal.h"

namespace fusec {

/// Whether `describe` found it.
static bool show(const char *what, const std::function<std::string()> &describe,
                 const char *failure = "missing") {
  try {
    printLine("{:<14}{}", what, describe());
    return true;
  } catch (const Error &error) {
    printLine("{:<14}{}: {}", what, failure, causeOf(error));
    return false;
  }
}

/// Compiles and runs a small training step.
static std::string tryDevice(Device &device) {
  Graph model = parseModel(makeSource("doctor.cnn", "x = input(shape=[1, 4, 4])\n"
                                                    "fc = linear(flatten(x), features=3)\n"
                                                    "output softmax(fc)\n"
                                                    "train optimizer=sgd(lr=0.1), batch=4\n"));
  if (Mismatch mismatch = compareStep(device, model, StepKind::Train, {device.target}))
    fail("its results are wrong: {}", *mismatch);
  return "a small training step ran, and its results are right";
}

static std::string describeGpu(Device &gpu) {
  const Target &target = gpu.target;
  return formatted("{}, {} multiprocessors, {} of shared memory per block, clusters of {}, {} free",
                   gpu.name, target.processors,
                   formatBytes(static_cast<double>(target.sharedBytes)), target.maxCluster,
                   formatBytes(static_cast<double>(gpu.availableBytes())));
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
  bool hasCompiler = show("C++ compiler", [] { return HostCompiler().description(); }) &&
                     show(
                         "CPU test", [] { return tryDevice(*openCpuDevice()); }, "failed");
  std::unique_ptr<Device> gpu;
  if (show("NVIDIA driver", describeDriver))
    show("GPU", [&] { return describeGpu(*(gpu = openCudaDevice())); });
  show("NVRTC", [&] { return describeNvrtcFor(gpu ? gpu->target.arch : 0); });
  bool hasGpu = gpu && show(
                           "GPU test", [&] { return tryDevice(*gpu); }, "failed");
  show("CUPTI", describeCupti);
  show("cache", describeCache);
  show("fetched data", fetchedSetsFolder);
  if (!hasGpu && !hasCompiler)
    fail("nothing can run here: a model needs either a GPU with NVRTC, or a C++ compiler");
  if (gpu && !hasGpu)
    fail("the GPU was found, but does not run models; until that is mended, use --device cpu");
  printLine("\nModels run on the {}.", hasGpu ? "GPU" : "CPU");
  return 0;
}

} // namespace fusec
