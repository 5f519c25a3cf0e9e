#include "runtime/device/cuda/Driver.h"

#include "runtime/device/SharedLibrary.h"
#include "runtime/device/cuda/Cuda.h"

namespace fusec {

static std::string versionText(int version) {
  return formatted("{}.{}", version / 1000, version % 1000 / 10);
}

static SharedLibrary openDriverLibrary() {
  try {
    return SharedLibrary("libcuda.so.1");
  } catch (const Error &) {
    fail("the NVIDIA driver's libcuda.so.1 was not found; a GPU needs driver 525 or newer");
  }
}

static Driver loadDriver() {
  SharedLibrary library = openDriverLibrary();
  library.keepLoaded();
  Driver driver;
  driver.path = library.path();
  PFN_cuDriverGetVersion_v2020 getVersion = nullptr;
  library.find(getVersion, "cuDriverGetVersion");
  if (getVersion(&driver.version) != CUDA_SUCCESS)
    fail("{} is a stub, not NVIDIA's driver; take its folder out of $LD_LIBRARY_PATH", driver.path);
  if (driver.version < 12000)
    fail("the NVIDIA driver supports CUDA {}, but fusec needs 12.0; install driver 525 or newer",
         versionText(driver.version));
#define FUSEC_FIND(name, since, suffix) library.find(driver.name, "cu" #name suffix);
  FUSEC_DRIVER_FUNCTIONS(FUSEC_FIND)
#undef FUSEC_FIND
  return driver;
}

const Driver &Driver::get() {
  static const Driver driver = loadDriver();
  return driver;
}

std::string describeDriver() {
  return formatted("CUDA {}, {}", versionText(Driver::get().version), Driver::get().path);
}

static const char *advice(CUresult result) {
  switch (result) {
  case CUDA_ERROR_OUT_OF_MEMORY:
    return "; stop other programs that use the GPU, or use a smaller --batch";
  case CUDA_ERROR_NO_DEVICE:
    return "; check nvidia-smi and $CUDA_VISIBLE_DEVICES";
  case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
    return "; reboot to finish updating the driver";
  case CUDA_ERROR_INVALID_IMAGE:
  case CUDA_ERROR_NO_BINARY_FOR_GPU:
    return "; update the driver, or set $FUSEC_CUDA_PATH to an NVRTC that is as old as it";
  default:
    return "";
  }
}

void Driver::check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS)
    return;
  const char *cause = nullptr;
  GetErrorString(result, &cause);
  fail("CUDA could not {}: {} (error {}){}", action, cause ? cause : "unknown",
       static_cast<int>(result), advice(result));
}

const Driver &CudaQueue::enter() const {
  driver.check(driver.CtxSetCurrent(context.get()), "select the GPU");
  return driver;
}

void CudaQueue::wait() const {
  driver.check(enter().StreamSynchronize(stream.get()), "run the kernels");
}

} // namespace fusec
