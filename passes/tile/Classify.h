// Decides which stages work on blocked tensors, and puts copies where the layout changes.
#pragma once

#include "passes/chain/Scores.h"
#include "passes/tile/LayoutPass.h"
#include "passes/tile/Patch.h"

#include <set>

namespace fusec::tiling {

enum class StageKind {
  Ordinary, ///< Left to the planner of passes/fuse, which stores floats in row-major order.
  Cheap,    ///< Ordinary, but a tiled part computes it again if it needs it.
  // These are blocked if they are stored. They are the products, and what follows from one.
  Product,
  Elementwise,
  Window,  ///< A short reduction, such as a pooling or a depthwise convolution.
  Score,   ///< Never stored: each chain computes it again. See passes/chain.
  Chained, ///< A product of scores, or a copy of them.
  // These lead back to ordinary stages.
  Export,       ///< A copy in row-major order.
  RowSum,       ///< A reduction of scores.
  ChannelSum,   ///< The threads of a block add it up, so that the same pass can go on from it.
  PixelSum,     ///< It leaves partial sums.
  BatchProduct, ///< A product that sums over vectors. It leaves partial sums.
};

inline bool isBlocked(StageKind kind) {
  return kind == StageKind::Product || kind == StageKind::Elementwise ||
         kind == StageKind::Window || kind == StageKind::Score || kind == StageKind::Chained;
}

inline bool isChained(StageKind kind) {
  return kind == StageKind::Chained || kind == StageKind::RowSum;
}

inline bool isTiled(StageKind kind) {
  return kind != StageKind::Ordinary && kind != StageKind::Cheap;
}

/// An ordinary stage that adds up the partial sums of `terms`. Until their tables have a shape, its
/// body only says what it depends on.
struct FinalSum {
  std::string terms;
  /// If set, it is the second of a pair of reductions, and this is what that is about.
  Expr reference;
};

struct Classified {
  StageProgram program;
  std::map<std::string, StageKind> kinds; ///< Of the stages.
  std::set<std::string> operands;         ///< Of products, which read them from memory.
  std::set<std::string> readByOrdinary;   ///< The blocked tensors that ordinary stages read.
  std::map<std::string, FinalSum> finalSums;
  /// The layouts that tensors would have on tiles, also of those that are row-major.
  std::map<std::string, Layout> wanted;

  [[nodiscard]] StageKind kindOf(const std::string &tensor) const {
    auto found = kinds.find(tensor);
    return found == kinds.end() ? StageKind::Ordinary : found->second;
  }
};

/// A product without pixels stays ordinary unless it is this large.
struct LeastProduct {
  int64_t flops = 0;
  int64_t samples = 0; ///< If it is a sum over them.
};

/// For `slabs`, see LayoutOptions. The `slices` are stored, so that products can read through
/// their concatenations.
Classified classify(StageProgram program, const Target &target, LeastProduct least,
                    std::optional<bool> slabs, Scores scores, const std::set<std::string> &slices);

} // namespace fusec::tiling
