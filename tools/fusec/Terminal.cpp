#include "tools/fusec/Terminal.h"

#include "runtime/device/Host.h"

#include <algorithm>
#include <cstdio>
#include <unistd.h>
#include <utility>

namespace fusec {

static bool barIsShown = false;

static void write(std::FILE *stream, const std::string &text) {
  if (std::exchange(barIsShown, false))
    std::fputs("\r\033[K", stderr);
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

void printText(const std::string &text) { write(stdout, text); }
void printDiagnostic(const std::string &text) { write(stderr, text + "\n"); }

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

void printTable(const std::vector<std::vector<std::string>> &rows, std::string_view alignments,
                int indent) {
  printText(formatTable(rows, alignments, indent));
}

void showProgress(const std::string &label, double fraction, const std::string &detail) {
  if (!isatty(STDERR_FILENO) || environment("TERM") == "dumb")
    return;
  constexpr int width = 24;
  std::string bar(static_cast<size_t>(std::clamp(fraction, 0.0, 1.0) * width), '#');
  write(stderr, formatted("{} [{:<{}}] {:3.0f}%  {}", label, bar, width, fraction * 100, detail));
  barIsShown = true;
}

std::string counted(int64_t count, const std::string &noun) {
  return formatted("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string formatSeconds(double seconds) {
  return seconds < 1 ? formatted("{:.1f} ms", seconds * 1e3) : formatted("{:.2f} s", seconds);
}

} // namespace fusec
