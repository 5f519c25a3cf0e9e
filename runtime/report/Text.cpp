#include "runtime/report/Text.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>

namespace fusec {

/// In characters of UTF-8.
static size_t lengthOf(const std::string &text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xc0) != 0x80; });
}

std::string formatTable(const std::vector<std::vector<std::string>> &rows,
                        std::string_view alignments, int indent) {
  std::vector<size_t> widths(alignments.size());
  for (const std::vector<std::string> &row : rows)
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], lengthOf(row[i]));
  std::string text;
  for (const std::vector<std::string> &row : rows) {
    std::string line(indent, ' ');
    for (size_t i = 0; i < row.size(); ++i) {
      std::string padding(widths[i] - lengthOf(row[i]), ' ');
      line += (alignments[i] == 'l' ? row[i] + padding : padding + row[i]) + "  ";
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

std::string csvField(const std::string &text) {
  double number = 0;
  bool isFormula =
      llvm::StringRef(text).ltrim().find_first_of("=+-@") == 0 && !llvm::to_float(text, number);
  std::string field = isFormula ? "'" : "";
  for (char c : text)
    field.append(c == '"' ? 2 : 1, c);
  return text.find_first_of(",;\t\"\r\n") == std::string::npos ? field : '"' + field + '"';
}

std::string layerOfMode(const std::string &mode) {
  constexpr const char *layers[] = {"ReLU", "GELU", "EvoNorm-B0", "Swish"};
  return mode.size() == 1 && mode >= "0" && mode <= "3" ? formatted(" ({})", layers[mode[0] - '0'])
                                                        : "";
}

std::string counted(int64_t count, const std::string &noun) {
  return formatted("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string formatSeconds(double seconds) {
  return seconds < 1 ? formatted("{:.1f} ms", seconds * 1e3) : formatted("{:.2f} s", seconds);
}

} // namespace fusec
