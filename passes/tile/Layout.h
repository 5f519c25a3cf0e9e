// The blocked layout: [n / 8][pixels][channel][n % 8], in bf16 with --precision bf16.
//
// No layer mixes up samples, so eight of them are a vector whatever the other subscripts are: a
// tap, a stride, a group or a border only chooses which vector is read, or none. Eight channels of
// such vectors are the 8x8 matrix that tensor cores take, read along either axis.
#pragma once

#include "passes/cost/Instructions.h"
#include "passes/fuse/Rewriting.h"

namespace fusec::tiling {

using namespace planning;

/// Samples in a vector, and rows of a core matrix.
constexpr int64_t octet = 8;

/// Their copies and barriers came with sm_80.
inline bool hasTiles(const Target &target) { return target.cuda && target.arch >= 80; }

/// The axes of a tensor that has a value per sample. One that it lacks has no name, and size 1.
struct Frame {
  /// `shape` starts with n and has further axes.
  explicit Frame(const Shape &shape);

  Axis samples, channel;
  Shape outer; ///< Any beyond the channel and two of pixels.
  std::array<Axis, 2> pixel;

  [[nodiscard]] int64_t groups() const { return ceilDiv(samples.size, octet); }
  [[nodiscard]] int64_t pixels() const { return pixel[0].size * pixel[1].size; }
};

inline bool hasFrame(const Shape &shape) { return shape.size() >= 2 && shape[0].name == "n"; }
int channelPosition(const Shape &shape);

/// Buffers are arrays of 32-bit words, which hold one float or two halves.
struct Element {
  explicit Element(const Target &target)
      : type(operandType(target.precision)), isHalf(elementBytes(type) == 2) {}
  [[nodiscard]] int64_t words(int64_t count) const { return isHalf ? count / 2 : count; }
  ElementType type;
  bool isHalf;
};

/// With the samples that fill up the last group, which are zeros.
int64_t blockedElements(const Shape &shape);
/// Which vector holds an element. The first of the indices is the group, not the sample.
Expr vectorIndex(const std::vector<Expr> &indices, const Shape &shape);
/// "[n/8][h][w][c][8]"
std::string describeLayout(const Shape &shape);

} // namespace fusec::tiling
