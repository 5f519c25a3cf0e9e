// Text files as rows of fields.
#pragma once

#include "runtime/data/Source.h"

namespace fusec::data {

/// Reads UTF-8 or UTF-16, with any line ending. It skips empty rows and keeps quoted line breaks.
class RowReader {
public:
  explicit RowReader(const Source &source);

  /// Moves to the next row; false at the end.
  bool next();
  [[nodiscard]] const std::string &text() const { return row; }
  [[nodiscard]] int64_t lineNumber() const { return line; }
  /// "file:line"
  [[nodiscard]] std::string place() const;
  /// Without quotes and surrounding blanks, and valid until next(). A blank as the separator stands
  /// for any number of them.
  const std::vector<std::string_view> &fields(char separator);

private:
  bool readRow();

  std::string path, buffer, row;
  Stream stream;
  std::vector<std::string_view> parts;
  size_t position = 0;
  int64_t line = 0, nextLine = 1;
  bool followsReturn = false;
};

/// What a table says of numbers such as 1,050 and 1.050, which have two readings.
enum class Decimals {
  Point,
  Comma,
  Unshown, ///< A point is taken as the decimal mark, and a comma is open.
  Unclear  ///< Both are open.
};

/// Nothing if it is no number, or if `decimals` leaves it open.
std::optional<double> parseNumber(std::string_view field, Decimals decimals = Decimals::Point);
bool isNumber(std::string_view field);
/// The mark of which only one reading is a number, as in 0,5 or 1,234.5; else 0.
char decimalMarkOf(std::string_view field);
/// What a field is that parseNumber() refuses: "'NA', not a number".
std::string describeNonNumber(std::string_view field);
/// For a message: in quotes, or "empty".
std::string describeField(std::string_view field);

} // namespace fusec::data
