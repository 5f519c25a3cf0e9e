// fusec bench: the fusion study. It is measured and rendered in runtime/study/.
#include "ir/language/Library.h"
#include "runtime/device/Timing.h"
#include "runtime/files/Files.h"
#include "runtime/study/Measure.h"
#include "runtime/study/Render.h"
#include "runtime/verify/Verify.h"
#include "tools/fusec/DataFlags.h"
#include "tools/fusec/Outputs.h"
#include "tools/fusec/Terminal.h"
#include "tools/fusec/Tune.h"

#include <llvm/ADT/StringExtras.h>

#include <filesystem>
#include <set>

namespace cl = llvm::cl;

namespace fusec {
namespace {

using namespace bench;
using Strings = std::vector<std::string>;

class ListOption : public cl::list<std::string> {
public:
  ListOption(const char *name, const char *valueName, const char *help, bool commas = true)
      : list(llvm::StringRef(name), cl::value_desc(valueName), cl::desc(help),
             cl::cat(modelCategory)) {
    if (commas)
      setMiscFlag(cl::CommaSeparated);
  }

  /// Those that were given, in the order of `known`.
  [[nodiscard]] Strings among(Strings known) const {
    for (const std::string &word : *this)
      if (!llvm::is_contained(known, word))
        throw UsageError(
            formatted("--{} takes {}, not '{}'", ArgStr.str(), llvm::join(known, ", "), word));
    std::erase_if(known, [&](const std::string &word) { return !llvm::is_contained(*this, word); });
    return known;
  }

  [[nodiscard]] std::set<int64_t> numbers(const std::set<int64_t> &otherwise) const {
    std::set<int64_t> values;
    for (llvm::StringRef word : *this) {
      int value = 0;
      if (word.getAsInteger(10, value) || value < 1)
        throw UsageError(
            formatted("--{} takes whole numbers from 1, not '{}'", ArgStr.str(), word.str()));
      values.insert(value);
    }
    return values.empty() ? otherwise : values;
  }
};

struct BenchFlags {
  cl::opt<std::string> path{cl::Positional, cl::desc("MODEL")};
  ListOption modes{
      "mode", "list",
      "Of 0, 1, 2, 3, 'model' for the model as written, and rule files (default: 0,1,2,3)"};
  ListOption batches{"batch", "list", "Batch sizes (default: 32,64,128,256)"};
  ListOption channels{"channels", "list", "Values of the constant 'channels' (default: 8,16,32)"};
  Option<std::string> vary{"vary", "name", "Another constant for --channels to set", modelCategory};
  ListOption levels{"fuse", "list", "Fusion levels (default: none,rules,all)"};
  ListOption rules{"rules", "file", "Apply a rule file; may be repeated", false};
  ListOption constants{"set", "name=value", "Override a constant; may be repeated", false};
  DataFlags reading;
  DeviceFlags device;
  SearchFlags search;
  Option<std::string> data{"data", "path|name", "The data set (default: the model's)"};
  Option<bool> synthetic{"synthetic", "", "Use made-up images in place of a data set"};
  Option<long long> epochs{"epochs", "n",
                           "Of training, for the accuracy (default: the model's, up to 3)"};
  Option<long long> repeats{"repeats", "n", "Rounds of timing (default: 9)"};
  Option<bool> noRoofline{"no-roofline", "", "Do not measure the device's ceilings"};
  Option<bool> kernels{"kernels", "", "Also print the time of each kernel"};
  Option<std::string> json{"json", "file", "Write everything that was measured"};
  Option<std::string> csv{"csv", "file", "Write a row for each configuration and system"};
  Option<std::string> html{"html", "file", "Write a self-contained page with plots"};
  Option<std::string> svg{"svg", "file", "Write the plot of speed-ups"};
  Option<std::string> from{"from", "file", "Measure nothing: report a study that --json saved"};
  Option<std::string> saveData{"save-data", "folder",
                               "Measure nothing: write the data set as .npy files, for the peers"};

