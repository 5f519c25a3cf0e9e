#include "runtime/train/OperatorKernels.h"

#include "ir/language/Model.h"
#include "ir/support/Index.h"
#include "passes/Planner.h"
#include "passes/step/Builder.h"
#include "passes/step/Passes.h"
#include "runtime/train/PlanCache.h"
#include "runtime/train/Recomputation.h"
#include "runtime/train/Trainer.h"

#include <llvm/ADT/STLExtras.h>

#include <numeric>
#include <utility>

namespace fusec {

static StageProgram buildOperator(Graph graph, bool training, bool mayDraw) {
  // One group fuses all of forward and all of backward, but never the two.
  for (Operator &op : graph.operators)
    op.group = 0;
  graph = expandDefinitions(graph);
  for (const Node &node : graph.nodes)
    if (node.op == Op::PassNumber || node.op == Op::SampleNumber || node.op == Op::Stretch)
      failAt(node.location, "an operator that runs on its own knows no epochs and no data set");
    else if (node.op == Op::Uniform && !mayDraw)
      failAt(node.location,
             "dropout needs a training run's random numbers, as random() does, so it cannot be "
             "part of an operator that runs on its own");
  if (!training)
    step::chooseMode(graph, StepKind::Evaluate);
  return buildStep(std::move(graph), StepKind::Operator);
}

/// Makes each update a Result. Returns the callers' names for them.
static std::map<std::string, std::string> detachUpdates(StageProgram &program) {
  std::map<std::string, std::string> renamed;
  for (Stage &stage : program.stages)
    if (!stage.updates.empty()) {
      renamed[stage.name] = std::exchange(stage.updates, {}) + ".next";
      stage.role = Role::Result;
      stage.boundary = true;
    }
  return renamed;
}

/// Puts first the launches that the `results` need, and returns how many. The plan may have some,
/// such as the statistics' updates, after those of the backward pass.
static int putForwardFirst(const Module &module, std::vector<Launch> &launches,
                           std::set<std::string> results) {
  Lifetimes lifetimes = findLifetimes(module, launches);
  std::vector<bool> isForward(module.kernels.size());
  for (size_t k = module.kernels.size(); k-- > 0;) {
    const std::vector<std::string> &arguments = module.kernels[k].arguments;
    isForward[k] = llvm::any_of(arguments, [&](const std::string &name) {
      const Lifetime &life = lifetimes.at(name);
      if (life.role == Role::Cache) // Each belongs to one direction.
        return module.kernels[k].direction == Direction::Forward;
      return (life.role == Role::Temporary || life.role == Role::Result) &&
             std::cmp_equal(life.first, k) && results.contains(name);
    });
    if (isForward[k])
      results.insert(arguments.begin(), arguments.end());
  }
  std::stable_partition(launches.begin(), launches.end(),
                        [&](const Launch &launch) { return isForward[launch.kernel]; });
  return static_cast<int>(std::ranges::count(isForward, true));
}

/// The gradients of weights gain from waiting for each other, but meanwhile keep the gradients of
/// the layers' results and their partial sums alive. Memory is scarcest when the backward pass
/// begins, so the first bucket is small, and each makes room for a larger one.
static std::vector<int> bucketsToFreeMemory(const StageProgram &program) {
  constexpr int64_t firstShare = 64, growth = 4;
  constexpr int64_t fewestElements = 1 << 24; // To read them takes as long as a bucket's launches.
  std::vector<int64_t> results(program.operators.size());
  for (const Stage &stage : program.stages)
    if (int op = stage.origin.op;
        op >= 0 && stage.origin.direction == Direction::Forward && stage.boundary)
      results[op] = std::max(results[op], elementCount(stage.shape));
  int64_t passed = 0,
          end = std::max(std::reduce(results.begin(), results.end()) / firstShare, fewestElements);
  std::vector<int> buckets(results.size());
  int bucket = 0;
  for (size_t op = results.size(); op-- > 0; passed += results[op]) {
    for (; passed >= end; end *= growth)
      ++bucket;
    buckets[op] = bucket;
  }
  return buckets;
}

OperatorKernels::OperatorKernels(Device &device, Graph graph, bool training, Precision precision,
                                 Use use) {
  std::set<std::string> results;
  for (const Graph::Output &output : graph.outputs)
    results.insert(output.name);
  readsFeed = use == Use::Network && (step::findFedBatch(graph) ||
                                      std::ranges::count(graph.nodes, Op::Uniform, &Node::op) > 0);
  StageProgram program = buildOperator(std::move(graph), training, readsFeed);
  std::map<std::string, std::string> renamed = detachUpdates(program);
  for (const auto &entry : renamed)
    results.insert(entry.first);
  PlanOptions options{device.target, FuseLevel::Rules};
  options.target.precision = supports(device.target, precision) ? precision : Precision::F32;
  if (use == Use::Network)
    options.buckets = bucketsToFreeMemory(program);
  Plan plan = planThroughCache(std::move(program), options, Cache::user());
  const Module &module = plan.module;

  std::vector<Launch> order;
  for (const Kernel &kernel : module.kernels)
    order.push_back({order.size(), kernel.arguments});
  int early = putForwardFirst(module, order, results);
  if (use == Use::Network)
    recomputeForSurplus(plan, order, early);
  Lifetimes lifetimes = findLifetimes(module, order);
  OperatorMemory memory = placeTemporaries(lifetimes, early, use == Use::Network);
  forward = {0, static_cast<size_t>(early), {}, memory.forwardScratch};
  backward = {
      forward.end, std::min<size_t>(memory.endingStart, order.size()), {}, memory.backwardScratch};
  ending = {backward.end, order.size()};
  savedElements = memory.saved;
  if (memory.savedEarly > 0)
    sizes["saved.early"] = memory.savedEarly;
  placeArguments(module, order, std::move(memory.places), renamed);
  for (const std::string &result : results)
    if (forward.buffers.contains(result + ".grad"))
      fail("the plan does not keep the forward pass apart from the backward pass");
  executable = device.build(module);
}

void OperatorKernels::placeArguments(const Module &module, std::span<const Launch> named,
                                     OperatorMemory::Places places,
                                     const std::map<std::string, std::string> &renamed) {
  std::map<std::string, int64_t> caches;
  for (const Buffer &buffer : module.buffers)
    if (buffer.role == Role::Cache) {
      caches[buffer.name] = roundUp(buffer.elements, bufferAlignment / sizeof(float));
    } else if (buffer.role != Role::Temporary) {
      std::string name = renamed.contains(buffer.name) ? renamed.at(buffer.name) : buffer.name;
      places[buffer.name] = {name, 0};
      sizes[name] = buffer.elements;
    }
  if (readsFeed)
    sizes["feed"] = sizeof(Feed) / sizeof(float);
  for (Half *half : {&forward, &backward, &ending}) {
    if (readsFeed)
      half->buffers.insert("feed");
    std::span<const Launch> own = named.subspan(half->first, half->end - half->first);
    for (const Launch &launch : own)
      for (const std::string &name : launch.arguments) {
        if (caches.contains(name) && places.try_emplace(name, "cache", half->cacheElements).second)
          half->cacheElements += caches[name];
        half->buffers.insert(places.at(name).first);
      }
    std::vector<std::string> sorted(half->buffers.begin(), half->buffers.end());
    for (const Launch &launch : own) {
      PlacedLaunch &placed = launches.emplace_back(PlacedLaunch{launch.kernel});
      for (const std::string &name : launch.arguments) {
        const auto &[buffer, offset] = places.at(name);
        placed.arguments.emplace_back(llvm::lower_bound(sorted, buffer) - sorted.begin(), offset);
      }
    }
  }
}

void OperatorKernels::run(const Half &half, const std::map<std::string, std::span<float>> &buffers,
                          void *stream) const {
  std::vector<float *> addresses;
  for (const std::string &name : half.buffers) {
    int64_t elements = name == "saved"     ? savedElements
                       : name == "scratch" ? half.scratchElements
                       : name == "cache"   ? half.cacheElements
                                           : sizes.at(name);
    auto given = buffers.find(name);
    if (given == buffers.end() || std::ssize(given->second) < elements)
      fail("the operator needs the buffer '{}', of {} elements", name, elements);
    addresses.push_back(given->second.data());
  }
  runAt(half, addresses, stream);
}

void OperatorKernels::runAt(const Half &half, std::span<float *const> buffers, void *stream) const {
  if (buffers.size() != half.buffers.size())
    fail("the operator needs {} buffers, not {}", half.buffers.size(), buffers.size());
  for (auto [name, address] : llvm::zip(half.buffers, buffers))
    if (reinterpret_cast<uintptr_t>(address) % alignment != 0)
      fail("the buffer '{}' is not aligned to {} bytes", name, alignment);
  const float *feed =
      readsFeed ? buffers[std::distance(half.buffers.begin(), half.buffers.find("feed"))] : nullptr;
  std::vector<float *> addresses;
  for (size_t i = half.first; i < half.end; ++i) {
    addresses.clear();
    for (auto [buffer, offset] : launches[i].arguments)
      addresses.push_back(buffers[buffer] + offset);
    // What a kernel does before its wait is only safe beside the one that the plan put before it.
    bool follows = i > half.first && launches[i - 1].kernel + 1 == launches[i].kernel;
    executable->launchOn(stream, launches[i].kernel, reinterpret_cast<const Feed *>(feed),
                         addresses, follows);
  }
}

} // namespace fusec
