#include "runtime/train/Recomputation.h"

#include "passes/cost/Coefficients.h"

#include <llvm/ADT/STLExtras.h>

#include <numeric>

namespace fusec {
namespace {

/// A cheap pass takes no longer than to move so many bytes for each that it frees.
constexpr double mostTrafficPerByteFreed = 4;

struct Peak {
  int launch;
  int64_t elements;
};

Peak findPeak(const Lifetimes &lifetimes, size_t launches, bool withSurplus) {
  std::vector<int64_t> live(launches + 1);
  for (const Lifetime &life : llvm::make_second_range(lifetimes))
    if (life.role == Role::Temporary) {
      int64_t elements = life.elements - (withSurplus ? 0 : life.surplus);
      live[life.first] += elements;
      live[life.last + 1] -= elements;
    }
  std::partial_sum(live.begin(), live.end(), live.begin());
  auto most = std::ranges::max_element(live);
  return {static_cast<int>(most - live.begin()), *most};
}

/// A launch again, just before the first that needs its largest result after the peak.
struct Repeat {
  int launch = -1, before = 0;
  int64_t freed = 0; ///< At the peak.
};

Repeat repeatOf(int launch, const std::vector<Launch> &launches, const Lifetimes &lifetimes,
                int peak) {
  auto nextUse = [&](const std::string &name) {
    int next = peak;
    while (!llvm::is_contained(launches[next].arguments, name))
      ++next;
    return next;
  };
  Repeat repeat{launch};
  std::vector<std::pair<int64_t, int>> saved; // With the next use.
  for (const std::string &name : launches[launch].arguments) {
    const Lifetime &life = lifetimes.at(name);
    if (life.role == Role::Cache || (life.role == Role::Result && life.first == launch))
      return {};
    if (life.role != Role::Temporary)
      continue;
    if (life.first == launch && life.last >= peak)
      saved.emplace_back(life.elements, nextUse(name));
    else if (life.first < launch && life.last < peak)
      repeat.freed -= life.elements;
  }
  repeat.before = saved.empty() ? peak : std::ranges::max(saved).second;
  for (auto [elements, next] : saved)
    repeat.freed += repeat.before > peak && next >= repeat.before ? elements : 0;
  return repeat;
}

void insert(const Repeat &repeat, const Lifetimes &lifetimes, std::vector<Launch> &launches,
            Module &module) {
  Launch again = launches[repeat.launch];
  launches.insert(launches.begin() + repeat.before, again);
  for (const std::string &name : again.arguments) {
    if (const Lifetime &life = lifetimes.at(name);
        life.role != Role::Temporary || life.first != repeat.launch)
      continue;
    Buffer second = *std::ranges::find(module.buffers, name, &Buffer::name);
    second.name = formatted("{} again {}", name, launches.size());
    for (Launch &later : llvm::drop_begin(launches, repeat.before))
      std::ranges::replace(later.arguments, name, second.name);
    module.buffers.push_back(std::move(second));
  }
}

} // namespace

void recomputeForSurplus(Plan &plan, std::vector<Launch> &launches, int forward) {
  const Target &target = plan.module.target;
  double mostTime = mostTrafficPerByteFreed * sizeof(float) / // For an element.
                    planning::coefficientsFor(target).memoryBytesPerCycle / target.processors /
                    planning::cyclesPerMicrosecond;
  int64_t allowed = findPeak(findLifetimes(plan.module, launches), launches.size(), false).elements;
  for (;;) {
    Lifetimes lifetimes = findLifetimes(plan.module, launches);
    Peak peak = findPeak(lifetimes, launches.size(), true);
    int64_t excess = peak.elements - allowed;
    if (excess < leastElementsToSpare || peak.launch < forward - 1)
      return;
    Repeat best;
    double bestRate = 0;
    for (int launch = 0; launch < forward; ++launch) {
      Repeat repeat = repeatOf(launch, launches, lifetimes, std::max(peak.launch, forward));
      double time = plan.reports[launches[launch].kernel].estimatedMicroseconds;
      double rate = static_cast<double>(std::min(repeat.freed, excess)) / time;
      if (rate > bestRate && repeat.freed >= leastElementsToSpare &&
          time <= mostTime * static_cast<double>(repeat.freed)) {
        bestRate = rate;
        best = repeat;
      }
    }
    if (best.launch < 0)
      return;
    insert(best, lifetimes, launches, plan.module);
  }
}

} // namespace fusec
