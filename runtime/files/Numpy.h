// Writing arrays of float32 as NumPy does.
#pragma once

#include "runtime/files/Safetensors.h"

#include <span>

namespace fusec {

std::string serializeNpy(const SavedTensor &tensor);
std::string serializeNpz(std::span<const std::pair<std::string, SavedTensor>> tensors);

} // namespace fusec
