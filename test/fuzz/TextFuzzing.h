// What the fuzzers of models, rules and the IR share.
#pragma once

#include "ir/language/Model.h"

#include <cstdio>
#include <cstdlib>

namespace fusec {

/// Runs `use` on the bytes as a source file. It may refuse them, but only with an Error.
template <typename Use> int fuzzText(const char *bytes, size_t size, const Use &use) {
  try {
    auto source = makeSource("fuzzed", std::string(bytes, size));
    // An import would make the run depend on other files.
    if (source->text.find("import") == std::string::npos)
      use(source);
  } catch (const Error &) {
    return 0;
  }
  return 0;
}

/// What was accepted once must print as text that reads back as the same.
template <typename Parse, typename Print>
void requireRoundTrip(const std::string &text, const Parse &parse, const Print &print) {
  std::string again;
  try {
    again = print(parse(std::make_shared<const SourceFile>(SourceFile{"printed", text})));
  } catch (const Error &error) {
    again = error.what();
  }
  if (again != text) {
    std::fprintf(stderr, "%s\n--- read back as ---\n%s\n", text.c_str(), again.c_str());
    std::abort();
  }
}

} // namespace fusec
