// Tells sets of stages that are equal but for their names, so that each is planned once.
#pragma once

#include "ir/schedule/Schedule.h"
#include "passes/fuse/Dataflow.h"

namespace fusec::planning {

/// Subgraphs with one signature agree, tensor by tensor, in all that the planner looks at.
using Signature = std::vector<int>;

class Signatures {
public:
  explicit Signatures(const Dataflow &dataflow);

  [[nodiscard]] Signature of(const Subgraph &subgraph, llvm::ArrayRef<Ownership> ownership) const;

private:
  /// Per tensor, a number for each distinct value: as its readers see it, and as a stage.
  std::vector<int> shapes, formulas;
};

} // namespace fusec::planning
