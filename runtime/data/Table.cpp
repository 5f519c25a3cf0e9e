#include "runtime/data/Table.h"

#include "ir/support/Error.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace fusec::data {
namespace {

/// A last row that a spreadsheet has added, by its name or by its numbers.
class TotalsCheck {
public:
  explicit TotalsCheck(const Table &table)
      : decimals(table.decimals), columns(std::min(table.width, 2 * columnsAtEachEnd)) {}

  void add(const Cells &cells) {
    for (size_t i = 0; i < columns.size(); ++i) {
      std::string_view cell = cells[i < columnsAtEachEnd ? i : cells.size() - columns.size() + i];
      Column &column = columns[i];
      column.sum += column.last.value_or(0);
      column.terms += column.last.value_or(0) != 0;
      column.last = parseNumber(cell, decimals);
      std::string name = column.last ? "" : lettersAndDigits(cell);
      // A class may be called "sum", but then it has several rows.
      column.endsInName =
          isOneOf(name, {"total", "totals", "grandtotal", "sum", "mean", "average"}) &&
          column.names.insert(name).second;
    }
    ++rows;
  }

  [[nodiscard]] bool endsInTotals() const {
    int64_t sums = 0, others = 0;
    for (const Column &column : columns)
      if (column.last && column.terms > 0) {
        bool addsUp = std::abs(*column.last - column.sum) <= 1e-4 * std::abs(column.sum);
        sums += addsUp && column.sum != 0 ? column.terms : 0;
        others += !addsUp;
      }
    constexpr int64_t termsBeyondChance = 10;
    return rows > 2 && (llvm::any_of(columns, std::mem_fn(&Column::endsInName)) ||
                        (others == 0 && sums >= termsBeyondChance));
  }

private:
  static constexpr size_t columnsAtEachEnd = 8;
  struct Column {
    double sum = 0; ///< Without the last row.
    std::optional<double> last;
    int64_t terms = 0;
    std::set<std::string> names;
    bool endsInName = false;
  };
  Decimals decimals;
  std::vector<Column> columns;
  int64_t rows = 0;
};

std::string foldedName(const std::string &name) {
  std::string folded = llvm::StringRef(name).lower();
  std::erase_if(folded, [](char c) { return c == ' ' || c == '_'; });
  return folded;
}

} // namespace

std::optional<size_t> Table::findColumn(const std::string &wanted) const {
  auto named = llvm::find(header, wanted);
  if (named == header.end())
    named = std::ranges::find(header, lettersAndDigits(wanted), lettersAndDigits);
  size_t number = wanted == "first" ? 1 : wanted == "last" ? width : 0;
  if (number == 0 && !llvm::to_integer(wanted, number, 10) && !wanted.empty())
    number = named == header.end() ? 0 : named - header.begin() + 1;
  return number >= 1 && number <= width ? std::optional(number - 1) : std::nullopt;
}

std::optional<size_t> Table::namedLabelColumn() const {
  auto named = std::ranges::find(header, "label", lettersAndDigits);
  named = named == header.end() ? llvm::find_if(header, isLabelName) : named;
  return named == header.end() ? std::nullopt : std::optional<size_t>(named - header.begin());
}

size_t countNumbers(const Cells &cells) { return llvm::count_if(cells, isNumber); }

bool isWord(std::string_view cell) {
  return cell.find_first_not_of("0123456789+-.,e[] ") != std::string_view::npos &&
         !isOneOf(cell, {"NA", "N/A", "#N/A", "?", "null", "NULL", "None", "nan", "NaN"});
}

bool isLabelName(std::string_view name) {
  return isOneOf(lettersAndDigits(name), {"label", "labels", "class", "target", "y", "digit",
                                          "category", "classid", "labelid", "classname"});
}

bool isIndexName(std::string_view name) {
  std::string plain = lettersAndDigits(name);
  return plain.starts_with("unnamed") || isOneOf(plain, {"", "index", "id", "imageid", "row"});
}

bool isSplitName(std::string_view name) {
  return isOneOf(lettersAndDigits(name), {"split", "usage", "subset", "partition", "set"});
}

char findSeparator(RowReader &rows) {
  // Semicolons win a tie, since commas may be decimal.
  constexpr std::array separators = {';', '\t', '|', ',', ' '};
  auto score = [&](char separator) {
    const Cells &cells = rows.fields(separator);
    size_t numbers = countNumbers(cells);
    return std::pair(2 * numbers + 2 >= cells.size() ? numbers : 0,
                     separator == ' ' ? 0 : cells.size());
  };
  return *std::ranges::max_element(separators, {}, score);
}

