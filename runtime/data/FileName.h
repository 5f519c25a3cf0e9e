// What the name of a data file says about its part in a set.
#pragma once

#include "runtime/data/Dataset.h"

namespace fusec::data {

using Names = std::vector<std::string>;

/// Unused: named as a split for which the user has chosen another.
enum class Split { None, Train, Validation, Test, Unused };
enum class Role { None, Images, Labels };

struct FileName {
  /// Words nearer the end of the path count more.
  explicit FileName(const std::string &relativePath, const DataOptions &options = {});

  Split split = Split::None;
  Role role = Role::None;
  Names words;           ///< In lower case: "trainImages2" has "train" and "images2".
  std::string set;       ///< The other words: "emnistletters" for emnist-letters-train-images.gz.
  std::string extension; ///< In lower case, without the dot and without a final ".gz".

  [[nodiscard]] bool has(const std::string &word) const;
  [[nodiscard]] bool isCifarBatch() const;
  [[nodiscard]] bool suggestsImage() const;
  /// Whether the name promises a table, an array or an archive.
  [[nodiscard]] bool suggestsData() const;
};

/// "Sale Price" and "sale_price" both give "saleprice".
std::string lettersAndDigits(std::string_view name);
/// "0", "1", ...
Names numbersAsNames(size_t count, size_t first = 0);
/// For a message: the first few, in quotes.
std::string listNames(const Names &names);
bool isOneOf(std::string_view word, std::initializer_list<std::string_view> choices);

/// Orders runs of digits by value: "2.png" comes before "10.png".
bool naturallyBefore(const std::string &a, const std::string &b);

/// The path itself if it exists, or else where the set of that name is kept.
std::string locateDataset(const std::string &pathOrName);

} // namespace fusec::data
