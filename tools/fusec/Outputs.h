// The files that a command will write, checked before the work that they are to hold.
#pragma once

#include "tools/fusec/Options.h"

namespace fusec {

class Outputs {
public:
  /// Throws if one that is given could not be written, or if two are the same file. From here on, a
  /// reader of standard output that leaves early does not end a command that has files to write.
  explicit Outputs(const std::vector<const Option<std::string> *> &options);

  /// Throws a UsageError if one of them is one of `inputs`, under whatever name.
  void spare(const char *what, llvm::ArrayRef<std::string> inputs) const;
  /// The same for the model's file, those that it imports, and the rule files.
  void spare(const LoadedModel &model) const;

private:
  std::vector<const Option<std::string> *> given;
};

} // namespace fusec
