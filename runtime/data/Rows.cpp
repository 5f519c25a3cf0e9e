#include "runtime/data/Rows.h"

#include "ir/support/Error.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/ConvertUTF.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <utility>

namespace fusec::data {
namespace {

constexpr size_t maxRowBytes = 1 << 26;

std::string_view trimmed(std::string_view field) {
  auto isPadding = [](char c) { return c == ' ' || c == '\t' || c == '"' || c == '\''; };
  while (!field.empty() && isPadding(field.front()))
    field.remove_prefix(1);
  while (!field.empty() && isPadding(field.back()))
    field.remove_suffix(1);
  return field;
}

template <typename Number> std::optional<Number> parseAs(std::string_view field) {
  Number value = 0;
  auto [end, status] = std::from_chars(field.begin(), field.end(), value);
  return status == std::errc() && end == field.end() ? std::optional(value) : std::nullopt;
}

/// The other mark may group the thousands.
std::optional<double> parseWithMark(std::string_view field, char mark) {
  char grouping = mark == '.' ? ',' : '.';
  size_t first = field.find(grouping), start = field.starts_with('-');
  size_t end = std::min(field.find(mark), field.size());
  if (first == std::string_view::npos && (mark == '.' || end == field.size()))
    return parseAs<double>(field);
  if (first != std::string_view::npos && (first == start || first > start + 3 || first > end ||
                                          field[start] == '0' || (end - first) % 4 != 0))
    return std::nullopt;
  std::string plain;
  for (size_t i = 0; i < field.size(); ++i)
    if (first > i || i >= end)
      plain += field[i] == mark ? '.' : field[i] == grouping ? ',' : field[i];
    else if ((i - first) % 4 == 0 ? field[i] != grouping : !llvm::isDigit(field[i]))
      return std::nullopt;
    else if (field[i] != grouping)
      plain += field[i];
  return parseAs<double>(plain);
}

std::string_view withoutPlus(std::string_view field) {
  return field.substr(field.starts_with('+'));
}

} // namespace

RowReader::RowReader(const Source &source) : path(source.path), stream(source.open()) {
  buffer = stream.take(3);
  if (llvm::hasUTF16ByteOrderMark({buffer.data(), buffer.size()})) {
    std::string units = std::exchange(buffer, "") + stream.takeRest();
    if (units.size() % 2 != 0 ||
        !llvm::convertUTF16ToUTF8String(llvm::ArrayRef<char>(units.data(), units.size()), buffer))
      fail("{}: the text is cut short or is not valid UTF-16", path);
  } else if (buffer == "\xef\xbb\xbf") {
    buffer.clear();
  }
}

bool RowReader::readRow() {
  row.clear();
  line = nextLine;
  bool isQuoted = false;
  for (;;) {
    if (position == buffer.size())
      buffer = stream.take(), position = 0;
    if (buffer.empty())
      break;
    if (std::exchange(followsReturn, false) && buffer[position] == '\n') {
      ++position;
      continue;
    }
    size_t length = std::strcspn(&buffer[position], "\n\r\"");
    row.append(buffer, position, length);
    position += length;
    if (row.size() > maxRowBytes)
      fail("{}: the line does not end{}", place(), isQuoted ? ": a quote is not closed" : "");
    if (position == buffer.size())
      continue;
    char c = buffer[position++];
    if (c == 0)
      fail("{}: the file is damaged: there is a zero byte in the text", place());
    isQuoted ^= c == '"';
    followsReturn = c == '\r';
    nextLine += c != '"';
    if (c != '"' && !isQuoted)
      return true;
    row += c;
  }
  if (isQuoted)
    fail("{}: a quote is not closed", place());
  return !row.empty();
}

bool RowReader::next() {
  while (readRow())
    if (row.find_first_not_of(" \t,;|\"\x1a") != std::string::npos)
      return true;
  return false;
}

std::string RowReader::place() const { return formatted("{}:{}", path, line); }

const std::vector<std::string_view> &RowReader::fields(char separator) {
  parts.clear();
  const char *start = row.data(), *end = start + row.size();
  bool isQuoted = false;
  for (const char *at = start; at <= end; ++at) {
    if (at == end || (*at == separator && !isQuoted)) {
      if (separator != ' ' || at != start)
        parts.push_back(trimmed({start, at}));
      start = at + 1;
    } else if (*at == '"') {
      isQuoted = !isQuoted;
    }
  }
  while (!parts.empty() && parts.back().empty())
    parts.pop_back();
  return parts;
}

std::optional<double> parseNumber(std::string_view field, Decimals decimals) {
  field = withoutPlus(field);
  if (std::optional<uint8_t> byte = parseAs<uint8_t>(field)) // As most are, and much faster.
    return byte;
  std::optional<double> point = parseWithMark(field, '.');
  bool takesPoint = decimals == Decimals::Point ||
                    (decimals == Decimals::Unshown && field.find(',') == std::string_view::npos);
  if (point && takesPoint)
    return point;
  std::optional<double> comma = parseWithMark(field, ',');
  if (!point || !comma)
    return point ? point : comma;
  bool hasMark = field.find_first_of(".,") != std::string_view::npos;
  return decimals == Decimals::Comma || !hasMark ? comma : std::nullopt;
}

bool isNumber(std::string_view field) { return parseNumber(field).has_value(); }

char decimalMarkOf(std::string_view field) {
  if (field.find_first_of(".,") == std::string_view::npos)
    return 0;
  bool point = parseWithMark(withoutPlus(field), '.').has_value();
  return point == parseWithMark(withoutPlus(field), ',').has_value() ? '\0' : point ? '.' : ',';
}

std::string describeNonNumber(std::string_view field) {
  if (!std::isfinite(parseNumber(field).value_or(NAN)))
    return describeField(field) + ", not a number";
  return formatted("{}, and the other numbers do not tell whether its {} marks decimals or "
                   "thousands; write decimals with a point in a comma-separated file, and "
                   "thousands with no mark",
                   describeField(field), llvm::is_contained(field, ',') ? "comma" : "point");
}

std::string describeField(std::string_view field) {
  return field.empty() ? "empty" : "'" + std::string(field.substr(0, 40)) + "'";
}

} // namespace fusec::data
