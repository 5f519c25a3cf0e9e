// The answer as one HTML file.
#include "runtime/report/Svg.h"
#include "runtime/report/Text.h"
#include "runtime/sweep/answer/Answer.h"

#include <algorithm>
#include <array>

namespace fusec::sweep {
namespace {

using namespace page;

constexpr const char *ink = "#1f2328";
/// Paul Tol's, which readers who are colour-blind can tell apart. The baseline has the ink.
constexpr std::array palette{"#0077bb", "#ee7733", "#009988", "#cc3311",
                             "#33bbee", "#ee3377", "#999933"};
constexpr size_t mostDifferences = 40;

/// With some room at both ends, even for one value.
Scale around(double low, double high, double from, double to) {
  double room = std::max({(high - low) / 16, std::abs(high) * 1e-4, 1e-9});
  return {low - room, high + room, from, to};
}

std::string differencePlot(const Answer &answer) {
  const std::string &metric = answer.results.metric.name;
  double scale = displayScale(metric), low = 0, high = 0;
  std::vector<size_t> shown = answer.leadingVariants(mostDifferences);
  std::erase_if(shown, [&](size_t i) { return !answer.summary.variants[i].difference; });
  size_t longest = 0;
  for (size_t i : shown) {
    const Estimate &difference = *answer.summary.variants[i].difference;
    low = std::min(low, scale * (difference.mean - difference.margin.value_or(0)));
    high = std::max(high, scale * (difference.mean + difference.margin.value_or(0)));
    longest = std::max(longest, answer.nameOf(i).size());
  }
  if (shown.empty())
    return "";

  Svg svg(formatted("Difference in {} from the baseline{}", figureName(metric),
                    isAccuracy(metric) ? ", in points" : ""),
          "The baseline is " + answer.nameOf(answer.sweep.baseline));
  constexpr double top = 60, row = 20;
  double left = std::min(2 * margin + 6.6 * static_cast<double>(longest), width / 2);
  double bottom = top + row * static_cast<double>(shown.size());
  Scale x = around(low, high, left, width - 170);
  drawColumns(svg, x, top, bottom, "");
  svg.line(x(0), top, x(0), bottom, ink);
  for (double y = top + row / 2; size_t i : shown) {
    const VariantSummary &variant = answer.summary.variants[i];
    double mean = scale * variant.difference->mean;
    double half = scale * variant.difference->margin.value_or(0);
    const char *colour = variant.verdict == Verdict::Better  ? palette[2]
                         : variant.verdict == Verdict::Worse ? palette[3]
                                                             : faint;
    svg.toTheLeft(left - 8, y + 4, answer.nameOf(i));
    svg.line(x(mean - half), y, x(mean + half), y, colour, 2);
    svg.dot(x(mean), y, 4, colour, answer.nameOf(i));
    svg.text(x.to + 10, y + 4,
             formatted("{}, {}", formatEstimate(*variant.difference, metric, true),
                       wordFor(variant.verdict)));
    y += row;
  }
  return svg.finish(bottom + 28);
}

struct CurvePoint {
  double x = 0;
  Estimate y;
};

/// The mean of a figure after each epoch that all of a variant's sound runs reached.
std::vector<CurvePoint> curveOf(const Answer &answer, size_t variant, const std::string &figure,
                                bool byTime) {
  std::vector<const Run *> runs = soundRuns(answer.sweep, answer.results, variant);
  std::vector<CurvePoint> curve;
  double seconds = 0;
  for (size_t epoch = 0; !runs.empty(); ++epoch) {
    std::vector<double> values;
    for (const Run *run : runs) {
      if (epoch == run->record.epochs.size())
        return curve;
      const Epoch &own = run->record.epochs[epoch];
      seconds += own.seconds / static_cast<double>(runs.size());
      if (own.figures.contains(figure))
        values.push_back(own.figures.at(figure));
    }
    if (!values.empty())
      curve.push_back({byTime ? seconds : static_cast<double>(epoch + 1), estimateMean(values)});
  }
  return curve;
}

std::string curvePlot(const Answer &answer, const std::string &figure, bool byTime) {
  std::map<size_t, std::vector<CurvePoint>> curves;
  double scale = displayScale(figure), low = INFINITY, high = -INFINITY, end = 0;
  std::vector<size_t> shown = answer.leadingVariants(palette.size() + 1);
  for (size_t i : shown)
    for (const CurvePoint &point : curves[i] = curveOf(answer, i, figure, byTime)) {
      low = std::min(low, scale * point.y.mean);
      high = std::max(high, scale * point.y.mean);
      end = std::max(end, point.x);
    }
  if (low > high)
    return "";

  double unit = byTime && end < 1 ? 1e3 : 1;
  std::string title = figureName(figure) + (isAccuracy(figure) ? " in %" : "");
  title[0] = static_cast<char>(std::toupper(title[0]));
  Svg svg(title + (byTime ? ", against a model's training time" : ", by epoch"),
          shown.size() < answer.summary.variants.size()
              ? formatted("Means over seeds, of the baseline and the best {}", shown.size() - 1)
              : "Means over seeds");
  Scale x = around(byTime ? 0 : 1, unit * end, 70, width - 30), y = around(low, high, 340, 64);
  x.low = byTime ? 0 : x.low;
  for (double tick : x.ticks())
    if (byTime || tick == std::floor(tick)) {
      svg.line(x(tick), y.to, x(tick), y.from, gridColour);
      svg.centred(x(tick), y.from + 15,
                  formatted("{:g}{}", tick,
                            !byTime    ? ""
                            : unit > 1 ? " ms"
                                       : " s"));
    }
  drawRows(svg, y, x.from, x.to, true);

  std::vector<std::pair<std::string, const char *>> legend;
  for (size_t coloured = 0; const auto &[variant, curve] : curves) {
    const char *colour = variant == answer.sweep.baseline ? ink : palette.at(coloured++);
    const std::string &name = legend.emplace_back(answer.nameOf(variant), colour).first;
    Svg::Points means, band;
    auto at = [&](const CurvePoint &point, double side) {
      double value = scale * (point.y.mean + side * point.y.margin.value_or(0));
      return std::pair(x(unit * point.x), y(std::clamp(value, y.low, y.high)));
    };
    for (const CurvePoint &point : curve) {
      means.push_back(at(point, 0));
      band.push_back(at(point, 1));
      band.insert(band.begin(), at(point, -1));
    }
    svg.shade(band, colour);
    svg.curve(means, colour, name);
    for (size_t i = 0; i < curve.size(); ++i)
      if (curve.size() <= 30 || i + 1 == curve.size())
        svg.dot(means[i].first, means[i].second, 3, colour,
                name + ": " + formatEstimate(curve[i].y, figure));
  }
  double bottom = y.from + 42;
  svg.legend(bottom, legend);
  return svg.finish(bottom + 16);
}

} // namespace

std::string Answer::html() const {
  std::string curves = curvePlot(*this, results.metric.name, false);
  if (results.metric.name != "loss")
    curves += curvePlot(*this, "loss", false);
  std::string body = paragraph(formatted(
      "{}.{}", results.devices, results.data.empty() ? "" : " Data: " + results.data + "."));
  body += "<h3>" + escape(conclusion()) + "</h3>\n";
  body += section(table(summary.variants.size()));
  body += section("Differences", differencePlot(*this),
                  "Lines are 95% confidence intervals, each by itself. The verdict also allows for "
                  "how many variants were compared.");
  body += section("Learning curves", curves, "Bands are 95% confidence intervals.");
  body += section("Against time", curvePlot(*this, results.metric.name, true),
                  "A model's time is its share of the wall time of those that trained with it.");
  return document("Sweep of " + sweep.request.model.source->path, body);
}

} // namespace fusec::sweep
