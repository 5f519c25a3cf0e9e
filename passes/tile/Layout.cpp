#include "passes/tile/Layout.h"

namespace fusec::tiling {

int channelPosition(const Shape &shape) { return std::max(findAxis(shape, "c"), 1); }

Frame::Frame(const Shape &shape)
    : samples(shape[0]), channel(shape[channelPosition(shape)]), outer(shape) {
  outer.erase(outer.begin() + channelPosition(shape));
  outer.erase(outer.begin());
  for (int axis = 1; axis >= 0 && !outer.empty(); --axis)
    pixel[axis] = outer.pop_back_val();
}

int64_t blockedElements(const Shape &shape) {
  return elementCount(shape) / shape[0].size * roundUp(shape[0].size, octet);
}

Expr vectorIndex(const std::vector<Expr> &indices, const Shape &shape) {
  size_t channel = channelPosition(shape);
  Expr index = indices[0];
  for (size_t axis = 1; axis < shape.size(); ++axis)
    if (axis != channel)
      index = index * shape[axis].size + indices[axis];
  return index * shape[channel].size + indices[channel];
}

std::string describeLayout(const Shape &shape) {
  size_t channel = channelPosition(shape);
  std::string text = "[n/8]";
  for (size_t axis = 1; axis < shape.size(); ++axis)
    if (axis != channel)
      text += "[" + shape[axis].name + "]";
  return text + "[" + shape[channel].name + "][8]";
}

} // namespace fusec::tiling
