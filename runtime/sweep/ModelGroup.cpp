#include "runtime/sweep/ModelGroup.h"

#include <llvm/ADT/ScopeExit.h>

namespace fusec::sweep {

class Slice::Code : public Executable {
public:
  Code(Slice &slice, std::shared_ptr<Executable> shared) : slice(slice), code(std::move(shared)) {
    cached = code->cached;
  }

  void launch(size_t kernel, const Feed *feed, int slot,
              std::span<float *const> arguments) override {
    std::scoped_lock lock(slice.group.deviceMutex);
    code->launch(kernel, feed, slot, arguments);
  }
  void prepare(const Addresses &addresses, int steps) override {
    slice.group.ask(slice.index, {Kind::Prepare, code.get(), addresses, 0, steps});
  }
  void runSteps(const Addresses &addresses, int first, int count) override {
    slice.group.ask(slice.index, {Kind::Run, code.get(), addresses, first, count});
  }

private:
  using Kind = ModelGroup::Request::Kind;

  Slice &slice;
  std::shared_ptr<Executable> code;
};

Slice::Slice(ModelGroup &group, int index)
    : Device(group.target, group.device.name), index(index), group(group) {}

std::unique_ptr<Executable> Slice::adopt(std::shared_ptr<Executable> code) {
  return std::make_unique<Code>(*this, std::move(code));
}

int Slice::meet() { return group.ask(index, {}); }

std::unique_ptr<Executable> Slice::compile(const Module &module, const std::string &source) {
  return adopt(group.device.compile(module, source));
}

char *Slice::begin() const { return group.memory.as<char>() + index * group.modelBytes; }

void *Slice::allocate(int64_t bytes) {
  askedBytes += bytes;
  if (askedBytes <= group.modelBytes)
    return begin() + askedBytes - bytes;
  std::scoped_lock lock(group.deviceMutex);
  return group.device.allocate(bytes);
}

void Slice::release(void *address) {
  if (std::less_equal<void *>()(begin(), address) &&
      std::less<void *>()(address, begin() + group.modelBytes))
    return;
  std::scoped_lock lock(group.deviceMutex);
  group.device.release(address);
}

int64_t Slice::availableBytes() {
  std::scoped_lock lock(group.deviceMutex);
  return std::max<int64_t>(group.modelBytes - askedBytes, 0) + group.device.availableBytes();
}

void Slice::upload(void *to, const void *from, int64_t bytes) {
  std::scoped_lock lock(group.deviceMutex);
  group.device.upload(to, from, bytes);
}

void Slice::download(void *to, const void *from, int64_t bytes) {
  std::scoped_lock lock(group.deviceMutex);
  group.device.download(to, from, bytes);
}

/// One wait serves all, and no slice's clock counts the copies that others make after it.
void Slice::wait() { group.ask(index, {ModelGroup::Request::Kind::Wait}); }

const void *Slice::copyOf(const void *array) const {
  auto found = group.copies.find(array);
  return found == group.copies.end() ? nullptr : found->second.as<void>();
}

bool Slice::isDiscrete() const { return group.device.isDiscrete(); }

ModelGroup::ModelGroup(Device &device, const Target &target, const Copies &copies, int models,
                       int64_t modelBytes)
    : device(device), target(target), copies(copies), models(models), modelBytes(modelBytes),
      memory(device, models * modelBytes, "the models that train together") {}

void ModelGroup::run(const std::function<void(Slice &)> &job) {
  working = models;
  std::vector<std::future<void>> threads;
  // If a thread cannot be started, those that were must not wait for it.
  auto dismiss = llvm::make_scope_exit([&] {
    for (auto absent = std::ssize(threads); absent < models; ++absent)
      leave();
  });
  threads.reserve(models);
  for (int index = 0; index < models; ++index)
    threads.push_back(std::async(std::launch::async, [this, &job, index] {
      auto done = llvm::make_scope_exit([this] { leave(); });
      Slice slice(*this, index);
      job(slice);
    }));
  for (std::future<void> &thread : threads)
    thread.get();
}

int ModelGroup::ask(int slice, Request request) {
  std::future<int> served = request.served.get_future();
  {
    std::scoped_lock lock(requestMutex);
    requests.emplace(slice, std::move(request));
    serveIfAllAsked();
  }
  return served.get();
}

void ModelGroup::leave() {
  std::scoped_lock lock(requestMutex);
  --working;
  serveIfAllAsked();
}

void ModelGroup::serveIfAllAsked() {
  if (std::ssize(requests) < working)
    return;
  std::map<int, Request> all = std::exchange(requests, {});
  try {
    launchTogether(all);
  } catch (...) {
    for (auto &[slice, request] : all)
      request.served.set_exception(std::current_exception());
    return;
  }
  for (auto &[slice, request] : all)
    request.served.set_value(working);
}

/// Each unbroken row of slices that ask for the same is one launch. A model that has diverged or
/// stopped leaves a gap.
void ModelGroup::launchTogether(std::map<int, Request> &all) {
  std::scoped_lock lock(deviceMutex);
  bool waits = false;
  for (auto next = all.begin(); next != all.end();) {
    Request &lead = (next++)->second;
    waits |= lead.kind == Request::Kind::Wait;
    if (!lead.code)
      continue;
    Addresses &row = lead.addresses;
    row.modelBytes = modelBytes;
    auto follows = [&](const Request &other) {
      return other.kind == lead.kind && other.code == lead.code && other.first == lead.first &&
             other.count == lead.count && other.addresses == row.ofModel(row.models);
    };
    for (; next != all.end() && follows(next->second); ++next)
      ++row.models;
    if (lead.kind == Request::Kind::Prepare)
      lead.code->prepare(row, lead.count);
    else
      lead.code->runSteps(row, lead.first, lead.count);
  }
  if (waits)
    device.wait();
}

} // namespace fusec::sweep
