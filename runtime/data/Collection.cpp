#include "runtime/data/Collection.h"

#include "ir/support/Error.h"
#include "runtime/data/Pixels.h"
#include "runtime/data/Rows.h"
#include "runtime/files/Files.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <filesystem>
#include <set>

namespace fusec::data {
namespace {

namespace fs = std::filesystem;

/// A file that holds, or by its name should hold, images or labels.
struct Part {
  Source source;
  FileName name;
  std::optional<Content> content; ///< Nothing if it cannot be read: see source.fault.

  [[nodiscard]] bool hasImages() const { return content && content != Content::Labels; }
  [[nodiscard]] bool hasLabels() const { return content && content != Content::Images; }
  [[nodiscard]] std::string fileName() const { return fs::path(source.path).filename(); }
};

using Parts = std::vector<Part>;

struct Inventory {
  Parts parts;
  std::vector<Source> images, archives, texts;
};

std::optional<Content> inspect(Source &source, const DataRequest &request) {
  try {
    if (source.format == Format::Idx || source.format == Format::Npy)
      return inspectArray(source, request);
    if (source.format == Format::Text)
      return inspectTable(source, request);
    if (source.format == Format::Cifar)
      return Content::Both;
  } catch (const Error &error) {
    source.fault = causeOf(error);
  }
  return std::nullopt;
}

void sortOut(std::vector<Source> sources, const DataRequest &request, Inventory &inventory) {
  for (Source &source : sources) {
    FileName name(source.name);
    if (source.format == Format::Png || source.format == Format::Jpeg || name.suggestsImage()) {
      inventory.images.push_back(std::move(source));
    } else if (source.format == Format::Zip || source.format == Format::Tar) {
      inventory.archives.push_back(std::move(source));
    } else if (auto content = inspect(source, request);
               content || name.suggestsData() || sources.size() == 1) {
      inventory.parts.push_back({std::move(source), name, content});
    } else if (source.format == Format::Text) {
      inventory.texts.push_back(std::move(source));
    }
  }
}

void openArchives(const DataRequest &request, Inventory &inventory) {
  // An archive beside what was unpacked from it is left alone.
  bool isUnpacked =
      llvm::any_of(inventory.parts, [](const Part &part) { return part.hasImages(); }) ||
      llvm::any_of(inventory.images,
                   [](const Source &image) { return image.name.find('/') != std::string::npos; });
  for (Source &archive : std::exchange(inventory.archives, {})) {
    FileName name(archive.name);
    bool isOnlyCopy = name.extension == "npz" || name.split != Split::None;
    try {
      if (!isUnpacked || isOnlyCopy)
        sortOut(listArchive(archive), request, inventory);
    } catch (const Error &error) {
      archive.fault = causeOf(error);
      inventory.parts.push_back({archive, name});
    }
  }
}

Inventory takeInventory(std::vector<Source> sources, const DataRequest &request) {
  Inventory inventory;
  sortOut(std::move(sources), request, inventory);
  // Twice, for a download that is a zip archive around an .npz.
  openArchives(request, inventory);
  openArchives(request, inventory);
  for (Source &nested : inventory.archives) {
    nested.fault = nested.path + ": this archive lies inside two others; unpack them first";
    inventory.parts.push_back({nested, FileName(nested.name)});
  }
  return inventory;
}

/// The file, with the ones beside it that complete it: its labels and, for training, its test
/// split.
std::vector<Source> withCompanions(const fs::path &path, Purpose purpose) {
  std::vector<Source> sources = {fileSource(path, path.filename())};
  FileName own(path.filename());
  std::set<fs::path> beside;
  std::error_code error;
  for (fs::directory_iterator at(path.has_parent_path() ? path.parent_path() : ".", error), end;
       !error && at != end; at.increment(error))
    beside.insert(path.parent_path() / at->path().filename());
  for (const fs::path &other : own.suggestsData() ? beside : std::set<fs::path>()) {
    FileName name(other.filename());
    bool isAlike = name.set == own.set &&
                   (own.has("ubyte") ? name.has("ubyte") : name.extension == own.extension);
    bool isOtherHalf = name.split == own.split && name.role != own.role &&
                       (name.role == Role::Labels || own.role == Role::Labels);
    bool isTestSplit =
        purpose == Purpose::Training && own.split == Split::Train && name.split > Split::Train;
    if (isAlike && (isOtherHalf || isTestSplit) && !isHidden(other.filename()) &&
        fs::is_regular_file(other, error))
      sources.push_back(fileSource(other, other.filename()));
  }
  return sources;
}

/// Parts with the same slot compete for it. CIFAR's numbered batches each have their own.
auto slotOf(const Part &part) {
  std::string batch = part.source.format == Format::Cifar ? part.fileName() : "";
  return std::tuple(part.name.split, part.hasImages(), batch.substr(0, batch.find('.')));
}

bool haveDistinctSlots(const Parts &parts) {
  std::set<decltype(slotOf(parts.front()))> slots;
  return llvm::all_of(
      parts, [&](const Part &part) { return !part.content || slots.insert(slotOf(part)).second; });
}

/// Keeps one of each group of copies, such as a file and its .gz.
Parts withoutCopies(const Parts &parts) {
  Parts kept;
  for (const Part &part : parts) {
    auto twin =
        llvm::find_if(kept, [&](const Part &other) { return slotOf(other) == slotOf(part); });
    if (twin == kept.end())
      kept.push_back(part);
    else if (!haveSameContent(twin->source, part.source))
      fail("{} and {} both look like the same {}, but differ; remove one, or name the files "
           "x_train, y_train, x_test and y_test",
           twin->source.path, part.source.path, part.hasImages() ? "images" : "labels");
  }
  return kept;
}

Samples readPart(const Part &part, const DataRequest &request) {
  Samples samples = part.source.format == Format::Text ? readTable(part.source, request)
                                                       : readArray(part.source, request);
  FileName own(part.fileName());
  if (!own.has("emnist") || part.source.format == Format::Npy)
    return samples;
  if (part.hasImages() && request.shape.height == request.shape.width) {
    int64_t side = request.shape.width;
    reorder(samples, {request.shape.size(), side * side, 1, side});
    samples.notes.push_back(part.source.path +
                            ": EMNIST stores its images transposed; they are turned upright");
  }
  if (part.hasLabels() && own.has("letters") && !llvm::is_contained(samples.labels, 0)) {
    for (int32_t &label : samples.labels)
      --label;
    samples.notes.push_back(part.source.path +
                            ": EMNIST numbers its letters from 1; here A is class 0");
  }
  return samples;
}

Samples readPair(const Part &images, const Part &labelled, const DataRequest &request) {
  Samples labels = readPart(labelled, request), samples = readPart(images, request);
  // pandas heads a bare column with its number, which reads as one more label.
  if (labelled.source.format == Format::Text && labels.count == samples.count + 1 &&
      labels.classNames.empty() && labels.labels.front() == 0) {
    labels.labels.erase(labels.labels.begin());
    labels.notes.push_back(labelled.source.path + ": the 0 in the first row is taken as a header");
  }
  if (std::ssize(labels.labels) != samples.count)
    fail("{} has {} labels, but {} has {} images", labelled.source.path, labels.labels.size(),
         images.source.path, samples.count);
  samples.labels = std::move(labels.labels);
  samples.classNames = std::move(labels.classNames);
  llvm::append_range(samples.notes, labels.notes);
  return samples;
}

SplitFiles describeBatches(const Parts &parts, const DataRequest &request,
                           std::vector<std::string> &notes) {
  std::vector<Source> batches;
  for (const Part &part : parts) {
    if (part.source.format != Format::Cifar)
      fail("{} lies among CIFAR batches of the same split; move it away", part.source.path);
    batches.push_back(part.source);
  }
  std::ranges::sort(batches, naturallyBefore, &Source::path);
  std::string path = batches.size() == 1 ? batches.front().path
                                         : fs::path(batches.front().path).parent_path().string();
  if (parts.front().name.isCifarBatch() && parts.front().name.split == Split::Train &&
      batches.size() < 5)
    notes.push_back(
        formatted("{}: found only {} of CIFAR-10's 5 training batches", path, batches.size()));
  return {path, path, [batches, request] { return readCifar(batches, request); }};
}

/// Nothing if there are no images. `parts` are the readable ones of one split.
std::optional<SplitFiles> describeSplit(const Parts &given, const DataRequest &request,
                                        std::vector<std::string> &notes) {
  Parts parts = withoutCopies(given);
  if (llvm::any_of(parts, [](const Part &part) { return part.source.format == Format::Cifar; }))
    return describeBatches(parts, request, notes);
  auto images = std::ranges::find_if(parts, &Part::hasImages);
  auto labels = std::ranges::find_if(parts, &Part::hasLabels);
  if (images == parts.end())
    return std::nullopt;
  if (labels == parts.end() || images->hasLabels())
    return SplitFiles{images->source.path, images->hasLabels() ? images->source.path : "",
                      [part = *images, request] { return readPart(part, request); }};
  return SplitFiles{
      images->source.path, labels->source.path,
      [images = *images, labels = *labels, request] { return readPair(images, labels, request); }};
}

/// An unreadable file matters unless the set is whole without it.
void checkNothingIsLost(const Parts &parts, const Collection &collection) {
  auto isWhole = [&](Split split) {
    return collection.splits.contains(split) && !collection.splits.at(split).labelsPath.empty();
  };
  auto isNeeded = [&](Split split) {
    bool hasStandIn = split == Split::None
                          ? !collection.splits.empty() && !collection.splits.contains(split)
                          : split == Split::Validation && isWhole(Split::Test);
    return !isWhole(split) && !hasStandIn;
  };
  std::set<std::string> sets = {""};
  for (const Part &part : parts)
    if (part.content)
      sets.insert(part.name.set);
  for (const Part &part : parts)
    if (!part.content && (part.name.isCifarBatch() || collection.splits.empty() ||
                          (sets.contains(part.name.set) && isNeeded(part.name.split))))
      fail("{}", part.source.fault);
  for (const Part &part : parts)
    if (part.content && !collection.splits.contains(part.name.split) && isNeeded(part.name.split))
      fail("{} holds labels, but no file beside it holds their images", part.source.path);
}

Collection describeSet(const Parts &parts, const DataRequest &request) {
  std::map<Split, Parts> bySplit;
  for (const Part &part : parts)
    if (part.content)
      bySplit[part.name.split].push_back(part);
  Collection collection;
  for (const auto &[split, members] : bySplit)
    if (std::optional<SplitFiles> files = describeSplit(members, request, collection.notes))
      collection.splits[split] = *files;
  checkNothingIsLost(parts, collection);
  return collection;
}

bool holdTheSameData(const Collection &a, const Collection &b) {
  auto isSame = [](const auto &first, const auto &second) {
    if (first.first != second.first)
      return false;
    Samples x = first.second.read(), y = second.second.read();
    return x.labels == y.labels && x.pixels == y.pixels && x.reals == y.reals;
  };
  return std::ranges::equal(a.splits, b.splits, isSame);
}

/// Files that do not compete are one set, whatever their names. Others are grouped by name and
/// format.
Parts chooseSet(const std::string &path, const Parts &parts, const DataRequest &request) {
  if (haveDistinctSlots(parts))
    return parts;
  std::map<std::pair<std::string, Format>, Parts> groups;
  for (const Part &part : parts)
    if (part.content)
      groups[{part.name.set, part.source.format}].push_back(part);
  std::vector<Parts> sets;
  for (auto &[key, group] : groups) {
    for (const Part &part : parts)
      if (!part.content && part.name.set == key.first)
        group.push_back(part);
    if (std::ranges::any_of(group, &Part::hasImages) &&
        std::ranges::any_of(group, &Part::hasLabels))
      sets.push_back(group);
  }
  if (sets.empty())
    return parts;
  for (const Parts &other : llvm::drop_begin(sets))
    if (!holdTheSameData(describeSet(sets.front(), request), describeSet(other, request))) {
      std::string list;
      for (const Parts &set : sets)
        list += "\n  " + std::ranges::min(set, {}, [](const Part &part) {
                           return std::pair(!part.hasImages(), part.name.split != Split::Train);
                         }).source.path;
      fail("{} holds {} different data sets; give the folder or the training file of one:{}", path,
           sets.size(), list);
    }
  return sets.front();
}

std::vector<std::string> findClassNames(const std::vector<Source> &texts) {
  std::vector<std::string> names;
  for (const Source &text : texts)
    if (fs::path(text.name).filename() == "batches.meta.txt" && names.empty())
      for (RowReader rows(text); rows.next();)
        names.push_back(rows.text());
  return names;
}

} // namespace

Collection collect(const std::string &path, const DataRequest &request, Purpose purpose) {
  std::error_code error;
  std::vector<Source> sources =
      fs::is_directory(path, error) ? listFolder(path) : withCompanions(path, purpose);
  std::vector<std::string> files;
  for (const Source &source : sources)
    if (source.format != Format::Unknown && source.format != Format::Text)
      files.push_back(source.path);
  Inventory inventory = takeInventory(std::move(sources), request);
  for (const Part &part : inventory.parts)
    if (part.content)
      files.push_back(part.source.path);
  bool hasArrays = std::ranges::any_of(inventory.parts,
                                       [](const Part &part) { return part.content.has_value(); });
  bool hasImageArrays = std::ranges::any_of(inventory.parts, &Part::hasImages);
  // A lone picture beside a damaged data file is not the data set.
  bool expectsArrays = hasArrays || std::ranges::any_of(inventory.parts, [](const Part &part) {
                         return part.name.has("ubyte");
                       });
  if (!hasImageArrays && inventory.images.size() > expectsArrays) {
    Collection images = collectImageFolders(std::move(inventory.images), request, purpose);
    images.files = std::move(files);
    return images;
  }
  Collection collection = describeSet(chooseSet(path, inventory.parts, request), request);
  if (collection.splits.empty())
    fail("{}: found no IDX, CSV, .npy, .npz, CIFAR, PNG or JPEG files here", path);
  if (inventory.images.size() > 1)
    collection.notes.push_back(formatted("left out {} image files, such as {}",
                                         inventory.images.size(), inventory.images.front().path));
  collection.files = std::move(files);
  collection.classNames = findClassNames(inventory.texts);
  return collection;
}

} // namespace fusec::data
