// The names and arities of the graph's operators.
#pragma once

#include "ir/graph/Graph.h"

#include <span>
#include <string_view>

namespace fusec {

struct OpInfo {
  Op op;
  std::string_view name;
  int minInputs, maxInputs;
  bool elementwise = false;
};

std::span<const OpInfo> allOps();
const OpInfo &opInfo(Op op);
/// Null for an unknown name.
const OpInfo *findOp(std::string_view name);

/// Whether it stands for the body of a definition.
inline bool isCall(const Node &node) { return node.op == Op::Call; }
/// Whether a definition is one of the library's few that a graph's text names without `call`. Each
/// takes one tensor, and no file may hide it. Saved runs and tunings are found by that text.
bool isBasicLayer(std::string_view name);
/// The definition that a Call names, or the operator's own name.
std::string calleeOf(const Node &node);

} // namespace fusec
