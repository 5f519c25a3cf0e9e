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
  /// -1 for a tensor that it does not read, or a stage that is inlined.
  [[nodiscard]] int find(const std::string &name) const;
  [[nodiscard]] bool isInput(int tensor) const { return tensor >= subgraph.stageCount; }
  [[nodiscard]] bool isStored(int tensor) const {
    return !isInput(tensor) && ownership[tensor] == Ownership::Stored;
  }
  [[nodiscard]] bool isLog(int tensor) const;
  /// The buffer that holds an input, or a stage that is stored.
  [[nodiscard]] const std::string &buffer(int tensor) const;

  const Dataflow &whole;

private:
  StageProgram program;
  Dataflow dataflow;

public:
  Subgraph subgraph;
  std::vector<Ownership> ownership;
};

} // namespace fusec::planning
