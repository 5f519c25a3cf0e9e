// Results go to standard output; notes, progress and errors to standard error.
#pragma once

#include "runtime/report/Observer.h"
#include "runtime/report/Text.h"

namespace fusec {

void printText(const std::string &text);

template <typename... Args>
void printLine(fmt::format_string<Args...> pattern, Args &&...arguments) {
  printText(formatArguments(pattern, fmt::make_format_args(arguments...)) + "\n");
}

/// One or more lines on standard error.
void printDiagnostic(const std::string &text);
inline void printNote(const std::string &text) { printDiagnostic("note: " + text); }

void printTable(const std::vector<std::vector<std::string>> &rows, std::string_view alignments,
                int indent = 0);

/// Draws a bar if standard error is a terminal. Anything that is printed next erases it.
void showProgress(const std::string &label, double fraction, const std::string &detail);

/// Prints the notes, and draws the bar.
Observer terminalObserver();

} // namespace fusec
