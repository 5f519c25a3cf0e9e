// A group of stages as a program of its own, with its cheap stages inlined.
#pragma once

#include "passes/fuse/Fusion.h"

namespace fusec::planning {

class Part {
public:
  Part(const Dataflow &whole, const Group &group, const Target &target);
  Part(const Part &) = delete;
  Part &operator=(const Part &) = delete;

  const TensorInfo &operator[](int tensor) const { return subgraph[tensor]; }
  [[nodiscard]] int size() const { return subgraph.size(); }
  [[nodiscard]] int stageCount() const { return subgraph.stageCount; }
  [[nodiscard]] bool isInput(int tensor) const { return tensor >= subgraph.stageCount; }
  [[nodiscard]] bool isStored(int tensor) const {
    return !isInput(tensor) && ownership[tensor] == Ownership::Stored;
  }
  [[nodiscard]] bool isLog(int tensor) const;
  /// The buffer that holds an input, or a stage that is stored.
  [[nodiscard]] std::string buffer(int tensor) const;

private:
  const Dataflow &whole;
  StageProgram program;
  Dataflow dataflow;

public:
  Subgraph subgraph;
  std::vector<Ownership> ownership;
};

} // namespace fusec::planning
