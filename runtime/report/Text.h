// Numbers and tables as plain text.
#pragma once

#include "ir/support/Format.h"

#include <vector>

namespace fusec {

/// Columns as wide as their content. `alignments` has an `l` or an `r` for each.
std::string formatTable(const std::vector<std::vector<std::string>> &rows,
                        std::string_view alignments, int indent = 0);

/// Text as a field of a CSV file. What a spreadsheet would run as a formula gets a ' before it.
std::string csvField(const std::string &text);

/// " (GELU)" for the mode "1", to follow its name in a chart; "" for what is not a built-in mode.
std::string layerOfMode(const std::string &mode);

/// "1 kernel", "2 kernels".
std::string counted(int64_t count, const std::string &noun);
/// "14.2 ms", "3.10 s".
std::string formatSeconds(double seconds);

} // namespace fusec
