#include "runtime/device/cuda/Cupti.h"

#include "ir/support/Error.h"
#include "runtime/device/cuda/Cuda.h"
#include "runtime/device/cuda/Libraries.h"

#include <cstdlib>
#include <cupti_activity.h>
#include <mutex>
#include <utility>

namespace fusec {
namespace {

#define FUSEC_CUPTI_FUNCTIONS(X)                                                                   \
  X(ActivityDisable)                                                                               \
  X(ActivityEnable)                                                                                \
  X(ActivityFlushAll)                                                                              \
  X(ActivityGetNextRecord)                                                                         \
  X(ActivityRegisterCallbacks)                                                                     \
  X(GetResultString)

struct Cupti {
  /// Never destroyed: CUPTI may call back while the process exits.
  static Cupti &get() {
    static auto *cupti = new Cupti;
    return *cupti;
  }

  Cupti() {
#define FUSEC_FIND(name) library.find(name, "cupti" #name);
    FUSEC_CUPTI_FUNCTIONS(FUSEC_FIND)
#undef FUSEC_FIND
  }

  void check(CUptiResult result) const {
    const char *cause = "an unknown error";
    if (result == CUPTI_SUCCESS)
      return;
    GetResultString(result, &cause);
    fail("CUPTI gave {}", cause);
  }

  KernelDurations takeDurations() {
    std::lock_guard lock(mutex);
    KernelDurations ordered;
    for (const auto &[start, run] : std::exchange(runs, {}))
      ordered[run.first].push_back(run.second);
    return ordered;
  }

  SharedLibrary library = openCudaLibrary("cupti");
  std::mutex mutex; ///< Records arrive on a thread of CUPTI's.
  std::multimap<uint64_t, std::pair<std::string, double>> runs; ///< By their start.
#define FUSEC_DECLARE(name) decltype(&cupti##name) name = nullptr;
  FUSEC_CUPTI_FUNCTIONS(FUSEC_DECLARE)
#undef FUSEC_DECLARE
};

void CUPTIAPI provideBuffer(uint8_t **buffer, size_t *size, size_t *maxRecords) {
  *size = size_t{1} << 20;
  *buffer = static_cast<uint8_t *>(std::calloc(*size, 1));
  *maxRecords = 0;
}

void CUPTIAPI readBuffer(CUcontext, uint32_t, uint8_t *buffer, size_t, size_t filled) {
  Cupti &cupti = Cupti::get();
  std::lock_guard lock(cupti.mutex);
  CUpti_Activity *record = nullptr;
  while (filled > 0 && cupti.ActivityGetNextRecord(buffer, filled, &record) == CUPTI_SUCCESS) {
    // Later versions of the record only add fields after the ones that are read here.
    const auto *kernel = reinterpret_cast<const CUpti_ActivityKernel9 *>(record);
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && kernel->name &&
        kernel->start != 0 && kernel->end > kernel->start)
      cupti.runs.emplace(
          kernel->start,
          std::pair(kernel->name, static_cast<double>(kernel->end - kernel->start) / 1e3));
  }
  std::free(buffer);
}

} // namespace

std::string describeCupti() { return Cupti::get().library.path(); }

KernelDurations traceKernels(const std::function<void()> &work) {
  Cupti &cupti = Cupti::get();
  cupti.check(cupti.ActivityRegisterCallbacks(provideBuffer, readBuffer));
  cupti.check(cupti.ActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
  auto finish = [&] {
    cupti.ActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    cupti.ActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    return cupti.takeDurations();
  };
  try {
    work();
  } catch (...) {
    finish();
    throw;
  }
  return finish();
}

} // namespace fusec
