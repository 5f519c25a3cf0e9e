#include "passes/lower/Report.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

namespace fusec::planning {
namespace {

std::string describeBlocks(const BlockSchedule &schedule, bool onGpu) {
  int64_t blocks = schedule.partition.blocks();
  std::string text = formatted("{} {}{}", blocks, onGpu ? "block" : "task", blocks == 1 ? "" : "s");
  if (onGpu)
    text += formatted(" of {} threads", schedule.threads);
  for (const auto &split : schedule.partition.splits)
    text += formatted(", {}by {} ({})", split->cluster ? "in clusters " : "", split->axisName,
                      split->count);
  return text;
}

std::string describeTeam(const Team &team) {
  std::vector<std::string> words;
  for (const auto &dimension : team.dimensions) {
    if (dimension.warps > 1)
      words.push_back(formatted("{} warps by {}", dimension.warps, dimension.name));
    if (dimension.lanes > 1)
      words.push_back(formatted("{} lanes by {}", dimension.lanes, dimension.name));
    if (dimension.rounds > 1)
      words.push_back(formatted("{} rounds by {}", dimension.rounds, dimension.name));
  }
  return words.empty() ? "one warp" : llvm::join(words, " x ");
}

const char *placeName(const Part &part, const BlockSchedule &schedule, int stage) {
  Place place = schedule.tensors[stage].place;
  if (schedule.tensors[stage].kept)
    return "kept";
  if (part.isStored(stage) || place == Place::Scratch)
    return "global";
  return place == Place::Shared ? "shared" : "register";
}

} // namespace

std::string Reporter::uniqueName(const std::vector<int> &operators,
                                 const std::set<Direction> &directions) {
  constexpr const char *verbs[] = {"forward", "backward", "update"};
  std::string base = directions.size() > 1 ? "train" : verbs[static_cast<int>(*directions.begin())];
  std::vector<std::string> names;
  names.reserve(operators.size());
  for (int op : operators)
    names.push_back(program.operators[op].name);
  if (names.size() > 4)
    names = {names.front(), "to", names.back()};
  for (const std::string &name : names)
    base += "_" + name;
  std::ranges::replace_if(
      base, [](char c) { return !llvm::isAlnum(c); }, '_');
  std::string name = base;
  for (int i = 2; !kernelNames.insert(name).second; ++i)
    name = formatted("{}_{}", base, i);
  return name;
}

KernelReport Reporter::introduce(const KernelGroups &groups, Kernel &kernel) {
  std::set<std::pair<Direction, int>> held;
  std::set<Direction> directions;
  std::set<int> operators;
  for (const Group &group : groups)
    for (size_t i = 0; i < group.stages.size(); ++i) {
      const Stage &stage = *dataflow[group.stages[i]].stage;
      bool owned = group.ownership[i] != Ownership::Recomputed;
      bool fresh = introduced.insert(group.stages[i]).second;
      if (!owned && !(fresh && stage.boundary))
        continue;
      Direction direction = group.isUpdate ? Direction::Update : stage.origin.direction;
      if (owned)
        directions.insert(direction);
      if (stage.origin.op >= 0) {
        held.insert(
            {direction, direction == Direction::Backward ? -stage.origin.op : stage.origin.op});
        operators.insert(stage.origin.op);
      }
    }
  constexpr const char *suffixes[] = {"", " backward", " update"};
  for (auto [direction, op] : held)
    kernel.operators.push_back(program.operators[std::abs(op)].name +
                               suffixes[static_cast<int>(direction)]);
  KernelReport report{{}, {operators.begin(), operators.end()}};
  report.name = kernel.name = uniqueName(report.operators, directions);
  kernel.direction = *directions.begin();
  auto explained = llvm::find_if(groups, [](const Group &group) { return !group.cut.empty(); });
  if (kernelNames.size() > 1)
    report.cut =
        explained != groups.end() ? explained->cut : "it needs the results of the kernel before";
  return report;
}

void Reporter::describePart(const Group &group, const Part &part, const BlockSchedule &schedule,
                            bool onGpu, KernelReport &report) const {
  report.schedule += (report.schedule.empty() ? "" : "; beside ") + describeBlocks(schedule, onGpu);
  if (!schedule.teams.empty())
    report.schedule += ": " + describeTeam(schedule.teams.front());
  if (schedule.usesTensorCores())
    report.schedule += ", on tensor cores";

  for (int id : group.stages) {
    const TensorInfo &tensor = dataflow[id];
    auto kept = part.subgraph.dataflow.ids.find(tensor.name);
    const char *place = kept == part.subgraph.dataflow.ids.end()
                            ? "recomputed"
                            : placeName(part, schedule, kept->second);
    if (tensor.stage->boundary || kept != part.subgraph.dataflow.ids.end())
      report.values.push_back({tensor.name, place, 4 * tensor.elements});
    if (tensor.stage->boundary && std::string_view(place) != "global" &&
        std::string_view(place) != "kept")
      report.bytesSaved += 2 * (4 * tensor.elements); // A write and a read.
  }
}

} // namespace fusec::planning
