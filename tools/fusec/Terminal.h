// Results go to standard output; notes, progress and errors to standard error.
#pragma once

#include "ir/support/Format.h"

#include <vector>

namespace fusec {

void printText(const std::string &text);

template <typename... Args>
void printLine(fmt::format_string<Args...> pattern, Args &&...arguments) {
  printText(formatArguments(pattern, fmt::make_format_args(arguments...)) + "\n");
}

/// One or more lines on standard error.
void printDiagnostic(const std::string &text);
inline void printNote(const std::string &text) { printDiagnostic("note: " + text); }

/// Columns as wide as their content. `alignments` has an `l` or an `r` for each.
std::string formatTable(const std::vector<std::vector<std::string>> &rows,
                        std::string_view alignments, int indent = 0);
void printTable(const std::vector<std::vector<std::string>> &rows, std::string_view alignments,
                int indent = 0);

/// Draws a bar if standard error is a terminal. Anything that is printed next erases it.
void showProgress(const std::string &label, double fraction, const std::string &detail);

/// "1 kernel", "2 kernels".
std::string counted(int64_t count, const std::string &noun);
/// "14.2 ms", "3.10 s".
std::string formatSeconds(double seconds);

} // namespace fusec
