// Loaded CUBINs: launches, replay from graphs of many steps, and kernel times.
#include "runtime/Host.h"
#include "runtime/Timing.h"
#include "runtime/cuda/Cupti.h"
#include "runtime/cuda/Driver.h"

#include <llvm/ADT/SmallVector.h>

namespace fusec {
namespace {

/// Enough to hide the gap between two graphs, and still quick to instantiate.
constexpr int nodesPerGraph = 512;
/// The first driver that captures programmatic dependencies.
constexpr int overlapDriverVersion = 12030;

bool isSet(const char *variable) {
  std::string value = environment(variable);
  return !value.empty() && value != "0";
}

class CudaExecutable : public Executable {
public:
  CudaExecutable(const CudaQueue &queue, const Module &module,
                 const std::vector<std::string> &images);
  ~CudaExecutable() override {
    driver.CtxSetCurrent(queue.context.get());
    driver.StreamSynchronize(stream);
  }

  void launch(size_t kernel, const Feed *feed, int slot,
              std::span<float *const> arguments) override {
    queue.enter();
    enqueue(kernel, feed, slot, arguments, false);
  }
  void launchOn(void *foreign, size_t kernel, std::span<float *const> arguments,
                bool follows) override {
    queue.enter();
    enqueueOn(static_cast<CUstream>(foreign), kernel, nullptr, 0, arguments,
              follows && entries[kernel].overlaps);
  }
  void prepare(const Addresses &addresses, int steps) override;
  void runSteps(const Addresses &addresses, int first, int count) override;
  KernelTimes timeKernels(const Addresses &addresses, int repeats, bool profiler) override;
  [[nodiscard]] KernelResources resources(size_t kernel) const override {
    return entries[kernel].resources;
  }

private:
  struct Entry {
    std::string name;
    CUfunction function;
    unsigned blocks, threads, sharedBytes;
    bool overlaps;
    KernelResources resources;
  };

  Entry loadKernel(const Kernel &kernel) const;
  void enqueue(size_t kernel, const Feed *feed, int slot, std::span<float *const> arguments,
               bool overlap) const {
    enqueueOn(stream, kernel, feed, slot, arguments, overlap);
  }
  void enqueueOn(CUstream to, size_t kernel, const Feed *feed, int slot,
                 std::span<float *const> arguments, bool overlap) const;
  void enqueueSteps(const Addresses &addresses, int count) const;
  void setFirstStep(const Addresses &addresses, int step) const;
  Owned<CUgraphExec> capture(size_t plannedNodes, const std::function<void()> &launches) const;
  void replay(const Owned<CUgraphExec> &graph) const {
    driver.check(driver.GraphLaunch(graph.get(), stream), "launch a graph");
  }
  std::vector<double> timeWithCupti(const Addresses &addresses, int repeats) const;
  double timeWithEvents(const Addresses &addresses, size_t kernel, int repeats) const;

