#include "runtime/device/Timing.h"
#include "runtime/report/Text.h"
#include "runtime/study/Render.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <cmath>

namespace fusec::bench {
namespace {

using Row = std::vector<std::string>;

/// A row that starts with the configuration's three cells.
Row rowOf(const Configuration &one, const Row &rest) {
  Row row{one.mode, std::to_string(one.batch), one.channels ? std::to_string(one.channels) : "-"};
  llvm::append_range(row, rest);
  return row;
}

Row headings(const Study &study, const Row &rest) {
  Row row{"mode", "batch", study.constant.empty() ? "channels" : study.constant};
  llvm::append_range(row, rest);
  return row;
}

std::string describeRun(const Study &study, const Run &run) {
  return formatted("{}, {}, {}", describeMode(run.mode),
                   describeSize(study, run.batch, run.channels), describeSystem(run.system));
}

std::string tenths(double value) { return formatted("{:.1f}", value); }
std::string bytes(int64_t count) { return count ? formatBytes(static_cast<double>(count)) : "-"; }

std::string spread(const std::vector<double> &times) {
  Interval interval = medianInterval(times);
  return formatted("{:.1f}-{:.1f}", interval.low, interval.high);
}

std::string accuracyOf(const Run *run) {
  return run && run->epochs > 0 ? formatted("{:.2f}%", 100 * run->accuracy) : "-";
}

void noteFailure(const Study &study, const Run &run, Table &table) {
  table.notes.push_back(formatted("Failed: {}: {}", describeRun(study, run), run.error));
}

double normalizationMicroseconds(const Run &run) {
  double sum = 0;
  for (const KernelResult &kernel : run.kernels)
    sum += kernel.holdsNormalization && kernel.phase != "update" ? kernel.microseconds : 0;
  return sum;
}

std::string csvInterval(const std::optional<Interval> &interval) {
  return interval
             ? formatted("{:.4f},{:.4f},{:.4f}", interval->median, interval->low, interval->high)
             : ",,";
}

std::string csvSpeedUp(const std::optional<Interval> &speedUp) {
  return csvInterval(speedUp) + (speedUp ? formatted(",{}", speedUp->contains(1)) : ",");
}

} // namespace

std::string formatSpeedUp(const std::optional<Interval> &speedUp) {
  std::string number = speedUp ? formatted("{:.2f}", speedUp->median) : "-";
  return speedUp && speedUp->contains(1) ? "(" + number + ")" : number;
}

Table runsTable(const Study &study) {
  Table table{"Each configuration",
              "lrrlrrrrrrrrr",
              {headings(study, {"fuse", "kernels", "forward us", "step us", "95% CI", "epoch ms",
                                "GB/s", "memory", "x mode 0", "x unfused"})},
              {"x mode 0: the speed-up over mode 0, unfused. x unfused: over the same mode, "
               "unfused. In parentheses: within the noise."}};
  bool anyCached = false;
  for (const Run &run : study.runs) {
    if (!run.ok()) {
      table.rows.push_back(rowOf(run, {run.system, "failed"}));
      noteFailure(study, run, table);
      continue;
    }
    anyCached |= study.isCached(run);
    bool unfused = run.system == "none";
    table.rows.push_back(rowOf(
        run,
        {run.system, std::to_string(run.kernels.size()), tenths(median(run.forward)),
         tenths(run.stepMicroseconds()), spread(run.step), tenths(study.epochMilliseconds(run)),
         tenths(run.gigabytesPerSecond()) + (study.isCached(run) ? "*" : " "), bytes(run.peakBytes),
         unfused && run.mode == "0" ? "1" : formatSpeedUp(study.overMode0(run)),
         unfused ? "1" : formatSpeedUp(study.overUnfused(run))}));
  }
  if (anyCached)
    table.notes.insert(table.notes.begin() + 1,
                       formatted("*: the step's buffers fit in the {} of {}, which serves these "
                                 "GB/s in place of the memory.",
                                 bytes(study.cacheBytes), study.cacheName()));
  return table;
}

Table kernelsTable(const Study &study, const Run &run) {
  Table table{describeRun(study, run), "lrrrl", {{"kernel", "us", "bytes", "GB/s", "operators"}}};
  for (const KernelResult &kernel : run.kernels)
    table.rows.push_back(
        {kernel.name, tenths(kernel.microseconds), bytes(kernel.bytes),
         tenths(static_cast<double>(kernel.bytes) / std::max(kernel.microseconds, 1e-3) / 1e3),
         llvm::join(kernel.operators, ", ")});
  if (!run.schedule.empty())
    table.notes.push_back("Schedule: " + run.schedule);
  return table;
}

Table accuracyTable(const Study &study) {
  std::vector<std::string> systems = distinct(study.runs, &Run::system);
  Table table{"Test accuracy at " + describeSize(study, study.batch, study.channels),
              "lr" + std::string(systems.size(), 'r'),
              {{"mode", "epochs"}}};
  llvm::append_range(table.rows[0], systems);
  for (const std::string &mode : distinct(study.runs, &Run::mode)) {
    Row row{mode, ""};
    for (const std::string &system : systems) {
      const Run *run = study.find({mode, study.batch, study.channels}, system);
      row.push_back(accuracyOf(run));
      row[1] = run && run->epochs > 0 ? formatted("{}", run->epochs) : row[1];
    }
    if (!row[1].empty())
      table.rows.push_back(row);
  }
  return table;
}

Table peersTable(const Study &study) {
  Table table{"Peers",
              "lrrlrrrrrrrr",
              {headings(study, {"system", "step us", "95% CI", "fusec's speed-up", "compile s",
                                "memory", "lines", "epochs", "accuracy"})},
              {"The peers may use TF32, and neither shuffle nor augment. Compile times are of "
               "compilations that ran side by side, or came from a cache."}};
  auto add = [&](const Run &run, const std::string &speedUp) {
    table.rows.push_back(
        rowOf(run, {describeSystem(run.system), tenths(run.stepMicroseconds()), spread(run.step),
                    speedUp, tenths(run.compileSeconds), bytes(run.peakBytes),
                    run.lines ? std::to_string(run.lines) : "-",
                    run.epochs > 0 ? tenths(run.epochs) : "-", accuracyOf(&run)}));
  };
  for (const Run &own : study.runs) {
    bool listed = false;
    for (const Run &peer : study.peers) {
      if (own.system != study.mostFused() || Configuration(own) != peer)
        continue;
      if (own.ok() && !std::exchange(listed, true))
        add(own, "");
      if (peer.ok()) {
        add(peer, formatSpeedUp(Study::speedUp(own.ok() ? &own : nullptr, &peer)));
      } else {
        table.rows.push_back(rowOf(peer, {describeSystem(peer.system), "failed"}));
        noteFailure(study, peer, table);
      }
    }
  }
  Row versions = distinct(study.peers, &Run::version);
  std::erase(versions, "");
  if (!versions.empty())
    table.notes.push_back(formatted("Versions: {}.", llvm::join(versions, "; ")));
  return table;
}

Table tritonTable(const Study &study) {
  Table table{"CUDA beside Triton",
              "lrrrrrrrr",
              {headings(study, {"CUDA kernels us", "Triton kernels us", "CUDA epoch ms",
                                "Triton epoch ms", "CUDA accuracy", "Triton accuracy"})},
              {"Kernels: those that hold a normalization, forward and backward. CUDA is --fuse "
               "rules, which fuses the same operators; with Triton, PyTorch runs the other layers, "
               "in a CUDA graph."}};
  for (const Run &peer : study.peers)
    if (const Run *own = study.find(peer, "rules"); own && peer.ok() && peer.system == "triton")
      table.rows.push_back(rowOf(
          peer, {tenths(normalizationMicroseconds(*own)),
                 peer.normalizationMicroseconds > 0 ? tenths(peer.normalizationMicroseconds) : "-",
                 tenths(study.epochMilliseconds(*own)), tenths(study.epochMilliseconds(peer)),
                 accuracyOf(own), accuracyOf(&peer)}));
  return table;
}

Table summaryTable(const Study &study) {
  Table table{
      "Speed-ups over all configurations",
      "llrrrrr",
      {{"of", "over", "configurations", "geometric mean", "least", "most", "slower beyond noise"}}};
  std::vector<std::pair<std::string, std::string>> pairs{
      {"rules", "none"}, {"all", "none"}, {"tuned", study.mostFused()}};
  for (const std::string &peer : distinct(study.peers, &Run::system))
    pairs.emplace_back(study.mostFused(), peer);
  for (const auto &[system, over] : pairs) {
    std::vector<double> medians;
    double logSum = 0;
    int slower = 0;
    for (const Run &run : study.runs)
      if (auto speedUp = Study::speedUp(run.ok() ? &run : nullptr, study.find(run, over));
          speedUp && run.system == system) {
        logSum += std::log(medians.emplace_back(speedUp->median));
        slower += speedUp->high < 1;
      }
    if (!medians.empty())
      table.rows.push_back(
          {describeSystem(system), describeSystem(over), std::to_string(medians.size()),
           formatted("{:.2f}", std::exp(logSum / static_cast<double>(medians.size()))),
           formatted("{:.2f}", std::ranges::min(medians)),
           formatted("{:.2f}", std::ranges::max(medians)), std::to_string(slower)});
  }
  return table;
}

std::string renderCsv(const Study &study) {
  std::string text =
      "model,mode,batch,channels,system,error,step_us,step_us_low,step_us_high,epoch_ms,"
      "peak_bytes,compile_s,lines,epochs,test_accuracy,over_mode0,over_mode0_low,over_mode0_high,"
      "over_mode0_is_noise,over_unfused,over_unfused_low,over_unfused_high,over_unfused_is_noise,"
      "forward_us,forward_us_low,forward_us_high,gb_per_s,served_by_cache,kernels,kernel_us\n";
  for (const std::vector<Run> *list : {&study.runs, &study.peers})
    for (const Run &run : *list) {
      text += formatted("{},{},{},{},{},{},", csvField(study.model), csvField(run.mode), run.batch,
                        run.channels, csvField(run.system), csvField(run.error));
      if (!run.ok()) {
        text += std::string(23, ',') + "\n";
        continue;
      }
      text +=
          formatted("{},{:.4f},{},{:.3f},{},{},{},{},{},", csvInterval(medianInterval(run.step)),
                    study.epochMilliseconds(run), run.peakBytes, run.compileSeconds, run.lines,
                    run.epochs, run.epochs > 0 ? formatted("{}", run.accuracy) : "",
                    csvSpeedUp(study.overMode0(run)), csvSpeedUp(study.overUnfused(run)));
      Row kernels;
      for (const KernelResult &kernel : run.kernels)
        kernels.push_back(formatted("{} {:.2f}", kernel.name, kernel.microseconds));
      text += list == &study.peers
                  ? ",,,,,,\n"
                  : formatted("{},{:.2f},{},{},{}\n", csvInterval(medianInterval(run.forward)),
                              run.gigabytesPerSecond(), study.isCached(run), kernels.size(),
                              csvField(llvm::join(kernels, "; ")));
    }
  return text;
}

} // namespace fusec::bench
