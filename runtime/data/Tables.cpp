// CSV: one image per row, as Kaggle, pandas, NumPy and spreadsheets write it.
#include "ir/support/Error.h"
#include "runtime/data/Pixels.h"
#include "runtime/data/Readers.h"
#include "runtime/data/Rows.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

namespace fusec::data {
namespace {

using Fields = std::vector<std::string_view>;

constexpr int maxTitleRows = 30;
constexpr std::array separators = {';', '\t', '|', ',', ' '};

struct Table {
  char separator = ',';
  int64_t rowsBefore = 0;          ///< Titles and the header.
  std::vector<std::string> header; ///< In lower case; empty without one.
  size_t width = 0;
  std::vector<size_t> pixelColumns;
  std::optional<size_t> labelColumn;
  bool labelIsAtAnEnd = false; ///< No header says at which, so the values have to.
};

/// As NumPy writes it. "#N/A" is a spreadsheet's error, and must not drop its row.
bool isComment(const RowReader &rows) { return rows.text().starts_with("# "); }

size_t countNumbers(const Fields &fields) {
  return std::ranges::count_if(
      fields, [](std::string_view field) { return parseNumber(field).has_value(); });
}

/// The one that yields the most numbers. Semicolons win a tie, since commas may be decimal.
char findSeparator(RowReader &rows) {
  auto score = [&](char separator) {
    const Fields &fields = rows.fields(separator);
    size_t numbers = countNumbers(fields);
    return std::pair(2 * numbers + 2 >= fields.size() ? numbers : 0,
                     separator == ' ' ? 0 : fields.size());
  };
  return *std::ranges::max_element(separators, {}, score);
}

bool isLabelName(const std::string &name) {
  static const std::set<std::string> names = {"label",   "labels",   "class",    "target",
                                              "y",       "digit",    "category", "classid",
                                              "labelid", "classname"};
  return names.contains(name);
}

bool isIndexName(const std::string &name) {
  return name.empty() || name.starts_with("unnamed") || name == "index" || name == "id" ||
         name == "imageid" || name == "row";
}

/// pandas names the columns of a bare array 0, 1, 2... No image with its label looks like that.
bool countsUp(const Fields &fields) {
  size_t steps = 0;
  for (size_t i = 1; i < fields.size(); ++i)
    steps += parseNumber(fields[i]).value_or(-2) == parseNumber(fields[i - 1]).value_or(-2) + 1;
  bool startsAtZero = std::ranges::any_of(
      Fields(fields.begin(), fields.begin() + std::min<int64_t>(3, std::ssize(fields))),
      [](std::string_view field) { return field == "0" || field == "1"; });
  return fields.size() > 8 && steps + 3 >= fields.size() && startsAtZero;
}

std::vector<std::string> columnNames(const Fields &fields) {
  std::vector<std::string> names;
  for (std::string_view field : fields) {
    std::string &name = names.emplace_back();
    for (char c : field)
      if (llvm::isAlnum(c) || !llvm::isASCII(c))
        name += llvm::toLower(c);
  }
  return names;
}

/// The header is the last wide row before the first row of at least `minNumbers` numbers.
Table findFirstRow(const Source &source, size_t minNumbers) {
  Table table;
  RowReader rows(source);
  for (; table.rowsBefore < maxTitleRows && rows.next(); ++table.rowsBefore) {
    table.separator = findSeparator(rows);
    const Fields &fields = rows.fields(table.separator);
    bool isHeader = isComment(rows) || (table.header.empty() && countsUp(fields));
    if (!isHeader && countNumbers(fields) >= minNumbers &&
        2 * countNumbers(fields) + 2 >= fields.size()) {
      table.width = fields.size();
      break;
    }
  }
  if (table.width == 0)
    fail("{}: found no rows of pixels in this text", source.path);

  RowReader titles(source);
  for (int64_t i = 0; i < table.rowsBefore && titles.next(); ++i) {
    Fields fields = titles.fields(table.separator);
    if (!fields.empty() && fields.front() == "#")
      fields.erase(fields.begin());
    if (fields.size() + 1 == table.width) // R leaves the column of row names out of the header.
      fields.insert(fields.begin(), "");
    if (2 * fields.size() > table.width &&
        (table.header.empty() || fields.size() > table.header.size()))
      table.header = columnNames(fields);
    else if (countNumbers(fields) > 2 && countNumbers(fields) == fields.size())
      fail("{}: the row has {} values, but later ones have {}", titles.place(), fields.size(),
           table.width);
  }
  if (!table.header.empty())
    table.width = table.header.size();
  return table;
}

/// Puts pixel2 before pixel10 even if a tool has sorted or shuffled the columns.
void orderByNumber(Table &table) {
  std::set<std::string> stems, names;
  for (size_t column : table.pixelColumns) {
    stems.insert(llvm::StringRef(table.header[column]).rtrim("0123456789").str());
    names.insert(table.header[column]);
  }
  if (stems.size() == 1 && names.size() == table.pixelColumns.size())
    std::ranges::sort(table.pixelColumns, naturallyBefore,
                      [&](size_t column) { return table.header[column]; });
}

void assignNamedColumns(Table &table, size_t pixels) {
  std::vector<size_t> numbered, others;
  for (size_t column = 0; column < table.width; ++column) {
    const std::string &name = table.header[column];
    if (!table.labelColumn && isLabelName(name))
      table.labelColumn = column;
    else if (!isIndexName(name))
      (llvm::isDigit(name.back()) ? numbered : others).push_back(column);
  }
  if (numbered.size() == pixels) {
    table.pixelColumns = numbered;
    if (!table.labelColumn && others.size() == 1)
      table.labelColumn = others.front();
    orderByNumber(table);
    return;
  }
  std::ranges::merge(numbered, others, std::back_inserter(table.pixelColumns));
  table.labelIsAtAnEnd = !table.labelColumn && table.pixelColumns.size() == pixels + 1;
}

bool firstColumnCountsRows(const Source &source, const Table &table) {
  RowReader rows(source);
  std::set<std::string> seen;
  for (int64_t row = -table.rowsBefore; row < 1000 && rows.next(); ++row)
    if (const Fields &fields = rows.fields(table.separator);
        row >= 0 && (fields.empty() || !seen.emplace(fields.front()).second))
      return false;
  return true;
}

Table findImageTable(const Source &source, ImageShape shape) {
  auto pixels = static_cast<size_t>(shape.size());
  Table table = findFirstRow(source, std::min<size_t>(pixels, 16));
  if (!table.header.empty()) {
    assignNamedColumns(table, pixels);
  } else {
    bool hasIndex = table.width == pixels + 2 && firstColumnCountsRows(source, table);
    table.pixelColumns.resize(table.width - hasIndex);
    std::iota(table.pixelColumns.begin(), table.pixelColumns.end(), hasIndex ? 1 : 0);
    table.labelIsAtAnEnd = table.pixelColumns.size() == pixels + 1;
  }
  if (table.pixelColumns.size() != pixels + table.labelIsAtAnEnd)
    fail("{}: the rows have {} columns, but the model takes a label and {} pixels ({})",
         source.path, table.width, pixels, formatImageShape(shape));
  return table;
}

/// One label per row, perhaps under a header and after an index.
Table findLabelTable(const Source &source) {
  RowReader rows(source);
  if (!rows.next())
    fail("{}: the file is empty", source.path);
  Table table{.separator = rows.text().find(',') != std::string::npos ? ',' : findSeparator(rows)};
  std::vector<std::string> names = columnNames(rows.fields(table.separator));
  if (names.empty() || names.size() > 2)
    fail("{}: expected one label per row, but found {} columns", rows.place(), names.size());
  table.width = names.size();
  table.labelColumn = names.size() == 2 && !isLabelName(names.front());
  table.rowsBefore =
      isLabelName(names[*table.labelColumn]) || (names.size() == 2 && isIndexName(names.front()));
  return table;
}

Table findTable(const Source &source, const DataRequest &request) {
  try {
    return findImageTable(source, request.shape);
  } catch (const Error &) {
    if (FileName(source.name).role != Role::Labels)
      throw;
    return findLabelTable(source);
  }
}

void forEachRow(const Source &source, const Table &table,
                const std::function<void(const Fields &, const RowReader &)> &use) {
  RowReader rows(source);
  for (int64_t row = -table.rowsBefore; rows.next(); ++row) {
    if (row < 0 || isComment(rows))
      continue;
    const Fields &fields = rows.fields(table.separator);
    if (fields.size() != table.width)
      fail("{}: the row has {} values, but the table has {} columns", rows.place(), fields.size(),
           table.width);
    use(fields, rows);
  }
}

/// Labels vary and stay below the number of classes, which a corner pixel seldom does.
void findLabelEnd(const Source &source, Table &table, int64_t classes) {
  struct End {
    size_t column;
    int64_t rows = 0, plausible = 0, zeros = 0, words = 0;
    [[nodiscard]] bool holdsLabels() const {
      return words == rows || (plausible >= rows - rows / 20 && zeros < rows);
    }
  };
  std::array<End, 2> ends = {{{table.pixelColumns.front()}, {table.pixelColumns.back()}}};
  forEachRow(source, table, [&](const Fields &fields, const RowReader &) {
    for (End &end : ends) {
      std::optional<double> value = parseNumber(fields[end.column]);
      ++end.rows;
      end.words += !value;
      end.zeros += value == 0.0;
      end.plausible +=
          value && *value == std::floor(*value) && *value <= static_cast<double>(classes);
    }
  });
  auto &[first, last] = ends;
  auto isMostlyZero = [](const End &end) { return end.zeros > end.rows - end.rows / 10; };
  if (first.holdsLabels() && last.holdsLabels() && isMostlyZero(first) == isMostlyZero(last))
    fail("{}: both the first and the last column could be the labels; add a header row that names "
         "one of them 'label'",
         source.path);
  bool isLast = last.holdsLabels() ? !isMostlyZero(last) ||
                                         (!first.holdsLabels() && first.plausible < last.plausible)
                                   : first.zeros == first.rows && last.zeros < last.rows;
  table.labelColumn = ends[isLast].column;
  std::erase(table.pixelColumns, ends[isLast].column);
}

std::string describeField(std::string_view field) {
  return field.empty() ? "empty" : "'" + std::string(field.substr(0, 40)) + "'";
}

/// Counts the rows too.
void readLabels(const Source &source, const Table &table, Samples &samples) {
  std::map<std::string, int32_t, std::less<>> classes;
  std::string firstWord;
  bool hasNumbers = false;
  forEachRow(source, table, [&](const Fields &fields, const RowReader &rows) {
    ++samples.count;
    if (!table.labelColumn)
      return;
    std::string_view field = fields[*table.labelColumn];
    std::optional<double> number = parseNumber(field);
    if (field.empty())
      fail("{}: the label is empty", rows.place());
    hasNumbers |= number.has_value();
    if (!number && firstWord.empty())
      firstWord = formatted("{}: the label is {}", rows.place(), describeField(field));
    if (hasNumbers && !firstWord.empty())
      fail("{}, but those of other rows are numbers", firstWord);
    if (number) {
      samples.labels.push_back(wholeLabel(*number, [&] { return rows.place(); }));
      return;
    }
    auto [entry, isNew] = classes.emplace(field, classes.size());
    if (isNew)
      samples.classNames.push_back(entry->first);
    samples.labels.push_back(entry->second);
  });
}

} // namespace

Content inspectTable(const Source &source, const DataRequest &request) {
  Table table = findTable(source, request);
  if (table.pixelColumns.empty())
    return Content::Labels;
  return table.labelColumn || table.labelIsAtAnEnd ? Content::Both : Content::Images;
}

Samples readTable(const Source &source, const DataRequest &request) {
  Table table = findTable(source, request);
  if (table.labelIsAtAnEnd)
    findLabelEnd(source, table, request.classes);
  Samples samples{request.shape};
  readLabels(source, table, samples);
  if (samples.count == 0)
    fail("{}: the table has no rows", source.path);
  if (table.pixelColumns.empty())
    return samples;
  if (request.shape.channels > 1 && request.shape.size() > request.shape.channels)
    samples.notes.push_back(source.path + ": each row is taken to hold one channel after another");
  PixelReader::read(samples, source.path, /*isUint16=*/false, [&](PixelReader &pixels) {
    forEachRow(source, table, [&](const Fields &fields, const RowReader &rows) {
      for (size_t column : table.pixelColumns) {
        std::optional<double> value = parseNumber(fields[column]);
        if (!value || !std::isfinite(*value))
          fail("{}: column {} is {}, not a number", rows.place(), column + 1,
               describeField(fields[column]));
        pixels.add(*value);
      }
    });
  });
  return samples;
}

} // namespace fusec::data
