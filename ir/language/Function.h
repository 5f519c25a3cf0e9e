// Lines of the model language as a function of tensors that a caller owns.
#pragma once

#include "ir/graph/Graph.h"

#include <set>
#include <span>

namespace fusec {

struct FunctionArgument {
  std::string name;
  Shape shape;
  bool needsGradient = true;
  bool isWhole = false; ///< Its elements are int64_t, and it has no gradient.
};

/// `source` has definitions, lines and frozen groups, but no input, output or loss. The lines may
/// read the arguments. `results` gives each Role::Result's name the line that it is. Those in
/// `wholeResults` are written as int64_t.
Graph parseFunction(const std::shared_ptr<const SourceFile> &source,
                    std::span<const FunctionArgument> arguments,
                    const std::map<std::string, std::string> &results,
                    const std::set<std::string> &wholeResults = {});

/// Makes each draw of random numbers in an expanded graph a tensor that the caller fills from
/// [0, 1). Returns their names.
std::vector<std::string> takeDrawsAsArguments(Graph &graph);

} // namespace fusec
