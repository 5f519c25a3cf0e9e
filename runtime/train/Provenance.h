// What saved weights record of the network and the data that they were trained with.
#pragma once

#include "runtime/data/Dataset.h"
#include "runtime/train/LoadModel.h"

#include <optional>

namespace fusec {

/// A line for each operator, then the definitions of the model that they use.
std::string describeNetwork(const Graph &model);

/// Those of the model's own definitions that `text` calls, and what they call.
std::string describeDefinitions(const Graph &model, std::string text);

/// The entry that has a run's options as a user would type them.
inline const std::string optionsEntry = "network.options";

/// The mode, the rule files and the constants, which make the network out of its file.
Metadata recordOptions(const ModelRequest &request);
/// Fills in what the request leaves out.
ModelRequest withRecordedOptions(ModelRequest request, const Metadata &saved);

/// Says how `network` differs from the one that the weights record, if they record one. What
/// only acts in training, such as augmentation, does not count.
std::optional<std::string> compareNetworks(const std::string &network, const Metadata &saved,
                                           const std::string &path);

/// The names of the classes and how the data was read, so that new data can be read alike.
Metadata recordData(const Dataset &data);
DataRequest withRecordedData(DataRequest request, const Metadata &saved);
/// A name for each class: the saved one, or else its number.
std::vector<std::string> savedClassNames(const Metadata &saved, int64_t classes);

} // namespace fusec
