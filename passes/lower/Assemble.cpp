#include "passes/lower/Assemble.h"

#include "passes/cost/Estimate.h"
#include "passes/lower/Emit.h"
#include "passes/lower/Report.h"
#include "passes/schedule/Packing.h"
#include "passes/schedule/Phases.h"

#include <llvm/ADT/STLExtras.h>

#include <numeric>

namespace fusec::planning {
namespace {

constexpr int64_t bufferAlignment = 64;

/// Schedules the kernels one by one, and collects the buffers that they need.
class Assembler {
public:
  Assembler(const StageProgram &program, const Digest &digest, const PlanOptions &options,
            std::optional<Constraints> persistent)
      : digest(digest), program(program), options(options), persistent(persistent),
        reporter(program, digest) {
    plan.module.target = options.target;
    plan.module.persistent = persistent.has_value();
    for (const Source &source : program.sources)
      addBuffer({source.name, elementCount(source.shape), source.role, source.storage});
  }

  Plan run(const Fusion &fusion) {
    std::vector<ScheduledKernel> kernels = scheduleKernels(fusion);
    if (persistent)
      plan.module.keptFloats = keepOnChip(kernels, options.target);
    for (size_t i = 0; i < kernels.size(); ++i) {
      size_t previous = (i == 0 ? kernels.size() : i) - 1;
      buildKernel(kernels[i], buffersWritten(fusion.kernels[previous]), plan.module.kernels[i],
                  plan.reports[i]);
    }
    if (options.target.cuda && !fusion.kernels.empty() && fusion.kernels.back()[0].late)
      addPrefetch(plan.module.kernels.back());
    if (clocks > 0)
      addBuffer({clocksBuffer, clocks, Role::Result});
    layOutWorkspace();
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
        if (const Stage &stage = *digest[group.stages[i]].stage; group.duties[i] == Duty::Stored)
          written.insert(stage.updates.empty() ? stage.name : stage.updates);
    return written;
  }

  [[nodiscard]] Constraints constraintsOf(const KernelGroups &groups, const Group &group) const {
    if (groups.size() == 1)
      return persistent.value_or(Constraints{});
    if (!persistent)
      return {threadsOfSharedKernel, 1};
    // The parts of a phase share out the blocks by their work.
    auto work = [&](const Group &of) {
      int64_t iterations = 0;
      for (int stage : of.stages)
        iterations += digest[stage].iterations;
      return iterations;
    };
    int64_t total = 0;
    for (const Group &other : groups)
      total += work(other);
    int64_t spare = persistent->mostBlocks - 2 * static_cast<int64_t>(groups.size() + 1);
    return {persistent->threads, 1, 2 + std::max<int64_t>(spare, 0) * work(group) / total};
  }

  Schedule schedulePart(const Part &part, const Constraints &constraints,
                        KernelReport &report) const {
    if (!options.target.cuda)
      return scheduleForCpu(part, options.target);
    auto rank = options.tuning.ranks.find(report.name);
    size_t chosen = rank == options.tuning.ranks.end() ? 0 : rank->second;
    bool counts = rank != options.tuning.ranks.end() && chosen == 0;
    std::vector<Schedule> candidates =
        scheduleForGpu(part, options.target, constraints, counts ? SIZE_MAX : chosen + 1);
    report.candidates = std::max(report.candidates, static_cast<int>(candidates.size()));
    Schedule &schedule = candidates[std::min(chosen, candidates.size() - 1)];
    placeValues(part, options.target, schedule);
    return std::move(schedule);
  }

  std::vector<ScheduledKernel> scheduleKernels(const Fusion &fusion) {
    size_t count = fusion.kernels.size();
    for (const KernelGroups &groups : fusion.kernels)
      plan.reports.push_back(reporter.introduce(groups, plan.module.kernels.emplace_back()));
    // The longest phase goes first, so that the others can share out their work as it does.
    std::vector<size_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](size_t k) { return fusion.kernels[k][0].partition.cycles; });
    std::vector<ScheduledKernel> kernels(count);
    for (size_t k : order) {
      const KernelGroups &groups = fusion.kernels[k];
      for (const Group &group : groups) {
        auto part = std::make_unique<Part>(digest, group, options.target);
        Constraints constraints = constraintsOf(groups, group);
        if (persistent && k != order[0] && groups.size() == 1 && !group.late)
          constraints.preferred = partitionLike(kernels[order[0]][0], *part, options.target);
        Schedule schedule = schedulePart(*part, constraints, plan.reports[k]);
        kernels[k].push_back({&group, std::move(part), std::move(schedule)});
      }
    }
    return kernels;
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
  void keepBlocksApart(Kernel &kernel, const Schedule &schedule) const {
    if (kernel.blocks <= options.target.processors && schedule.cycles > 4 * cyclesPerMicrosecond)
      kernel.sharedBytes =
          std::max(kernel.sharedBytes, roundUp(options.target.sharedBytes / 2 + 1024, 1024));
  }

  /// Adds blocks that bring the next step's images into the cache while this step ends.
  void addPrefetch(Kernel &kernel) const {
    for (const Stage &stage : program.stages) {
      int64_t size = 0;
      visit(stage.body, [&](const Expr &e) {
        size = e->prim == Prim::Call && e->name == "pixel" ? e->args[1]->integer : size;
      });
      if (size == 0 || findAxis(stage.shape, "n") < 0)
        continue;
      int64_t lines = stage.shape[0].size * (ceilDiv(size, 128) + 2);
      int64_t first = kernel.blocks;
      kernel.blocks += roundUp(ceilDiv(lines, kernel.threads), kernel.cluster);
      std::vector<Statement> work = std::move(kernel.body);
      Expr block = variable("block");
      kernel.body = {
          {Statement::Kind::If, {}, {less(block, integer(first))}, 0, 0, {}, std::move(work)}};
      Builder out(kernel.body, {});
      out.comment("Bring the next batch into the cache.");
      out.when(lessEqual(integer(first), block), [&] {
        out.intrinsic("prefetch_batch",
                      {integer(size), (block - first) * kernel.threads + variable("thread")});
        if (kernel.overlapsPrevious)
          out.intrinsic("await_previous_kernel");
      });
      return;
    }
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

  void layOutWorkspace() {
    std::map<std::string, std::pair<int, int>> lifetimes;
    int index = 0;
    for (const Kernel &kernel : plan.module.kernels) {
      for (const std::string &argument : kernel.arguments)
        lifetimes.try_emplace(argument, index, index).first->second.second = index;
      ++index;
    }
    std::vector<Tenancy> tenancies;
    for (Buffer &buffer : plan.module.buffers)
      if (buffer.role == Role::Temporary)
        tenancies.push_back({buffer.elements, lifetimes[buffer.name].first,
                             lifetimes[buffer.name].second, &buffer.offset});
    plan.module.workspaceElements = packTenancies(tenancies, bufferAlignment);
  }

  const Digest &digest;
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

Plan assemble(const StageProgram &program, const Digest &digest, const Fusion &fusion,
              const PlanOptions &options, std::optional<Constraints> persistent) {
  return Assembler(program, digest, options, persistent).run(fusion);
}

} // namespace fusec::planning
