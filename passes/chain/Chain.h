// A chain of products under one serial loop. The first give scores, formulas work on those, and
// reductions and further products take them along the loop's axis, so no score is ever stored.
//
//   score[r, s]  = sum[e] held[r, e] * streamed[s, e]
//   result[r, e] = sum[s] formula(score[r, s]) * streamed[s, e]
//
// Attention is one, and so are its gradients, with rows and columns exchanged for two of them.
#pragma once

#include "passes/tile/Frame.h"

#include <functional>

namespace fusec::tiling {

/// A warp holds its rows of a factor, and of a result, in registers.
constexpr int64_t mostChainDepth = 128;

/// Its expressions are in terms of the variables below, and read only what is in memory.
struct Chain {
  /// All axes but these are taken as one batch.
  static inline const Expr batch = variable("#b"), row = variable("#r"), column = variable("#s"),
                           depth = variable("#e");
  static Expr score(size_t number) { return variable(formatted("#score{}", number), Type::Float); }
  /// Of an output: its final value and, if it is a maximum, the largest term so far.
  static Expr result(size_t number) {
    return variable(formatted("#result{}", number), Type::Float);
  }
  static Expr running(size_t number) {
    return variable(formatted("#running{}", number), Type::Float);
  }

  /// `inside ? tensor[indices] : 0`, along the depth and either the rows or the columns.
  struct Factor {
    Stored tensor;
    std::vector<Expr> indices;
    Expr inside;
    int64_t depth;
  };

  struct Score {
    Factor held;
    size_t streamed;
  };

  struct Output {
    enum class Kind { Product, Sum, Maximum, Scores } kind;
    const Stage *stage;
    std::vector<Expr> indices;
    Expr term;
    Expr value = {};     ///< From the combined terms, `acc`.
    size_t streamed = 0; ///< Of a product.
    /// The terms are taken about this output's running maximum, so the sum is scaled as that grows.
    int follows = -1;
  };

  /// Nothing if the outputs, which are in the program's order, cannot share a loop. `isComputed`
  /// says which other stages are not in memory.
  static std::optional<Chain> of(llvm::ArrayRef<const Stage *> outputs, const Dataflow &dataflow,
                                 const std::function<bool(const std::string &)> &isComputed);

  /// Whether one of its `tables` has each even column and the next in one aligned pair.
  [[nodiscard]] bool hasPairsOfColumns(const Expr &load) const;

  int64_t batches = 1, rows = 1, columns = 1;
  std::vector<Factor> streamed;
  std::vector<Score> scores;
  std::vector<Output> outputs;
  /// The loads of floats that need no guard, and differ along both the rows and the columns.
  std::vector<Expr> tables;
  Origin origin; ///< Of a product.
};

/// Whether it reads the final value of an output.
bool readsResult(const Expr &e);
/// Whether it is the same all along a row.
bool isPerRow(const Expr &e);
bool isPerColumn(const Expr &e);

/// The one among `axes` that is longer than 1, or -1.
int onlyLongAxis(const TensorInfo &tensor, llvm::ArrayRef<int> axes);

} // namespace fusec::tiling