/// The first row with several cells, and as many as the row below it. Those above are titles.
static int64_t findHeaderRow(const Source &source) {
  RowReader rows(source), below(source);
  below.next();
  for (int64_t row = 1; row < maxTitleRows && rows.next() && below.next(); ++row) {
    char separator = findSeparator(rows);
    const Cells &cells = rows.fields(separator);
    if (cells.size() > 1 && cells.size() == below.fields(separator).size())
      return 2 * llvm::count_if(cells, isWord) > std::ssize(cells) ? row : 1;
  }
  return 1;
}

Table findHeader(const Source &source) {
  RowReader rows(source);
  Table table{.rowsBefore = findHeaderRow(source)};
  for (int64_t row = 0; row < table.rowsBefore; ++row)
    rows.next();
  table.separator = findSeparator(rows);
  table.header = namesOf(rows.fields(table.separator));
  table.width = table.header.size();
  table.headerLine = rows.lineNumber();
  return table;
}

Names namesOf(const Cells &header) {
  Names names;
  for (llvm::StringRef cell : header) {
    cell.consume_front("# ");
    std::ranges::replace_if(names.emplace_back(cell), llvm::isSpace, ' ');
  }
  return names;
}

Decimals findDecimals(const Source &source, const Table &table, char trainedMark) {
  bool hasPoints = false, hasCommas = false;
  RowReader rows(source);
  for (int64_t row = -table.rowsBefore; rows.next(); ++row) {
    auto has = [&](char c) { return rows.text().find(c) != std::string::npos; };
    bool mayTell = (!hasPoints && has('.')) ||
                   (!hasCommas && has(table.separator == ',' ? '"' : ',')) ||
                   (!hasPoints && has('"'));
    if (row >= 0 && mayTell && !isComment(rows))
      for (char mark : llvm::map_range(rows.fields(table.separator), decimalMarkOf)) {
        hasPoints |= mark == '.';
        hasCommas |= mark == ',';
      }
  }
  if (!hasPoints && !hasCommas) {
    hasPoints = trainedMark == '.' && table.separator != ';';
    hasCommas = trainedMark == ',' && table.separator != ',';
  }
  if (hasPoints != hasCommas)
    return hasPoints ? Decimals::Point : Decimals::Comma;
  return hasPoints || table.separator == ';' ? Decimals::Unclear : Decimals::Unshown;
}

void forEachRow(const Source &source, const Table &table,
                const std::function<void(const Cells &, const RowReader &)> &use) {
  RowReader rows(source);
  TotalsCheck totals(table);
  int64_t last = 0;
  for (int64_t row = -table.rowsBefore; rows.next(); ++row) {
    if (row < 0 || isComment(rows))
      continue;
    const Cells &cells = rows.fields(table.separator);
    if (cells.size() != table.width)
      fail("{}: the row has {} values, but the table has {} columns{}", rows.place(), cells.size(),
           table.width, cells.size() < table.width ? "; the rest are empty or missing" : "");
    use(cells, rows);
    totals.add(cells);
    last = rows.lineNumber();
  }
  if (totals.endsInTotals())
    fail("{}:{}: this row looks like a total of those above it; remove it, or move it up if it is "
         "a sample",
         source.path, last);
}

std::vector<std::optional<size_t>> matchColumns(const Names &trained, const Names &given) {
  std::multimap<std::string, size_t> places;
  std::multiset<std::string> wanted;
  for (size_t i = 0; i < given.size(); ++i)
    places.emplace(foldedName(given[i]), i);
  for (const std::string &name : trained)
    wanted.insert(foldedName(name));
  std::vector<std::optional<size_t>> matches;
  for (const std::string &name : trained) {
    std::string folded = foldedName(name);
    bool isAlone = places.count(folded) == 1 && wanted.count(folded) == 1;
    auto [first, end] = places.equal_range(folded);
    auto match = std::find_if(
        first, end, [&](const auto &place) { return isAlone || given[place.second] == name; });
    matches.push_back(match == end ? std::nullopt : std::optional(match->second));
    if (match != end)
      places.erase(match);
  }
  return matches;
}

void failOtherColumns(const std::string &path, const Names &lacking, const Names &others) {
  fail("{} lacks the training table's {} {}{}", path, lacking.size() == 1 ? "column" : "columns",
       listNames(lacking), others.empty() ? "" : ", and has " + listNames(others) + " instead");
}

bool areNumberedAlike(const Names &names) {
  auto stemOf = [](llvm::StringRef name) { return name.rtrim("0123456789"); };
  return std::set(names.begin(), names.end()).size() == names.size() &&
         llvm::all_of(names, [&](const std::string &name) {
           llvm::StringRef stem = stemOf(name);
           return stem == stemOf(names[0]) && stem != name && !stem.endswith("-");
         });
}

} // namespace fusec::data
