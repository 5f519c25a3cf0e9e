// The primitives of a graph as PyTorch expressions.
#pragma once

#include "codegen/export/Parts.h"

namespace fusec::exports {

struct Code {
  enum Precedence { Conditional, Comparison, Sum, Product, Unary, Atom };
  /// A tensor has exactly the axes of its node; a mask is a tensor of bools.
  enum Kind { Tensor, Number, Mask };

  std::string text;
  Precedence precedence = Atom;
  Kind kind = Tensor;

  /// In brackets, unless it binds at least this tightly.
  [[nodiscard]] std::string at(int context) const {
    return precedence < context ? "(" + text + ")" : text;
  }
};

class TorchExpressions {
public:
  explicit TorchExpressions(const Graph &graph)
      : codes(graph.nodes.size()), graph(graph), batchAxes(findBatchAxes(graph)) {}

  /// Of a node that holds no state, from the codes of its inputs.
  [[nodiscard]] Code primitive(const Node &node) const;
  /// A node's code as a tensor of floats.
  [[nodiscard]] Code tensor(NodeId id) const;

  std::vector<Code> codes; ///< By node.
  std::string like;        ///< A tensor whose type and device new tensors take.
  std::string batch;       ///< The size of the batch.

private:
  [[nodiscard]] Code operand(const Node &node, size_t index, bool asTensor = false) const;
  [[nodiscard]] bool takesOnlyNumbers(const Node &node, size_t first = 0) const;
  [[nodiscard]] Code binary(const Node &node, const char *symbol, Code::Precedence level) const;
  [[nodiscard]] Code function(const Node &node, const std::string &name) const;
  [[nodiscard]] Code where(const Node &node) const;
  [[nodiscard]] Code ifTraining(const Node &node) const;
  [[nodiscard]] Code reduction(const Node &node) const;
  [[nodiscard]] Code count(const Node &node) const;
  [[nodiscard]] Code layer(const Node &node) const;

  const Graph &graph;
  std::vector<std::set<std::string>> batchAxes;
};

/// A size of a window, as a number or a pair.
std::string windowSize(const Node &node, const std::string &key);
/// ", stride=2, padding=1": the attributes of a convolution or a pooling that are not PyTorch's
/// defaults.
std::string windowKeywords(const Node &node);

} // namespace fusec::exports
