#include "codegen/Names.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>

namespace fusec {
namespace {

/// Keywords, lower-case macros, and what the printers and the preludes use.
constexpr llvm::StringLiteral reserved =
    "alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t "
    "char32_t class compl concept const consteval constexpr constinit const_cast continue co_await "
    "co_return co_yield decltype default delete do double dynamic_cast else enum explicit export "
    "extern false float for friend goto if inline int long mutable namespace new noexcept not "
    "not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires "
    "return short signed sizeof static static_assert static_cast struct switch template this "
    "thread_local throw true try typedef typeid typename typeof union unsigned using virtual void "
    "volatile wchar_t while xor xor_eq errno linux unix stdin stdout stderr math_errhandling "
    "grid steps arrivals begin_phase end_phase keep_on_chip "
    "fusec feed slot step block thread shared arguments shared_memory thread_index block_index "
    "load_if load_shared_if fast_exp logf sqrtf rsqrtf fabsf erff tanhf sinf cosf floorf rintf "
    "powf max_nan min_nan "
    "infinity model_bytes model_index enter_model";

} // namespace

Names::Names(const Kernel &kernel) {
  llvm::SmallVector<llvm::StringRef> words;
  reserved.split(words, ' ');
  for (llvm::StringRef word : words)
    taken.insert(word.str());
  visitStatements(kernel.body, [&](const Statement &s) {
    if (s.kind == Statement::Kind::Let || s.kind == Statement::Kind::For)
      taken.insert(s.name);
  });
}

const std::string &Names::ofArray(const std::string &name) {
  auto [entry, added] = arrays.try_emplace(name, name);
  std::string &identifier = entry->second;
  if (!added)
    return identifier;
  std::ranges::replace_if(
      identifier, [](char c) { return !llvm::isAlnum(c); }, '_');
  if (identifier[0] < 'a' || identifier[0] > 'z') // It could be a macro.
    identifier = "t_" + identifier;
  while (findFunction(identifier) || findIntrinsic(identifier) || !taken.insert(identifier).second)
    identifier += "_";
  return identifier;
}

} // namespace fusec
