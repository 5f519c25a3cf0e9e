// Text files as editors save them.
#include "ir/language/Model.h"
#include "ir/support/Limits.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/Support/ConvertUTF.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace fusec {
namespace {

std::string fromUtf16(const std::string &path, const std::string &bytes, bool bigEndian) {
  std::vector<llvm::UTF16> units;
  for (size_t i = 0; i + 1 < bytes.size(); i += 2)
    units.push_back(static_cast<uint8_t>(bytes[i + (bigEndian ? 0 : 1)]) << 8 |
                    static_cast<uint8_t>(bytes[i + (bigEndian ? 1 : 0)]));
  std::string text;
  if (bytes.size() % 2 != 0 || !llvm::convertUTF16ToUTF8String(units, text))
    fail("'{}' is not a text file, or is damaged UTF-16", path);
  return text;
}

std::string toUtf8(const std::string &path, std::string bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF"))
    return bytes.substr(3);
  // Without a byte order mark, UTF-16 shows in the zero half of its first character.
  bool startsWithZero = bytes.size() >= 2 && bytes[0] == 0;
  if (bytes.starts_with("\xFE\xFF") || startsWithZero)
    return fromUtf16(path, bytes, /*bigEndian=*/true);
  if (bytes.starts_with("\xFF\xFE") || (bytes.size() >= 2 && bytes[1] == 0))
    return fromUtf16(path, bytes, /*bigEndian=*/false);
  return bytes;
}

} // namespace

std::shared_ptr<const SourceFile> makeSource(std::string path, std::string bytes) {
  if (bytes.size() > limits::sourceBytes)
    fail("'{}' is too large for a source file; the limit is {}", path,
         formatBytes(limits::sourceBytes));
  bytes = toUtf8(path, std::move(bytes));
  if (bytes.find('\0') != std::string::npos)
    fail("'{}' is not a text file in UTF-8 or UTF-16", path);
  std::string text;
  for (size_t i = 0; i < bytes.size(); ++i)
    if (bytes[i] != '\r')
      text += bytes[i];
    else if (bytes[i + 1] != '\n')
      text += '\n';
  return std::make_shared<SourceFile>(SourceFile{std::move(path), std::move(text)});
}

std::shared_ptr<const SourceFile> readSource(const std::string &path) {
  std::FILE *file = path == "-" ? stdin : std::fopen(path.c_str(), "rb");
  if (!file)
    fail("cannot read '{}': {}", path, std::strerror(errno));
  // In pieces, because a pipe has no size and may have no end.
  std::string bytes;
  char piece[1 << 14];
  while (bytes.size() <= limits::sourceBytes && !std::feof(file) && !std::ferror(file))
    bytes.append(piece, std::fread(piece, 1, sizeof piece, file));
  int problem = std::ferror(file) ? errno : 0;
  if (file != stdin)
    std::fclose(file);
  if (problem)
    fail("cannot read '{}': {}", path, std::strerror(problem));
  return makeSource(path == "-" ? "<stdin>" : path, std::move(bytes));
}

} // namespace fusec
