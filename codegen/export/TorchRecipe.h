// The part of an exported script that trains the model.
#pragma once

#include "ir/graph/Graph.h"

#include <llvm/ADT/STLFunctionalExtras.h>

namespace fusec::exports {

/// Whether torch.optim and cross-entropy do all that the model asks for. The module then returns
/// its scores, and otherwise a dictionary of its outputs, loss and metrics.
bool trainsAsClassifier(const Graph &model);

/// Adds an nn.Module for an expanded graph, whose names start with `scope`. Returns its class.
using ClassPrinter = llvm::function_ref<std::string(const std::string &name, const Graph &graph,
                                                    const std::string &scope)>;

std::string printTorchTraining(const Graph &model, ClassPrinter printClass);

} // namespace fusec::exports
