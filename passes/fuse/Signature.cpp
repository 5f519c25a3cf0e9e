#include "passes/fuse/Signature.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringMap.h>

namespace fusec::planning {
namespace {

std::string textOf(llvm::ArrayRef<Axis> axes) {
  std::string text;
  for (const Axis &axis : axes)
    text += formatted("{}={} ", axis.name, axis.size);
  return text;
}

std::string layoutOf(const TensorInfo &tensor) {
  const auto &[vector, channel, cut, slabs, pitch, halo, hasSigns] = tensor.layout();
  return formatted("{} {} {} {} {} {} {} {} {}", typeName(tensor.type()), vector, channel, cut,
                   slabs, pitch, halo[0], halo[1], hasSigns);
}

/// Its loads name their tensors by the order of their first appearance.
std::string anonymousFormula(const TensorInfo &tensor) {
  const Stage &stage = *tensor.stage;
  llvm::SmallVector<std::string_view, 8> operands;
  std::function<std::string(const Expr &)> print = [&](const Expr &root) {
    return printExpr(root, [&](const Expr &e) -> std::string {
      if (e->prim != Prim::Load)
        return {};
      if (!llvm::is_contained(operands, e->name))
        operands.push_back(e->name);
      std::string text = "$" + std::to_string(llvm::find(operands, e->name) - operands.begin());
      for (const Expr &index : e->args)
        text += "[" + print(index) + "]";
      return text;
    });
  };
  std::string text =
      formatted("{}{} {} {} {} {} {} ", textOf(tensor.axes), tensor.rank,
                stage.origin.precision ? static_cast<int>(*stage.origin.precision) : -1,
                static_cast<int>(stage.combiner), stage.boundary, stage.updates.empty(),
                tensor.readers.size() > 1);
  text += print(stage.body);
  return stage.finish ? text + ";" + print(stage.finish) : text;
}

} // namespace

Signatures::Signatures(const Dataflow &dataflow) {
  llvm::StringMap<int> numbers;
  auto numberOf = [&](const std::string &text) {
    return numbers.try_emplace(text, static_cast<int>(numbers.size())).first->second;
  };
  for (const TensorInfo &tensor : dataflow.tensors) {
    bool isLog = tensor.stage && tensor.stage->role == Role::Log;
    shapes.push_back(numberOf(textOf(tensor.shape()) + layoutOf(tensor) + (isLog ? "log" : "")));
    if (tensor.stage)
      formulas.push_back(numberOf(anonymousFormula(tensor)));
  }
}

Signature Signatures::of(const Subgraph &subgraph, llvm::ArrayRef<Ownership> ownership) const {
  Signature signature{subgraph.stageCount};
  for (int i = 0; i < subgraph.size(); ++i) {
    signature.push_back(shapes[subgraph.tensors[i]]);
    if (i >= subgraph.stageCount)
      continue;
    signature.push_back(formulas[subgraph.tensors[i]]);
    signature.push_back(static_cast<int>(ownership[i]));
    signature.push_back(subgraph.overwrittenBy(i));
    llvm::append_range(signature, subgraph.operands[i]);
  }
  return signature;
}

} // namespace fusec::planning
