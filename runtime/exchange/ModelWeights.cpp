#include "runtime/exchange/ModelWeights.h"

#include "ir/language/Model.h"
#include "runtime/train/Weights.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec {

Module savedBuffers(const Graph &model) {
  Module module;
  for (const Node &node : expandDefinitions(model).nodes)
    if (node.op == Op::Stored)
      module.buffers.push_back({node.name, elementCount(node.shape), node.role, node.storage});
  return module;
}

SavedTensors weightsFor(const Graph &model, const SavedTensors &saved, const std::string &path,
                        const Observer &observer) {
  Module module = savedBuffers(model);
  for (const std::string &name : checkTensors(module, Contents::Weights, saved, path))
    if (!llvm::any_of(module.buffers,
                      [&](const Buffer &buffer) { return name.starts_with(buffer.name + "."); }))
      observer.note(formatted("the model has no use for '{}' in {}", name, path));
  SavedTensors weights;
  for (const Buffer &buffer : module.buffers)
    weights.tensors[buffer.name] = saved.tensors.at(buffer.name);
  for (const auto &[key, value] : saved.metadata)
    if (key.starts_with("class.") || key.starts_with("data.") || key.starts_with("network"))
      weights.metadata[key] = value;
  return weights;
}

} // namespace fusec
