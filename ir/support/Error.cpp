#include "ir/support/Error.h"

#include <llvm/Support/SourceMgr.h>
#include <llvm/Support/raw_ostream.h>

#include <algorithm>

namespace fusec {

int Location::line() const {
  if (!file)
    return 0;
  return 1 + static_cast<int>(llvm::StringRef(file->text).take_front(offset).count('\n'));
}

std::string Location::render(const std::string &severity, const std::string &message) const {
  if (!file)
    return severity + ": " + message;
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBuffer(file->text, file->path), {});
  auto kind = severity == "error"     ? llvm::SourceMgr::DK_Error
              : severity == "warning" ? llvm::SourceMgr::DK_Warning
                                      : llvm::SourceMgr::DK_Note;
  auto place = llvm::SMLoc::getFromPointer(file->text.data() + std::min(offset, file->text.size()));
  std::string rendered;
  llvm::raw_string_ostream out(rendered);
  sources.PrintMessage(out, place, kind, message, {}, {}, /*ShowColors=*/false);
  return llvm::StringRef(out.str()).rtrim('\n').str();
}

std::string suggestion(const std::string &misspelt, const std::vector<std::string> &known) {
  const std::string *nearest = nullptr;
  unsigned limit = std::max<unsigned>(2, misspelt.size() / 3);
  for (const std::string &name : known) {
    unsigned distance = llvm::StringRef(misspelt).edit_distance(name);
    if (distance == 2 && std::ranges::is_permutation(misspelt, name)) // Two letters are swapped.
      distance = 0;
    if (distance <= limit && distance < std::max(name.size(), misspelt.size())) {
      nearest = &name;
      if (distance == 0)
        break;
      limit = distance - 1;
    }
  }
  return nearest ? formatted("; did you mean '{}'?", *nearest) : "";
}

} // namespace fusec
