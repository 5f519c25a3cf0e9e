// Runs printed C++: compiled by the system's compiler, loaded, and spread over threads.
#include "codegen/Printers.h"
#include "runtime/device/Device.h"
#include "runtime/device/Host.h"
#include "runtime/device/cpu/HostCompiler.h"
#include "runtime/device/cpu/ThreadPool.h"

#include <algorithm>
#include <unistd.h>

namespace fusec {
namespace {

class CpuExecutable : public Executable {
public:
  CpuExecutable(const Module &module, SharedLibrary code, ThreadPool &pool)
      : library(std::move(code)), pool(pool) {
    int64_t sharedBytes = 0;
    for (const Kernel &kernel : module.kernels) {
      Entry &entry = entries.emplace_back(Entry{nullptr, static_cast<int>(kernel.blocks)});
      library.find(entry.function, kernel.name);
      sharedBytes = std::max(sharedBytes, kernel.sharedBytes);
    }
    linesPerThread = sharedBytes / sizeof(CacheLine) + 1;
    scratch.resize(linesPerThread * pool.size());
  }

  void launch(size_t kernel, const Feed *feed, int slot,
              std::span<float *const> arguments) override {
    const Entry &entry = entries[kernel];
    pool.run(entry.blocks, [&](int block, int thread) {
      entry.function(feed, slot, arguments.data(), block, scratch[thread * linesPerThread].values);
    });
  }

private:
  struct Entry {
    void (*function)(const Feed *, int slot, float *const *arguments, int block, float *shared);
    int blocks;
  };
  struct alignas(64) CacheLine {
    float values[16];
  };

  SharedLibrary library;
  ThreadPool &pool;
  std::vector<Entry> entries;
  std::vector<CacheLine> scratch;
  size_t linesPerThread = 0;
};

class CpuDevice : public Device {
public:
  explicit CpuDevice(int threads)
      : Device(Target::cpu(),
               formatted("{}, {} thread{}", hostCpuName(), threads, threads == 1 ? "" : "s")),
        pool(threads) {
#ifdef _SC_LEVEL3_CACHE_SIZE
    cacheBytes = std::max({sysconf(_SC_LEVEL3_CACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE), 0L});
#endif
  }

  std::unique_ptr<Executable> compile(const Module &module, const std::string &source) override {
    bool cached = false;
    SharedLibrary library = compiler.compile(source, compilerFlags(module.target), cached);
    auto executable = std::make_unique<CpuExecutable>(module, std::move(library), pool);
    executable->cached = cached;
    return executable;
  }

private:
  HostCompiler compiler;
  ThreadPool pool;
};

} // namespace

std::unique_ptr<Device> openCpuDevice(int threads) {
  return std::make_unique<CpuDevice>(threads > 0 ? threads : usableHostThreads());
}

} // namespace fusec
