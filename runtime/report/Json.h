// Reports for programs.
#pragma once

#include <llvm/Support/JSON.h>

namespace fusec {

/// Adds "format_version" and "fusec_version".
std::string printJson(llvm::json::Object report);
void writeJson(const std::string &path, llvm::json::Object report);

} // namespace fusec
