// The study's plots.
#include "runtime/report/Svg.h"
#include "runtime/report/Text.h"
#include "runtime/study/Render.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <cmath>

namespace fusec::bench {
namespace {

const char *colourOf(const std::string &name) {
  static const std::map<std::string, const char *> colours{
      {"none", "#8fb8de"},    {"rules", "#2f7fc1"},  {"all", "#009e73"},
      {"tuned", "#0b4f3c"},   {"eager", "#b8bec6"},  {"graph", "#7b838d"},
      {"compile", "#d55e00"}, {"jax", "#e69f00"},    {"triton", "#cc79a7"},
      {"forward", "#2f7fc1"}, {"update", "#7b838d"}, {"forward and backward", "#009e73"},
      {"backward", "#d55e00"}};
  return colours.contains(name) ? colours.at(name) : faint;
}

std::vector<std::pair<std::string, const char *>>
legendOf(const std::vector<std::string> &systems) {
  std::vector<std::pair<std::string, const char *>> entries;
  entries.reserve(systems.size());
  for (const std::string &system : systems)
    entries.emplace_back(describeSystem(system), colourOf(system));
  return entries;
}

std::vector<std::string> allSystems(const Study &study) {
  std::vector<std::string> systems = distinct(study.peers, &Run::system);
  llvm::append_range(systems, distinct(study.runs, &Run::system));
  return systems;
}

/// At the study's own batch size and channels, by mode.
std::vector<const Run *> featuredRuns(const Study &study, const std::vector<std::string> &systems) {
  std::vector<const Run *> runs;
  for (const std::string &mode : distinct(study.runs, &Run::mode))
    for (const std::string &system : systems)
      if (const Run *run = study.find({mode, study.batch, study.channels}, system))
        runs.push_back(run);
  return runs;
}

std::string featuredSetting(const Study &study) {
  return formatted("{}; {}; {}", describeSize(study, study.batch, study.channels), study.precision,
                   study.device);
}

constexpr double rowHeight = 19, groupGap = 26, rowsTop = 56, rowsLeft = 170;

/// Draws the labels and the grid for a row per run, grouped by mode. Returns each row's top, and
/// last the bottom of all.
std::vector<double> drawRunRows(Svg &svg, const std::vector<const Run *> &runs, const Scale &x,
                                const char *unit) {
  std::vector<double> tops;
  double y = rowsTop;
  for (size_t i = 0; i < runs.size(); ++i, y += rowHeight) {
    if (i == 0 || runs[i]->mode != runs[i - 1]->mode)
      svg.heading(margin, (y += groupGap) - 6,
                  describeMode(runs[i]->mode) + layerOfMode(runs[i]->mode));
    svg.toTheLeft(rowsLeft - 8, y + 12, describeSystem(runs[i]->system));
    tops.push_back(y);
  }
  tops.push_back(y + 4);
  drawColumns(svg, x, rowsTop + groupGap - 4, tops.back(), unit);
  return tops;
}

/// The plots with a panel for each mode have up to four side by side.
struct Panel {
  Panel(size_t index, size_t count, double height) {
    size_t across = std::clamp<size_t>(count, 2, 4), row = index / across;
    double each = (width - 64) / static_cast<double>(across);
    left = 64 + each * static_cast<double>(index % across);
    right = left + each - 24;
    top = 84 + (height + 66) * static_cast<double>(row);
    bottom = top + height;
    isFirstInRow = index % across == 0;
  }
  double left, right, top, bottom;
  bool isFirstInRow;
};

} // namespace

std::string speedUpPlot(const Study &study) {
  std::vector<const Run *> own = featuredRuns(study, distinct(study.runs, &Run::system));
  if (own.empty())
    return "";
  const Run *base = study.find({"0", study.batch, study.channels}, "none");
  base = base ? base : own[0];
  std::vector<const Run *> runs = featuredRuns(study, allSystems(study));
  std::vector<Interval> speedUps;
  double most = 1;
  for (const Run *run : runs)
    most =
        std::max(most, speedUps.emplace_back(Study::speedUp(run, base).value_or(Interval())).high);

  Svg svg(formatted("Speed-up of a training step over {} ({})", describeMode(base->mode),
                    describeSystem(base->system)),
          featuredSetting(study));
  Scale x{0, most, rowsLeft, width - 150};
  std::vector<double> tops = drawRunRows(svg, runs, x, "×");
  for (size_t i = 0; i < runs.size(); ++i) {
    const Interval &speedUp = speedUps[i];
    svg.box(x(0), tops[i], x(speedUp.median) - x(0), rowHeight - 4, colourOf(runs[i]->system),
            formatted("95% confidence: {:.2f} to {:.2f}", speedUp.low, speedUp.high));
    svg.line(x(speedUp.low), tops[i] + 7.5, x(speedUp.high), tops[i] + 7.5, "#1f2328", 1.5);
    svg.text(x(speedUp.high) + 6, tops[i] + 12,
             formatted("{}×, {:.1f} µs", runs[i] == base ? "1" : formatSpeedUp(speedUp),
                       runs[i]->stepMicroseconds()));
  }
  return svg.finish(tops.back() + 28);
}

std::string speedUpGrid(const Study &study, const std::string &over) {
  std::string system = study.mostFused();
  auto speedUpAt = [&](const Configuration &one) {
    return Study::speedUp(study.find(one, system), study.find(one, over));
  };
  double most = 2;
  int cells = 0; // That speedUpPlot() does not show.
  for (const Run &run : study.runs)
    if (std::optional<Interval> speedUp = speedUpAt(run); speedUp && run.system == system) {
      most = std::max(most, speedUp->median);
      cells += study.isFeatured(run) ? 0 : 1;
    }
  if (cells == 0 || system == over)
    return "";

  std::vector<std::string> modes = distinct(study.runs, &Run::mode);
  std::vector<int64_t> batches = distinct(study.runs, &Run::batch),
                       channels = distinct(study.runs, &Run::channels);
  Svg svg(formatted("Speed-up of {} over {}", describeSystem(system), describeSystem(over)),
          "Across: batch" + (study.constant.empty() ? "" : ". Down: " + study.constant));
  constexpr double cellHeight = 28;
  double bottom = 0;
  for (size_t m = 0; m < modes.size(); ++m) {
    Panel panel(m, modes.size(), cellHeight * static_cast<double>(channels.size()));
    svg.heading(panel.left, panel.top - 8, describeMode(modes[m]) + layerOfMode(modes[m]));
    double cellWidth = (panel.right - panel.left) / static_cast<double>(batches.size());
    for (double x = panel.left; int64_t batch : batches) {
      svg.centred(x + cellWidth / 2, panel.bottom + 14, std::to_string(batch));
      for (double y = panel.top; int64_t count : channels) {
        if (panel.isFirstInRow && batch == batches[0] && count > 0)
          svg.toTheLeft(x - 6, y + 17, std::to_string(count));
        std::optional<Interval> speedUp = speedUpAt({modes[m], batch, count});
        double gain = speedUp ? std::log(speedUp->median) / std::log(most) : 0;
        svg.box(x, y, cellWidth - 2, cellHeight - 2,
                formatted("hsl({}, 55%, {:.0f}%)", gain < 0 ? 20 : 160,
                          96 - 40 * std::min(std::abs(gain), 1.0)),
                describeSize(study, batch, count));
        svg.centred(x + cellWidth / 2 - 1, y + 17, formatSpeedUp(speedUp));
        y += cellHeight;
      }
      x += cellWidth;
    }
    bottom = panel.bottom;
  }
  return svg.finish(bottom + 28);
}

std::string scalingPlot(const Study &study, bool byBatch) {
  std::vector<int64_t> sizes = distinct(study.runs, byBatch ? &Run::batch : &Run::channels);
  std::ranges::sort(sizes);
  std::vector<std::string> modes = distinct(study.runs, &Run::mode), systems = allSystems(study);
  auto runAt = [&](const std::string &mode, const std::string &system, int64_t size) {
    return study.find({mode, byBatch ? size : study.batch, byBatch ? study.channels : size},
                      system);
  };
  std::erase_if(systems, [&](const std::string &system) {
    return llvm::none_of(modes, [&](const std::string &mode) {
      return llvm::count_if(sizes, [&](int64_t size) { return runAt(mode, system, size); }) > 1;
    });
  });
  std::vector<double> times;
  for (const std::string &mode : modes)
    for (const std::string &system : systems)
      for (int64_t size : sizes)
        if (const Run *run = runAt(mode, system, size))
          times.push_back(run->stepMicroseconds());
  if (times.empty() || sizes[0] < 1)
    return "";

  Svg svg(formatted("Step time in µs, by {}", byBatch ? "batch" : study.constant),
          !byBatch         ? formatted("batch {}", study.batch)
          : study.channels ? formatted("{} {}", study.constant, study.channels)
                           : "");
  double bottom = 0;
  for (size_t m = 0; m < modes.size(); ++m) {
    Panel panel(m, modes.size(), 200);
    Scale x{static_cast<double>(sizes[0]), static_cast<double>(sizes.back()), panel.left + 10,
            panel.right - 10, true};
    Scale y{std::ranges::min(times) / 1.6, std::ranges::max(times) * 1.6, panel.bottom, panel.top,
            true};
    svg.heading(panel.left, panel.top - 8, describeMode(modes[m]) + layerOfMode(modes[m]));
    drawRows(svg, y, panel.left, panel.right, panel.isFirstInRow);
    for (int64_t size : sizes)
      svg.centred(x(static_cast<double>(size)), panel.bottom + 15, std::to_string(size));
    for (const std::string &system : systems) {
      std::optional<std::pair<double, double>> last;
      for (int64_t size : sizes) {
        const Run *run = runAt(modes[m], system, size);
        if (!run)
          continue;
        Interval time = medianInterval(run->step);
        double across = x(static_cast<double>(size));
        if (last)
          svg.line(last->first, last->second, across, y(time.median), colourOf(system), 2);
        svg.line(across, y(std::max(time.low, y.low)), across, y(std::min(time.high, y.high)),
                 colourOf(system));
        svg.dot(across, y(time.median), 3.5, colourOf(system),
                formatted("{}: {:.1f} µs", describeSystem(system), time.median));
        last = {across, y(time.median)};
      }
    }
    bottom = panel.bottom + 42;
  }
  svg.legend(bottom, legendOf(systems));
  return svg.finish(bottom + 16);
}

std::string timelinePlot(const Study &study) {
  std::vector<const Run *> runs = featuredRuns(study, distinct(study.runs, &Run::system));
  double longest = 0;
  for (const Run *run : runs)
    for (double end = 0; const KernelResult &kernel : run->kernels)
      longest = std::max(longest, end += kernel.microseconds);
  if (longest < 1e-3)
    return "";

  Svg svg("The kernels of a step, before and after fusion",
          "Each is timed alone; " + featuredSetting(study));
  Scale x{0, longest, rowsLeft, width - 160};
  std::vector<double> tops = drawRunRows(svg, runs, x, " µs");
  for (size_t i = 0; i < runs.size(); ++i) {
    double start = 0;
    for (const KernelResult &kernel : runs[i]->kernels) {
      double length = x(kernel.microseconds) - x(0);
      svg.box(x(start), tops[i], std::max(length - 1, 0.5), rowHeight - 3, colourOf(kernel.phase),
              formatted("{}: {:.1f} µs\n{}", kernel.name, kernel.microseconds,
                        llvm::join(kernel.operators, ", ")));
      // The colour says what the name's first word does.
      std::string label = kernel.name.substr(kernel.name.find('_') + 1);
      if (length > 6 + 6.2 * static_cast<double>(label.size()))
        svg.text(x(start) + 3, tops[i] + 12, label,
                 R"(fill="#fff" font-size="10" pointer-events="none")");
      start += kernel.microseconds;
    }
    svg.text(x(start) + 6, tops[i] + 12,
             formatted("{:.1f} µs, {}", start, counted(std::ssize(runs[i]->kernels), "kernel")));
  }
  double y = tops.back() + 42;
  std::vector<std::pair<std::string, const char *>> phases;
  for (const char *phase : {"forward", "backward", "forward and backward", "update"})
    phases.emplace_back(phase, colourOf(phase));
  svg.legend(y, phases);
  return svg.finish(y + 16);
}

std::string rooflinePlot(const Study &study) {
  struct Point {
    double intensity, gflops;
    const Run *run;
    const KernelResult *kernel;
  };
  std::vector<std::string> systems = distinct(study.runs, &Run::system);
  std::vector<Point> points;
  for (const Run *run : featuredRuns(study, systems))
    for (const KernelResult &kernel : run->kernels)
      if (auto flops = static_cast<double>(kernel.flops);
          flops > 0 && kernel.bytes > 0 && kernel.microseconds > 1e-3)
        points.push_back({flops / static_cast<double>(kernel.bytes),
                          flops / kernel.microseconds / 1e3, run, &kernel});
  const Ceilings &ceilings = study.ceilings;
  if (points.empty() ||
      std::min({ceilings.memoryGbPerS, ceilings.cacheGbPerS, ceilings.gflops}) < 1e-3)
    return "";

  double peak = std::max(ceilings.gflops, ceilings.tensorGflops);
  auto [leftmost, rightmost] = std::ranges::minmax(points, {}, &Point::intensity);
  auto [lowest, highest] = std::ranges::minmax(points, {}, &Point::gflops);
  Scale x{std::min(leftmost.intensity / 2, ceilings.gflops / ceilings.cacheGbPerS / 20),
          std::max(rightmost.intensity * 2, peak / ceilings.memoryGbPerS * 8), 80, width - 30,
          true};
  Scale y{std::min(lowest.gflops / 2, ceilings.memoryGbPerS * x.low),
          std::max(highest.gflops, peak) * 2.5, 440, 64, true};
  Svg svg("Roofline: GFLOP/s by operations per byte",
          "A dot for each kernel; " + featuredSetting(study));
  drawColumns(svg, x, y.to, y.from, "");
  drawRows(svg, y, x.from, x.to, true);

  auto slope = [&](double rate, const std::string &name, const char *colour) {
    svg.line(x.from, y(rate * x.low), x(peak / rate), y(peak), colour, 2);
    return std::pair(formatted("{}: {:.0f} GB/s", name, rate), colour);
  };
  auto roofs = legendOf(systems);
  roofs.push_back(slope(ceilings.memoryGbPerS, "memory", "#d55e00"));
  roofs.push_back(slope(ceilings.cacheGbPerS, study.cacheName(), "#e69f00"));
  for (auto [rate, name] : {std::pair(ceilings.gflops, std::string("f32")),
                            {ceilings.tensorGflops, study.precision + " mma.sync"}})
    if (rate > 1e-3) {
      svg.line(x(rate / std::max(ceilings.cacheGbPerS, ceilings.memoryGbPerS)), y(rate), x.to,
               y(rate), "#1f2328", 2);
      svg.toTheLeft(x.to - 4, y(rate) - 6, formatted("{}: {:.0f} GFLOP/s", name, rate));
    }
  for (const Point &point : points)
    svg.dot(x(point.intensity), y(point.gflops), 4.5, colourOf(point.run->system),
            formatted("{}, {}: {:.1f} GFLOP/s", describeMode(point.run->mode), point.kernel->name,
                      point.gflops));
  double bottom = y.from + 42;
  svg.legend(bottom, roofs);
  return svg.finish(bottom + 16);
}

} // namespace fusec::bench
