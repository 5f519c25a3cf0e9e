#include "ir/graph/Ops.h"

#include <algorithm>
#include <cmath>

namespace fusec {

std::span<const OpInfo> allOps() {
  constexpr bool elementwise = true;
  static constexpr OpInfo table[] = {
      {Op::Input, "input", 0, 0},
      {Op::Target, "target", 0, 0},
      {Op::PassNumber, "pass_number", 0, 0},
      {Op::SampleNumber, "sample_number", 0, 0},
      {Op::Stretch, "_stretch", 1, 1},
      {Op::Constant, "constant", 0, 0},
      {Op::Stored, "stored", 0, 0},
      {Op::Call, "call", 1, 1000},
      {Op::Add, "add", 2, 2, elementwise},
      {Op::Sub, "sub", 2, 2, elementwise},
      {Op::Mul, "mul", 2, 2, elementwise},
      {Op::Div, "div", 2, 2, elementwise},
      {Op::Neg, "neg", 1, 1, elementwise},
      {Op::Pow, "pow", 2, 2, elementwise},
      {Op::Max, "max", 2, 2, elementwise},
      {Op::Min, "min", 2, 2, elementwise},
      {Op::Less, "less", 2, 2, elementwise},
      {Op::LessEqual, "less_equal", 2, 2, elementwise},
      {Op::Where, "where", 3, 3, elementwise},
      {Op::Exp, "exp", 1, 1, elementwise},
      {Op::Log, "log", 1, 1, elementwise},
      {Op::Sqrt, "sqrt", 1, 1, elementwise},
      {Op::Rsqrt, "rsqrt", 1, 1, elementwise},
      {Op::Abs, "abs", 1, 1, elementwise},
      {Op::Erf, "erf", 1, 1, elementwise},
      {Op::Tanh, "tanh", 1, 1, elementwise},
      {Op::Sigmoid, "sigmoid", 1, 1, elementwise},
      {Op::Softplus, "softplus", 1, 1, elementwise},
      {Op::Sin, "sin", 1, 1, elementwise},
      {Op::Cos, "cos", 1, 1, elementwise},
      {Op::Floor, "floor", 1, 1, elementwise},
      {Op::Round, "round", 1, 1, elementwise},
      {Op::ToInt, "to_int", 1, 1, elementwise},
      {Op::ToFloat, "to_float", 1, 1, elementwise},
      {Op::Detach, "detach", 1, 1, elementwise},
      {Op::IfTraining, "if_training", 2, 2, elementwise},
      {Op::Sum, "sum", 1, 1},
      {Op::Mean, "mean", 1, 1},
      {Op::Var, "var", 1, 1},
      {Op::Count, "count", 1, 1},
      {Op::Formula, "formula", 0, 1000},
      {Op::Uniform, "uniform", 0, 0},
      {Op::StartFrom, "start_from", 2, 2},
      {Op::Eigenvectors, "eigenvectors", 1, 1},
      // Made by passes, which give them their shapes.
      {Op::Setting, "setting", 0, 0},
      {Op::BatchSize, "batch_size", 0, 0},
      {Op::RealSample, "real_sample", 0, 0},
      {Op::OneHot, "one_hot", 0, 0},
      {Op::Broadcast, "broadcast", 1, 1},
      {Op::Shift, "shift", 1, 1},
      {Op::ExactMul, "exact_mul", 2, 2, elementwise},
      {Op::ExactDiv, "exact_div", 2, 2, elementwise},
      {Op::ExactSqrt, "exact_sqrt", 1, 1, elementwise},
  };
  return table;
}

const OpInfo &opInfo(Op op) {
  for (const OpInfo &info : allOps())
    if (info.op == op)
      return info;
  fail("operator {} is missing from the table of operators", static_cast<int>(op));
}

const OpInfo *findOp(std::string_view name) {
  for (const OpInfo &info : allOps())
    if (info.name == name)
      return &info;
  return nullptr;
}

bool isBasicLayer(std::string_view name) {
  static constexpr std::string_view names[] = {"conv2d",  "linear",  "maxpool2d", "avgpool2d",
                                               "flatten", "dropout", "softmax"};
  return std::ranges::find(names, name) != std::end(names);
}

std::string calleeOf(const Node &node) {
  return node.op == Op::Call ? node.callee : std::string(opInfo(node.op).name);
}

Attribute listOf(std::vector<double> numbers) {
  auto isWhole = [](double x) { return std::abs(x) <= maxTensorElements && x == std::floor(x); };
  if (std::ranges::all_of(numbers, isWhole))
    return std::vector<int64_t>(numbers.begin(), numbers.end());
  return numbers;
}

std::vector<double> numbersOf(const Attribute &value) {
  if (const auto *number = std::get_if<double>(&value))
    return {*number};
  if (const auto *whole = std::get_if<std::vector<int64_t>>(&value))
    return {whole->begin(), whole->end()};
  const auto *numbers = std::get_if<std::vector<double>>(&value);
  return numbers ? *numbers : std::vector<double>();
}

template <typename T> static const T &attribute(const Node &node, const std::string &key) {
  auto found = node.attributes.find(key);
  if (found == node.attributes.end() || !std::holds_alternative<T>(found->second))
    failAt(node.location, "'{}' of {} must be {}", key, calleeOf(node),
           std::is_same_v<T, double> ? "a number" : "a string");
  return std::get<T>(found->second);
}

double Node::number(const std::string &key) const { return attribute<double>(*this, key); }

int64_t Node::integer(const std::string &key) const {
  double value = number(key);
  if (!(value >= -maxTensorElements && value <= maxTensorElements))
    failAt(location, "'{}' of {} is {}; the limit is {}", key, calleeOf(*this), value,
           maxTensorElements);
  auto whole = static_cast<int64_t>(value);
  if (static_cast<double>(whole) != value)
    failAt(location, "'{}' of {} must be a whole number, not {}", key, calleeOf(*this), value);
  return whole;
}

const std::string &Node::text(const std::string &key) const {
  return attribute<std::string>(*this, key);
}

} // namespace fusec
