// A model as JSON, for the scripts that translate it: to ONNX, and for the peers' benchmarks.
#pragma once

#include "ir/graph/Graph.h"

#include <llvm/Support/JSON.h>

namespace fusec {

/// A Call also holds its expansion, whose arguments are the Stored nodes without a name.
llvm::json::Object graphJson(const Graph &graph);

/// The graph as it is written and as it is expanded, and the recipe.
llvm::json::Object modelJson(const Graph &model);

} // namespace fusec
