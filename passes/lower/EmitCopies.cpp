// Brings a block's inputs on chip, without waiting for them before their first use.
#include "passes/lower/GpuEmitter.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {
namespace {

/// In floats. The copy engine takes shorter runs no faster than threads do.
constexpr int64_t shortestBulkRun = 128;
constexpr int64_t mostBulkRuns = 64;

bool isMultiple(const Expr &index, int64_t width, const Extents &extents) {
  LinearForm form = linearForm(index, extents);
  return form.constant % width == 0 &&
         llvm::all_of(form.terms, [&](const auto &term) { return term.factor % width == 0; });
}

} // namespace

/// The innermost axes that are contiguous on both sides.
GpuEmitter::Run GpuEmitter::runOf(int tensor) const {
  auto extents = outputExtents(tensor);
  int first = std::max(part[tensor].rank - 1, 0);
  while (first > 0 && extents[first] == part[tensor].axes[first].size &&
         isInteger(bases[tensor][first], 0) &&
         plan(tensor).strides[first - 1] == plan(tensor).strides[first] * extents[first])
    --first;
  int64_t floats = volume(extents.drop_front(first));
  auto aligned = [&](int64_t width) {
    if (floats % width != 0)
      return false;
    int64_t inner = floats / extents[first];
    return part[tensor].axes[first].size * inner % width == 0 &&
           isMultiple(bases[tensor][first] * inner, width, out.ranges()) &&
           (first == 0 || plan(tensor).strides[first - 1] % width == 0);
  };
  return {first, floats, aligned(4) ? 4 : aligned(2) ? 2 : 1};
}

/// Threads stall while they issue a large copy piece by piece. The copy engine leaves them free.
bool GpuEmitter::copiesInBulk(int tensor) const {
  if (!mayCopyInBulk(plan(tensor), request.target))
    return false;
  Run run = runOf(tensor);
  Point origin, corner;
  for (int64_t extent : outputExtents(tensor)) {
    origin.push_back(integer(0));
    corner.push_back(integer(extent - 1));
  }
  Expr whole = both(outputInRange(tensor, origin), outputInRange(tensor, corner));
  return run.width == 4 && run.floats >= shortestBulkRun &&
         volume(outputExtents(tensor)) <= mostBulkRuns * run.floats &&
         isInteger(out.simplified(whole), 1);
}

void GpuEmitter::emitCopies(bool early) {
  std::map<int, std::vector<int>> byInterval;
  for (int i = part.stageCount(); i < part.size(); ++i)
    if (plan(i).place == Place::Shared && request.pending.contains(part.buffer(i)) != early &&
        !mailboxes.contains(i))
      byInterval[plan(i).interval].push_back(i);
  for (const auto &[interval, tensors] : byInterval) {
    for (int tensor : tensors)
      emitCopy(tensor);
    out.intrinsic("commit_copies");
    copyGroups.push_back(interval);
  }
}

void GpuEmitter::emitCopy(int tensor) {
  const auto &kept = plan(tensor).kept;
  out.comment(formatted("Start copying {} on chip{}.", part[tensor].name,
                        kept ? ", unless it has stayed there" : ""));
  auto extents = outputExtents(tensor);
  Run run = runOf(tensor);
  Sizes pieces(extents.begin(), extents.begin() + run.firstAxis);
  pieces.push_back(run.floats / run.width);
  out.when(kept ? startsCold(*kept) : boolean(true), [&] {
    out.stridedLoop("i", thread, volume(pieces), schedule.threads, [&](const Expr &i) {
      Point point = unflatten(i, pieces);
      Expr within = out.let("at", point.pop_back_val(), pieces.back());
      point.append(unflatten(within * run.width, extents.drop_front(run.firstAxis)));
      out.when(outputInRange(tensor, point), [&] {
        out.intrinsic("copy_async",
                      {integer(run.width), onChip(tensor, point), inBuffer(tensor, point)});
      });
    });
  });
}

/// This follows the first barrier, so that any warp may use the mailboxes, and so that the inputs
/// that are needed at once do not queue behind it.
void GpuEmitter::emitBulkCopies() {
  for (int tensor = part.stageCount(); tensor < part.size(); ++tensor) {
    if (!mailboxes.contains(tensor))
      continue;
    out.comment(formatted("Have the copy engine bring {} on chip.", part[tensor].name));
    Run run = runOf(tensor);
    auto outer = outputExtents(tensor).take_front(run.firstAxis);
    out.when(equal(lane, integer(0)), [&] {
      out.intrinsic("begin_bulk_copies");
      out.stridedLoop("run", warp, volume(outer), schedule.threads / warpSize, [&](const Expr &i) {
        Point point = unflatten(i, outer);
        point.resize(part[tensor].rank, integer(0));
        out.intrinsic("copy_bulk",
                      {integer(run.floats), onChip(tensor, point), inBuffer(tensor, point),
                       load(mailboxes[tensor], {integer(0)})});
      });
    });
  }
}

/// Ends an interval: the inputs that the next one reads first have arrived after this.
void GpuEmitter::awaitInputs(int interval) {
  size_t needed = arrivedGroups;
  for (size_t group = arrivedGroups; group < copyGroups.size(); ++group)
    needed = copyGroups[group] <= interval ? group + 1 : needed;
  if (needed > std::exchange(arrivedGroups, needed))
    out.intrinsic("await_copies", {integer(static_cast<int64_t>(copyGroups.size() - needed))});
  out.intrinsic("block_barrier");
}

/// A mailbox tells each thread by itself, so the wait can go right before the first reader.
void GpuEmitter::awaitBulkCopies(int stage) {
  for (int operand : part.subgraph.operands[stage])
    if (part.isInput(operand) && mailboxes.contains(operand) &&
        arrivedInBulk.insert(operand).second)
      out.intrinsic("await_mailbox", {load(mailboxes[operand], {integer(0)})});
}

} // namespace fusec::planning
