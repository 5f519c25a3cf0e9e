// What the texts of schedules and of kernels share: words, lists, `key=value` and the target.
#pragma once

#include "ir/support/ExprParser.h"
#include "ir/support/Target.h"

#include <algorithm>
#include <limits>
#include <span>

namespace fusec {

/// The spellings of an enum, in the order of its enumerators.
using Words = std::span<const std::string_view>;

inline constexpr std::string_view precisionWords[] = {"f32", "tf32", "bf16", "f16"};

template <typename Enum> std::string_view wordFor(Words words, Enum value) {
  return words[static_cast<size_t>(value)];
}

/// One line, without its end.
std::string printTarget(const Target &target);

class SettingsParser {
protected:
  explicit SettingsParser(const std::shared_ptr<const SourceFile> &source) : reader(source) {}

  template <typename Enum> bool acceptWord(Words words, Enum &value) {
    auto word = std::ranges::find_if(words, [&](auto known) { return reader.accept(known); });
    if (word != words.end())
      value = static_cast<Enum>(word - words.begin());
    return word != words.end();
  }

  template <typename Enum> void expectWord(Words words, Enum &value) {
    if (!acceptWord(words, value))
      failExpectingOneOf(words);
  }

  bool acceptKey(std::string_view key);

  /// Each of these reads one setting, if it comes next.
  template <typename Integer> bool setting(std::string_view key, Integer &value) {
    if (!acceptKey(key))
      return false;
    value = static_cast<Integer>(count(key, std::numeric_limits<Integer>::max()));
    return true;
  }
  bool setting(std::string_view key, std::string &value);
  bool flag(std::string_view word, bool &value);

  /// Items with commas between them.
  void list(std::string_view open, std::string_view close, llvm::function_ref<void()> item);
  Target target();
  [[noreturn]] void failExpectingOneOf(Words words) const;

  IrReader reader;

private:
  int64_t count(std::string_view key, int64_t most);
};

} // namespace fusec
