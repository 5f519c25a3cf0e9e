// How a data set was read, as the text that weights carry.
#include "ir/support/Error.h"
#include "runtime/data/Dataset.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <array>

namespace fusec {

/// In the order of the enumerators.
static constexpr std::array<std::string_view, 5> encodingNames = {
    "numbers", "integers", "whole floats", "fractions", "binary"};

std::map<std::string, std::string> DataOptions::asMetadata() const {
  std::map<std::string, std::string> metadata;
  if (scale > 0)
    metadata["data.scale"] = formatted("{}", scale);
  if (layout != PixelLayout::Unstated)
    metadata["data.layout"] = layout == PixelLayout::ChannelsLast ? "hwc" : "chw";
  if (!labelColumn.empty())
    metadata["data.label_column"] = labelColumn;
  if (!columns.empty())
    metadata["data.columns"] = llvm::join(columns, "\n");
  if (decimalMark != 0)
    metadata["data.decimal_mark"] = {decimalMark};
  for (const auto &[field, encoding] : encodings)
    metadata["data.encoding" + (field.empty() ? "" : "." + field)] =
        encodingNames[static_cast<size_t>(encoding)];
  return metadata;
}

DataOptions DataOptions::fromMetadata(const std::map<std::string, std::string> &metadata) {
  DataOptions options;
  for (const auto &[name, value] : metadata) {
    llvm::StringRef key = name;
    if (double scale = 0; key == "data.scale" && llvm::to_float(value, scale) && scale > 0)
      options.scale = scale;
    else if (key == "data.layout")
      options.layout = value == "hwc" ? PixelLayout::ChannelsLast : PixelLayout::ChannelsFirst;
    else if (key == "data.label_column")
      options.labelColumn = value;
    else if (key == "data.columns")
      for (llvm::StringRef column : llvm::split(value, '\n'))
        options.columns.push_back(column.str());
    else if (key == "data.decimal_mark")
      options.decimalMark = value == "," ? ',' : '.';
    else if (const auto *known = llvm::find(encodingNames, value);
             key.consume_front("data.encoding") && known != encodingNames.end())
      options.encodings[key.substr(1).str()] = static_cast<Encoding>(known - encodingNames.begin());
  }
  return options;
}

} // namespace fusec