  [[nodiscard]] Outputs outputs() const { return Outputs({&json, &csv, &html, &svg}); }
};

void checkUsage(const BenchFlags &flags) {
  if (flags.from.given() == !flags.path.empty())
    throw UsageError("give either a model, or --from and the JSON of a study");
  const cl::Option *const ofReports[] = {&flags.from, &flags.json, &flags.csv,
                                         &flags.html, &flags.svg,  &flags.kernels};
  for (const auto &entry : cl::getRegisteredOptions())
    if (const cl::Option *option = entry.second; flags.from.given() &&
                                                 option->getNumOccurrences() > 0 &&
                                                 !llvm::is_contained(ofReports, option))
      throw UsageError(
          formatted("--from measures nothing, so it cannot go with --{}", option->ArgStr.str()));
  if (*flags.synthetic && flags.data.given())
    throw UsageError("--synthetic cannot go with --data");
  flags.outputs().spare("the input", {*flags.from, flags.path});
  flags.outputs().spare("the rules", std::vector(flags.rules.begin(), flags.rules.end()));
  flags.outputs().spare("the rules", std::vector(flags.modes.begin(), flags.modes.end()));
}

/// Makes the model's networks, and lists the runs that the flags ask for.
class Networks {
public:
  explicit Networks(const BenchFlags &flags)
      : flags(flags), source(readSource(flags.path)),
        constants(parseConstants(Strings(flags.constants.begin(), flags.constants.end()))),
        written(parseModel(source, {constants})) {
    for (const std::string &path : flags.rules)
      ruleFiles.push_back(readSource(path));
    requireSoundRewrites(parseRules({}, ruleFiles, written.library));
    for (const std::string &mode : flags.modes)
      if (isRuleFile(mode))
        requireSoundRewrites(parseRules({}, {modeFiles[mode] = readSource(mode)}, written.library));
  }

  /// Returns the network of each run.
  std::vector<Graph> listRuns(Study &study);

  const BenchFlags &flags;
  const std::shared_ptr<const SourceFile> source;
  const std::map<std::string, std::string> constants;
  const Graph written;

private:
  [[nodiscard]] Strings chooseModes() const;
  std::set<int64_t> chooseChannels(Study &study) const;
  Graph make(const Study &study, Run &run);

