#include "runtime/train/Compile.h"

#include "codegen/Printers.h"
#include "runtime/train/LoadedStep.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/CRC.h>

namespace fusec {

PlannedStep planStep(const Graph &model, StepKind kind, const PlanOptions &options,
                     const PassObserver &observer) {
  StageProgram program = buildStep(model, kind, observer);
  std::vector<Operator> operators = program.operators;
  return {planKernels(std::move(program), options), std::move(operators)};
}

/// A checksum of what an edit cannot change: the buffers, and how the kernels are launched.
static std::string planLine(const Module &module) {
  std::string layout = module.target.cuda ? "cuda" : "cpu";
  for (const Buffer &buffer : module.buffers)
    layout += formatted(" {} {} {}", buffer.name, buffer.elements, buffer.offset);
  for (const Kernel &kernel : module.kernels)
    layout += formatted(" {} {} {} {} {} {}", kernel.name, kernel.blocks, kernel.threads,
                        kernel.cluster, kernel.sharedBytes, llvm::join(kernel.arguments, " "));
  return formatted("// fusec plan {:08x}", llvm::crc32(llvm::arrayRefFromStringRef(layout)));
}

std::string editableSource(const Module &module) {
  return printSource(module) + "\n" + planLine(module) +
         ": keep this line to run an edited copy with --source.\n";
}

CompiledStep compileStep(Device &device, const Graph &model, StepKind kind,
                         const PlanOptions &options, const SourceFile *edited) {
  CompiledStep step{planStep(model, kind, options), nullptr};
  const Module &module = step.plan.module;
  LoadedStep::checkFits(device, module);
  if (edited && edited->text.find(planLine(module)) == std::string::npos)
    fail("{} is not an edit of this plan: it lacks the line '{}'; start from what --dump-{} prints "
         "for the same model, options and device",
         edited->path, planLine(module), module.target.cuda ? "cuda" : "cpp");
  // With #line, the compiler's messages point into the user's file.
  step.executable =
      device.compile(module, edited ? formatted("#line 1 {:?}\n{}", edited->path, edited->text)
                                    : printSource(module));
  return step;
}

std::string dataSetName(const Graph &model) {
  for (const Node &node : model.nodes)
    if (node.op == Op::Input && node.attributes.contains("data"))
      return node.text("data");
  return "";
}

DataRequest dataRequest(const Graph &model, uint64_t seed) {
  auto size = [](const Shape &shape, const char *axis) {
    int position = findAxis(shape, axis);
    return position < 0 ? 1 : shape[position].size;
  };
  DataRequest request{.classes = size(model[model.outputs.at(0).value].shape, "c"), .seed = seed};
  for (const Node &node : model.nodes)
    if (node.op == Op::Input)
      request.shape = {size(node.shape, "c"), size(node.shape, "h"), size(node.shape, "w")};
  return request;
}

} // namespace fusec
