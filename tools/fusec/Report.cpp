#include "tools/fusec/Report.h"

#include "runtime/files/Files.h"
#include "tools/fusec/Terminal.h"

#include <llvm/ADT/StringExtras.h>

#include <numeric>

namespace json = llvm::json;

namespace fusec {

static double gigabytesPerSecond(const Kernel &kernel, double microseconds) {
  return microseconds > 0 ? static_cast<double>(kernel.bytes) / microseconds / 1e3 : 0;
}

void printKernelTimes(const Module &module, const KernelTimes &times) {
  double total = std::accumulate(times.microseconds.begin(), times.microseconds.end(), 0.0);
  std::vector<std::vector<std::string>> rows{
      {"kernel", "us", "share", "bytes", "GB/s", "operators"}};
  for (size_t i = 0; i < module.kernels.size(); ++i) {
    const Kernel &kernel = module.kernels[i];
    double time = times.microseconds[i];
    rows.push_back({kernel.name, formatted("{:.1f}", time),
                    formatted("{:.1f}%", 100 * time / total),
                    formatBytes(static_cast<double>(kernel.bytes)),
                    formatted("{:.1f}", gigabytesPerSecond(kernel, time)),
                    llvm::join(kernel.operators, ", ")});
  }
  rows.push_back({"total", formatted("{:.1f}", total)});
  printLine("\nTime per kernel, without overlap, by {}:", times.method);
  printTable(rows, "lrrrrl", 2);
}

json::Array kernelsJson(const Module &module, const KernelTimes &times, const Executable &code) {
  json::Array list;
  for (size_t i = 0; i < module.kernels.size(); ++i) {
    const Kernel &kernel = module.kernels[i];
    json::Object entry{{"name", kernel.name},
                       {"operators", kernel.operators},
                       {"us", times.microseconds[i]},
                       {"bytes", kernel.bytes},
                       {"gb_per_s", gigabytesPerSecond(kernel, times.microseconds[i])},
                       {"flops", kernel.flops},
                       {"blocks", kernel.blocks},
                       {"threads", kernel.threads},
                       {"cluster", kernel.cluster},
                       {"shared_bytes", kernel.sharedBytes}};
    if (KernelResources used = code.resources(i); used.registers > 0) {
      entry["registers"] = used.registers;
      entry["local_bytes"] = used.localBytes;
    }
    list.push_back(std::move(entry));
  }
  return list;
}

/// Each clock counts from the kernel's start.
static double stageCycles(const KernelReport &report, size_t stage,
                          const std::vector<double> &clocks) {
  size_t clock = report.firstClock + stage;
  return clocks.at(clock) - (stage > 0 ? clocks[clock - 1] : 0);
}

void printStageTimes(const Plan &plan, const std::vector<double> &clocks) {
  for (const KernelReport &report : plan.reports) {
    if (report.clockLabels.empty())
      continue;
    double total = clocks.at(report.firstClock + report.clockLabels.size() - 1);
    std::vector<std::vector<std::string>> rows{{"cycles", "share", "stage"}};
    for (size_t i = 0; i < report.clockLabels.size(); ++i) {
      double cycles = stageCycles(report, i, clocks);
      rows.push_back({formatted("{:.0f}", cycles), formatted("{:.1f}%", 100 * cycles / total),
                      report.clockLabels[i]});
    }
    rows.push_back({formatted("{:.0f}", total), "", "total"});
    printLine("\nTime per stage in the first block of {}:", report.name);
    printTable(rows, "rrl", 2);
  }
}

json::Array stageTimesJson(const Plan &plan, const std::vector<double> &clocks) {
  json::Array list;
  for (const KernelReport &report : plan.reports)
    for (size_t i = 0; i < report.clockLabels.size(); ++i)
      list.push_back(json::Object{{"kernel", report.name},
                                  {"stage", report.clockLabels[i]},
                                  {"cycles", stageCycles(report, i, clocks)}});
  return list;
}

} // namespace fusec
