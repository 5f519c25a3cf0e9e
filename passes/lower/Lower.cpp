#include "passes/lower/Lower.h"

#include "passes/cost/Estimate.h"
#include "passes/kernel/Passes.h"
#include "passes/lower/Emit.h"
#include "passes/lower/Report.h"
#include "passes/schedule/Scheduler.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {
namespace {

/// Emits the kernels one by one, and collects the buffers that they need.
class KernelLowering {
public:
  KernelLowering(const StageProgram &program, const Dataflow &dataflow, const PlanOptions &options,
                 std::optional<Constraints> persistent)
      : dataflow(dataflow), program(program), options(options), persistent(persistent),
        reporter(program, dataflow) {
    plan.module.target = options.target;
    plan.module.persistent = persistent.has_value();
    for (const Source &source : program.sources)
      addBuffer({source.name, elementCount(source.shape), source.role, source.storage});
  }

  Plan run(const Fusion &fusion) {
    for (const KernelGroups &groups : fusion.kernels)
      plan.reports.push_back(reporter.introduce(groups, plan.module.kernels.emplace_back()));
    std::vector<ScheduledKernel> kernels =
        scheduleKernels(dataflow, fusion, options, persistent, plan.reports);
    if (persistent)
      plan.module.keptFloats = keepOnChip(kernels, options.target);
    for (size_t i = 0; i < kernels.size(); ++i) {
      size_t previous = (i == 0 ? kernels.size() : i) - 1;
      buildKernel(kernels[i], buffersWritten(fusion.kernels[previous]), plan.module.kernels[i],
                  plan.reports[i]);
    }
    if (options.target.cuda && !fusion.kernels.empty() && fusion.kernels.back()[0].isUpdate)
      prefetchBatch(program, plan.module.kernels.back());
    if (clocks > 0)
      addBuffer({clocksBuffer, clocks, Role::Result});
    allocateWorkspace(plan.module);
    plan.refusedRules = fusion.refusedRules;
    return std::move(plan);
  }

private:
  void addBuffer(Buffer buffer) {
    if (buffer.elements > maxTensorElements)
      fail("'{}' would have {} elements, and a tensor may have {}", buffer.name, buffer.elements,
           maxTensorElements);
    if (known.insert(buffer.name).second)
      plan.module.buffers.push_back(std::move(buffer));
  }

  [[nodiscard]] std::set<std::string> buffersWritten(const KernelGroups &groups) const {
    std::set<std::string> written;
    for (const Group &group : groups)
      for (size_t i = 0; i < group.stages.size(); ++i)
        if (const Stage &stage = *dataflow[group.stages[i]].stage;
            group.ownership[i] == Ownership::Stored)
          written.insert(stage.updates.empty() ? stage.name : stage.updates);
    return written;
  }

  void addArguments(const Part &part, Kernel &kernel) {
    for (int i = 0; i < part.size(); ++i) {
      if (!part.isInput(i))
        kernel.flops += part[i].iterations * (part[i].contraction ? 2 : part[i].bodyCost);
      if (!part.isInput(i) && !part.isStored(i))
        continue;
      if (part.isStored(i))
        addBuffer({part.buffer(i), part[i].elements, part[i].stage->role});
      bool listed = llvm::is_contained(kernel.arguments, part.buffer(i));
      if (!listed)
        kernel.arguments.push_back(part.buffer(i));
      bool counted = llvm::is_contained(bytesCounted, std::pair(part.buffer(i), part.isInput(i)));
      if (!counted) {
        bytesCounted.emplace_back(part.buffer(i), part.isInput(i));
        kernel.bytes += 4 * part[i].elements;
      }
    }
  }

