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

Observer terminalObserver() { return {printNote, printDiagnostic, showProgress}; }

} // namespace fusec
