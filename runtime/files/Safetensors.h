// Named tensors in the safetensors format: saved weights and checkpoints.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace fusec {

/// Written as the metadata entry "fusec_format". A file without one is another tool's.
constexpr int savedFormatVersion = 1;

struct SavedTensor {
  std::vector<int64_t> shape;
  std::vector<float> values; ///< Row-major, converted from the type in the file.
  std::string dtype = "F32"; ///< The type in the file that was read; F32 is always written.

  /// False for a counter such as PyTorch's num_batches_tracked.
  [[nodiscard]] bool isFloatingPoint() const { return dtype.find('F') != std::string::npos; }
  bool operator==(const SavedTensor &) const = default;
};

using Metadata = std::map<std::string, std::string>;

struct SavedTensors {
  std::map<std::string, SavedTensor> tensors;
  Metadata metadata; ///< Writing adds "fusec_format" and "format".
};

/// Fails with the file and the cause if it is damaged or of a newer format version.
SavedTensors readSafetensors(const std::string &path);
/// Atomic. Equal content gives equal bytes.
void writeSafetensors(const std::string &path, const SavedTensors &saved);

/// The same in memory; `path` is for messages.
SavedTensors parseSafetensors(std::string_view bytes, const std::string &path);
std::string serializeSafetensors(const SavedTensors &saved);

} // namespace fusec
