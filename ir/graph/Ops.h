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
  bool defined = false; ///< It names a call of the library's definition.
};

std::span<const OpInfo> allOps();
const OpInfo &opInfo(Op op);
/// Null for an unknown name.
const OpInfo *findOp(std::string_view name);

/// Whether it stands for the body of a definition.
bool isCall(const Node &node);
/// The definition that a Call names, or the operator's own name.
std::string calleeOf(const Node &node);

} // namespace fusec
