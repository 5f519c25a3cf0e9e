#include "codegen/Wgmma.h"

#include "ir/support/Format.h"

#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringExtras.h>

#include <set>

namespace fusec {
namespace {

/// A form of the instruction. In `inputs`, {0} to {4} stand for the operands after the sums, and
/// {5} for whether b is transposed.
struct WgmmaForm {
  const char *caller, *name, *parameters, *suffix;
  int terms;
  const char *inputs, *constraints;
};

constexpr WgmmaForm wgmmaForms[] = {
    {"multiply_warpgroup<", "start_wgmma", "unsigned long long a, unsigned long long b", "", 16,
     "%{0}, %{1}, 1, 1, 1, 0, {5}", R"("l"(a), "l"(b))"},
    {"multiply_held_warpgroup<", "start_held_wgmma", "const unsigned *a, unsigned long long b", "",
     16, "{{%{0}, %{1}, %{2}, %{3}}}, %{4}, 1, 1, 1, {5}",
     R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))"},
    {"multiply_sparse_warpgroup<", "start_sparse_wgmma",
     "unsigned long long a, unsigned long long b, unsigned metadata", ".sp", 32,
     "%{0}, %{1}, %{2}, 0, 1, 1, 1, 0, {5}", R"("l"(a), "l"(b), "r"(metadata))"},
};

constexpr WgmmaForm floatForm{"multiply_tf32_warpgroup<",
                              "start_wgmma",
                              "unsigned long long a, unsigned long long b",
                              "",
                              8,
                              "%{0}, %{1}, 1, 1, 1",
                              R"("l"(a), "l"(b))"};

std::string specialization(const WgmmaForm &form, int columns, int transposed, const char *type) {
  int count = 4 * columns;
  std::string registers, operands;
  for (int i = 0; i < count; ++i) {
    registers += formatted("{}%{}", i == 0 ? "" : i % 16 == 0 ? ",\"\n      \"" : ",", i);
    operands += formatted("{}\"+f\"(d[{}])", i == 0 ? "" : i % 8 == 0 ? ",\n        " : ", ", i);
  }
  std::string inputs = formatted(fmt::runtime(form.inputs), count, count + 1, count + 2, count + 3,
                                 count + 4, transposed);
  return formatted("template <> FUSEC_INLINE void {0}<{1}, {2}, {3}>(float *d, {4}) {{\n"
                   "  asm volatile(\"wgmma.mma_async{5}.sync.aligned.m64n{6}k{7}.f32.{12}.{12} \"\n"
                   "      \"{{{8}}}, {9};\"\n      : {10}\n      : {11});\n}}\n",
                   form.name, type, columns, transposed, form.parameters, form.suffix, 8 * columns,
                   form.terms, registers, inputs, operands, form.constraints,
                   &form == &floatForm ? "tf32" : type);
}

/// The last two template arguments of each call: its tiles of columns, and whether they are
/// transposed.
std::set<std::pair<int, int>> widthsIn(llvm::StringRef code, llvm::StringRef callee) {
  std::set<std::pair<int, int>> used;
  while (!(code = code.split(callee).second).empty()) {
    llvm::SmallVector<llvm::StringRef, 4> arguments;
    code.split('>').first.split(arguments, ',');
    int columns = 0, transposed = 0;
    if (arguments.size() >= 2 && !arguments.pop_back_val().trim().getAsInteger(10, transposed) &&
        !arguments.back().trim().getAsInteger(10, columns) && columns <= 32)
      used.emplace(columns, transposed);
  }
  return used;
}

} // namespace

std::string wgmmaHelpersFor(const std::string &code) {
  std::set<std::string> helpers;
  for (const char *type : {"bf16", "f16"})
    for (const WgmmaForm &form : wgmmaForms)
      if (llvm::StringRef(code).contains(formatted(" {} *const ", type))) // There are such slots.
        for (auto [columns, transposed] : widthsIn(code, form.caller))
          helpers.insert(specialization(form, columns, transposed, type));
  for (auto [columns, transposed] : widthsIn(code, "multiply_pieces_warpgroup<"))
    helpers.insert(specialization(wgmmaForms[0], columns, transposed, "bf16"));
  for (auto [columns, transposed] : widthsIn(code, floatForm.caller))
    helpers.insert(specialization(floatForm, columns, 0, "float"));
  std::string text = llvm::join(helpers, "");
  return text.empty() ? text
                      : "\n#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(FUSEC_HOST_RUN)\n" +
                            text + "#endif\n";
}

} // namespace fusec
