#include "passes/cost/Instructions.h"

#include <algorithm>

namespace fusec::planning {

const MatrixInstruction *findInstruction(const Target &target, int warps, bool sparse) {
  using enum Precision;
  using enum MatrixInstruction::Terms;
  using C = Coefficients;
  constexpr int newest = 1000;
  // clang-format off
  static constexpr MatrixInstruction table[] = {
      {"wgmma",    Bf16, 90, 90,     4, 16, InOrder,    "multiply_warpgroup",        "multiply_held_warpgroup", "",         &C::warpgroupProducts, 1},
      {"wgmma",    F16,  90, 90,     4, 16, InOrder,    "multiply_warpgroup",        "multiply_held_warpgroup", "",         &C::warpgroupProducts, 1},
      {"wgmma",    Tf32, 90, 90,     4, 8,  InOrder,    "multiply_tf32_warpgroup",   "",                        "",         &C::warpgroupProducts, 0.5},
      {"wgmma",    F32,  90, 90,     4, 16, InOrder,    "multiply_pieces_warpgroup", "",                        "",         &C::warpgroupProducts, 1.0 / std::size(piecePairs)},
      {"wgmma.sp", Bf16, 90, 90,     4, 32, InOrder,    "multiply_sparse_warpgroup", "",                        "",         &C::warpgroupProducts, 2, true},
      {"wgmma.sp", F16,  90, 90,     4, 32, InOrder,    "multiply_sparse_warpgroup", "",                        "",         &C::warpgroupProducts, 2, true},
      {"mma.sync", Bf16, 80, newest, 1, 16, InOrder,    "multiply_halves",           "multiply_held",           "mma_bf16", &C::warpProducts,      1},
      {"mma.sync", F16,  75, newest, 1, 16, InOrder,    "multiply_halves",           "multiply_held",           "mma_f16",  &C::warpProducts,      1},
      {"mma.sp",   Bf16, 80, newest, 1, 32, InOrder,    "multiply_sparse",           "",                        "",         &C::warpProducts,      2, true},
      {"mma.sp",   F16,  80, newest, 1, 32, InOrder,    "multiply_sparse",           "",                        "",         &C::warpProducts,      2, true},
      {"mma.sync", Tf32, 80, newest, 1, 8,  FourApart,  "multiply_tf32",             "",                        "mma_tf32", &C::warpProducts,      0.5},
      {"fma",      F32,  75, newest, 1, 1,  RowsInTurn, "multiply_f32",              "",                        "",         &C::exactProducts,     1},
  };
  // clang-format on
  const auto *found = std::ranges::find_if(table, [&](const MatrixInstruction &entry) {
    return entry.precision == target.precision && entry.warps == warps &&
           entry.isSparse == sparse && entry.firstArch <= target.arch &&
           target.arch <= entry.lastArch;
  });
  return target.cuda && found != std::end(table) ? found : nullptr;
}

const char *whyNoInstruction(const Target &target, int warps, bool needsTensorCores) {
  const MatrixInstruction *found = findInstruction(target, warps);
  if (found && (!needsTensorCores || (found->usesTensorCores() && target.hasTensorCores)))
    return nullptr;
  return warps > 1 ? "warpgroups need sm_90" : "they need f16, or on sm_80 or newer tf32 or bf16";
}

} // namespace fusec::planning
