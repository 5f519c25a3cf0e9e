#include "runtime/train/OperatorMemory.h"

#include "ir/support/Index.h"
#include "passes/schedule/Allocation.h"
#include "runtime/device/Device.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <optional>
#include <utility>

namespace fusec {

Lifetimes findLifetimes(const Module &module, std::span<const Launch> launches) {
  Lifetimes lifetimes;
  for (const Buffer &buffer : module.buffers)
    lifetimes.emplace(
        buffer.name,
        Lifetime{.role = buffer.role, .elements = buffer.elements, .surplus = buffer.surplus});
  for (int i = 0; i < std::ssize(launches); ++i)
    for (const std::string &name : launches[i].arguments) {
      Lifetime &life = lifetimes.at(name);
      life.first = std::min(life.first, i);
      life.last = i;
    }
  std::erase_if(lifetimes, [](const auto &entry) { return entry.second.last < 0; });
  return lifetimes;
}

namespace {

/// The temporaries in one range of offsets, which is cut where none lies across: "saved", then
/// "saved.early", and then "scratch".
class OperatorArena {
public:
  using Priority = int (*)(const Lifetime &, bool lasts);

  /// What lasts until the launch `wall` goes below a wall, across which nothing is laid.
  OperatorArena(const Lifetimes &lifetimes, int forward, bool reuses, Priority priority,
                std::optional<int> wall = {})
      : forward(forward) {
    for (const auto &[name, life] : lifetimes)
      if (life.role == Role::Temporary)
        items.push_back({{life.role, roundUp(life.elements, step), life.first, life.last}, name});
    std::vector<planning::LiveRange> ranges;
    for (Item &item : items) {
      bool stays = !reuses && isSaved(item); // A range that spans all meets every other.
      bool lasts = isSaved(item) || (wall && item.first < *wall && item.last >= *wall);
      ranges.push_back({item.elements, stays ? 0 : item.first, stays ? INT_MAX : item.last,
                        &item.offset, stays ? INT_MAX : priority(item, lasts)});
    }
    int64_t wallOffset = 0;
    if (wall)
      ranges.push_back({step, 0, INT_MAX, &wallOffset, *wall});
    peak = planning::allocateRanges(ranges, step);
    std::ranges::stable_sort(items, {}, &Item::offset);
    for (const Item &item : items)
      if (isSaved(item))
        scratchStart = std::max(scratchStart, item.end());
    for (const Item &item : items)
      if (item.offset < scratchStart)
        scratchStart = std::max(scratchStart, item.end());
    earlyStart = scratchStart;
    if (reuses)
      findEnding(lifetimes);
  }

  [[nodiscard]] OperatorMemory memory() const {
    OperatorMemory found{
        .saved = earlyStart, .savedEarly = scratchStart - earlyStart, .endingStart = endingStart};
    for (const Item &item : items)
      if (item.offset < earlyStart) {
        found.places[item.name] = {"saved", item.offset};
      } else if (item.offset < scratchStart) {
        found.places[item.name] = {"saved.early", item.offset - earlyStart};
      } else {
        found.places[item.name] = {"scratch", item.offset - scratchStart};
        int64_t &size = item.first < forward ? found.forwardScratch : found.backwardScratch;
        size = std::max(size, item.end() - scratchStart);
      }
    return found;
  }

  int64_t peak = 0; ///< With the gradients, if the backward pass reuses.

private:
  static constexpr int64_t step = bufferAlignment / sizeof(float);

  struct Item : Lifetime {
    std::string name;
    int64_t offset = 0;
    [[nodiscard]] int64_t end() const { return offset + elements; }
  };

  [[nodiscard]] bool isSaved(const Item &item) const {
    return item.first < forward && item.last >= forward;
  }

  /// The gradients that come late can have the room of what is no longer needed by then.
  void findEnding(const Lifetimes &lifetimes) {
    int last = forward; // Of the launches before the ending.
    std::vector<Lifetime> gradients;
    for (const Lifetime &life : llvm::make_second_range(lifetimes))
      if (life.role == Role::Result && life.first >= forward)
        gradients.push_back(life);
      else if (life.role == Role::Cache)
        last = std::max(last, life.last);
    auto writtenBy = [&](int launch) {
      int64_t elements = 0;
      for (const Lifetime &gradient : gradients)
        elements += gradient.first <= launch ? gradient.elements : 0;
      return elements;
    };
    int64_t whole = peak, all = writtenBy(INT_MAX);
    peak += all;
    // An ending costs the host a call, and the device an overlap.
    int64_t wanted = peak - std::max(peak / 128, leastElementsToSpare);
    std::vector<int64_t> tops{0}; // Of the items before each.
    for (const Item &item : items)
      tops.push_back(std::max(tops.back(), item.end()));
    for (size_t i = items.size(); i-- > 0;) {
      int64_t cut = items[i].offset;
      last = std::max(last, items[i].last);
      if (cut < tops[i] || cut > scratchStart)
        continue;
      if (int64_t needed = std::max(whole + writtenBy(last), cut + all); needed < wanted) {
        peak = wanted = needed;
        earlyStart = cut;
        endingStart = last + 1;
      }
    }
  }

  int forward, endingStart = INT_MAX;
  std::vector<Item> items;
  int64_t earlyStart = 0, scratchStart = 0;
};

} // namespace

OperatorMemory placeTemporaries(const Lifetimes &lifetimes, int forward, bool reuses) {
  // No order leaves the smallest gaps and the best cut for every network. Those that go by the last
  // use put what is saved on a stack.
  auto bySize = [](const Lifetime &, bool) { return 0; };
  auto byLastUse = [](const Lifetime &life, bool) { return life.last; };
  auto savedFirst = [](const Lifetime &life, bool lasts) { return lasts ? life.last : 0; };
  std::vector<OperatorArena> arenas{{lifetimes, forward, reuses, bySize},
                                    {lifetimes, forward, reuses, byLastUse},
                                    {lifetimes, forward, reuses, savedFirst}};
  int last = forward;
  for (const Lifetime &life : llvm::make_second_range(lifetimes))
    last = std::max(last, life.last);
  for (int share : {2, 4, 8, 16})
    arenas.emplace_back(lifetimes, forward, reuses, savedFirst, forward + (last - forward) / share);
  return std::ranges::min_element(arenas, {}, &OperatorArena::peak)->memory();
}

} // namespace fusec
