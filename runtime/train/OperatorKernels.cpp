#include "runtime/train/OperatorKernels.h"

#include "ir/language/Model.h"
#include "passes/Planner.h"
#include "passes/step/Passes.h"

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
             "dropout and random() need a training run's random numbers, so they cannot be part "
             "of an operator that runs on its own");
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

/// The position of the first kernel that uses a buffer, or the number of kernels.
static size_t firstUse(const Module &module, const std::string &buffer) {
  auto uses = [&](const Kernel &kernel) { return llvm::is_contained(kernel.arguments, buffer); };
  return llvm::find_if(module.kernels, uses) - module.kernels.begin();
}

OperatorKernels::OperatorKernels(Device &device, Graph graph, bool training) {
  StageProgram program = buildOperator(std::move(graph), training);
  std::map<std::string, std::string> renamed = detachUpdates(program);
  Module module = planKernels(std::move(program), {device.target, FuseLevel::Rules}).module;

  size_t last = firstUse(module, "y");
  for (const auto &entry : renamed)
    last = std::max(last, firstUse(module, entry.first));
  if (last >= firstUse(module, "y.grad") && firstUse(module, "y.grad") < module.kernels.size())
    fail("the plan does not keep the operator's forward pass apart from its backward pass");
  forward = {0, last + 1};
  backward = {last + 1, module.kernels.size()};
  placeArguments(module, renamed);
  executable = device.build(module);
}

void OperatorKernels::placeArguments(const Module &module,
                                     const std::map<std::string, std::string> &renamed) {
  std::set<std::string> usedBackward;
  for (const Kernel &kernel : llvm::drop_begin(module.kernels, backward.first))
    usedBackward.insert(kernel.arguments.begin(), kernel.arguments.end());

  std::map<std::string, Argument> places;
  for (const Buffer &buffer : module.buffers) {
    Argument place{renamed.contains(buffer.name) ? renamed.at(buffer.name) : buffer.name, 0,
                   buffer.elements};
    bool early = firstUse(module, buffer.name) < forward.end;
    if (buffer.role == Role::Temporary && early && usedBackward.contains(buffer.name)) {
      // The plan would reuse its place, but a caller may run backward more than once.
      place = {"saved", savedElements, buffer.elements};
      savedElements += llvm::alignTo(buffer.elements, bufferAlignment / sizeof(float));
    } else if (buffer.role == Role::Temporary) {
      place = {"scratch", buffer.offset, buffer.elements};
      int64_t &size = (early ? forward : backward).scratchElements;
      size = std::max(size, buffer.offset + buffer.elements);
    }
    places[buffer.name] = place;
  }

  for (const Kernel &kernel : module.kernels) {
    Half &half = arguments.size() < forward.end ? forward : backward;
    arguments.emplace_back();
    for (const std::string &name : kernel.arguments)
      half.buffers.insert(arguments.back().emplace_back(places.at(name)).buffer);
  }
}

void OperatorKernels::run(const Half &half, const std::map<std::string, std::span<float>> &buffers,
                          void *stream) const {
  std::vector<std::vector<float *>> addresses(half.end);
  for (size_t kernel = half.first; kernel < half.end; ++kernel)
    for (const auto &[name, offset, elements] : arguments[kernel]) {
      auto given = buffers.find(name);
      if (given == buffers.end() || std::ssize(given->second) < offset + elements)
        fail("the operator needs the buffer '{}', of {} elements", name, offset + elements);
      if (reinterpret_cast<uintptr_t>(given->second.data()) % alignment != 0)
        fail("the buffer '{}' is not aligned to {} bytes", name, alignment);
      addresses[kernel].push_back(given->second.data() + offset);
    }
  for (size_t kernel = half.first; kernel < half.end; ++kernel)
    executable->launchOn(stream, kernel, addresses[kernel], kernel > half.first);
}

} // namespace fusec
