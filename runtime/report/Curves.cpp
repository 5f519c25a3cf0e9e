#include "runtime/report/Curves.h"

#include "runtime/files/Files.h"
#include "runtime/report/Svg.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <cmath>

namespace fusec {
namespace {

enum CurveColumn { stepColumn, epochColumn, rateColumn, lossColumn, firstFigureColumn };

/// A column by step. A long one is averaged down to what a plot can show.
page::Svg::Points pointsOf(const std::vector<std::vector<double>> &rows, size_t column) {
  constexpr size_t mostPoints = 800;
  page::Svg::Points all, shown;
  for (const std::vector<double> &row : rows)
    if (column < row.size() && std::isfinite(row[column]))
      all.emplace_back(row[stepColumn], row[column]);
  size_t each = all.size() / mostPoints + 1;
  for (size_t first = 0; first < all.size(); first += each) {
    size_t count = std::min(each, all.size() - first);
    auto &[step, value] = shown.emplace_back();
    for (size_t i = first; i < first + count; ++i) {
      step += all[i].first / static_cast<double>(count);
      value += all[i].second / static_cast<double>(count);
    }
  }
  return shown;
}

} // namespace

Figures figuresOf(const std::string &split, const Evaluation &evaluation) {
  Figures figures = {{split + "_loss", evaluation.loss}};
  for (const auto &[name, value] : evaluation.metrics)
    figures.emplace_back(formatted("{}_{}", split, name), value);
  return figures;
}

size_t Curves::columnOf(const std::string &name) {
  if (!llvm::is_contained(columns, name))
    columns.push_back(name);
  return llvm::find(columns, name) - columns.begin();
}

void Curves::resume(const std::string &path, int64_t lastStep) {
  std::string text = readFile(path);
  auto [header, body] = llvm::StringRef(text).split('\n');
  body = body.take_front(body.rfind('\n') + 1); // A kill may have cut the last row short.
  auto refuse = [&](size_t line) {
    fail("{}:{}: the resumed run would continue this file, but it is not as --csv wrote it; move "
         "it, or give another path",
         path, line);
  };
  if (!header.startswith(llvm::join(columns, ",")))
    refuse(1);
  for (llvm::StringRef name : llvm::split(header.rtrim(), ','))
    columnOf(name.str());
  for (llvm::StringRef line : llvm::split(body, '\n')) {
    if (line.trim().empty())
      continue;
    std::vector<double> row;
    for (llvm::StringRef cell : llvm::split(line.rtrim(), ','))
      if (!llvm::to_float(cell.empty() ? "nan" : cell, row.emplace_back()))
        refuse(rows.size() + 2);
    if (row.size() != columns.size() || !std::isfinite(row[stepColumn]))
      refuse(rows.size() + 2);
    if (row[stepColumn] <= static_cast<double>(lastStep))
      rows.push_back(std::move(row));
  }
}

void Curves::add(const EpochResult &epoch, int64_t lastStep, const Figures &figures) {
  for (int64_t i = 0; i < epoch.steps; ++i)
    rows.push_back({static_cast<double>(lastStep - epoch.steps + i + 1),
                    static_cast<double>(epoch.epoch), epoch.stepRates[i], epoch.stepLosses[i]});
  for (const auto &[name, value] : rows.empty() ? Figures() : figures) {
    size_t column = columnOf(name);
    rows.back().resize(columns.size(), NAN);
    rows.back()[column] = value;
  }
}

std::string Curves::csv(size_t first) const {
  std::string text = first == 0 ? llvm::join(columns, ",") + "\n" : "";
  for (const std::vector<double> &row : llvm::drop_begin(rows, first))
    for (size_t i = 0; i < columns.size(); ++i) {
      if (i < row.size() && !std::isnan(row[i]))
        text += i < rateColumn ? formatted("{:.0f}", row[i]) : formatted("{:.7g}", row[i]);
      text += i + 1 < columns.size() ? ',' : '\n';
    }
  return text;
}

std::string Curves::plot(const std::string &title, const std::string &subtitle,
                         const std::vector<size_t> &shown) const {
  constexpr double top = 84, bottom = 320, left = 72, right = page::width - 28;
  std::vector<page::Svg::Points> lines;
  std::vector<std::pair<std::string, const char *>> legend;
  page::Scale y{HUGE_VAL, -HUGE_VAL, bottom, top};
  for (size_t column : shown) {
    llvm::StringRef name = columns[column];
    legend.emplace_back(name, column < firstFigureColumn       ? "#8fb8de"
                              : name.startswith("test_")       ? "#d55e00"
                              : name.startswith("validation_") ? "#009e73"
                                                               : "#2f7fc1");
    for (auto [step, value] : lines.emplace_back(pointsOf(rows, column)))
      y = {std::min(y.low, value), std::max(y.high, value), bottom, top};
  }
  if (y.low > y.high)
    return "";
  y.logarithmic = shown[0] == lossColumn && y.low > 1e-9 && y.high > 10 * y.low;
  if (double flat = std::abs(y.high) * 1e-6 + 1e-30; y.high - y.low < flat)
    y = {y.low - std::abs(y.low) / 10 - flat, y.high + std::abs(y.high) / 10 + flat, bottom, top};
  page::Scale x{0, std::max(rows.back()[stepColumn], 4.0), left, right};

  page::Svg svg(title, subtitle);
  double legendTop = 68;
  svg.legend(legendTop, legend);
  page::drawColumns(svg, x, top, bottom, "");
  page::drawRows(svg, y, left, right, /*labelled=*/true);
  svg.centred((left + right) / 2, bottom + 32, "step");
  for (size_t i = 0; i < lines.size(); ++i) {
    auto [name, colour] = legend[i];
    for (auto &[step, value] : lines[i]) {
      if (shown[i] >= firstFigureColumn || lines[i].size() == 1)
        svg.dot(x(step), y(value), 3, colour, formatted("{} {:.4g} at step {}", name, value, step));
      std::tie(step, value) = std::pair(x(step), y(value));
    }
    svg.curve(lines[i], colour, name);
  }
  return svg.finish(bottom + 44);
}

std::string Curves::page(const std::string &title, const std::string &subtitle) const {
  std::map<std::string, std::vector<size_t>> byMetric = {{"loss", {lossColumn}}};
  page::Table epochs{"Epochs", "r", {{"epoch"}}};
  for (size_t i = firstFigureColumn; i < columns.size(); ++i) {
    byMetric[columns[i].substr(columns[i].find('_') + 1)].push_back(i);
    epochs.rows[0].push_back(columns[i]);
    epochs.alignments += 'r';
  }
  for (const std::vector<double> &row : rows) {
    if (row.size() <= firstFigureColumn || std::isnan(row[firstFigureColumn]))
      continue;
    epochs.rows.push_back({formatted("{:.0f}", row[epochColumn])});
    for (size_t i = firstFigureColumn; i < columns.size(); ++i)
      epochs.rows.back().push_back(
          i < row.size() && !std::isnan(row[i]) ? formatted("{:.4g}", row[i]) : "");
  }
  std::string body = plot("loss", subtitle, byMetric.extract("loss").mapped());
  for (const auto &[metric, shown] : byMetric)
    body += plot(metric, subtitle, shown);
  body += plot("learning rate", subtitle, {rateColumn});
  return page::document(title, body + page::section(epochs));
}

} // namespace fusec