  std::vector<std::shared_ptr<const SourceFile>> ruleFiles;
  std::map<std::string, std::shared_ptr<const SourceFile>> modeFiles;
  std::set<std::string> warned;
};

Strings Networks::chooseModes() const {
  if (!flags.modes.empty()) {
    Strings known{"0", "1", "2", "3", "model"};
    for (const std::string &word : flags.modes)
      if (isRuleFile(word) && !llvm::is_contained(known, word))
        known.push_back(word);
    return flags.modes.among(known);
  }
  Graph graph = written;
  if (!applyRules(graph, parseRules(2, {}, graph.library)).fired.empty())
    return {"0", "1", "2", "3"};
  printNote("no activation is next to a normalization, so the model is studied as written");
  return {"model"};
}

std::set<int64_t> Networks::chooseChannels(Study &study) const {
  std::string name = flags.vary.given() ? *flags.vary : "channels";
  Constants declared =
      readDeclarations(
          source, *Library::builtIn(), [](Parser &in) { in.statement(); }, constants)
          .constants;
  const double *own = declared.contains(name) ? std::get_if<double>(&declared[name]) : nullptr;
  bool asked = flags.vary.given() || !flags.channels.empty();
  if (asked && !own)
    fail("{} has no number 'const {}' for --channels to set; --vary names another constant",
         source->path, name);
  if (asked && constants.contains(name))
    throw UsageError(formatted("--set {} cannot go with --channels, which sets it too", name));
  if (!own || constants.contains(name))
    return {0};
  study.constant = name;
  std::set<int64_t> values = flags.channels.numbers({8, 16, 32});
  study.channels = *values.begin();
  for (int64_t value : values)
    study.channels = static_cast<double>(value) == *own ? value : study.channels;
  return values;
}

Graph Networks::make(const Study &study, Run &run) {
  ModelOptions options{constants, run.batch};
  if (run.channels > 0)
    options.constants[study.constant] = std::to_string(run.channels);
  std::optional<int> mode;
  std::vector<std::shared_ptr<const SourceFile>> files = ruleFiles;
  if (isRuleFile(run.mode)) {
    files.insert(files.begin(), modeFiles.at(run.mode));
    run.arguments.push_back("--rules=" + run.mode);
  } else if (run.mode != "model") {
    mode = std::stoi(run.mode);
    run.arguments.push_back("--mode=" + run.mode);
  }
  run.arguments.push_back(formatted("--batch={}", run.batch));
  for (const auto &[name, value] : options.constants)
    run.arguments.push_back(formatted("--set={}={}", name, value));
  for (const std::string &path : flags.rules)
    run.arguments.push_back("--rules=" + path);

  Graph graph = parseModel(source, options);
  for (const RuleReport::Miss &miss :
       applyRules(graph, parseRules(mode, files, graph.library)).missed)
    if (warned.insert(miss.warning).second)
      printDiagnostic(miss.warning);
  DataRequest request = dataRequest(graph), asWritten = dataRequest(written);
  if (request.shape != asWritten.shape || request.classes != asWritten.classes)
    fail("{}={} changes the model's images or classes, but a study has one data set",
         study.constant, run.channels);
  return graph;
}

int64_t linesOfCode(llvm::StringRef text) {
  llvm::SmallVector<llvm::StringRef> lines;
  text.split(lines, '\n');
  return llvm::count_if(lines,
                        [](llvm::StringRef line) { return !line.split('#').first.trim().empty(); });
}

std::vector<Graph> Networks::listRuns(Study &study) {
  Strings systems{"none", "rules", "all"}, modes = chooseModes();
  if (!flags.levels.empty())
    systems = flags.levels.among(systems);
  if (flags.search.wanted())
    systems.emplace_back("tuned");
  std::set<int64_t> batches = flags.batches.numbers({32, 64, 128, 256}),
                    channels = chooseChannels(study);
  study.batch = batches.contains(written.recipe.batch) ? written.recipe.batch : *batches.begin();

  std::vector<Graph> graphs;
  for (int64_t batch : batches)
    for (int64_t count : channels)
      for (const std::string &mode : modes) {
        Run run{{mode, batch, count}};
        run.lines = linesOfCode(source->text);
        Graph graph = make(study, run);
        for (const std::string &system : systems) {
          study.runs.emplace_back(run).system = system;
          graphs.push_back(graph);
        }
      }
  return graphs;
}

Dataset loadData(const BenchFlags &flags, const Graph &model) {
  DataRequest request = dataRequest(model);
  if (*flags.synthetic) {
    int64_t count = std::clamp<int64_t>((int64_t{64} << 20) / request.shape.size(), 1, 50000);
    return {syntheticSamples(request, count, 0), syntheticSamples(request, count / 10 + 1, 1),
            formatted("{} synthetic images", count)};
  }
  std::string name = flags.data.given() ? *flags.data : dataSetName(model);
  if (name.empty())
    throw UsageError("the model names no data set; give --data PATH, --data NAME or --synthetic");
  try {
    Dataset data = loadDataset(name, flags.reading.applyTo(request));
    flags.outputs().spare("the data", data.files);
    llvm::for_each(data.notes, printNote);
    return data;
  } catch (Error &error) {
    error.addNote({}, "--synthetic times the model without a data set");
    throw;
  }
}

/// NumPy's format, version 1, for a little-endian host.
template <typename T>
void writeArray(const std::string &path, const char *type, const std::string &shape,
                const std::vector<T> &values) {
  AtomicFile file(path);
  file.append({"\x93NUMPY\x01\x00\x76\x00", 10});
  file.append(
      formatted("{:<117}\n", formatted("{{'descr': '{}', 'fortran_order': False, 'shape': ({})}}",
                                       type, shape)));
  file.append({reinterpret_cast<const char *>(values.data()), values.size() * sizeof(T)});
  file.commit();
}

void saveSamples(const std::string &prefix, const Samples &samples) {
  const auto [channels, height, width] = samples.shape;
  std::string shape = formatted("{}, {}, {}, {}", samples.count, channels, height, width);
  if (samples.pixels.empty())
    writeArray(prefix + "_images.npy", "<f4", shape, samples.reals);
  else
    writeArray(prefix + "_images.npy", "|u1", shape, samples.pixels);
  writeArray(prefix + "_labels.npy", "<i4", formatted("{},", samples.count), samples.labels);
}

Study runStudy(const BenchFlags &flags, const Invocation &invocation) {
  Stopwatch watch;
  flags.device.validate(invocation);
  MeasureOptions options{static_cast<int>(bounded(flags.repeats, leastRepeats, 10000).value_or(9))};
  Networks networks(flags);
  options.epochs =
      bounded(flags.epochs, 0).value_or(std::min<int64_t>(networks.written.recipe.epochs, 3));
  options.ceilings = !*flags.noRoofline;
  Study study{.model = flags.path};
  std::vector<Graph> graphs = networks.listRuns(study);

  OpenedDevice opened = flags.device.open(invocation);
  printDiagnostic("device " + opened.description());
  Dataset data = loadData(flags, networks.written);
  study.device = opened.device->name;
  study.deviceKind = opened.kind;
  study.precision = nameOf(opened.precision);
  study.cacheBytes = opened.device->cacheBytes;
  study.data = data.description;
  study.samples = data.train.count;
  if (*flags.synthetic || flags.data.given())
    study.dataArguments = {*flags.synthetic ? "--synthetic" : "--data=" + *flags.data};
  for (const std::string &assignment : flags.constants)
    study.dataArguments.push_back("--set=" + assignment);
  options.precision = opened.precision;
  options.tuning = flags.search.request();
  measure(study, graphs, *opened.device, data, options, terminalObserver());
  study.seconds = watch.seconds();
  return study;
}

void print(const Table &table) {
  if (table.rows.size() > 1)
    printText("\n" + plainText(table));
}

void printStudy(const Study &study, bool withKernels) {
  printLine("model     {}\ndevice    {}, {}\ndata      {}", study.model, study.device,
            study.precision, study.data);
  if (const Ceilings &most = study.ceilings; most.gflops > 0)
    printLine("ceilings  memory {:.0f} GB/s, {} {:.0f} GB/s, f32 {:.0f} GFLOP/s{}",
              most.memoryGbPerS, study.cacheName(), most.cacheGbPerS, most.gflops,
              most.tensorGflops > 0
                  ? formatted(", {} {:.0f} GFLOP/s", study.precision, most.tensorGflops)
                  : "");
  printLine("study     {} in {}", counted(std::ssize(study.runs), "plan"),
            formatSeconds(study.seconds));
  for (const Run &run : study.runs)
    if (withKernels)
      print(kernelsTable(study, run));
  for (const Table &table : {runsTable(study), accuracyTable(study), peersTable(study),
                             tritonTable(study), summaryTable(study)})
    print(table);
}

} // namespace

int benchCommand(const Invocation &invocation) {
  BenchFlags flags;
  invocation.parse();
  checkUsage(flags);
  if (flags.saveData.given()) {
    Dataset data = loadData(flags, Networks(flags).written);
    saveSamples(*flags.saveData + "/train", data.train.inMemory());
    saveSamples(*flags.saveData + "/test", data.test.inMemory());
    return 0;
  }

  Study study = flags.from.given() ? readStudy(*flags.from) : runStudy(flags, invocation);
  printStudy(study, *flags.kernels);
  if (flags.json.given())
    writeStudy(*flags.json, study);
  if (flags.csv.given())
    writeFile(*flags.csv, renderCsv(study));
  if (flags.html.given())
    writeFile(*flags.html, renderPage(study));
  if (flags.svg.given() && speedUpPlot(study).empty())
    fail("there is no plot for {}: all of its plans failed", *flags.svg);
  if (flags.svg.given())
    writeFile(*flags.svg, speedUpPlot(study));
  int64_t failed = llvm::count_if(study.runs, [](const Run &run) { return !run.ok(); });
  if (failed > 0 && !flags.from.given())
    fail("{} of {} failed", failed, counted(std::ssize(study.runs), "plan"));
  return 0;
}

} // namespace fusec
