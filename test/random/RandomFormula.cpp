#include "test/random/RandomFormula.h"

#include "ir/graph/GraphBuilder.h"
#include "ir/language/Model.h"
#include "runtime/verify/Verify.h"

#include <algorithm>

namespace fusec {
namespace {

/// C++ leaves the order of a call's arguments open, so no call takes two that roll the dice.
class FormulaWriter {
public:
  FormulaWriter(Dice &dice, ImageSize &size) : dice(dice), in(size), out(size) {}

  std::string formula() {
    for (int *axis : {&out.channels, &out.height, &out.width})
      *axis = dice.oneIn(3) ? *axis : dice.between(1, *axis);
    // At worst the gradient of each element tests every output, which the interpreter must afford.
    constexpr int mostPairs = 4'000'000;
    int affordable = mostPairs / (in.channels * in.height * in.width) / (out.height * out.width);
    out.channels = std::clamp(affordable, 1, out.channels);
    reduces = !dice.oneIn(4);
    std::string first = load(), second = load();
    std::string weight = !reduces
                             ? "weight[c, 0, 0]"
                             : dice.pick({"weight[c, p, q]", "weight[c, p, q]", "weight[0, 0, q]"});
    const char *pattern = dice.pick({"{0} * {2}", "{0} * {2}", "{2} * {0}", "0.5 * tanh({0}) * {2}",
                                     "{0} * sin({1})", "({0} - {2} * {1})",
                                     "{0} / (2 + cos({1} + {2}))", "(max({0}, 0.3 - {1}) + {2})"});
    std::string term = formatArguments(pattern, fmt::make_format_args(first, second, weight));
    int rows = dice.between(1, 3), columns = dice.between(1, 4);
    std::string reduction = formatted(
        "{}[p={}, q={}] ", dice.pick({"sum", "sum", "sum", "mean", "max", "min"}), rows, columns);
    return formatted("  param weight[o={0}, p={3}, q={4}] = uniform(0.5)\n"
                     "  shuffled[k={5}] = (5 * k + 1) % {6}\n"
                     "  y[n, c={0}, h={1}, w={2}] = {7}{8}\n  return y\n",
                     out.channels, out.height, out.width, rows, columns, out.height, in.height,
                     reduces ? reduction : "", term);
  }

  /// Each is followed by a slice, which brings it to a size that is known here.
  std::string layer() {
    int kernel = dice.between(1, 3), stride = dice.between(1, 2), dilation = dice.between(1, 2);
    int reach = dilation * (kernel - 1), extra = dice.between(0, 2);
    const char *mode =
        dice.pick({"zeros", "replicate",
                   std::min(in.height, in.width) > reach + extra ? "reflect" : "zeros"});
    const char *pattern = dice.pick(
        {"conv2d(x, {0}, [{1}, 1], padding=[{5}, {6}, {7}, 0], dilation={3}, padding_mode=\"{4}\")",
         "conv_transpose2d(x, {0}, {1}, stride={2}, dilation={3}, groups={0})",
         "upsample_bilinear2d(x, [{1}, {2}])", "upsample_nearest2d(x, [{2}, {1}])",
         "adaptive_avgpool2d(x, [size(x, h) + {6}, size(x, w) + {1}])",
         "adaptive_maxpool2d(x, [size(x, h) + {1}, size(x, w)])",
         "concat(slice(x, -1, {0}), tanh(x))", "softmax(channel_dropout(x, 0.3), over=[w])"});
    int before = reach + extra, after = dice.between(0, extra);
    std::string call =
        formatArguments(pattern, fmt::make_format_args(in.channels, kernel, stride, dilation, mode,
                                                       before, extra, after));
    return formatted("  whole = {}\n  y[n, c={}, h={}, w={}] = whole[n, c, h, w]\n  return y\n",
                     call, in.channels, in.height, in.width);
  }

private:
  std::string subscript(const char *own, const char *other, int size) {
    const char *window = reduces ? dice.pick({"p", "q"}) : "1";
    int stride = dice.pick({1, 1, 1, 2, 3, -1}), dilation = dice.pick({1, 1, 2, 0, -1});
    int offset = stride < 0 ? size - 1 : dice.between(-2, 1), divisor = dice.between(2, 3);
    const char *pattern =
        dice.pick({"{0}", "{0}", "{3} * {0} + {4} * {2} + {5}", "{3} * {0} + {4} * {2} + {5}",
                   "{3} * {0} + {4} * {2} + {5}", "floor(({0} + {5}) / {6})",
                   "floor({0} / {6}) * {6} + {2}", "floor(({0} - {2}) / {6})",
                   "({3} * {0} + {2} + {5}) % {7}", "{0} % {6} * 2 + floor({0} / {6})",
                   "min({0} + {2}, {7} - 1)", "abs({0} - {2})", "{1}", "{0} + {1}", "{2}", "0"});
    return formatArguments(pattern, fmt::make_format_args(own, other, window, stride, dilation,
                                                          offset, divisor, size));
  }

  std::string load() {
    std::string channel = dice.oneIn(2) ? "c" : subscript("c", "w", in.channels);
    std::string row = dice.oneIn(8) ? "shuffled[h]" : subscript("h", "w", in.height);
    std::string column = subscript("w", "h", in.width);
    return formatted(
        "where(0 <= {0} and {0} < {3} and 0 <= {1} and {1} < {4} and 0 <= {2} and {2} < {5},\n"
        "    x[n, {0}, {1}, {2}], 0)",
        channel, row, column, in.channels, in.height, in.width);
  }

  Dice &dice;
  const ImageSize in;
  ImageSize &out;
  bool reduces = false;
};

} // namespace

std::string randomFormula(Dice &dice, ImageSize &size) {
  FormulaWriter writer(dice, size);
  return dice.oneIn(4) ? writer.layer() : writer.formula();
}

std::string checkRandomFormula(uint64_t seed) {
  Dice dice(seed, "formula");
  ImageSize size{dice.between(1, 6), dice.between(1, 7), dice.between(1, 8)};
  Shape shape = {
      {"n", dice.between(1, 2)}, {"c", size.channels}, {"h", size.height}, {"w", size.width}};
  std::string text = formatted("def f(x) {{\n{}}}\n", randomFormula(dice, size));
  Mismatch mismatch;
  try {
    Graph graph = parseOperatorModel("f(x)", shape, makeSource("formula.cnn", text));
    mismatch = checkGradients(graph, StepKind::Operator, {seed});
    if (!mismatch)
      mismatch = checkPasses(graph, StepKind::Operator, {seed});
  } catch (const Error &error) {
    mismatch = error.what();
  }
  return mismatch ? formatted("{}\n\n{}with x = {}\n", *mismatch, text, printShape(shape)) : "";
}

} // namespace fusec
