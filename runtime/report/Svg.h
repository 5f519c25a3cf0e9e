// Plots, as SVG with no script and no outside resource.
#pragma once

#include "ir/support/Format.h"
#include "runtime/report/Page.h"

#include <cmath>

namespace fusec::page {

constexpr double width = 880, margin = 16;
constexpr const char *gridColour = "#e2e5e9", *faint = "#59636e";

class Svg {
public:
  Svg(const std::string &title, const std::string &subtitle) : title(title) {
    text(margin, 26, title, R"(font-size="16" font-weight="600")");
    text(margin, 45, subtitle, formatted(R"(fill="{}")", faint));
  }

  void text(double x, double y, const std::string &words, const std::string &style = "") {
    body += formatted("<text x=\"{:.1f}\" y=\"{:.1f}\" {}>{}</text>\n", x, y, style, escape(words));
  }
  void centred(double x, double y, const std::string &words, const std::string &style = "") {
    text(x, y, words, R"(text-anchor="middle" )" + style);
  }
  void toTheLeft(double x, double y, const std::string &words) {
    text(x, y, words, R"(text-anchor="end")");
  }
  void heading(double x, double y, const std::string &words) {
    text(x, y, words, R"(font-weight="600")");
  }
  void line(double x1, double y1, double x2, double y2, const char *colour, double thickness = 1) {
    body += formatted("<path d=\"M{:.1f} {:.1f}L{:.1f} {:.1f}\" stroke=\"{}\" "
                      "stroke-width=\"{}\"/>\n",
                      x1, y1, x2, y2, colour, thickness);
  }
  void box(double x, double y, double w, double h, const std::string &colour,
           const std::string &tip) {
    body += formatted("<rect x=\"{:.1f}\" y=\"{:.1f}\" width=\"{:.1f}\" height=\"{:.1f}\" "
                      "fill=\"{}\"><title>{}</title></rect>\n",
                      x, y, w, h, colour, escape(tip));
  }
  void dot(double x, double y, double radius, const char *colour, const std::string &tip) {
    body += formatted("<circle cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"{}\" fill=\"{}\" "
                      "fill-opacity=\"0.8\"><title>{}</title></circle>\n",
                      x, y, radius, colour, escape(tip));
  }
  using Points = std::vector<std::pair<double, double>>;
  void curve(const Points &points, const char *colour, const std::string &tip) {
    body += formatted("<polyline points=\"{}\" fill=\"none\" stroke=\"{}\" stroke-width=\"2\">"
                      "<title>{}</title></polyline>\n",
                      listed(points), colour, escape(tip));
  }
  void shade(const Points &outline, const char *colour) {
    body += formatted("<polygon points=\"{}\" fill=\"{}\" fill-opacity=\"0.15\"/>\n",
                      listed(outline), colour);
  }
  /// Moves `y` down if the entries take more than a line.
  void legend(double &y, const std::vector<std::pair<std::string, const char *>> &entries) {
    double x = margin;
    for (const auto &[name, colour] : entries) {
      double room = 34 + 6.6 * static_cast<double>(name.size());
      if (x + room > width) {
        x = margin;
        y += 18;
      }
      box(x, y - 10, 11, 11, colour, name);
      text(x + 16, y, name);
      x += room;
    }
  }

  /// With a background of its own, so that it can be read on a dark page.
  [[nodiscard]] std::string finish(double height) const {
    return formatted("<svg xmlns=\"http://www.w3.org/2000/svg\" role=\"img\" aria-label=\"{2}\" "
                     "width=\"{0}\" height=\"{1:.0f}\" viewBox=\"0 0 {0} {1:.0f}\" "
                     "font-family=\"system-ui, sans-serif\" font-size=\"12\" fill=\"#1f2328\">\n"
                     "<rect width=\"100%\" height=\"100%\" rx=\"6\" fill=\"#fff\"/>\n{3}</svg>\n",
                     width, height, escape(title), body);
  }

private:
  static std::string listed(const Points &points) {
    std::string list;
    for (auto [x, y] : points)
      list += formatted("{:.1f},{:.1f} ", x, y);
    return list;
  }

  std::string title, body;
};

/// From values to positions.
struct Scale {
  double low, high, from, to;
  bool logarithmic = false;

  double operator()(double value) const {
    double part =
        logarithmic ? std::log(value / low) / std::log(high / low) : (value - low) / (high - low);
    return from + part * (to - from);
  }

  /// Round values between the ends.
  [[nodiscard]] std::vector<double> ticks() const {
    std::vector<double> values;
    if (logarithmic) {
      for (int power = -9; power < 20; ++power)
        for (double digit : {1, 2, 5})
          if (double value = digit * std::pow(10.0, power);
              value >= low && value <= high && (digit == 1 || high / low < 300))
            values.push_back(value);
      return values;
    }
    double span = high - low, step = std::pow(10.0, std::floor(std::log10(span / 2)));
    step *= span / step > 10 ? 2 : span / step < 4 ? 0.5 : 1;
    for (auto i = static_cast<int64_t>(std::ceil(low / step));
         static_cast<double>(i) * step <= high; ++i)
      values.push_back(static_cast<double>(i) * step);
    return values;
  }
};

inline void drawColumns(Svg &svg, const Scale &x, double top, double bottom, const char *unit) {
  for (double tick : x.ticks()) {
    svg.line(x(tick), top, x(tick), bottom, gridColour);
    svg.centred(x(tick), bottom + 15, formatted("{:g}{}", tick, unit));
  }
}

inline void drawRows(Svg &svg, const Scale &y, double left, double right, bool labelled) {
  for (double tick : y.ticks()) {
    svg.line(left, y(tick), right, y(tick), gridColour);
    if (labelled)
      svg.toTheLeft(left - 6, y(tick) + 4, formatted("{:g}", tick));
  }
}

} // namespace fusec::page
