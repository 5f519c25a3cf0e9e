// Chooses the splits, and checks their labels against the model.
#include "ir/support/Error.h"
#include "runtime/data/Collection.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <filesystem>

#include <random>
#include <set>
#include <span>
#include <utility>

namespace fusec {
namespace {

using namespace data;

constexpr int64_t samplesPerHeldOut = 10;

const SplitFiles *firstOf(const Collection &collection, std::initializer_list<Split> choices,
                          bool needsLabels = false) {
  for (Split split : choices)
    if (auto found = collection.splits.find(split);
        found != collection.splits.end() && !(needsLabels && found->second.labelsPath.empty()))
      return &found->second;
  return nullptr;
}

Samples readSplit(const SplitFiles &files) {
  try {
    return files.read();
  } catch (const std::bad_alloc &) {
    fail("{}: there is not enough free memory to hold these images", files.imagesPath);
  }
}

/// Names that are all numbers stand for themselves. Others are numbered in sorted order, as in
/// PyTorch.
std::vector<std::string> numberClasses(std::vector<std::string> names, int64_t classes) {
  auto numberOf = [](llvm::StringRef name) {
    uint32_t number = 0;
    return name.getAsInteger(10, number) ? -1 : int64_t{number};
  };
  std::ranges::sort(names);
  std::set<int64_t> numbers;
  for (const std::string &name : names)
    numbers.insert(numberOf(name));
  if (numbers.empty() || numbers.contains(-1) || numbers.size() < names.size())
    return names;
  std::ranges::sort(names, {}, numberOf);
  if (*numbers.rbegin() >= classes)
    return names;
  std::vector<std::string> placed(*numbers.rbegin() + 1);
  for (const std::string &name : names)
    placed[numberOf(name)] = name;
  return placed;
}

std::string listNames(const std::vector<std::string> &names) {
  constexpr int64_t maxListed = 12;
  int64_t listed = std::min(std::ssize(names), maxListed);
  return "'" + llvm::join(names.begin(), names.begin() + listed, "', '") +
         (listed < std::ssize(names) ? "'..." : "'");
}

void relabel(Samples &samples, const std::vector<std::string> &classNames,
             const std::string &path) {
  if (samples.classNames.empty() != classNames.empty())
    fail("{}: one split's labels are names, and the other's are numbers", path);
  if (classNames.empty())
    return;
  std::vector<int32_t> numbers;
  for (const std::string &name : std::exchange(samples.classNames, {})) {
    auto found = std::ranges::find(classNames, name);
    if (found == classNames.end())
      fail("{}: the class '{}' is not in the training set{}", path, name,
           suggestion(name, classNames));
    numbers.push_back(static_cast<int32_t>(found - classNames.begin()));
  }
  for (int32_t &label : samples.labels)
    label = numbers[label];
}

bool isNumberedFromOne(const std::vector<int32_t> &labels, int64_t classes) {
  std::set<int32_t> distinct(labels.begin(), labels.end());
  return std::ssize(distinct) == classes && classes > 0 && *distinct.begin() == 1 &&
         *distinct.rbegin() == classes;
}

void checkLabels(Samples &samples, int32_t firstLabel, int64_t classes, const std::string &path) {
  for (int64_t i = 0; i < std::ssize(samples.labels); ++i) {
    int32_t label = samples.labels[i];
    if (label < firstLabel || label - firstLabel >= classes)
      fail("{}: sample {} has the label {}, but the model's {} classes are {} to {}", path, i + 1,
           label, classes, firstLabel, classes - 1 + firstLabel);
    samples.labels[i] -= firstLabel;
  }
}

int32_t findFirstLabel(const Samples &samples, int64_t classes, const std::string &path,
                       std::vector<std::string> &notes) {
  if (!isNumberedFromOne(samples.labels, classes))
    return 0;
  notes.push_back(
      formatted("{}: the labels run from 1 to {}; here label 1 is class 0", path, classes));
  return 1;
}

/// Gives each of the model's classes a name, or none if their numbers say it all.
std::vector<std::string> completeNames(std::vector<std::string> names, int64_t classes) {
  names.resize(classes);
  bool saysMore = false;
  for (int64_t i = 0; i < classes; ++i) {
    saysMore |= !names[i].empty() && names[i] != std::to_string(i);
    names[i] = names[i].empty() ? std::to_string(i) : names[i];
  }
  return saysMore ? names : std::vector<std::string>();
}

/// The model's classes in order, or nothing if `names` cannot be placed among them for certain.
std::vector<std::string> matchClasses(const std::vector<std::string> &names,
                                      const DataRequest &request) {
  if (names.empty())
    return {};
  if (!request.classNames.empty()) {
    auto isKnown = [&](const std::string &name) {
      return llvm::is_contained(request.classNames, name);
    };
    return llvm::all_of(names, isKnown) ? request.classNames : std::vector<std::string>();
  }
  std::vector<std::string> numbered = numberClasses(names, request.classes);
  bool areNumbers =
      std::ssize(numbered) <= request.classes && completeNames(numbered, request.classes).empty();
  return areNumbers || std::ssize(numbered) == request.classes ? numbered
                                                               : std::vector<std::string>();
}

/// Moves the chosen samples' elements out, and closes the gaps.
template <typename T>
std::vector<T> extract(std::vector<T> &values, const std::vector<bool> &isChosen) {
  std::vector<T> chosen;
  size_t size = values.size() / isChosen.size(), kept = 0;
  for (size_t at = 0; at < values.size(); at += size) {
    auto sample = std::span(values).subspan(at, size);
    if (isChosen[at / size]) {
      chosen.insert(chosen.end(), sample.begin(), sample.end());
      continue;
    }
    if (kept != at)
      std::ranges::copy(sample, &values[kept]);
    kept += size;
  }
  values.resize(kept);
  return chosen;
}

Samples holdOut(Samples &train, uint64_t seed, const std::string &path) {
  if (train.count < 2)
    fail("{}: one sample is too few to train on and to test with", path);
  Samples test{train.shape, std::max<int64_t>(1, train.count / samplesPerHeldOut)};
  // The standard fixes this generator's output, but not that of its distributions.
  std::mt19937_64 random(seed);
  std::vector<bool> isChosen(train.count);
  for (int64_t i = 0, wanted = test.count; i < train.count; ++i) {
    isChosen[i] = static_cast<int64_t>(random() % (train.count - i)) < wanted;
    wanted -= isChosen[i];
  }
  test.pixels = extract(train.pixels, isChosen);
  test.reals = extract(train.reals, isChosen);
  test.labels = extract(train.labels, isChosen);
  test.names = extract(train.names, isChosen);
  train.count -= test.count;
  return test;
}

const SplitFiles &chooseTrainingSplit(const Collection &collection, const std::string &path) {
  const SplitFiles *train = firstOf(collection, {Split::Train, Split::None});
  const SplitFiles &any = collection.splits.begin()->second;
  // A file that the user names is what they want to train on, whatever it is called.
  if (std::error_code error; !train && std::filesystem::is_directory(path, error))
    fail("{} has no training split, only {}", path, any.imagesPath);
  train = train ? train : &any;
  if (train->labelsPath.empty())
    fail("{}: these images have no labels; training needs a file of labels beside them, a 'label' "
         "column, or a folder per class",
         train->imagesPath);
  return *train;
}

const SplitFiles *chooseTestSplit(const Collection &collection, const SplitFiles &train,
                                  std::vector<std::string> &notes) {
  const SplitFiles *test =
      firstOf(collection, {Split::Test, Split::Validation}, /*needsLabels=*/true);
  test = test == &train ? nullptr : test;
  for (const auto &[split, files] : collection.splits)
    if (&files != &train && &files != test)
      notes.push_back(formatted("{} is not used{}", files.imagesPath,
                                files.labelsPath.empty() ? ": it has no labels" : ""));
    else if (&files == test && split == Split::Validation)
      notes.push_back(
          formatted("the validation split {} serves as the test split", files.imagesPath));
  return test;
}

} // namespace

Dataset loadDataset(const std::string &pathOrName, const DataRequest &request) {
  std::string path = locateDataset(pathOrName);
  Collection collection = collect(path, request, Purpose::Training);
  Dataset data{.notes = collection.notes, .files = collection.files};
  const SplitFiles &train = chooseTrainingSplit(collection, path);
  const SplitFiles *test = chooseTestSplit(collection, train, data.notes);

  data.train = readSplit(train);
  llvm::append_range(data.notes, std::exchange(data.train.notes, {}));
  std::vector<std::string> names = numberClasses(data.train.classNames, request.classes);
  if (std::ssize(names) > request.classes)
    fail("{} has {} classes ({}), but the model has {}; correct them, or change the features of "
         "its last layer",
         train.labelsPath, names.size(), listNames(names), request.classes);
  relabel(data.train, names, train.labelsPath);
  int32_t firstLabel = findFirstLabel(data.train, request.classes, train.labelsPath, data.notes);
  checkLabels(data.train, firstLabel, request.classes, train.labelsPath);
  if (auto used = std::set(data.train.labels.begin(), data.train.labels.end()).size();
      std::cmp_less(used, request.classes))
    data.notes.push_back(formatted("{} has samples of only {} of the model's {} classes",
                                   train.labelsPath, used, request.classes));

  if (test) {
    data.test = readSplit(*test);
    llvm::append_range(data.notes, std::exchange(data.test.notes, {}));
    relabel(data.test, names, test->labelsPath);
    checkLabels(data.test, firstLabel, request.classes, test->labelsPath);
  } else {
    data.test = holdOut(data.train, request.seed, train.imagesPath);
    data.notes.push_back(formatted("there is no test split, so {} of the {} samples are held out "
                                   "for testing (a hold-out chosen by seed {})",
                                   data.test.count, data.train.count + data.test.count,
                                   request.seed));
  }
  data.classNames = completeNames(names.empty() ? collection.classNames : names, request.classes);
  data.description =
      formatted("{} training and {} test images of {} from {}{}", data.train.count, data.test.count,
                formatImageShape(request.shape), train.imagesPath,
                test && test->imagesPath != train.imagesPath ? " and " + test->imagesPath : "");
  return data;
}

Samples loadSamples(const std::string &pathOrName, const DataRequest &request) {
  Collection collection = collect(locateDataset(pathOrName), request, Purpose::Prediction);
  const SplitFiles *files =
      firstOf(collection, {Split::Test, Split::Validation, Split::None, Split::Train});
  Samples samples = readSplit(*files);
  samples.files = collection.files;
  llvm::append_range(samples.notes, collection.notes);
  if (collection.splits.size() > 1)
    samples.notes.push_back("classifying " + files->imagesPath);

  std::vector<std::string> names = matchClasses(samples.classNames, request);
  if (names.empty() && !samples.classNames.empty()) {
    samples.notes.push_back(
        formatted("the classes in {} ({}) are not the model's, so they are not used as labels",
                  files->labelsPath, listNames(samples.classNames)));
    samples.labels.clear();
    samples.classNames.clear();
    return samples;
  }
  relabel(samples, names, files->labelsPath);
  checkLabels(samples, findFirstLabel(samples, request.classes, files->labelsPath, samples.notes),
              request.classes, files->labelsPath);
  samples.classNames =
      completeNames(names.empty() ? collection.classNames : names, request.classes);
  return samples;
}

} // namespace fusec
