#include "ir/support/Embedded.h"

#include "ir/support/Error.h"

namespace fusec {

std::string_view embeddedFile(std::string_view path) {
  for (const EmbeddedFile &file : embeddedFiles())
    if (file.path == path)
      return file.text;
  fail("internal error: '{}' is not built in", path);
}

} // namespace fusec
