#include "runtime/report/Json.h"

#include "runtime/files/Files.h"

namespace json = llvm::json;

namespace fusec {

std::string printJson(json::Object report) {
  report["format_version"] = 1;
  report["fusec_version"] = FUSEC_VERSION;
  std::string text;
  llvm::raw_string_ostream out(text);
  json::OStream(out, /*IndentSize=*/2).value(std::move(report));
  return out.str() + "\n";
}

void writeJson(const std::string &path, json::Object report) {
  writeFile(path, printJson(std::move(report)));
}

} // namespace fusec
