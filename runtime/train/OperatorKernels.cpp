#include "runtime/train/OperatorKernels.h"

#include "ir/language/Model.h"
#include "passes/Planner.h"
#include "passes/step/Passes.h"
#include "runtime/train/PlanCache.h"
#include "runtime/train/Trainer.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/MathExtras.h>

namespace fusec {

static StageProgram buildOperator(Graph graph, bool training) {
  // One group fuses all of forward and all of backward, but never the two.
  for (Operator &op : graph.operators)
    op.group = 0;
  graph = expandDefinitions(graph);
  for (const Node &node : graph.nodes)
    if (node.op == Op::PassNumber || node.op == Op::SampleNumber)
      failAt(node.location, "an operator that runs on its own knows no epochs and no data set");
    else if (node.op == Op::Uniform)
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

/// Which kernels the `results` need. The plan may have put some, such as the statistics' updates,
/// after those of the backward pass.
static std::vector<bool> findForward(const Module &module, std::set<std::string> results) {
  std::map<std::string, size_t> writers;
  for (size_t k = 0; k < module.kernels.size(); ++k)
    for (const std::string &name : module.kernels[k].arguments)
      writers.try_emplace(name, k);
  for (const Buffer &buffer : module.buffers)
    if (buffer.role != Role::Temporary && buffer.role != Role::Result)
      writers.erase(buffer.name);

  std::vector<bool> isForward(module.kernels.size());
  for (size_t k = module.kernels.size(); k-- > 0;) {
    const std::vector<std::string> &arguments = module.kernels[k].arguments;
    isForward[k] = llvm::any_of(arguments, [&](const std::string &name) {
      return results.contains(name) && writers.contains(name) && writers.at(name) == k;
    });
    if (isForward[k])
      results.insert(arguments.begin(), arguments.end());
  }
  return isForward;
}

OperatorKernels::OperatorKernels(Device &device, Graph graph, bool training, Precision precision) {
  std::set<std::string> results;
  for (const Graph::Output &output : graph.outputs)
    results.insert(output.name);
  StageProgram program = buildOperator(std::move(graph), training);
  std::map<std::string, std::string> renamed = detachUpdates(program);
  for (const auto &entry : renamed)
    results.insert(entry.first);
  PlanOptions options{device.target, FuseLevel::Rules};
  options.target.precision = supports(device.target, precision) ? precision : Precision::F32;
  Module module = planThroughCache(std::move(program), options, Cache::user()).module;

  placeArguments(module, findForward(module, results), renamed);
  for (const std::string &result : results)
    if (forward.buffers.contains(result + ".grad"))
      fail("the plan does not keep the forward pass apart from the backward pass");
  executable = device.build(module);
}

void OperatorKernels::placeArguments(const Module &module, const std::vector<bool> &isForward,
                                     const std::map<std::string, std::string> &renamed) {
  std::set<std::string> usedForward, usedBackward;
  for (size_t k = 0; k < module.kernels.size(); ++k)
    for (const std::string &name : module.kernels[k].arguments)
      (isForward[k] ? usedForward : usedBackward).insert(name);

  std::map<std::string, std::pair<std::string, int64_t>> places; // A buffer and an offset.
  for (const Buffer &buffer : module.buffers) {
    bool early = usedForward.contains(buffer.name), late = usedBackward.contains(buffer.name);
    auto &place = places[buffer.name];
    if (buffer.role != Role::Temporary) {
      place = {renamed.contains(buffer.name) ? renamed.at(buffer.name) : buffer.name, 0};
      sizes[place.first] = buffer.elements;
    } else if (early && late) {
      // The plan would reuse its place, but a caller may run backward more than once.
      place = {"saved", savedElements};
      savedElements += llvm::alignTo(buffer.elements, bufferAlignment / sizeof(float));
    } else {
      place = {"scratch", buffer.offset};
      int64_t &size = (early ? forward : backward).scratchElements;
      size = std::max(size, buffer.offset + buffer.elements);
    }
    if (early)
      forward.buffers.insert(place.first);
    if (late)
      backward.buffers.insert(place.first);
  }

  for (Half *half : {&forward, &backward}) {
    half->first = launches.size();
    for (size_t k = 0; k < module.kernels.size(); ++k) {
      if (isForward[k] != (half == &forward))
        continue;
      Launch &launch = launches.emplace_back(Launch{k});
      for (const std::string &name : module.kernels[k].arguments) {
        const auto &[buffer, offset] = places.at(name);
        launch.arguments.emplace_back(
            std::distance(half->buffers.begin(), half->buffers.find(buffer)), offset);
      }
    }
    half->end = launches.size();
  }
}

void OperatorKernels::run(const Half &half, const std::map<std::string, std::span<float>> &buffers,
                          void *stream) const {
  std::vector<float *> addresses;
  for (const std::string &name : half.buffers) {
    int64_t elements = name == "saved"     ? savedElements
                       : name == "scratch" ? half.scratchElements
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
  std::vector<float *> addresses;
  for (size_t i = half.first; i < half.end; ++i) {
    addresses.clear();
    for (auto [buffer, offset] : launches[i].arguments)
      addresses.push_back(buffers[buffer] + offset);
    // What a kernel does before its wait is only safe beside the one that the plan put before it.
    bool follows = i > half.first && launches[i - 1].kernel + 1 == launches[i].kernel;
    executable->launchOn(stream, launches[i].kernel, addresses, follows);
  }
}

} // namespace fusec
