// What all tables share, whether their rows are images, named values or the names of files.
#pragma once

#include "runtime/data/FileName.h"
#include "runtime/data/Rows.h"

namespace fusec::data {

using Cells = std::vector<std::string_view>;

constexpr int maxTitleRows = 30;

struct Table {
  char separator = ',';
  int64_t rowsBefore = 0; ///< Titles and the header.
  size_t width = 0;
  Names header; ///< As it is written; empty without one.
  int64_t headerLine = 0;
  Decimals decimals = Decimals::Point;

  /// By its name, its number from 1, "first" or "last".
  [[nodiscard]] std::optional<size_t> findColumn(const std::string &wanted) const;
  /// The one named "label", or else the first with a name of that kind.
  [[nodiscard]] std::optional<size_t> namedLabelColumn() const;
  /// As DataOptions::decimalMark.
  [[nodiscard]] char decimalMark() const {
    return decimals == Decimals::Point ? '.' : decimals == Decimals::Comma ? ',' : '\0';
  }
};

/// As NumPy writes it. "#N/A" is a spreadsheet's error, and must not drop its row.
inline bool isComment(const RowReader &rows) { return rows.text().starts_with("# "); }
size_t countNumbers(const Cells &cells);
/// Not a number, a list of them, or the mark of a missing one.
bool isWord(std::string_view cell);
bool isLabelName(std::string_view name);
bool isIndexName(std::string_view name);
bool isSplitName(std::string_view name);

/// The one that yields the most numbers in this row.
char findSeparator(RowReader &rows);
/// A table whose first row below the titles is taken as its header.
Table findHeader(const Source &source);
Names namesOf(const Cells &header);
/// From the table's own numbers, or else from the mark that training's had.
Decimals findDecimals(const Source &source, const Table &table, char trainedMark);

/// Fails for a row of another width, and for one of totals.
void forEachRow(const Source &source, const Table &table,
                const std::function<void(const Cells &, const RowReader &)> &use);

/// Where each of the training table's columns is among `given`, if it is. Case, blanks and
/// underscores may differ.
std::vector<std::optional<size_t>> matchColumns(const Names &trained, const Names &given);
[[noreturn]] void failOtherColumns(const std::string &path, const Names &lacking,
                                   const Names &others);
/// Whether the names are one text and different numbers, as pixel10 and pixel2 are. Lags such as
/// t-2 and t-1 are not.
bool areNumberedAlike(const Names &names);

} // namespace fusec::data
