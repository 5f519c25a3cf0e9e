// The helpers in front of printed kernels.
#pragma once

#include "ir/kernel/Kernel.h"

#include <string>

namespace fusec {

/// The files of codegen/prelude/ and ir/support/Feed.h, without the helpers that `code` does not
/// use. A paragraph stays if it defines no function, or one that the text that stays mentions. So a
/// directive that spans several helpers needs a paragraph of its own.
std::string preludeFor(const std::string &code, const Module &module);

} // namespace fusec