  void buildKernel(const ScheduledKernel &parts, const std::set<std::string> &pending,
                   Kernel &kernel, KernelReport &report) {
    const Target &target = options.target;
    kernel.blocks = 0;
    kernel.overlapsPrevious = target.cuda && target.arch >= 90;
    kernel.threads = parts[0].schedule.threads;
    kernel.cluster = parts[0].schedule.partition.cluster();
    kernel.resident = parts[0].schedule.resident;
    bytesCounted.clear();
    for (size_t i = 0; i < parts.size(); ++i) {
      const auto &[group, part, schedule] = parts[i];
      reporter.describePart(*group, *part, schedule, target.cuda, report);
      report.estimatedMicroseconds =
          std::max(report.estimatedMicroseconds, schedule.cycles / cyclesPerMicrosecond);
      addArguments(*part, kernel);
      kernel.blocks += schedule.partition.blocks();
      kernel.sharedBytes = std::max(kernel.sharedBytes, 4 * schedule.sharedFloats);
      if (schedule.scratchFloats > 0) {
        kernel.arguments.push_back(scratchName(kernel, i));
        addBuffer({kernel.arguments.back(), schedule.scratchFloats * schedule.partition.blocks()});
      }
    }
    if (parts.size() > 1) // The parts together have more blocks than each expects.
      kernel.resident = static_cast<int>(
          std::clamp<int64_t>(std::min(ceilDiv(kernel.blocks, target.processors),
                                       target.sharedBytes / (kernel.sharedBytes + 1024)),
                              1, std::max(768 / kernel.threads, 1)));
    if (parts.size() == 1 && !persistent && kernel.overlapsPrevious)
      keepBlocksApart(kernel, parts[0].schedule);
    emitParts(parts, pending, kernel, report);
  }

  /// Blocks that start while the kernel before still runs crowd onto the multiprocessors that are
  /// free, and stay there. A long kernel prevents that by asking for over half the shared memory.
  void keepBlocksApart(Kernel &kernel, const BlockSchedule &schedule) const {
    if (kernel.blocks <= options.target.processors && schedule.cycles > 4 * cyclesPerMicrosecond)
      kernel.sharedBytes =
          std::max(kernel.sharedBytes, roundUp(options.target.sharedBytes / 2 + 1024, 1024));
  }

  static std::string scratchName(const Kernel &kernel, size_t part) {
    return formatted("{}.scratch{}", kernel.name, part);
  }

  void emitParts(const ScheduledKernel &parts, const std::set<std::string> &pending, Kernel &kernel,
                 KernelReport &report) {
    bool clocked = options.stageClocks && options.target.cuda;
    if (clocked)
      kernel.arguments.push_back(clocksBuffer);
    report.firstClock = static_cast<int>(clocks);
    Builder out(kernel.body, {{"block", kernel.blocks}, {"thread", kernel.threads}});
    for (const std::string &argument : kernel.arguments)
      out.reserve(argument);
    Expr block = variable("block");
    int64_t first = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      int64_t count = parts[i].schedule.partition.blocks();
      out.when(both(lessEqual(integer(first), block), less(block, integer(first + count))), [&] {
        EmitRequest request{*parts[i].part,
                            parts[i].schedule,
                            options.target,
                            program.operators,
                            parts.size() == 1 ? block : out.let("index", block - first, count),
                            scratchName(kernel, i),
                            pending,
                            clocked && i == 0 ? &report.clockLabels : nullptr,
                            report.firstClock};
        options.target.cuda ? emitForGpu(request, out) : emitForCpu(request, out);
      });
      first += count;
    }
    clocks += static_cast<int64_t>(report.clockLabels.size());
  }

  const Dataflow &dataflow;
  const StageProgram &program;
  const PlanOptions &options;
  std::optional<Constraints> persistent; ///< What all kernels share, to be phases of one.
  Reporter reporter;
  Plan plan;
  std::set<std::string> known;
  std::vector<std::pair<std::string, bool>> bytesCounted; ///< Buffer, and whether it is read.
  int64_t clocks = 0;
};

} // namespace

Plan lowerFusion(const StageProgram &program, const Dataflow &dataflow, const Fusion &fusion,
                 const PlanOptions &options, std::optional<Constraints> persistent) {
  return KernelLowering(program, dataflow, options, persistent).run(fusion);
}

} // namespace fusec::planning
