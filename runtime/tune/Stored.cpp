// A tuning as words and as a file.
#include "codegen/Printers.h"
#include "runtime/files/Files.h"
#include "runtime/tune/Tuner.h"

#include <llvm/ADT/StringExtras.h>

#include <filesystem>

namespace fusec {

constexpr int formatVersion = 1;

std::string describeTuning(const Tuning &tuning) {
  std::vector<std::string> words;
  for (const auto *values : {&tuning.choices, &tuning.ranks})
    for (const auto &[name, value] : *values)
      if (value != 0)
        words.push_back(formatted("{}={}", name, value));
  return llvm::join(words, " ");
}

void checkTuning(const Graph &model, const PlanOptions &options) {
  std::map<std::string, int> counts;
  auto check = [&](const std::map<std::string, int> &values) {
    for (const auto &[name, value] : values) {
      if (!counts.contains(name)) {
        std::vector<std::string> known;
        for (const auto &entry : counts)
          known.push_back(entry.first);
        std::string near = suggestion(name, known);
        fail("the step has no kernel or choice named '{}'{}", name,
             near.empty() ? "; it has " + llvm::join(known, ", ") : near);
      }
      if (value < 0 || value >= counts[name])
        fail("'{}' takes 0 to {}, not {}", name, counts[name] - 1, value);
    }
  };
  for (const TuningChoice &choice : tuningChoices())
    counts[choice.name] = choice.values;
  check(options.tuning.choices);

  // The choices decide which kernels there are, and the ranks are not safe to plan with yet.
  PlanOptions counting = options;
  for (auto &[name, rank] : counting.tuning.ranks)
    rank = 0;
  for (const KernelReport &report : planStepOnce(model, StepKind::Train, counting).plan.reports)
    counts[report.name] = report.candidates;
  check(options.tuning.ranks);
}

StoredTuning::StoredTuning(const Device &device, const Graph &graph, const PlanOptions &chosen)
    : deviceName(device.name), model(graph), options{chosen.target, chosen.fuse} {
  // What the kernels do not depend on.
  model.recipe.lr = 0;
  model.recipe.epochs = 1;
  model.recipe.schedule.clear();
  model.recipe.validation = 0;
  model.recipe.patience = 0;
  for (Operator &op : model.operators)
    op.line = 0;
  std::string key = formatted("{}\n{} {}\n{}", deviceName, static_cast<int>(options.fuse),
                              static_cast<int>(options.target.precision), printGraph(model));
  path = formatted("{}/tuned/{:.32}.txt", userCacheFolder(), sha256(key));
}

std::string StoredTuning::fingerprint(const Tuning &tuning) const {
  PlanOptions tuned = options;
  tuned.tuning = tuning;
  return sha256(printSource(planStepOnce(model, StepKind::Train, tuned).plan.module)).substr(0, 32);
}

std::optional<Tuning> StoredTuning::load() const {
  if (std::error_code ignored; !std::filesystem::exists(path, ignored))
    return std::nullopt;
  std::string text = readFile(path);
  llvm::SmallVector<llvm::StringRef> lines;
  llvm::SplitString(text, lines, "\r\n");
  if (lines.size() < 3 || lines[0] != formatted("fusec tuning {}", formatVersion) ||
      !lines[2].consume_front("kernels "))
    fail("{} is not a tuning of version {}", path, formatVersion);

  PlanOptions tuned = options;
  for (llvm::StringRef line : llvm::drop_begin(lines, 3)) {
    auto [name, digits] = line.split('=');
    int value = 0;
    if (digits.getAsInteger(10, value))
      fail("{} is damaged: a line is not NAME=VALUE", path);
    setTuning(tuned.tuning, name.str(), value);
  }
  bool same = false;
  try {
    checkTuning(model, tuned);
    same = lines[2] == fingerprint(tuned.tuning);
  } catch (const Error &) {
    same = false;
  }
  if (!same)
    fail("{} was made for other kernels than this version of fusec makes", path);
  return tuned.tuning;
}

void StoredTuning::store(const Tuning &tuning) const {
  makeUserCacheFolder();
  std::error_code ignored; // Writing the file says what is wrong.
  std::filesystem::create_directory(std::filesystem::path(path).parent_path(), ignored);
  std::string values = describeTuning(tuning);
  std::ranges::replace(values, ' ', '\n');
  writeFile(path, formatted("fusec tuning {}\ndevice {}\nkernels {}\n{}\n", formatVersion,
                            deviceName, fingerprint(tuning), values));
}

} // namespace fusec
