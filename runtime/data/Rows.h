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

/// A decimal number, with a point or a comma.
std::optional<double> parseNumber(std::string_view field);
/// For a message: in quotes, or "empty".
std::string describeField(std::string_view field);

} // namespace fusec::data
