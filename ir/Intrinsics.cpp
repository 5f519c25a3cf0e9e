#include "ir/Kernel.h"

#include <algorithm>

namespace fusec {
namespace {

// codegen/prelude/ defines them.
constexpr Intrinsic intrinsics[] = {
    {"block_barrier", ""}, {"cluster_barrier", ""}, {"await_previous_kernel", ""},
    {"lane_sums", "kka"},  {"copy_async", "kaa"},   {"commit_copies", ""},
    {"await_copies", "k"}, {"store_vector", "kaa"}, {"cluster_store", "aif"},
    {"mma_tf32", "aaa"},   {"mma_bf16", "aaa"},
};

} // namespace

const Intrinsic *findIntrinsic(std::string_view name) {
  const auto *found = std::ranges::find(intrinsics, name, &Intrinsic::name);
  return found == std::end(intrinsics) ? nullptr : found;
}

} // namespace fusec
