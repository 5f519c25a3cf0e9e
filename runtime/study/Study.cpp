// What follows from a study's measurements, and its JSON form.
#include "runtime/study/Study.h"

#include "runtime/device/Timing.h"
#include "runtime/files/Files.h"
#include "runtime/report/Json.h"

#include <cmath>

namespace json = llvm::json;

namespace fusec::bench {

double Run::stepMicroseconds() const { return median(step); }

double Run::gigabytesPerSecond() const {
  double bytes = 0;
  for (const KernelResult &kernel : kernels)
    bytes += static_cast<double>(kernel.bytes);
  return bytes / stepMicroseconds() / 1e3;
}

const Run *Study::find(const Configuration &configuration, const std::string &system) const {
  for (const std::vector<Run> *list : {&runs, &peers})
    for (const Run &run : *list)
      if (run.ok() && run.system == system && configuration == run)
        return &run;
  return nullptr;
}

std::string Study::mostFused() const {
  for (const char *level : {"all", "rules"})
    if (std::ranges::count(runs, level, &Run::system) > 0)
      return level;
  return "none";
}

double Study::epochMilliseconds(const Run &run) const {
  return std::ceil(static_cast<double>(samples) / static_cast<double>(run.batch)) *
         run.stepMicroseconds() / 1e3;
}

std::optional<Interval> Study::speedUp(const Run *run, const Run *over) {
  if (!run || !over)
    return std::nullopt;
  // Only fusec's own runs take turns. A peer's rounds have no partners.
  if (!run->forward.empty() && !over->forward.empty())
    return speedUpInterval(over->step, run->step);
  Interval before = medianInterval(over->step), after = medianInterval(run->step);
  return Interval{before.median / after.median, before.low / after.high, before.high / after.low};
}

bool isRuleFile(const std::string &mode) {
  return mode != "model" && mode.find_first_not_of("0123456789") != std::string::npos;
}

std::string describeMode(const std::string &mode) {
  return mode == "model" ? "as written" : isRuleFile(mode) ? mode : "mode " + mode;
}

std::string describeSize(const Study &study, int64_t batch, int64_t channels) {
  return formatted("batch {}", batch) +
         (channels > 0 ? formatted(", {} {}", study.constant, channels) : "");
}

std::string describeSystem(const std::string &system) {
  static const std::map<std::string, std::string> names{
      {"none", "fusec, unfused"},       {"rules", "fusec, rules"},
      {"all", "fusec, all fused"},      {"tuned", "fusec, tuned"},
      {"eager", "PyTorch eager"},       {"graph", "PyTorch, CUDA graph"},
      {"compile", "torch.compile"},     {"jax", "JAX"},
      {"triton", "PyTorch with Triton"}};
  return names.contains(system) ? names.at(system) : system;
}

// One list of each record's keys serves for writing and for reading. These are all that is read.

template <typename Visit> static void visitFields(KernelResult &kernel, Visit field) {
  field("name", kernel.name);
  field("operators", kernel.operators);
  field("phase", kernel.phase);
  field("holds_normalization", kernel.holdsNormalization);
  field("us", kernel.microseconds);
  field("bytes", kernel.bytes);
  field("flops", kernel.flops);
}

template <typename Visit> static void visitFields(Run &run, Visit field) {
  field("mode", run.mode);
  field("batch", run.batch);
  field("channels", run.channels);
  field("system", run.system);
  field("error", run.error);
  field("compile_s", run.compileSeconds);
  field("peak_bytes", run.peakBytes);
  field("step_rounds_us", run.step);
  field("lines", run.lines);
  field("epochs", run.epochs);
  field("test_accuracy", run.accuracy);
  field("arguments", run.arguments);
  field("schedule", run.schedule);
  field("forward_rounds_us", run.forward);
  field("kernels", run.kernels);
  field("version", run.version);
  field("normalization_us", run.normalizationMicroseconds);
}

template <typename Visit> static void visitFields(Study &study, Visit field) {
  field("model", study.model);
  field("device_name", study.device);
  field("device", study.deviceKind);
  field("precision", study.precision);
  field("data", study.data);
  field("data_arguments", study.dataArguments);
  field("kernel_timer", study.kernelTimer);
  field("constant", study.constant);
  field("samples", study.samples);
  field("cache_bytes", study.cacheBytes);
  field("batch", study.batch);
  field("channels", study.channels);
  field("study_s", study.seconds);
  field("memory_gb_per_s", study.ceilings.memoryGbPerS);
  field("cache_gb_per_s", study.ceilings.cacheGbPerS);
  field("gflops", study.ceilings.gflops);
  field("tensor_gflops", study.ceilings.tensorGflops);
  field("runs", study.runs);
  field("peers", study.peers);
}

template <typename T> static json::Value toJson(T &value) {
  if constexpr (std::is_same_v<T, std::string>) {
    return json::isUTF8(value) ? value : json::fixUTF8(value);
  } else if constexpr (std::is_arithmetic_v<T>) {
    return value;
  } else if constexpr (std::ranges::range<T>) {
    json::Array list;
    for (auto &element : value)
      list.push_back(toJson(element));
    return list;
  } else {
    json::Object object;
    visitFields(value, [&](const char *key, auto &field) { object[key] = toJson(field); });
    return object;
  }
}

/// A key that is missing keeps its default. `place` is for messages.
template <typename T>
static void fromJson(const json::Value &from, T &to, const std::string &place) {
  if constexpr (std::is_same_v<T, std::string> || std::is_arithmetic_v<T>) {
    json::Path::Root root;
    if (!json::fromJSON(from, to, root))
      fail("{} has a value of the wrong type", place);
    if constexpr (std::is_arithmetic_v<T>)
      if (auto number = static_cast<double>(to); !(number >= 0 && number < 1e18))
        fail("{} is out of range", place);
  } else if constexpr (std::ranges::range<T>) {
    if (!from.getAsArray())
      fail("{} is not a list", place);
    for (const json::Value &element : *from.getAsArray()) {
      std::string inner = formatted("{}[{}]", place, to.size());
      fromJson(element, to.emplace_back(), inner);
    }
  } else {
    if (!from.getAsObject())
      fail("{} is not an object", place);
    visitFields(to, [&](const char *key, auto &field) {
      if (const json::Value *value = from.getAsObject()->get(key))
        fromJson(*value, field, formatted("{}{}{}", place, place.ends_with(' ') ? "" : ".", key));
    });
  }
}

/// For scripts: what the tables show, and reading derives again.
static void addSummaries(const Study &study, const Run &run, json::Object &entry) {
  auto add = [&](const std::string &key, const Interval &interval) {
    entry[key] = interval.median;
    entry[key + "_ci"] = json::Array{interval.low, interval.high};
  };
  add("step_us", medianInterval(run.step));
  add("forward_us", medianInterval(run.forward));
  entry["epoch_ms"] = study.epochMilliseconds(run);
  entry["gb_per_s"] = run.gigabytesPerSecond();
  entry["served_by_cache"] = study.isCached(run);
  for (auto [key, speedUp] : {std::pair("speedup_over_mode0", study.overMode0(run)),
                              {"speedup_over_unfused", study.overUnfused(run)}})
    if (speedUp) {
      add(key, *speedUp);
      entry[formatted("{}_is_noise", key)] = speedUp->contains(1);
    }
}

void writeStudy(const std::string &path, Study study) {
  json::Object report = std::move(*toJson(study).getAsObject());
  for (size_t i = 0; i < study.runs.size(); ++i)
    if (study.runs[i].ok())
      addSummaries(study, study.runs[i], *(*report.getArray("runs"))[i].getAsObject());
  report["format"] = "fusec bench";
  writeJson(path, std::move(report));
}

static void checkRuns(const std::vector<Run> &runs, bool ofFusec, const std::string &path) {
  auto areTimes = [](const std::vector<double> &times) {
    return !times.empty() && std::ranges::min(times) > 1e-6;
  };
  for (const Run &run : runs)
    if (run.batch < 1 || (run.ok() && (!areTimes(run.step) || (ofFusec && !areTimes(run.forward)))))
      fail("{}: {}[{}] needs a batch size, and times above 0 or an error", path,
           ofFusec ? "runs" : "peers", &run - runs.data());
}

Study readStudy(const std::string &path) {
  std::string text = readFile(path);
  // LLVM's parser recurses without a limit.
  for (int depth = 0; char c : text)
    if (depth = std::max(depth + (c == '[' || c == '{') - (c == ']' || c == '}'), 0); depth > 1000)
      fail("{} is nested too deeply to be a study", path);
  llvm::Expected<json::Value> parsed = json::parse(text);
  if (!parsed)
    fail("{} is not JSON: {}", path, llvm::toString(parsed.takeError()));
  const json::Object *report = parsed->getAsObject();
  if (!report || !report->get("format") || *report->get("format") != "fusec bench")
    fail("{} is not the --json of 'fusec bench'", path);
  if (!report->get("format_version") || *report->get("format_version") != 1)
    fail("{} is of another version of the format; this fusec reads version 1", path);

  Study study;
  fromJson(*parsed, study, path + ": ");
  if (study.runs.empty())
    fail("{} holds no runs", path);
  checkRuns(study.runs, true, path);
  checkRuns(study.peers, false, path);
  return study;
}

} // namespace fusec::bench
