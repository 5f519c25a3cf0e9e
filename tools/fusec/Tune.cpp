#include "tools/fusec/Tune.h"

#include "tools/fusec/Terminal.h"

#include <cmath>

namespace json = llvm::json;

namespace fusec {

Tuning parseTuning(llvm::ArrayRef<std::string> assignments) {
  Tuning tuning;
  for (llvm::StringRef assignment : assignments) {
    auto [name, digits] = assignment.split('=');
    int value = 0;
    if (name.empty() || digits.getAsInteger(10, value))
      throw UsageError(formatted("--schedule takes NAME=NUMBER, not '{}'", assignment.str()));
    setTuning(tuning, name.str(), value);
  }
  return tuning;
}

SearchFlags::SearchFlags()
    : tune("tune", "", "Search for faster schedules, unless a search's result is stored"),
      retune("retune", "", "Search even if a result is stored"),
      seconds("tune-seconds", "s", "The time budget of a search (default: 30)") {}

bool SearchFlags::wanted() const {
  if (seconds.given() && !(std::isfinite(*seconds) && *seconds > 0))
    throw UsageError(formatted("--tune-seconds must be more than 0, not {}", *seconds));
  if (seconds.given() && !*tune && !*retune)
    throw UsageError("--tune-seconds needs --tune or --retune");
  return *tune || *retune;
}

TuningRequest SearchFlags::request() const {
  TuningRequest request{.usesStored = !*retune, .searches = wanted()};
  request.seconds = seconds.given() ? *seconds : request.seconds;
  return request;
}

static const char *nameOf(Candidate::Scope scope) {
  return scope == Candidate::Scope::Step ? "step" : "kernel";
}

static void printCandidates(const TuningResult &search) {
  if (search.candidates.empty()) {
    printNote("this plan has no other schedules on this device");
    return;
  }
  std::vector<std::vector<std::string>> rows{
      {"", "candidate", "time of", "us", "speed-up", "schedule, or why it was skipped"}};
  for (const Candidate &one : search.candidates) {
    bool timed = one.skipped.empty();
    rows.push_back({one.adopted ? "*" : "", one.change, nameOf(one.scope),
                    timed ? formatted("{:.2f}", one.microseconds) : "-",
                    one.speedUp > 0 ? formatted("{:.3f}", one.speedUp) : "-",
                    timed ? one.schedule : "skipped: " + one.skipped});
  }
  printLine("\nCandidates (* adopted), each checked against {}:", search.checkedAgainst);
  printTable(rows, "lllrrl", 2);
  printText("\n");
}

void printTuning(const ChosenTuning &chosen) {
  const auto &[tuning, origin, path, search] = chosen;
  if (origin == "untuned")
    return;
  std::string words = describeTuning(tuning);
  std::ranges::replace(words, ' ', ',');
  words = words.empty() ? "the untuned plan" : "--schedule " + words;
  if (!search) {
    printLine("tuned     {}, {}{}", words, origin, path.empty() ? "" : " in " + path);
    return;
  }
  printCandidates(*search);
  printLine("tuned     {}: {:.2f} us per step, from {:.2f}{}", words, search->tunedMicroseconds,
            search->untunedMicroseconds, path.empty() ? "" : "; now stored in " + path);
}

json::Object tuningJson(const ChosenTuning &chosen) {
  const auto &[tuning, origin, path, search] = chosen;
  json::Object report{{"origin", origin}, {"schedule", describeTuning(tuning)}};
  if (!search)
    return report;
  json::Array candidates;
  for (const Candidate &one : search->candidates) {
    json::Object entry{{"change", one.change},
                       {"time_of", nameOf(one.scope)},
                       {"schedule", one.schedule},
                       {"adopted", one.adopted}};
    if (one.skipped.empty()) {
      entry["us"] = one.microseconds;
      entry["speedup"] = one.speedUp;
    } else {
      entry["skipped"] = one.skipped;
    }
    candidates.push_back(std::move(entry));
  }
  report["candidates"] = std::move(candidates);
  report["untuned_us"] = search->untunedMicroseconds;
  report["tuned_us"] = search->tunedMicroseconds;
  return report;
}

} // namespace fusec
