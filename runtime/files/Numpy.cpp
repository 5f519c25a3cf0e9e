#include "runtime/files/Numpy.h"

#include "ir/support/Error.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/CRC.h>

namespace fusec {

static std::string littleEndian(size_t value, int bytes) {
  std::string text;
  for (int i = 0; i < bytes; ++i)
    text += static_cast<char>(value >> 8 * i);
  return text;
}

std::string serializeNpy(const SavedTensor &tensor) {
  std::string header = "{'descr': '<f4', 'fortran_order': False, 'shape': (";
  for (int64_t size : tensor.shape)
    header += formatted("{}, ", size);
  header += ")}";
  // With the 10 bytes before it, it ends at a multiple of 64.
  header += std::string(63 - (header.size() + 10) % 64, ' ') + "\n";
  std::string bytes("\x93NUMPY\x01\x00", 8);
  bytes += littleEndian(header.size(), 2) + header;
  return bytes.append(reinterpret_cast<const char *>(tensor.values.data()),
                      tensor.values.size() * sizeof(float));
}

/// A zip file without compression. libarchive's writer would bring libxml2 into a static link.
std::string serializeNpz(std::span<const std::pair<std::string, SavedTensor>> tensors) {
  constexpr int version = 20, firstOfJanuary = 33;
  std::string members, directory;
  for (const auto &[key, tensor] : tensors) {
    std::string name = key + ".npy", npy = serializeNpy(tensor);
    std::string entry = littleEndian(version, 8) + littleEndian(firstOfJanuary, 2) +
                        littleEndian(llvm::crc32(llvm::arrayRefFromStringRef(npy)), 4) +
                        littleEndian(npy.size(), 4) + littleEndian(npy.size(), 4) +
                        littleEndian(name.size(), 4);
    directory += formatted("PK\1\2{}{}{}{}{}", littleEndian(version, 2), entry, std::string(10, 0),
                           littleEndian(members.size(), 4), name);
    members.append("PK\3\4").append(entry).append(name).append(npy);
  }
  size_t start = members.size();
  if (start > INT32_MAX)
    fail(
        "the outputs take over 2 GiB, which is too much for .npz; predict fewer samples at a time");
  return members + directory + "PK\5\6" + littleEndian(0, 4) + littleEndian(tensors.size(), 2) +
         littleEndian(tensors.size(), 2) + littleEndian(directory.size(), 4) +
         littleEndian(start, 4) + littleEndian(0, 2);
}

} // namespace fusec
