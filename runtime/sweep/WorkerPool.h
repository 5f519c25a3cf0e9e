// The devices that train a sweep's waves: those of this machine, or a Ray cluster's.
#pragma once

#include "runtime/data/Dataset.h"
#include "runtime/device/Device.h"
#include "runtime/sweep/Wave.h"

namespace fusec::sweep {

class WorkerPool {
public:
  /// Both are called on the caller's thread.
  struct Listener {
    std::function<void(Delivery)> deliver;
    /// Is told several times a second how much is trained. Once it returns false, the runs that
    /// have begun are delivered as they are, with their checkpoints.
    std::function<bool(double runs)> progress;
  };

  virtual ~WorkerPool() = default;
  virtual void train(const std::vector<Wave> &waves, const Listener &listener) = 0;

  std::string kind; ///< "cuda" or "cpu".
  int workers = 1;
  std::string description; ///< "2 x NVIDIA H100 80GB HBM3 (sm_90)"
};

/// Devices of one kind. `data` must outlive it.
std::unique_ptr<WorkerPool>
localPool(std::string kind, std::vector<std::unique_ptr<Device>> devices, const Dataset &data);
/// Shares out the cores among as many CPU devices as there are runs.
std::vector<std::unique_ptr<Device>> openCpuDevices(int64_t runs);
/// `first`, which is GPU 0, and all others of the same model. On another, a run would round
/// differently, and its time would not compare.
std::vector<std::unique_ptr<Device>> withLikeGpus(std::unique_ptr<Device> first);

/// Hands the waves to Ray, through the package's module fusec._ray in a process of `python`.
/// `address` may be "local", and `device` is as in --device.
std::unique_ptr<WorkerPool> rayPool(const std::string &python, const std::string &address,
                                    const std::string &device, const Dataset &data);

} // namespace fusec::sweep
