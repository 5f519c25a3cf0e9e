// fusec time: one operator or definition, forward and backward, at a shape of the user's choice.
#include "ir/graph/Axes.h"
#include "runtime/device/Timing.h"
#include "runtime/train/Random.h"
#include "runtime/train/Weights.h"
#include "tools/fusec/Outputs.h"
#include "tools/fusec/Report.h"
#include "tools/fusec/Terminal.h"

#include <llvm/ADT/StringExtras.h>

namespace cl = llvm::cl;
namespace json = llvm::json;

#include <numeric>

namespace fusec {
namespace {

Shape parseShape(const std::string &text) {
  llvm::SmallVector<llvm::StringRef> sizes;
  llvm::SplitString(text, sizes, "x,[] ");
  std::vector<int64_t> numbers;
  for (int64_t size = 0; llvm::StringRef word : sizes)
    if (!word.getAsInteger(10, size) && size > 0)
      numbers.push_back(size);
  if (numbers.size() != sizes.size() || numbers.size() < 2 || numbers.size() > mostUsualAxes)
    throw UsageError(formatted("--shape takes NxC or NxCxHxW, such as 128x256x28x28, or the like "
                               "for a signal or a volume; not '{}'",
                               text));
  if (std::accumulate(numbers.begin(), numbers.end(), 1.0, std::multiplies()) > maxTensorElements)
    fail("--shape {} has more than {} elements", text, maxTensorElements);
  return usualShape(numbers);
}

void fillArguments(LoadedStep &step) {
  initializeTensors(step, 0);
  for (const Buffer &buffer : step.module().buffers) {
    if (buffer.role != Role::Argument)
      continue;
    Random random(0, buffer.name);
    std::vector<float> values(buffer.elements);
    for (float &value : values)
      value = static_cast<float>(2 * random.symmetric());
    step.write(buffer.name, values);
  }
}

/// The median wall time of forward and backward together, in microseconds.
double timeSteps(Device &device, LoadedStep &step, int steps) {
  auto measure = [&](int count) {
    Stopwatch watch;
    step.run(0, count);
    device.wait();
    return watch.seconds() * 1e6 / count;
  };
  measure(1);
  constexpr double microsecondsPerRound = 50e3;
  int count = static_cast<int>(std::clamp<double>(microsecondsPerRound / measure(1), 1, steps));
  std::vector<double> rounds(5);
  for (double &round : rounds)
    round = measure(count);
  return median(rounds);
}

/// Forward has to read x and write y; backward has to read x and y's gradient, and write x's.
json::Object reportDirections(const Graph &graph, const Shape &shape, const Module &module,
                              const KernelTimes &times, double together) {
  double forward = 0, backward = 0;
  for (size_t i = 0; i < module.kernels.size(); ++i)
    (module.kernels[i].direction == Direction::Forward ? forward : backward) +=
        times.microseconds[i];
  int64_t x = 4 * elementCount(shape), y = 4 * elementCount(graph[graph.outputs[0].value].shape);

  json::Object report;
  std::vector<std::vector<std::string>> rows{{"", "us", "least traffic", "GB/s"}};
  for (auto [name, time, bytes] : {std::tuple("forward", forward, x + y),
                                   {"backward", backward, 2 * x + y},
                                   {"both", together, 3 * x + 2 * y}}) {
    double rate = time > 0 ? static_cast<double>(bytes) / time / 1e3 : 0;
    rows.push_back({name, formatted("{:.1f}", time), formatBytes(static_cast<double>(bytes)),
                    formatted("{:.1f}", rate)});
    report[name] = json::Object{{"us", time}, {"bytes", bytes}, {"gb_per_s", rate}};
  }
  printText("\n");
  printTable(rows, "lrrr", 2);
  return report;
}

} // namespace

int timeCommand(const Invocation &invocation) {
  cl::opt<std::string> expression(cl::Positional, cl::desc("EXPRESSION"), cl::Required);
  Option<std::string> shapeText("shape", "NxC|NxCxHxW", "The shape of x");
  Option<std::string> definitions("defs", "file", "A model or library whose definitions to use");
  Option<bool> unfused("unfused", "", "Launch each operator on its own");
  Option<bool> dumpCuda("dump-cuda", "", "Print the kernels as CUDA", inspectCategory);
  Option<bool> explain("explain", "", "Say what each kernel holds, and why", inspectCategory);
  Option<std::string> source("source", "file", "Time an edited copy of --dump-cuda");
  Option<std::string> json("json", "file", "Write the results as JSON");
  DeviceFlags deviceFlags;
  invocation.parse();
  Shape shape = parseShape(*shapeText);
  Outputs({&json}).spare("the source", *source);
  const std::string &jsonPath = *json;

  // A bare name stands for a call on x.
  std::string call =
      expression + (expression.find_first_of("(+-*/") == std::string::npos ? "(x)" : "");
  LoadedModel model{
      parseOperatorModel(call, shape, definitions.given() ? readSource(*definitions) : nullptr),
      {},
      *unfused ? FuseLevel::None : FuseLevel::Rules};
  for (Operator &op : model.graph.operators)
    op.group = *unfused ? op.group : 0;
  if (*dumpCuda || *explain) {
    Target target = deviceFlags.target(invocation, *dumpCuda ? std::optional(true) : std::nullopt);
    PlannedStep planned = planStep(model.graph, StepKind::Operator, {target, model.fuse});
    if (*explain)
      printExplanation(model, planned);
    if (*dumpCuda)
      printText(editableSource(planned.plan.module));
    return 0;
  }

  OpenedDevice opened = deviceFlags.open(invocation);
  Device &device = *opened.device;
  printLine("device    {}", opened.description());
  Stopwatch watch;
  CompiledStep compiled =
      compileStep(device, model.graph, StepKind::Operator, {opened.target(), model.fuse},
                  source.given() ? readSource(*source).get() : nullptr);
  constexpr int steps = 20;
  LoadedStep step(device, compiled.plan.module, {steps, nullptr, std::move(compiled.executable)});
  double compileSeconds = watch.seconds();
  printLine("compiled  {} at {} as {} in {}", call, *shapeText,
            counted(std::ssize(step.module().kernels), "kernel"), formatSeconds(compileSeconds));

  // The kernels read no samples, but they ask the Feed for the size of the batch.
  Samples none;
  ResidentSamples resident(device, none);
  step.beginPass(resident, {.order = std::vector<int>(steps * shape[0].size),
                            .batch = static_cast<int>(shape[0].size)});
  fillArguments(step);
  double together = timeSteps(device, step, steps);
  KernelTimes times = step.timeKernels(static_cast<int>(std::clamp(2e5 / together, 3.0, 50.0)));
  printKernelTimes(step.module(), times);
  json::Object report = reportDirections(model.graph, shape, step.module(), times, together);
  report["device"] = opened.kind;
  report["device_name"] = device.name;
  report["precision"] = nameOf(opened.precision);
  report["compile_s"] = compileSeconds;
  report["peak_device_bytes"] = device.peakBytes;
  report["kernels"] = kernelsJson(step.module(), times, step.code());
  if (!jsonPath.empty())
    writeJson(jsonPath, std::move(report));
  return 0;
}

} // namespace fusec
