#include "runtime/train/Provenance.h"

#include "ir/graph/Ops.h"
#include "ir/graph/Task.h"
#include "ir/language/Library.h"

#include <llvm/ADT/StringExtras.h>

namespace fusec {

static std::string metadataOr(const SavedTensors &saved, const std::string &key) {
  auto found = saved.metadata.find(key);
  return found == saved.metadata.end() ? "" : found->second;
}

std::string describeNetwork(const Graph &model) {
  std::string text;
  for (const Node &node : predictionsOf(model).nodes) {
    std::vector<std::string> arguments;
    for (NodeId input : node.inputs)
      arguments.push_back(formatted("%{}", input));
    for (const auto &[key, value] : node.attributes)
      if (node.op == Op::Input ? key == "mean" || key == "std" : node.callee != "dropout")
        arguments.push_back(key + "=" + printAttribute(value));
    text += formatted("{}({})\n", calleeOf(node), llvm::join(arguments, ", "));
  }
  if (!model.library)
    return text;
  // The model's own definitions hold the values of its constants. A caller is deeper than its
  // callee.
  std::multimap<int, const Definition *, std::greater<>> own;
  for (const auto &[name, definition] : model.library->definitions)
    if (!definition->builtIn)
      own.emplace(definition->depth, definition.get());
  for (const auto &[depth, definition] : own)
    if (text.find(definition->name + "(") != std::string::npos)
      text += printDefinition(*definition);
  return text;
}

void saveNetwork(SavedTensors &saved, const std::string &network, const std::string &options) {
  saved.metadata["network"] = network;
  if (!options.empty())
    saved.metadata["network.options"] = options;
}

std::optional<std::string> compareNetworks(const std::string &network, const SavedTensors &saved,
                                           const std::string &path) {
  std::string recorded = metadataOr(saved, "network"),
              options = metadataOr(saved, "network.options");
  if (recorded.empty() || recorded == network)
    return std::nullopt;
  auto theirs = llvm::StringRef(recorded).split('\n'), ours = llvm::StringRef(network).split('\n');
  while (theirs.first == ours.first && !theirs.second.empty()) {
    theirs = theirs.second.split('\n');
    ours = ours.second.split('\n');
  }
  return formatted("{} was trained as another network, which has {} where this one has {}; {}",
                   path, theirs.first.trim().str(), ours.first.trim().str(),
                   options.empty() ? "give the model, --mode, --rules and --set of that run"
                                   : "that run had " + options);
}

void saveDataOptions(SavedTensors &saved, const DataOptions &options) {
  if (options.scale > 0)
    saved.metadata["data.scale"] = formatted("{}", options.scale);
  if (options.layout != PixelLayout::Unstated)
    saved.metadata["data.layout"] = options.layout == PixelLayout::ChannelsLast ? "hwc" : "chw";
  if (!options.labelColumn.empty())
    saved.metadata["data.label_column"] = options.labelColumn;
  if (!options.columns.empty())
    saved.metadata["data.columns"] = llvm::join(options.columns, "\n");
}

DataOptions savedDataOptions(const SavedTensors &saved) {
  DataOptions options{.labelColumn = metadataOr(saved, "data.label_column")};
  std::string columns = metadataOr(saved, "data.columns");
  for (llvm::StringRef column : llvm::split(columns, '\n'))
    options.columns.push_back(column.str());
  if (!llvm::to_float(metadataOr(saved, "data.scale"), options.scale) || !(options.scale > 0))
    options.scale = 0;
  if (std::string layout = metadataOr(saved, "data.layout"); !layout.empty())
    options.layout = layout == "hwc" ? PixelLayout::ChannelsLast : PixelLayout::ChannelsFirst;
  return options;
}

} // namespace fusec
