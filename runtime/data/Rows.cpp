#include "runtime/data/Rows.h"

#include "ir/support/Error.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/Support/ConvertUTF.h>

#include <algorithm>
#include <charconv>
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

std::optional<double> parseNumber(std::string_view field) {
  if (field.starts_with('+'))
    field.remove_prefix(1);
  if (std::optional<uint8_t> byte = parseAs<uint8_t>(field)) // As most are, and much faster.
    return byte;
  std::string withPoint;
  if (size_t comma = field.find(','); comma != std::string_view::npos)
    field = withPoint.assign(field).replace(comma, 1, ".");
  return parseAs<double>(field);
}

std::string describeField(std::string_view field) {
  return field.empty() ? "empty" : "'" + std::string(field.substr(0, 40)) + "'";
}

} // namespace fusec::data