  CudaQueue queue;
  const Driver &driver;
  CUstream stream;
  std::vector<Owned<CUmodule>> shards;
  std::vector<Entry> entries;
  Addresses captured;
  /// By their number of steps, the longest first.
  std::map<int, Owned<CUgraphExec>, std::greater<>> graphs;
};

CudaExecutable::CudaExecutable(const CudaQueue &queue, const Module &module,
                               const std::vector<std::string> &images)
    : queue(queue), driver(queue.enter()), stream(queue.stream.get()) {
  for (const std::string &image : images) {
    CUmodule loaded = nullptr;
    driver.check(driver.ModuleLoadData(&loaded, image.data()), "load the compiled kernels");
    shards.emplace_back(loaded, driver.ModuleUnload);
  }
  for (const Kernel &kernel : module.kernels)
    entries.push_back(loadKernel(kernel));
}

CudaExecutable::Entry CudaExecutable::loadKernel(const Kernel &kernel) const {
  Entry entry{kernel.name,
              nullptr,
              static_cast<unsigned>(kernel.blocks),
              static_cast<unsigned>(kernel.threads),
              static_cast<unsigned>(kernel.sharedBytes),
              kernel.overlapsPrevious && driver.version >= overlapDriverVersion &&
                  !isSet("FUSEC_NO_OVERLAP"),
              {}};
  CUresult found = CUDA_ERROR_NOT_FOUND;
  for (size_t i = 0; i < shards.size() && found == CUDA_ERROR_NOT_FOUND; ++i)
    found = driver.ModuleGetFunction(&entry.function, shards[i].get(), kernel.name.c_str());
  driver.check(found, formatted("find the kernel '{}'", kernel.name));
  if (kernel.sharedBytes > int64_t{48} * 1024)
    driver.check(driver.FuncSetAttribute(entry.function,
                                         CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                         static_cast<int>(kernel.sharedBytes)),
                 formatted("give '{}' {} bytes of shared memory", kernel.name, kernel.sharedBytes));
  if (kernel.cluster > 8)
    driver.check(driver.FuncSetAttribute(entry.function,
                                         CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
                 formatted("give '{}' clusters of {}", kernel.name, kernel.cluster));
  for (auto [value, which] : {std::pair(&entry.resources.registers, CU_FUNC_ATTRIBUTE_NUM_REGS),
                              {&entry.resources.localBytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES}})
    driver.check(driver.FuncGetAttribute(value, which, entry.function), "inspect a kernel");
  return entry;
}

void CudaExecutable::enqueueOn(CUstream to, size_t kernel, const Feed *feed, int slot,
                               std::span<float *const> arguments, bool overlap) const {
  const Entry &entry = entries[kernel];
  llvm::SmallVector<float *, 32> values(arguments.begin(), arguments.end());
  llvm::SmallVector<void *, 32> parameters{static_cast<void *>(&feed), &slot};
  for (float *&value : values)
    parameters.push_back(static_cast<void *>(&value));

  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attribute.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{entry.blocks,      1,  1,
                        entry.threads,     1,  1,
                        entry.sharedBytes, to, overlap ? &attribute : nullptr,
                        overlap ? 1U : 0U};
  if (CUresult result = driver.LaunchKernelEx(&config, entry.function, parameters.data(), nullptr))
    driver.check(result, formatted("launch '{}' as {} blocks of {} threads with {} shared bytes",
                                   entry.name, entry.blocks, entry.threads, entry.sharedBytes));
}

void CudaExecutable::enqueueSteps(const Addresses &addresses, int count) const {
  // The first kernel may not start early: it would read Feed::firstStep before that is set.
  for (int slot = 0; slot < count; ++slot)
    for (size_t kernel = 0; kernel < entries.size(); ++kernel)
      enqueue(kernel, addresses.feed, slot, addresses.arguments[kernel],
              entries[kernel].overlaps && (slot > 0 || kernel > 0));
}

void CudaExecutable::setFirstStep(const Addresses &addresses, int step) const {
  CUdeviceptr field = devicePointer(addresses.feed) + offsetof(Feed, firstStep);
  driver.check(queue.enter().MemsetD32Async(field, step, 1, stream), "set the step counter");
}

Owned<CUgraphExec> CudaExecutable::capture(size_t plannedNodes,
                                           const std::function<void()> &launches) const {
  driver.check(driver.StreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
               "begin a graph");
  std::exception_ptr failure;
  try {
    launches();
  } catch (...) {
    failure = std::current_exception();
  }
  CUgraph graph = nullptr;
  CUresult ended = driver.StreamEndCapture(stream, &graph);
  std::unique_ptr<CUgraph_st, decltype(driver.GraphDestroy)> owner(graph, driver.GraphDestroy);
  if (failure)
    std::rethrow_exception(failure);
  driver.check(ended, "capture a graph");

  size_t nodes = 0;
  driver.check(driver.GraphGetNodes(graph, nullptr, &nodes), "count a graph's nodes");
  if (nodes != plannedNodes)
    fail("the CUDA graph holds {} kernels, but the plan has {}", nodes, plannedNodes);
  CUgraphExec instance = nullptr;
  driver.check(driver.GraphInstantiateWithFlags(&instance, graph, 0), "instantiate a graph");
  Owned<CUgraphExec> owned(instance, driver.GraphExecDestroy);
  driver.check(driver.GraphUpload(instance, stream), "upload a graph");
  return owned;
}

void CudaExecutable::prepare(const Addresses &addresses, int steps) {
  setFirstStep(addresses, 0); // The driver loads what this needs at its first use.
  queue.wait();
  graphs.clear();
  captured = addresses;
  if (entries.empty() || steps < 1 || isSet("FUSEC_NO_GRAPH"))
    return;
  int longest = std::clamp(nodesPerGraph / static_cast<int>(entries.size()), 1, steps);
  for (int count : {longest, steps % longest})
    if (count > 0)
      graphs[count] = capture(count * entries.size(), [&] { enqueueSteps(addresses, count); });
  queue.wait();
}

void CudaExecutable::runSteps(const Addresses &addresses, int first, int count) {
  if (addresses.feed == captured.feed && addresses.arguments == captured.arguments)
    for (const auto &[steps, graph] : graphs)
      for (; count >= steps; first += steps, count -= steps) {
        setFirstStep(addresses, first);
        replay(graph);
      }
  if (count > 0) {
    setFirstStep(addresses, first);
    enqueueSteps(addresses, count);
  }
}

std::vector<double> CudaExecutable::timeWithCupti(const Addresses &addresses, int repeats) const {
  KernelDurations durations = traceKernels([&] {
    int steps = std::clamp(nodesPerGraph / static_cast<int>(entries.size()), 1, repeats);
    Owned<CUgraphExec> graph = capture(steps * entries.size(), [&] {
      for (int step = 0; step < steps; ++step)
        for (size_t kernel = 0; kernel < entries.size(); ++kernel)
          enqueue(kernel, addresses.feed, 0, addresses.arguments[kernel], false);
    });
    for (int done = 0; done < repeats; done += steps)
      replay(graph);
    queue.wait();
  });
  std::vector<double> medians;
  for (const Entry &entry : entries) {
    if (durations[entry.name].empty())
      fail("CUPTI did not record '{}'", entry.name);
    medians.push_back(median(durations[entry.name]));
  }
  return medians;
}

/// Events resolve about 0.5 us, so one pair goes around many launches.
double CudaExecutable::timeWithEvents(const Addresses &addresses, size_t kernel,
                                      int repeats) const {
  Owned<CUgraphExec> graph = capture(repeats, [&] {
    for (int i = 0; i < repeats; ++i)
      enqueue(kernel, addresses.feed, 0, addresses.arguments[kernel], false);
  });
  // The first replay keeps the GPU busy while the second one is queued.
  Owned<CUevent> events[2];
  for (Owned<CUevent> &event : events) {
    CUevent created = nullptr;
    driver.check(driver.EventCreate(&created, CU_EVENT_DEFAULT), "create an event");
    event.reset(created, driver.EventDestroy);
    replay(graph);
    driver.check(driver.EventRecord(created, stream), "record an event");
  }
  queue.wait();
  float milliseconds = 0;
  driver.check(driver.EventElapsedTime(&milliseconds, events[0].get(), events[1].get()),
               "read an event's time");
  return milliseconds * 1e3 / repeats;
}

KernelTimes CudaExecutable::timeKernels(const Addresses &addresses, int repeats, bool profiler) {
  setFirstStep(addresses, 0);
  KernelTimes times;
  if (entries.empty())
    return times;
  try {
    if (!profiler)
      fail("the profiler was not wanted");
    if (isSet("FUSEC_NO_CUPTI"))
      fail("$FUSEC_NO_CUPTI is set");
    return {timeWithCupti(addresses, repeats), "CUPTI"};
  } catch (const Error &error) {
    times.method = "CUDA events, which include the gap between launches, because " + causeOf(error);
  }
  for (size_t kernel = 0; kernel < entries.size(); ++kernel)
    times.microseconds.push_back(timeWithEvents(addresses, kernel, std::min(repeats, 64)));
  return times;
}

} // namespace

std::unique_ptr<Executable> loadCubins(const CudaQueue &queue, const Module &module,
                                       const std::vector<std::string> &images) {
  return std::make_unique<CudaExecutable>(queue, module, images);
}

} // namespace fusec
