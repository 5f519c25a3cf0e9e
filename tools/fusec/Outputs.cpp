#include "tools/fusec/Outputs.h"

#include <csignal>
#include <filesystem>

namespace fusec {

static std::filesystem::path resolvedPath(const std::string &path) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(std::filesystem::absolute(path, ignored), ignored);
}

Outputs::Outputs(const std::vector<const Option<std::string> *> &options) {
  for (const Option<std::string> *option : options) {
    if (outputPath(*option).empty())
      continue;
    for (const Option<std::string> *earlier : given)
      if (resolvedPath(**option) == resolvedPath(**earlier))
        throw UsageError(formatted("--{} would overwrite the {} file {}", option->ArgStr.str(),
                                   earlier->ArgStr.str(), **earlier));
    given.push_back(option);
  }
  if (!given.empty()) // Unlike SIG_IGN, a handler is not passed on to the compilers.
    std::signal(SIGPIPE, [](int) {});
}

void Outputs::spare(const char *what, llvm::ArrayRef<std::string> inputs) const {
  std::error_code missing;
  for (const Option<std::string> *output : given)
    if (std::filesystem::is_regular_file(**output, missing))
      for (const std::string &input : inputs)
        if (std::filesystem::equivalent(**output, input, missing))
          throw UsageError(
              formatted("--{} would overwrite {} {}", output->ArgStr.str(), what, input));
}

void Outputs::spare(const LoadedModel &model) const { spare("the model", model.files); }

} // namespace fusec
