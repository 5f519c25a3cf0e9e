// Several models on one device, in the same launches. Each is trained by a thread of its own, on a
// slice of the device that looks like a whole one; the slices join what the threads launch.
#pragma once

#include "runtime/device/Device.h"

#include <future>
#include <map>
#include <mutex>

namespace fusec::sweep {

/// Constant arrays that are on a device, by their address on the host.
using Copies = std::map<const void *, Memory>;

class ModelGroup;

class Slice : public Device {
public:
  Slice(ModelGroup &group, int index);

  /// Code of the whole device. Steps of it that several slices run at the same places in their
  /// memory are launched together.
  std::unique_ptr<Executable> adopt(std::shared_ptr<Executable> code);
  /// Waits for the other slices that are still at work. Returns how many have met.
  int meet();

  std::unique_ptr<Executable> compile(const Module &module, const std::string &source) override;
  void *allocate(int64_t bytes) override;
  void release(void *address) override;
  int64_t availableBytes() override;
  void upload(void *to, const void *from, int64_t bytes) override;
  void download(void *to, const void *from, int64_t bytes) override;
  void wait() override;
  [[nodiscard]] const void *copyOf(const void *array) const override;
  [[nodiscard]] bool isDiscrete() const override;

  const int index;
  /// All that was allocated so far: the size of a slice that would have held it.
  int64_t askedBytes = 0;

private:
  class Code;
  [[nodiscard]] char *begin() const;

  ModelGroup &group;
};

class ModelGroup {
public:
  /// The slices report `target`. What does not fit in `modelBytes` is allocated apart, and a step
  /// that uses such memory is launched by itself.
  ModelGroup(Device &device, const Target &target, const Copies &copies, int models,
             int64_t modelBytes);

  /// Calls `job` for every slice at once, and passes on the first exception.
  void run(const std::function<void(Slice &)> &job);

private:
  friend class Slice;

  struct Request {
    enum class Kind { Meet, Wait, Prepare, Run };
    Kind kind = Kind::Meet;
    Executable *code = nullptr;
    Addresses addresses;
    int first = 0, count = 0;
    std::promise<int> served;
  };

  /// Waits until every slice has asked for something or left. Returns how many asked.
  int ask(int slice, Request request);
  void leave();
  void serveIfAllAsked();
  void launchTogether(std::map<int, Request> &all);

  Device &device;
  Target target;
  const Copies &copies;
  int models;
  int64_t modelBytes;
  Memory memory;
  std::mutex deviceMutex, requestMutex;
  int working = 0;
  std::map<int, Request> requests; ///< By slice.
};

} // namespace fusec::sweep
