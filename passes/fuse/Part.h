// A group of stages as a program of its own, with its cheap stages inlined.
#pragma once

#include "passes/fuse/Fusion.h"

namespace fusec::planning {

class Part {
public:
  Part(const Digest &whole, const Group &group, const Target &target);
  Part(const Part &) = delete;
  Part &operator=(const Part &) = delete;

  const TensorDigest &operator[](int tensor) const { return hood[tensor]; }
  [[nodiscard]] int size() const { return hood.size(); }
  [[nodiscard]] int stageCount() const { return hood.stageCount; }
  [[nodiscard]] bool isInput(int tensor) const { return tensor >= hood.stageCount; }
  [[nodiscard]] bool isStored(int tensor) const {
    return !isInput(tensor) && duties[tensor] == Duty::Stored;
  }
  [[nodiscard]] bool isLog(int tensor) const;
  /// The buffer that holds an input, or a stage that is stored.
  [[nodiscard]] std::string buffer(int tensor) const;

private:
  const Digest &whole;
  StageProgram program;
  Digest digest;

public:
  Neighbourhood hood;
  std::vector<Duty> duties;
};

} // namespace fusec::planning
