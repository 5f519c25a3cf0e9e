// The node that holds an index formula. Every operator that moves data is made of these.
#pragma once

#include "ir/graph/Axes.h"
#include "ir/graph/Graph.h"
#include "ir/stage/Stage.h"

namespace fusec {

/// Each element is `scale` times the combination of `body` over `reduction`. The index variables
/// are the axes of the node and of the reduction. In a node, the body calls the inputs x0, x1 and
/// so on; while a formula is being made or changed, its loads name nodes of the graph.
struct Formula {
  Expr body;
  Shape reduction;
  Combiner combiner = Combiner::None;
  double scale = 1;
};

/// An element of a node, and the node of such a load.
Expr loadOf(NodeId id, std::vector<Expr> subscripts);
NodeId loadedNode(const Expr &load);

/// From a formula whose loads name nodes, and back.
Node formulaNode(Shape shape, Formula formula);
Formula formulaOf(const Node &node);

/// Whether it is a sum of products of two loads: the form that tensor cores take.
bool isProduct(const Formula &formula);

/// Whether it has more than limits::formulaTerms.
bool hasTooManyTerms(const Expr &e);
/// Whether a node makes whole numbers of 64 bits, or takes them.
bool hasWholeNumbers(const Node &node);

/// The guard of a reduction over the samples.
Expr isRealSample(const std::string &index);

/// "sum[i=3] = x0[n, i] * x1[c, i]", and the same back from a string.
std::string printFormula(const Formula &formula);
Formula parseFormula(const std::string &text, const Location &location);
/// Throws an Error unless the body fits the node's axes and inputs.
void checkFormula(const Graph &graph, const Node &node);

} // namespace fusec
