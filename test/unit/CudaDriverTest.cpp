// The CUDA device against a mock driver, which runs what is queued only when the host waits.
#ifdef FUSEC_HAS_CUDA
#include "codegen/Persistent.h"
#include "runtime/device/cpu/HostCompiler.h"
#include "runtime/device/cuda/Cuda.h"
#include "runtime/device/cuda/Driver.h"
#include "runtime/device/cuda/Libraries.h"
#include "runtime/train/LoadedStep.h"
#include "test/unit/DataFiles.h"

#include <gmock/gmock.h>

#include <cstring>
#include <numeric>
#include <thread>

namespace fusec {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Work = std::vector<std::function<void()>>;

struct MockGpu {
  struct Launch {
    std::string kernel;
    int step;
    bool overlaps, followsKernel;
  };

  void enqueue(std::function<void()> work) {
    (capturing ? *capturing : queued).push_back(std::move(work));
  }

  int major = 9, minor = 0;
  size_t freeBytes = size_t{1} << 30;
  bool losesAKernel = false;
  int fittingClusters = 3, largestCluster = 8, hasWatchdog = 0;
  std::chrono::milliseconds persistentStep{0};

  Work queued, *capturing = nullptr;
  bool lastWasKernel = false;
  std::vector<Launch> launches;
  std::map<std::string, int> sharedOptIn; ///< A CUfunction points to one of its entries.
  int waits = 0, graphLaunches = 0, directLaunches = 0, liveHandles = 0;
} gpu;

using Function = decltype(gpu.sharedOptIn)::value_type;

template <typename T = void> T *hostPointer(CUdeviceptr address) {
  return reinterpret_cast<T *>(address);
}

/// Makes a function of the driver out of `body`, which cannot fail.
template <typename Body, typename... Args> void mock(CUresult (*&function)(Args...), Body) {
  function = [](Args... arguments) {
    Body()(arguments...);
    return CUDA_SUCCESS;
  };
}

CUresult launchPersistent(const CUlaunchConfig *config, void **parameters) {
  EXPECT_EQ(config->numAttrs, 2U);
  EXPECT_EQ(config->attrs[0].id, CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
  EXPECT_EQ(config->gridDimX % config->attrs[1].value.clusterDim.x, 0U);
  gpu.enqueue([feed = *static_cast<Feed **>(parameters[0]),
               steps = *static_cast<int *>(parameters[1]),
               arrivals = *static_cast<unsigned **>(parameters[2]),
               counter = *static_cast<float **>(parameters[3])] {
    EXPECT_EQ(std::exchange(*arrivals, 1), 0U);
    std::this_thread::sleep_for(gpu.persistentStep * steps);
    for (int slot = 0; slot < steps; ++slot, ++*counter)
      gpu.launches.push_back({persistentKernelName, beginStep(feed, slot).index});
  });
  return CUDA_SUCCESS;
}

CUresult launchForModels(unsigned models, const std::string &name, void **parameters) {
  Addresses all{*static_cast<Feed **>(parameters[0]),
                {{*static_cast<float **>(parameters[2])}},
                static_cast<int>(models),
                *static_cast<int64_t *>(parameters[3])};
  gpu.enqueue([all, name, slot = *static_cast<int *>(parameters[1])] {
    gpu.launches.push_back({name});
    for (int model = 0; model < all.models; ++model) {
      Addresses own = all.ofModel(model);
      *own.arguments[0][0] += static_cast<float>(beginStep(own.feed, slot).index);
    }
  });
  return CUDA_SUCCESS;
}

/// Each kernel adds 1 to the first element of its first argument.
CUresult launchKernel(const CUlaunchConfig *config, CUfunction handle, void **parameters, void **) {
  auto &[name, optIn] = *reinterpret_cast<Function *>(handle);
  if (config->sharedMemBytes > std::max<unsigned>(optIn, 48 * 1024))
    return CUDA_ERROR_INVALID_VALUE;
  gpu.directLaunches += gpu.capturing == nullptr;
  if (name == persistentKernelName)
    return launchPersistent(config, parameters);
  if (config->gridDimY > 1)
    return launchForModels(config->gridDimY, name, parameters);
  gpu.enqueue(
      [name = name, overlaps = config->numAttrs > 0, feed = *static_cast<Feed **>(parameters[0]),
       slot = *static_cast<int *>(parameters[1]), counter = *static_cast<float **>(parameters[2])] {
        gpu.launches.push_back({name, beginStep(feed, slot).index, overlaps, gpu.lastWasKernel});
        gpu.lastWasKernel = true;
        ++*counter;
      });
  return CUDA_SUCCESS;
}

void mockMemory(Driver &driver) {
  mock(driver.MemGetInfo, [](size_t *free, size_t *total) { *free = *total = gpu.freeBytes; });
  mock(driver.MemHostAlloc, [](void **address, size_t bytes, unsigned) {
    *address = std::malloc(bytes);
    ++gpu.liveHandles;
  });
  mock(driver.MemFreeHost, [](void *address) { std::free(address), --gpu.liveHandles; });
  driver.MemAlloc = [](CUdeviceptr *address, size_t bytes) {
    if (bytes > gpu.freeBytes)
      return CUDA_ERROR_OUT_OF_MEMORY;
    *address = reinterpret_cast<CUdeviceptr>(std::malloc(bytes));
    ++gpu.liveHandles;
    return CUDA_SUCCESS;
  };
  mock(driver.MemFree, [](CUdeviceptr at) { std::free(hostPointer(at)), --gpu.liveHandles; });
  mock(driver.MemcpyHtoDAsync, [](CUdeviceptr to, const void *from, size_t bytes, CUstream) {
    gpu.enqueue([=] { std::memcpy(hostPointer(to), from, bytes), gpu.lastWasKernel = false; });
  });
  mock(driver.MemcpyDtoHAsync, [](void *to, CUdeviceptr from, size_t bytes, CUstream) {
    gpu.enqueue([=] { std::memcpy(to, hostPointer(from), bytes); });
  });
  mock(driver.MemsetD32Async, [](CUdeviceptr to, unsigned value, size_t count, CUstream) {
    gpu.enqueue(
        [=] { std::fill_n(hostPointer<unsigned>(to), count, value), gpu.lastWasKernel = false; });
  });
}

void mockGraphs(Driver &driver) {
  static constexpr auto nodes = [](auto *graph) { return reinterpret_cast<Work *>(graph); };
  constexpr auto destroy = [](auto *graph) { delete nodes(graph), --gpu.liveHandles; };
  mock(driver.StreamBeginCapture, [](auto...) { gpu.capturing = new Work, ++gpu.liveHandles; });
  mock(driver.StreamEndCapture, [](CUstream, CUgraph *graph) {
    gpu.capturing->resize(gpu.capturing->size() - gpu.losesAKernel);
    *graph = reinterpret_cast<CUgraph>(std::exchange(gpu.capturing, nullptr));
  });
  mock(driver.GraphGetNodes,
       [](CUgraph graph, CUgraphNode *, size_t *count) { *count = nodes(graph)->size(); });
  mock(driver.GraphInstantiateWithFlags, [](CUgraphExec *instance, CUgraph graph, auto) {
    *instance = reinterpret_cast<CUgraphExec>(new Work(*nodes(graph)));
    ++gpu.liveHandles;
  });
  mock(driver.GraphLaunch, [](CUgraphExec graph, CUstream) {
    gpu.queued.insert(gpu.queued.end(), nodes(graph)->begin(), nodes(graph)->end());
    ++gpu.graphLaunches;
  });
  mock(driver.GraphDestroy, destroy);
  mock(driver.GraphExecDestroy, destroy);
}

Driver mockDriver() {
  Driver driver;
  driver.version = 13000;
#define FUSEC_SUCCEED(name, since, suffix) mock(driver.name, [](auto...) {});
  FUSEC_DRIVER_FUNCTIONS(FUSEC_SUCCEED)
  mock(driver.DeviceGetName,
       [](char *name, int size, CUdevice) { std::strncpy(name, "Mock", size); });
  mock(driver.DeviceGetAttribute, [](int *value, CUdevice_attribute which, CUdevice) {
    *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? gpu.major
             : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR          ? gpu.minor
             : which == CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT               ? gpu.hasWatchdog
             : which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 200000
                                                                              : 7;
  });
  mock(driver.ModuleLoadData, [](CUmodule *, const void *image) {
    EXPECT_EQ(std::string(static_cast<const char *>(image), 4), "\177ELF");
  });
  mock(driver.ModuleGetFunction, [](CUfunction *function, CUmodule, const char *name) {
    *function = reinterpret_cast<CUfunction>(&*gpu.sharedOptIn.emplace(name, 0).first);
  });
  mock(driver.FuncSetAttribute, [](CUfunction function, CUfunction_attribute which, int value) {
    if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
      reinterpret_cast<Function *>(function)->second = value;
  });
  mock(driver.StreamSynchronize, [](CUstream) {
    for (const auto &work : std::exchange(gpu.queued, {}))
      work();
    ++gpu.waits;
  });
  mock(driver.EventElapsedTime, [](float *milliseconds, CUevent, CUevent) { *milliseconds = 1; });
  mock(driver.OccupancyMaxActiveClusters,
       [](int *count, auto...) { *count = gpu.fittingClusters; });
  mock(driver.OccupancyMaxPotentialClusterSize,
       [](int *blocks, auto...) { *blocks = gpu.largestCluster; });
  driver.LaunchKernelEx = launchKernel;
  mockMemory(driver);
  mockGraphs(driver);
  return driver;
}

class MockedCuda : public testing::Test {
protected:
  void SetUp() override {
    gpu = {};
    try {
      describeNvrtc();
    } catch (const Error &error) {
      GTEST_SKIP() << error.what();
    }
    device = openCudaDevice(driver, 0);
  }

  void TearDown() override {
    device.reset();
    EXPECT_EQ(gpu.liveHandles, 0);
  }

  /// Two kernels that may overlap, with a pass of `steps` begun.
  std::unique_ptr<LoadedStep> load(int steps, bool persistent = false) {
    Module module{device->target, {{"count", 1, Role::Parameter}}};
    module.kernels = {
        {.name = "a", .arguments = {"count"}, .sharedBytes = 100000, .overlapsPrevious = true},
        {.name = "b", .arguments = {"count"}, .overlapsPrevious = true}};
    module.persistent = persistent;
    module.kernels[0].blocks = 5;
    module.kernels[1].blocks = module.kernels[1].cluster = 2;
    auto step = std::make_unique<LoadedStep>(
        *device, module,
        LoadedStep::Options{steps, nullptr, device->compile(module, "__global__ void a() {}")});
    step->beginPass(ResidentSamples(*device, {}), {.order = std::vector<int>(steps)});
    gpu.waits = 0;
    return step;
  }

  static void expectSteps(int first, int count) {
    ASSERT_EQ(gpu.launches.size(), 2U * count);
    for (int i = 0; i < 2 * count; ++i) {
      const MockGpu::Launch &launch = gpu.launches[i];
      ASSERT_EQ(launch.kernel, i % 2 ? "b" : "a");
      ASSERT_EQ(launch.step, first + i / 2);
      ASSERT_EQ(launch.overlaps, launch.followsKernel) << "at launch " << i;
    }
  }

  const Driver driver = mockDriver();
  std::unique_ptr<Device> device;
};

TEST_F(MockedCuda, AnEpochIsAFewGraphsAndNoWait) {
  auto step = load(938);
  step->run(0, 938);
  EXPECT_EQ(gpu.waits, 0);
  EXPECT_EQ(gpu.directLaunches, 0);
  EXPECT_EQ(gpu.graphLaunches, 4);
  device->wait();
  expectSteps(0, 938);
}

TEST_F(MockedCuda, APartOfAnEpochEndsWithDirectLaunches) {
  auto step = load(938);
  step->run(13, 300);
  device->wait();
  EXPECT_GT(gpu.directLaunches, 0);
  expectSteps(13, 300);
}

TEST_F(MockedCuda, OneLaunchServesEveryModelAtItsOwnStep) {
  struct Model {
    Feed feed{};
    float sumOfSteps = 0;
  } models[3];
  Module module{device->target, {{"count", 1, Role::Parameter}}};
  module.kernels = {{.name = "a", .arguments = {"count"}}};
  std::unique_ptr<Executable> code = device->compile(module, "__global__ void a() {}");
  Addresses all{&models[0].feed, {{&models[0].sumOfSteps}}, 3, sizeof(Model)};
  code->prepare(all, 4);
  code->runSteps(all, 2, 5);
  device->wait();
  EXPECT_EQ(gpu.graphLaunches, 1);
  EXPECT_EQ(gpu.launches.size(), 5U);
  EXPECT_THAT(models, testing::Each(testing::Field(&Model::sumOfSteps, 2 + 3 + 4 + 5 + 6)));
}

TEST_F(MockedCuda, APersistentKernelRunsManyStepsInOneLaunch) {
  auto step = load(938, true);
  gpu.directLaunches = 0;
  step->run(0, 13);
  step->run(13, 925);
  EXPECT_EQ(gpu.waits, 0);
  EXPECT_EQ(gpu.directLaunches, 2);
  EXPECT_EQ(gpu.graphLaunches, 0);
  EXPECT_THAT(step->read("count"), testing::ElementsAre(938));
  EXPECT_EQ(gpu.launches.back().step, 937);
  EXPECT_TRUE(persistenceOf(step->code()).used);
}

TEST_F(MockedCuda, UnderAWatchdogAPersistentKernelRunsFewStepsAtATime) {
  gpu.hasWatchdog = 1;
  gpu.persistentStep = std::chrono::milliseconds(10);
  device = openCudaDevice(driver, 0);
  auto step = load(21, true);
  gpu.directLaunches = 0;
  step->run(0, 21);
  EXPECT_GE(gpu.directLaunches, 5);
  EXPECT_THAT(step->read("count"), testing::ElementsAre(21));
  for (int i = 0; i < 21; ++i)
    EXPECT_EQ(gpu.launches.at(i).step, i);
}

TEST_F(MockedCuda, APersistentKernelThatDoesNotFitGivesWayToGraphs) {
  gpu.fittingClusters = 2;
  auto step = load(938, true);
  EXPECT_THAT(persistenceOf(step->code()).whyNot, HasSubstr("only 4 of its 6 blocks fit"));
  step->run(0, 938);
  device->wait();
  EXPECT_EQ(gpu.directLaunches, 0);
  expectSteps(0, 938);
}

TEST_F(MockedCuda, APersistentKernelCanBeTurnedOff) {
  setenv("FUSEC_NO_GRAPH", "1", 1);
  auto step = load(5, true);
  unsetenv("FUSEC_NO_GRAPH");
  step->run(0, 5);
  device->wait();
  EXPECT_FALSE(persistenceOf(step->code()).used);
  expectSteps(0, 5);
}

TEST_F(MockedCuda, AKernelThatEscapesTheGraphIsAnError) {
  gpu.losesAKernel = true;
  EXPECT_THAT([&] { load(10); },
              ThrowsMessage<Error>(HasSubstr("graph holds 19 kernels, but the plan has 20")));
}

TEST_F(MockedCuda, OverlapCanBeTurnedOff) {
  setenv("FUSEC_NO_OVERLAP", "1", 1);
  auto step = load(5);
  unsetenv("FUSEC_NO_OVERLAP");
  step->run(0, 5);
  device->wait();
  EXPECT_THAT(gpu.launches,
              testing::AllOf(testing::SizeIs(10),
                             testing::Each(testing::Field(&MockGpu::Launch::overlaps, false))));
}

TEST_F(MockedCuda, TimingFallsBackToEventsAndKeepsTheWeights) {
  auto step = load(5);
  step->write("count", std::vector{3.0F});
  KernelTimes times = step->timeKernels(10);
  EXPECT_THAT(times.method, HasSubstr("CUDA events"));
  EXPECT_THAT(times.microseconds, testing::ElementsAre(100, 100));
  EXPECT_THAT(gpu.launches, testing::Each(testing::Field(&MockGpu::Launch::overlaps, false)));
  EXPECT_THAT(step->read("count"), testing::ElementsAre(3));
}

TEST_F(MockedCuda, CopiesLargerThanThePinnedMemoryArriveWhole) {
  std::vector<int> sent(5'000'001), received(sent.size());
  std::iota(sent.begin(), sent.end(), 0);
  Memory memory(*device, std::ssize(sent) * 4, "a test");
  device->upload(memory.as<void>(), std::vector(sent).data(), memory.bytes());
  device->download(received.data(), memory.as<void>(), memory.bytes());
  EXPECT_TRUE(received == sent);
}

TEST_F(MockedCuda, WhatIsTooLargeIsRefusedWithBothSizes) {
  gpu.freeBytes = 1000;
  Module module{device->target, {}, 1024};
  EXPECT_THAT([&] { LoadedStep(*device, module); },
              ThrowsMessage<Error>(testing::ContainsRegex("needs .*4096 bytes.*1000 bytes")));
  EXPECT_THAT([&] { Memory(*device, 2048, "the images"); },
              ThrowsMessage<Error>(HasSubstr("the images needs 2.0 KiB, but 1000 B is available")));
}

TEST_F(MockedCuda, LimitsComeFromTheDevice) {
  EXPECT_EQ(device->name, "Mock (sm_90)");
  EXPECT_EQ(device->target.processors, 7);
  EXPECT_EQ(device->target.sharedBytes, 200000);
  EXPECT_EQ(device->target.maxCluster, 8);
  gpu.largestCluster = 6;
  EXPECT_EQ(openCudaDevice(driver, 0)->target.maxCluster, 4);
  Target older = openCudaDevice(driver, 75)->target;
  EXPECT_EQ(older.sharedBytes, 64 * 1024);
  EXPECT_EQ(older.maxCluster, 1);
  EXPECT_THAT([&] { openCudaDevice(driver, 100); }, ThrowsMessage<Error>(HasSubstr("sm_100")));
  gpu.major = 7;
  EXPECT_THAT([&] { openCudaDevice(driver, 0); }, ThrowsMessage<Error>(HasSubstr("too old")));
  gpu.major = 77;
  EXPECT_THAT([&] { openCudaDevice(driver, 0); },
              ThrowsMessage<Error>(HasSubstr("cannot compile for sm_770")));
}

TEST_F(MockedCuda, TheCacheMissesOnAnotherSourceOrArchitecture) {
  std::string source = formatted("__global__ void a() {{}} // {}",
                                 std::chrono::system_clock::now().time_since_epoch().count());
  EXPECT_FALSE(compileCuda(source, Target::typicalCuda(90)).cached);
  EXPECT_TRUE(compileCuda(source, Target::typicalCuda(90)).cached);
  EXPECT_FALSE(compileCuda(source, Target::typicalCuda(75)).cached);
  EXPECT_THAT([&] { compileCuda(source + "\noops", Target::typicalCuda(90)); },
              ThrowsMessage<Error>(HasSubstr("step.cu(2): error")));
}

TEST(CudaLibraries, OneThatCannotDoTheWorkIsPassedOver) {
  bool cached = false;
  std::string library = readFile(HostCompiler().compile("int empty;", {}, cached).path());
  datatest::Folder folder({{"old/libmock.so.12", library}, {"new/libmock.so.12", library}});
  datatest::ScopedVariable roots("FUSEC_CUDA_PATH", folder / "old:" + folder / "new");
  EXPECT_THAT(openCudaLibrary("mock").path(), HasSubstr("old/libmock"));
  auto refuseOld = [](const SharedLibrary &found) {
    if (found.path().find("old/libmock") != std::string::npos)
      fail("it is too old");
  };
  EXPECT_THAT(openCudaLibrary("mock", refuseOld).path(), HasSubstr("new/libmock"));
}

TEST(Shards, ShareOutTheKernelsAndKeepTheLines) {
  auto kernel = [](const char *name, size_t lines) {
    return formatted("\nFUSEC_KERNEL(1, 1)\nvoid {}() {{{}}}\n", name, std::string(lines, '\n'));
  };
  std::string source = "helpers" + kernel("a", 10) + kernel("b", 40000) + kernel("c", 10);
  std::vector<std::string> shards = shardSource(source);
  ASSERT_THAT(shards, testing::ElementsAre(HasSubstr("b()"),
                                           testing::AllOf(HasSubstr("a()"), HasSubstr("c()"))));
  for (const std::string &shard : shards) {
    EXPECT_TRUE(shard.starts_with("helpers"));
    EXPECT_EQ(std::ranges::count(shard, '\n'), std::ranges::count(source, '\n'));
  }
  EXPECT_THAT(shards[0], testing::Not(HasSubstr("a()")));
  EXPECT_THAT(shardSource("__constant__ float common;" + source), testing::SizeIs(1));
}

} // namespace
} // namespace fusec
#else
#include <gtest/gtest.h>

TEST(MockedCuda, All) { GTEST_SKIP() << "NVIDIA's headers were not found"; }
#endif
