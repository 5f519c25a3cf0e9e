// What the exporters share: operators cut out of a model, Python's names, and templates.
#pragma once

#include "ir/graph/Axes.h"
#include "ir/graph/GraphBuilder.h"

#include <llvm/ADT/ArrayRef.h>

#include <set>

namespace fusec::exports {

/// Some operators of a model as an expanded graph, from the Arguments "x", "x2"... to the Result
/// "y". Each is named after its callee, so equal operators give equal graphs.
struct Excerpt {
  Graph graph;
  std::vector<NodeId> inputs; ///< The model's node for each Argument.
  /// The model's name for each parameter and statistic.
  std::map<std::string, std::string> savedNames;
};

/// The model with no call that shares weights. Throws an Error if other tools cannot be given it.
Graph exportedForm(const Graph &model);

/// The last of `nodes` gives the result.
Excerpt extractExcerpt(const Graph &model, llvm::ArrayRef<NodeId> nodes);

/// Whether a call of conv2d, a pool or the like is one that other tools have a layer for. The rest
/// are exported as their definitions say.
bool isPlainLayer(const Graph &graph, const Node &node);
/// By node: its axes, and the indices of its reduction, whose size is that of the batch. An export
/// runs at any batch size, and a formula over pairs of samples has a second such axis.
std::vector<std::set<std::string>> findBatchAxes(const Graph &graph);
const Node &inputOf(const Graph &model);
/// The same with indices in place of Longs, for tools whose indices have 64 bits and whose
/// divisions round down.
Expr withoutLongs(const Expr &e);

/// Hands out Python identifiers that differ from each other, the keywords and `reserved`.
class PythonNames {
public:
  /// The words are separated by spaces.
  explicit PythonNames(llvm::StringRef reserved);
  std::string claim(std::string wanted);

private:
  std::set<std::string> taken;
};

std::string pythonFloat(double value);
/// "evonorm_b0" gives "EvonormB0".
std::string camelCase(llvm::StringRef name);
/// Joins the lines, each after `depth` levels of indentation.
std::string indented(const std::vector<std::string> &lines, int depth);

std::string replaceAll(std::string text, std::string_view from, std::string_view to);
/// The built-in file codegen/export/<name>.inc, with each @KEY@ replaced.
std::string fillTemplate(const std::string &name,
                         const std::map<std::string, std::string> &values = {});

} // namespace fusec::exports
