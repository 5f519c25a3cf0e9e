#include "ir/kernel/Kernel.h"

#include <algorithm>

namespace fusec {
namespace {

// codegen/prelude/ defines them.
constexpr Intrinsic intrinsics[] = {
    {"block_barrier", ""},
    {"prefetch_batch", "ki"},
    {"await_previous_kernel", ""},
    {"lane_sums", "kka"},
    {"lane_spread", "kka"},
    {"block_sums", "kkkaa"},
    {"store_vector", "kaa"},
    {"copy_async", "kaa"},
    {"commit_copies", ""},
    {"await_copies", "k"},
    {"open_mailbox", "ka"},
    {"cluster_arrive", ""},
    {"cluster_wait", ""},
    {"cluster_send", "aaif"},
    {"await_mailbox", "a"},
    {"mma_tf32", "aaa"},
    {"mma_bf16", "aaa"},
    {"mma_f16", "aaa"},
    {"add_lanes", "kaa"},
    {"begin_bulk_copies", ""},
    {"copy_bulk", "kaaa"},
    {"send_partial", "sf"},
    {"await_partials", "s"},
    {"add_partials", "sa"},
    {"sum_partials", "kkaa"},
    {"leave_mailboxes", ""},
    {"close_mailbox", "a"},
    // For inverse indices.
    {"load_vector", "kaa"},
    {"sort_by_digits", "kkkkaaaaiaaai"},
    {"sort_by_counts", "kkkkaaaa"},
    // For tiles.
    {"prefetch", "a"},
    {"load_vector_if", "kaab"},
    {"load_constant_if", "kaab"},
    {"load_last_vector_if", "kaab"},
    {"load_last_constant_if", "kaab"},
    {"store_halves", "kaa"},
    {"store_signs", "kaia"},
    {"load_signs_if", "aaib"},
    {"open_barrier", "ai"},
    {"await_barrier", "ai"},
    {"arrive_at_barrier", "a"},
    {"finish_reading", ""},
    {"arrive_after_copies", "a"},
    {"copy_or_clear", "aab"},
    {"copy_first_or_clear", "aabi"},
    {"copy_to_slot", "kaaa"},
    {"set_registers", "k"},
    {"begin_products", "ka"},
    {"await_products", "ka"},
    {"multiply_warpgroup", "kkkkaaiaii"},
    {"multiply_halves", "kkkkaaiaii"},
    {"store_sparse", "aaa"},
    {"load_metadata", "kkaai"},
    {"multiply_sparse", "kkkkaaiaiia"},
    {"multiply_sparse_warpgroup", "kkkkaaiaiia"},
    {"pack_halves", "kaa"},
    {"transpose_matrices", "ka"},
    {"store_pair", "aa"},
    {"multiply_held", "kkaaaii"},
    {"multiply_held_warpgroup", "kkaaaii"},
    {"multiply_tf32", "kkkkaaiaii"},
    {"multiply_tf32_warpgroup", "kkkkaaiaii"},
    {"load_from_slot", "kaa"},
    {"copy_float_or_clear", "aab"},
    {"load_float_from_slot", "aa"},
    {"store_in_slot", "kaa"},
    {"transpose_floats", "ka"},
    {"store_pieces", "aa"},
    {"split_floats", "ka"},
    {"split_from_slot", "kkaaa"},
    {"pack_pieces", "kkaa"},
    {"multiply_pieces_warpgroup", "kkkkaaiaii"},
    {"add_sums", "kaa"},
    {"multiply_f32", "kkkkaaiaii"},
};

} // namespace

const Intrinsic *findIntrinsic(std::string_view name) {
  const auto *found = std::ranges::find(intrinsics, name, &Intrinsic::name);
  return found == std::end(intrinsics) ? nullptr : found;
}

} // namespace fusec
