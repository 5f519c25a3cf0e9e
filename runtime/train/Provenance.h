// What saved weights record of the network and the data that they were trained with.
#pragma once

#include "ir/graph/Graph.h"
#include "runtime/data/Dataset.h"
#include "runtime/files/Safetensors.h"

#include <optional>

namespace fusec {

/// A line for each operator, then the definitions of the model that they use. What only training
/// uses, such as augmentation, is left out.
std::string describeNetwork(const Graph &model);

/// `options` are those that made the network out of its file, as a user would type them.
void saveNetwork(SavedTensors &saved, const std::string &network, const std::string &options);

/// Says how `network` differs from the one that the weights record, if they record one.
std::optional<std::string> compareNetworks(const std::string &network, const SavedTensors &saved,
                                           const std::string &path);

void saveDataOptions(SavedTensors &saved, const DataOptions &options);
/// How the training data was read, so that new data can be read in the same way.
DataOptions savedDataOptions(const SavedTensors &saved);

} // namespace fusec
