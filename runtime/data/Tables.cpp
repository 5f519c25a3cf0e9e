// CSV: one image per row, as Kaggle, pandas, NumPy and spreadsheets write it.
#include "runtime/data/Array.h"
#include "runtime/data/Readers.h"
#include "runtime/data/Rows.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace fusec::data {
namespace {

using Fields = std::vector<std::string_view>;

constexpr int maxTitleRows = 30, maxColumnsBesidePacked = 30;
constexpr std::array separators = {';', '\t', '|', ',', ' '};

struct Table {
  char separator = ',';
  int64_t rowsBefore = 0; ///< Titles and the header.
  size_t width = 0;
  std::optional<size_t> packedColumn; ///< If one holds all pixels.
  Names header;                       ///< In lower case; empty without one.
  std::vector<size_t> pixelColumns;
  std::optional<size_t> labelColumn, splitColumn;
  bool labelIsAtAnEnd = false; ///< Nothing says at which, so the values have to.
};

/// As NumPy writes it. "#N/A" is a spreadsheet's error, and must not drop its row.
bool isComment(const RowReader &rows) { return rows.text().starts_with("# "); }

size_t countNumbers(const Fields &fields) { return llvm::count_if(fields, parseNumber); }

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

/// Not a number, a list of them, or the mark of a missing one.
bool isWord(std::string_view field) {
  return field.find_first_not_of("0123456789+-.,e[] ") != std::string_view::npos &&
         !isOneOf(field, {"NA", "N/A", "#N/A", "?", "null", "NULL", "None", "nan", "NaN"});
}

Fields unpack(std::string_view field) {
  llvm::SmallVector<llvm::StringRef> values;
  llvm::SplitString(field, values, " ,[]\t\r\n");
  return {values.begin(), values.end()};
}

/// Not the rest of a row after a label that ends in a semicolon.
bool isListOf(std::string_view field, size_t count) {
  Fields values = unpack(field);
  return values.size() == count && countNumbers(values) == count && !field.starts_with(',');
}

bool isLabelName(const std::string &name) {
  return isOneOf(name, {"label", "labels", "class", "target", "y", "digit", "category", "classid",
                        "labelid", "classname"});
}

bool isIndexName(const std::string &name) {
  return name.starts_with("unnamed") || isOneOf(name, {"", "index", "id", "imageid", "row"});
}

/// pandas names the columns of a bare array 0, 1, 2... No image with its label looks like that.
bool countsUp(const Fields &fields) {
  size_t steps = 0;
  for (size_t i = 1; i < fields.size(); ++i)
    steps += parseNumber(fields[i]).value_or(-2) == parseNumber(fields[i - 1]).value_or(-2) + 1;
  auto isStart = [](std::string_view field) { return field == "0" || field == "1"; };
  return fields.size() > 8 && steps + 3 >= fields.size() &&
         std::any_of(&fields[0], &fields[3], isStart);
}

Names columnNames(const Fields &fields) {
  auto names = llvm::map_range(fields, lettersAndDigits);
  return {names.begin(), names.end()};
}

/// Finds the separator and the width from the first row that is clearly a sample.
Table findClearRow(const Source &source, size_t pixels) {
  RowReader rows(source);
  for (int64_t row = 0; row < maxTitleRows && rows.next(); ++row) {
    if (isComment(rows))
      continue;
    for (char separator : {';', '\t', '|', ','}) {
      const Fields &fields = rows.fields(separator);
      bool mayBePacked = pixels > 2 && fields.size() < maxColumnsBesidePacked &&
                         (fields.size() > 1 || rows.text()[0] == '"');
      for (size_t i = 0; mayBePacked && i < fields.size(); ++i)
        if (isListOf(fields[i], pixels))
          return {separator, row, fields.size(), i};
    }
    char separator = findSeparator(rows);
    const Fields &fields = rows.fields(separator);
    if (size_t numbers = countNumbers(fields);
        numbers >= std::min<size_t>(pixels, 16) && 2 * numbers + 2 >= fields.size() &&
        !countsUp(fields) && !llvm::is_contained(fields, "label"))
      return {separator, row, fields.size()};
  }
  fail("{}: found no rows of {} pixels in this text", source.path, pixels);
}

/// Sorts the rows above that one into titles, the header, and samples, which are then faulty.
Table findFirstRow(const Source &source, size_t pixels) {
  Table table = findClearRow(source, pixels);
  int64_t clearRow = table.rowsBefore;
  RowReader rows(source);
  for (int64_t row = 0; row < clearRow && rows.next(); ++row) {
    Fields fields = rows.fields(table.separator);
    if (!fields.empty() && fields.front() == "#")
      fields.erase(fields.begin());
    size_t numbers = countNumbers(fields), words = llvm::count_if(fields, isWord);
    bool isWordy = 2 * words > fields.size(), isWide = 2 * fields.size() > table.width;
    bool mayBeHeader =
        isWordy || isComment(rows) || countsUp(fields) || llvm::is_contained(fields, "label");
    if (isWide && mayBeHeader && fields.size() + 1 == table.width) // R does not name the row names.
      fields.insert(fields.begin(), "");
    // A spreadsheet pads its titles with separators too, but they hold no numbers.
    bool isPadded =
        std::cmp_greater_equal(llvm::count(rows.text(), table.separator) + 1, table.width);
    bool isUnits = words != 1 && llvm::all_of(fields, [](auto field) {
                     return isWord(field) || isOneOf(field, {"", "-"});
                   });
    if (isWide && mayBeHeader && fields.size() > table.header.size()) {
      table.header = columnNames(fields);
      table.rowsBefore = clearRow;
    } else if (!isComment(rows) && !isUnits &&
               (!table.header.empty() || isWide || numbers > 2 || (numbers > 0 && isPadded))) {
      table.rowsBefore = std::min(table.rowsBefore, row);
    }
  }
  table.width = table.header.empty() ? table.width : table.header.size();
  return table;
}

/// By its name, its number, "first" or "last".
std::optional<size_t> findColumn(const Table &table, const std::string &wanted) {
  auto named = llvm::find(table.header, lettersAndDigits(wanted));
  size_t number = wanted == "first" ? 1 : wanted == "last" ? table.width : 0;
  if (number == 0 && !llvm::to_integer(wanted, number, 10) && !wanted.empty())
    number = named == table.header.end() ? 0 : named - table.header.begin() + 1;
  return number >= 1 && number <= table.width ? std::optional(number - 1) : std::nullopt;
}

/// Beside as many numbered columns as are `needed`, the others are not pixels.
void assignColumns(Table &table, const Names &names, size_t needed) {
  std::vector<size_t> numbered, others;
  std::map<llvm::StringRef, std::set<std::string>> namesByStem;
  for (size_t column = 0; column < table.width; ++column) {
    const std::string &name = names[column];
    if (column == table.labelColumn || isIndexName(name))
      continue;
    bool isPixel = table.packedColumn ? column == table.packedColumn : llvm::isDigit(name.back());
    (isPixel ? numbered : others).push_back(column);
    if (isPixel)
      namesByStem[llvm::StringRef(name).rtrim("0123456789")].insert(name);
  }
  if (numbered.size() != needed) {
    std::ranges::merge(numbered, others, std::back_inserter(table.pixelColumns));
    return;
  }
  // pixel2 comes before pixel10 even if a tool has sorted or shuffled the columns.
  if (!numbered.empty() && namesByStem.begin()->second.size() == needed)
    std::ranges::sort(numbered, naturallyBefore, [&](size_t column) { return names[column]; });
  table.pixelColumns = numbered;
  for (size_t column : others)
    if (isOneOf(names[column], {"split", "usage", "subset", "partition", "set"}))
      table.splitColumn = column;
  std::erase(others, table.splitColumn);
  if (!table.labelColumn && others.size() == 1)
    table.labelColumn = others.front();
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

Table findImageTable(const Source &source, const DataRequest &request) {
  auto pixels = static_cast<size_t>(request.shape.size());
  Table table = findFirstRow(source, pixels);
  size_t needed = table.packedColumn ? 1 : pixels;
  auto named = llvm::find(table.header, "label");
  named = named == table.header.end() ? llvm::find_if(table.header, isLabelName) : named;
  const std::string &stated = request.options.labelColumn;
  if (!stated.empty() && table.width > needed)
    table.labelColumn = findColumn(table, stated);
  else if (named != table.header.end())
    table.labelColumn = named - table.header.begin();
  else if (auto trained = findColumn(table, request.trainedOptions.labelColumn);
           trained && table.width > needed &&
           (table.header.empty() || !isIndexName(table.header[*trained])))
    table.labelColumn = trained;

  Names names = table.header.empty() ? numbersAsNames(table.width) : table.header;
  if (table.header.empty() && table.width == pixels + 2 && firstColumnCountsRows(source, table))
    names[0] = "index";
  assignColumns(table, names, needed);
  if (!stated.empty() && !findColumn(table, stated) &&
      (table.labelColumn || table.pixelColumns.size() > needed))
    fail("{}: there is no column '{}'{}", source.path, stated, suggestion(stated, table.header));
  table.labelIsAtAnEnd = !table.labelColumn && table.pixelColumns.size() == pixels + 1;
  if (table.pixelColumns.size() != needed + table.labelIsAtAnEnd)
    fail("{}: the rows have {} columns, but the model takes a label and {} pixels ({})",
         source.path, table.width, pixels, formatImageShape(request.shape));
  return table;
}

/// One label per row, perhaps under a header and after an index.
Table findLabelTable(const Source &source) {
  RowReader rows(source);
  if (!rows.next())
    fail("{}: the file is empty", source.path);
  Table table{.separator = rows.text().find(',') != std::string::npos ? ',' : findSeparator(rows)};
  Names names = columnNames(rows.fields(table.separator));
  if (names.empty() || names.size() > 2)
    fail("{}: expected one label per row, but found {} columns", rows.place(), names.size());
  table.width = names.size();
  table.labelColumn = names.size() == 2 && !isLabelName(names.front());
  table.rowsBefore =
      isLabelName(names[*table.labelColumn]) || (names.size() == 2 && isIndexName(names.front()));
  return table;
}

/// The first row with several cells, and as many as the row below it. Those above are titles.
int64_t findHeaderRow(const Source &source) {
  RowReader rows(source), below(source);
  below.next();
  for (int64_t row = 1; row < maxTitleRows && rows.next() && below.next(); ++row) {
    char separator = findSeparator(rows);
    const Fields &fields = rows.fields(separator);
    if (fields.size() > 1 && fields.size() == below.fields(separator).size())
      return 2 * llvm::count_if(fields, isWord) > std::ssize(fields) ? row : 1;
  }
  return 1;
}

Table findTable(const Source &source, const DataRequest &request) try {
  return findImageTable(source, request);
} catch (const Error &) {
  if (FileName(source.name).role != Role::Labels)
    throw;
  return findLabelTable(source);
}

void forEachRow(const Source &source, const Table &table,
                const std::function<void(const Fields &, const RowReader &)> &use) {
  RowReader rows(source);
  for (int64_t row = -table.rowsBefore; rows.next(); ++row) {
    if (row < 0 || isComment(rows))
      continue;
    const Fields &fields = rows.fields(table.separator);
    if (fields.size() != table.width)
      fail("{}: the row has {} values, but the table has {} columns{}", rows.place(), fields.size(),
           table.width, fields.size() < table.width ? "; the rest are empty or missing" : "");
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
    fail("{}: both the first and the last column could be the labels; give --label-column first or "
         "--label-column last",
         source.path);
  bool isLast = last.holdsLabels() ? !isMostlyZero(last) ||
                                         (!first.holdsLabels() && first.plausible < last.plausible)
                                   : first.zeros == first.rows && last.zeros < last.rows;
  table.labelColumn = ends[isLast].column;
  std::erase(table.pixelColumns, ends[isLast].column);
}

void readPixels(const Fields &fields, const RowReader &rows, const Table &table,
                StoredSamples &samples) {
  size_t count = samples.shape.size();
  Fields packed = table.packedColumn ? unpack(fields[table.pixelColumns[0]]) : Fields();
  if (table.packedColumn && packed.size() != count)
    fail("{}: the row has {} pixels, but the model takes {}", rows.place(), packed.size(), count);
  for (size_t i = 0; i < count; ++i) {
    size_t column = table.pixelColumns[table.packedColumn ? 0 : i];
    std::string_view field = table.packedColumn ? packed[i] : fields[column];
    std::optional<double> value = parseNumber(field);
    if (!value || !std::isfinite(*value))
      fail("{}: column {} is {}, not a number", rows.place(), column + 1, describeField(field));
    samples.add(*value);
  }
}

void readRows(const Source &source, const Table &table, const DataOptions &options,
              StoredSamples &samples) {
  Names names;
  std::string firstWord;
  forEachRow(source, table, [&](const Fields &fields, const RowReader &rows) {
    ++samples.count;
    if (!table.pixelColumns.empty())
      readPixels(fields, rows, table, samples);
    if (table.splitColumn)
      samples.splits.push_back(FileName(std::string(fields[*table.splitColumn]), options).split);
    if (!table.labelColumn)
      return;
    std::string_view field = fields[*table.labelColumn];
    if (field.empty())
      fail("{}: the label is empty", rows.place());
    if (std::optional<double> number = parseNumber(field))
      samples.labels.push_back(wholeLabel(*number, [&] { return rows.place(); }));
    else if (names.emplace_back(field); firstWord.empty())
      firstWord = formatted("{}: the label is {}", rows.place(), describeField(field));
    if (!samples.labels.empty() && !names.empty())
      fail("{}, but those of other rows are numbers", firstWord);
  });
  setNamedLabels(samples, names);
}

} // namespace

Content inspectTable(const Source &source, const DataRequest &request) {
  Table table = findTable(source, request);
  return {!table.pixelColumns.empty(), table.labelColumn || table.labelIsAtAnEnd};
}

StoredSamples readTable(const Source &source, const DataRequest &request) {
  Table table = findTable(source, request);
  StoredSamples samples{{request.shape}, source.path};
  if (table.labelIsAtAnEnd) {
    findLabelEnd(source, table, request.classes > 0 ? request.classes : 100);
    samples.labelColumn = std::to_string(table.labelColumn.value_or(0) + 1);
  }
  readRows(source, table, request.options, samples);
  if (samples.count == 0)
    fail("{}: the table has no rows", source.path);
  if (table.pixelColumns.empty())
    return samples;
  if (int64_t titles = table.rowsBefore - !table.header.empty(); titles > 0)
    note(samples.notes, "{}: rows above the samples are taken as titles ({})", source.path, titles);
  if (request.options.labelColumn.empty() && llvm::count_if(table.header, isLabelName) > 1)
    note(samples.notes, "{}: the labels are '{}'; --label-column chooses others", source.path,
         table.header[table.labelColumn.value_or(0)]);
  settleLayout(samples, request.layout());
  return samples;
}

std::map<std::string, Array> readColumns(const Source &source) {
  RowReader header(source);
  Table table{.rowsBefore = findHeaderRow(source)};
  for (int64_t row = 0; row < table.rowsBefore; ++row)
    header.next();
  table.separator = findSeparator(header);
  const Fields &names = header.fields(table.separator);
  // pandas names the columns of a bare array 0, 1, 2...
  if (countNumbers(names) == names.size() && columnNames(names) != numbersAsNames(names.size()))
    fail("{}: these are numbers, but the first row has to name the columns", header.place());
  std::map<std::string, Array> arrays;
  std::vector<Array *> columns;
  for (std::string_view name : names) {
    Array column{{formatted("{}: column '{}'", source.path, name)}, {0}, {NumberFormat::Float, 8}};
    column.column = ++table.width;
    auto [entry, isNew] = arrays.emplace(name, column);
    if (!isNew)
      fail("{}: two columns are named '{}'", header.place(), name);
    columns.push_back(&entry->second);
  }
  forEachRow(source, table, [&](const Fields &fields, const RowReader &) {
    for (auto [field, column] : llvm::zip(fields, columns)) {
      column->cells.emplace_back(field);
      column->characters |= !field.empty() && !parseNumber(field);
      ++column->extents[0];
    }
  });
  return arrays;
}

} // namespace fusec::data
