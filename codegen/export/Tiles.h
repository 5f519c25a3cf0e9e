// The stages of an operator, divided among Triton kernels. A program of a kernel owns one index of
// some axes and holds the rest as a tile. Elementwise stages are recomputed wherever they are read.
#pragma once

#include "ir/stage/Stage.h"

namespace fusec::exports {

/// Axes are letters, in the order n, g, c, p, h, w. With groups, g is the group and c the channel
/// within it; p is h and w as one, where nothing tells them apart. So every load is by name.
using Letters = std::string;

struct TileValue {
  std::string name;
  Letters axes, reduction;
  Expr body, finish; ///< As in a Stage, but the indices of loads mean nothing. Null for a source.
  Role role = Role::Temporary;
  std::string updates;
  int kernel = -1;      ///< The one that computes it; -1 if each reader does, or for a source.
  bool forward = false; ///< The result or an update needs it.
  bool stored = false;  ///< It goes to memory.
};

struct TileKernel {
  Letters owned, tile;
  bool forward = false;
  std::vector<int> values;
};

class TilePlan {
public:
  /// Throws an Error with the reason if the stages do not fit this form.
  explicit TilePlan(const StageProgram &program);

  /// The values that a value loads.
  [[nodiscard]] std::vector<int> operands(int value) const;
  /// The sources and the values of kernels that it reads, directly or through recomputed ones.
  [[nodiscard]] std::vector<int> reads(int value) const;
  /// With each axis but n rounded up to a power of two.
  [[nodiscard]] int64_t paddedSize(const Letters &axes) const;

  std::map<char, int64_t> sizes;
  std::vector<TileValue> values;
  std::map<std::string, int> indices; ///< Into `values`, by name.
  std::vector<TileKernel> kernels;    ///< The forward ones come first.

private:
  void findAxes(const StageProgram &program);
  [[nodiscard]] Letters letters(const Shape &shape) const;
  void add(TileValue value);
  void addStage(const Stage &stage);
  void chooseOwners(const StageProgram &program);
  void shorten();
  void place(int value);

  Letters all, home; ///< `home` is what the kernels at the size of the input own.
  bool grouped = false, planes = true;
};

} // namespace fusec::exports
