#include "ir/graph/Axes.h"

#include "ir/support/Format.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace fusec {

std::string joinAxes(llvm::ArrayRef<std::string> names) {
  bool letters = llvm::all_of(names, [](const std::string &name) { return name.size() == 1; });
  std::string axes;
  for (const std::string &name : names)
    axes += letters ? name : name + ",";
  return axes;
}

std::vector<std::string> splitAxes(std::string_view axes) {
  bool letters = !axes.ends_with(',');
  std::vector<std::string> names;
  for (size_t at = 0; at < axes.size(); at += names.back().size() + (letters ? 0 : 1))
    names.emplace_back(axes.substr(at, letters ? 1 : axes.find(',', at) - at));
  return names;
}

bool hasAxis(std::string_view axes, const std::string &name) {
  return llvm::is_contained(splitAxes(axes), name);
}

std::string axesOf(const Shape &shape) {
  std::vector<std::string> names;
  for (const Axis &axis : shape)
    names.push_back(axis.name);
  return joinAxes(names);
}

int usualPlace(const std::string &axis, bool inVolume) {
  std::string_view order = inVolume ? "n?cdhwoiyx" : "n?chwoiyx";
  size_t place = axis.size() == 1 ? order.find(axis) : std::string::npos;
  return place == std::string::npos ? 1 : static_cast<int>(place);
}

Shape usualShape(llvm::ArrayRef<int64_t> sizes) {
  constexpr const char *names[mostUsualAxes + 1] = {"", "n", "nc", "ncw", "nchw", "ncdhw"};
  Shape shape;
  for (int64_t size : sizes)
    shape.push_back({{names[sizes.size()][shape.size()]}, size});
  return shape;
}

std::string freshAxis(const std::string &wanted, const Shape &taken) {
  std::string name = wanted;
  for (int suffix = 2; findAxis(taken, name) >= 0; ++suffix)
    name = formatted("{}{}", wanted, suffix);
  return name;
}

Shape sampleOf(Shape shape) {
  llvm::erase_if(shape, [](const Axis &axis) { return axis.name == batchAxis; });
  return shape;
}

std::vector<Expr> ownIndices(const Shape &shape) {
  std::vector<Expr> indices;
  for (const Axis &axis : shape)
    indices.push_back(variable(axis.name));
  return indices;
}

Extents extentsOf(const Shape &shape, const Shape &more) {
  Extents extents;
  for (const Shape *axes : {&shape, &more})
    for (const Axis &axis : *axes)
      extents[axis.name] = axis.size;
  return extents;
}

Expr flatIndex(const Shape &shape) { return rowMajorIndex(ownIndices(shape), shape); }

Expr rowMajorIndex(llvm::ArrayRef<Expr> subscripts, const Shape &shape) {
  Expr index = integer(0);
  int64_t stride = elementCount(shape);
  for (size_t i = 0; i < shape.size(); ++i)
    index = index + subscripts[i] * (stride /= shape[i].size);
  return index;
}

std::vector<Expr> subscriptsAt(const Shape &shape, const Expr &position) {
  std::vector<Expr> subscripts;
  int64_t stride = elementCount(shape);
  for (const Axis &axis : shape) {
    stride /= axis.size;
    subscripts.push_back(subscripts.empty() ? position / stride : position / stride % axis.size);
  }
  return subscripts;
}

Bindings bindAxes(const Shape &shape, llvm::ArrayRef<Expr> values) {
  Bindings bindings;
  for (size_t i = 0; i < shape.size(); ++i)
    bindings[shape[i].name] = values[i];
  return bindings;
}

} // namespace fusec
