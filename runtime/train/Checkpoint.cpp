// A checkpoint is a safetensors file of every persistent tensor, with the run's place as metadata.
// The order of the samples, the schedule and dropout all follow from the seed and the step.
#include "ir/graph/Formula.h"
#include "ir/graph/Ops.h"
#include "ir/language/Recipe.h"
#include "ir/language/Syntax.h"
#include "runtime/train/Provenance.h"
#include "runtime/train/Trainer.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/CRC.h>
#include <llvm/Support/Regex.h>

#include <charconv>

namespace fusec {

/// Version 2 adds the best epoch. A run without one still writes version 1.
constexpr int checkpointVersion = 2;

static uint32_t checksum(const std::string &text) {
  return llvm::crc32({reinterpret_cast<const uint8_t *>(text.data()), text.size()});
}

/// What the model computes, without its comments, its recipe or the name of its data.
std::string Trainer::describeComputation(const Graph &model) {
  std::string text;
  for (const Node &node : model.nodes) {
    text += calleeOf(node);
    for (NodeId input : node.inputs)
      text += formatted(" %{}", input);
    for (const auto &[key, value] : node.attributes)
      if (const double *number = std::get_if<double>(&value))
        text += formatted(" {}={}", key, *number);
      else if (node.op != Op::Input && (!numbersOf(value).empty() || isBasicLayer(node.callee)))
        text += formatted(" {}={}", key, printAttribute(value));
    if (node.formula)
      text += " " + printFormula(*node.formula);
    for (const Axis &axis : node.shape)
      text += axis.name == "n" ? "" : formatted(" {}{}", axis.name, axis.size);
    text += '\n';
  }
  return text;
}

/// What describeComputation() leaves out: the bodies of definitions, and an input's lists.
std::string Trainer::describeDetails(const Graph &model) {
  std::string text;
  for (const Node &node : model.nodes) {
    text += calleeOf(node) + "(";
    for (const auto &[key, value] : node.attributes)
      if (key != "data")
        text += formatted(" {}={}", key, printAttribute(value));
    text += ")\n";
  }
  return text + describeDefinitions(model, text);
}

const std::map<std::string, std::string> &Trainer::identity() {
  const Samples &train = data.train;
  if (identityParts.empty())
    identityParts = {
        {"model", formatted("{:08x}", checksum(modelText))},
        {"definitions", formatted("{:08x}", checksum(detailText))},
        {"data", formatted("{} samples{}, {:08x}", train.count,
                           heldOut.empty() ? "" : formatted(" ({} for validation)", heldOut.size()),
                           options.redrawsSamples ? 0 : train.checksum())},
        {"batch", formatted("{}", schedule.recipe.batch)},
        {"seed", formatted("{}", options.seed)},
        {"shuffle", options.shuffle ? "on" : "off"}};
  return identityParts;
}

/// What a user may change on purpose when resuming.
static std::string describeRecipe(const RunSchedule &schedule) {
  const Recipe &recipe = schedule.recipe;
  // The released order of the settings, which an earlier checkpoint is compared with.
  auto setting = [&](const char *name) { return recipe.optimizer.settings.at(name); };
  std::string text =
      !hasUsualOptimizer(recipe) ? printOptimizer(optimizerOf(recipe))
      : recipe.optimizer.name == "sgd"
          ? formatted("sgd(lr={}, momentum={}, nesterov={}, weight_decay={})", recipe.lr,
                      setting("momentum"), setting("nesterov") != 0, setting("weight_decay"))
          : formatted("{}(lr={}, beta1={}, beta2={}, eps={}, weight_decay={})",
                      recipe.optimizer.name, recipe.lr, setting("beta1"), setting("beta2"),
                      setting("eps"), setting("weight_decay"));
  text += formatted(", label_smoothing={}{}", recipe.labelSmoothing, printTreatment(recipe));
  if (const std::string &name = recipe.schedule; !name.empty())
    text += formatted(", {} over {} steps",
                      hasUsualSchedule(recipe) ? name.substr(0, name.find('(')) : name,
                      schedule.totalSteps);
  for (const ParameterGroup &group : recipe.groups)
    text += "; " + printGroup(group);
  return text;
}

/// Whether a formula has what release 0.1 printed otherwise: a subscript that is data, 64-bit
/// arithmetic, a remainder of floats, or a power of an index.
static bool hasReprintedFormula(llvm::StringRef text) {
  constexpr size_t longestFactor = 200;
  for (size_t at = text.find(" * "); at != llvm::StringRef::npos; at = text.find(" * ", at + 1))
    for (size_t length = 1; length <= std::min(at, longestFactor); ++length)
      if (llvm::StringRef rest = text.substr(at + 3), factor = text.substr(at - length, length);
          rest.consume_front(factor) && rest.consume_front(" * ") && rest.startswith(factor))
        return true;
  return llvm::Regex("[^a-z_](int|i64|remainder)[(]").match(text);
}

SavedTensors Trainer::checkpoint() {
  SavedTensors saved = state();
  saved.metadata.insert(identity().begin(), identity().end());
  saved.metadata.insert({{"fusec_checkpoint", best.epoch > 0 ? "2" : "1"},
                         {"step", formatted("{}", doneSteps)},
                         {"epoch_loss", formatted("{}", epochLoss)},
                         {"recipe", describeRecipe(schedule)}});
  if (best.epoch == 0)
    return saved;
  saved.metadata["best_epoch"] = formatted("{}", best.epoch);
  saved.metadata["best_loss"] = formatted("{}", best.loss);
  for (const auto &[name, tensor] : best.weights.tensors)
    saved.tensors[bestPrefix + name] = tensor;
  return saved;
}

std::vector<std::string> Trainer::resume(const SavedTensors &saved, const std::string &path) {
  if (!saved.metadata.contains("fusec_checkpoint"))
    fail("{} holds weights, but is not a checkpoint; start from it with --load, and give "
         "--checkpoint another path",
         path);
  auto entry = [&](const std::string &key) {
    auto found = saved.metadata.find(key);
    if (found == saved.metadata.end())
      fail("{} is a damaged checkpoint: it has no '{}'", path, key);
    return found->second;
  };
  auto number = [&](const std::string &key, auto value) {
    std::string text = entry(key);
    auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (problem != std::errc() || end != text.data() + text.size() || (key == "step" && value < 0))
      fail("{} is a damaged checkpoint: its '{}' is '{}'", path, key, text);
    return value;
  };
  if (int version = number("fusec_checkpoint", 0); version > checkpointVersion)
    fail("{} is a checkpoint of version {}, but this fusec reads up to {}; update fusec", path,
         version, checkpointVersion);

  // A checkpoint without encodings has images that were resized with other rounding.
  auto compared = [&](const std::string &key, const std::string &text) {
    bool onlyCounts =
        key == "data" && data.options.resize && !saved.metadata.contains("data.encoding");
    return onlyCounts && data.options.encodings.contains("") ? text.substr(0, text.find(','))
                                                             : text;
  };
  // A checkpoint without a checksum of its definitions has the text of its network. Augmentation
  // and formulas may have been expanded otherwise, which changes the model's checksum but not the
  // model.
  bool hasChecksum = saved.metadata.contains("definitions");
  std::optional<std::string> other = compareNetworks(networkText, saved.metadata, "it");
  bool isRewritten = !hasChecksum && !other && saved.metadata.contains("network") &&
                     (llvm::count(entry("network"), '\n') != llvm::count(networkText, '\n') ||
                      hasReprintedFormula(modelText));
  std::vector<std::string> notes;
  llvm::StringRef own = llvm::StringRef(detailText).split("\ndef ").second;
  bool mayNormalize = (own.contains("cross_entropy(") && !own.contains("normalize")) ||
                      (entry("model") != identity().at("model") &&
                       modelText.find(" normalize=1") != std::string::npos);
  if (!hasChecksum && mayNormalize && modelText.find(" ignore=") != std::string::npos)
    notes.push_back(formatted("when {} was written, cross_entropy counted ignored places in its "
                              "mean by default; to go on with that loss, give it normalize=false",
                              path));
  std::string differences = other && !hasChecksum ? "\n  " + *other : "";
  for (const auto &[key, now] : identity())
    if ((hasChecksum || key != "definitions") && !(isRewritten && key == "model") &&
        compared(key, entry(key)) != compared(key, now))
      differences += formatted("\n  {}: {} there, {} now", key, entry(key), now);
  if (!differences.empty())
    fail("{} is the checkpoint of another run; use that run's model and options, or give "
         "--checkpoint another path{}{}",
         path, differences, notes.empty() ? "" : "\n  " + notes[0]);

  int64_t step = number("step", int64_t{0});
  double loss = number("epoch_loss", 0.0);
  std::string recipe = entry("recipe");
  BestEpoch earlier;
  if (saved.metadata.contains("best_epoch")) {
    earlier = {number("best_epoch", int64_t{0}), number("best_loss", 0.0)};
    for (const auto &[name, tensor] : saved.tensors)
      if (name.starts_with(bestPrefix))
        earlier.weights.tensors[name.substr(bestPrefix.size())] = tensor;
    checkTensors(training->module(), Contents::Weights, earlier.weights, path);
  }
  SavedTensors whole = saved;
  for (const Buffer &buffer : training->module().buffers) // The run may have had another precision.
    if (buffer.name.starts_with(lossScaleName) && isPersistent(buffer.role))
      whole.tensors.try_emplace(
          buffer.name, SavedTensor{buffer.storage.savedShape, training->read(buffer.name)});
  writeTensors(*training, Contents::Everything, whole, path);
  best = std::move(earlier);
  doneSteps = step;
  epochLoss = loss;
  if (recipe != describeRecipe(schedule))
    notes.push_back(formatted("{} was trained with {}; the run goes on with {}", path, recipe,
                              describeRecipe(schedule)));
  return notes;
}

} // namespace fusec
