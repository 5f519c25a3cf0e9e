#include "runtime/data/Collection.h"

#include "ir/support/Error.h"
#include "runtime/data/Rows.h"
#include "runtime/files/Files.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

namespace fusec::data {
namespace {

namespace fs = std::filesystem;

/// A file that holds, or by its name should hold, images or labels.
struct Entry {
  Source source;
  FileName name;
  std::optional<Content> content; ///< Nothing if it cannot be read: see source.fault.

  [[nodiscard]] bool hasImages() const { return content && content != Content::Labels; }
  [[nodiscard]] bool hasLabels() const { return content && content != Content::Images; }
  [[nodiscard]] bool isEmnist() const {
    return source.format != Format::Npy && FileName(fileName()).has("emnist");
  }
  [[nodiscard]] std::string fileName() const { return fs::path(source.path).filename(); }
};

using Entries = std::vector<Entry>;

struct Inventory {
  Entries entries;
  std::vector<Source> images, archives, foreign, classLists;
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
    FileName name(source.name, request.options);
    Format format = source.format;
    if (format == Format::Png || format == Format::Jpeg || format == Format::OtherImage ||
        name.suggestsImage())
      inventory.images.push_back(std::move(source));
    else if (format == Format::Zip || format == Format::Tar)
      inventory.archives.push_back(std::move(source));
    else if (format == Format::Foreign)
      inventory.foreign.push_back(std::move(source));
    else if (source.name.ends_with("label_names.txt") || source.name.ends_with("batches.meta.txt"))
      inventory.classLists.push_back(std::move(source));
    else if (auto content = inspect(source, request);
             name.split != Split::Unused && (content || name.suggestsData() || sources.size() == 1))
      inventory.entries.push_back({std::move(source), name, content});
  }
}

Inventory takeInventory(std::vector<Source> sources, const DataRequest &request) {
  Inventory inventory;
  auto setAside = [&](Source source, const std::string &fault) {
    source.fault = fault;
    inventory.entries.push_back({source, FileName(source.name, request.options)});
  };
  auto hasSplit = [&](const Source &file) {
    return FileName(file.name, request.options).split != Split::None;
  };
  auto hasArrays = [&] { return std::ranges::any_of(inventory.entries, &Entry::hasImages); };
  sortOut(std::move(sources), request, inventory);
  // Twice, for a download that is a zip archive around an .npz.
  for (int depth = 0; depth < 2; ++depth) {
    // An archive beside what was unpacked from it is left alone.
    bool isUnpacked = hasArrays() || llvm::any_of(inventory.foreign, hasSplit) ||
                      llvm::any_of(inventory.images, [](const Source &image) {
                        return image.name.find('/') != std::string::npos;
                      });
    for (const Source &archive : std::exchange(inventory.archives, {}))
      try {
        if (!isUnpacked || hasSplit(archive) || FileName(archive.name).extension == "npz")
          sortOut(listArchive(archive), request, inventory);
      } catch (const Error &error) {
        setAside(archive, causeOf(error));
      }
  }
  for (const Source &nested : inventory.archives)
    setAside(nested, nested.path + ": this archive lies inside two others; unpack them first");

  // Beside a set in another form, such files are usually a saved model.
  if (!hasArrays() && !inventory.foreign.empty() &&
      (inventory.images.size() < 2 ||
       (llvm::any_of(inventory.foreign, hasSplit) && llvm::none_of(inventory.images, hasSplit)))) {
    inventory.images.clear();
    std::ranges::sort(inventory.foreign, naturallyBefore, &Source::name);
    sortOut(convertInPython(std::exchange(inventory.foreign, {}), request), request, inventory);
  }
  for (const Source &other : inventory.foreign)
    setAside(other,
             other.path + ": it lies beside data in another format; use one format for all splits");
  return inventory;
}

/// The file, with the ones beside it that complete it: its labels and, for training, its test
/// split.
std::vector<Source> withCompanions(const fs::path &path, const DataOptions &options,
                                   Purpose purpose) {
  std::vector<Source> sources = {fileSource(path, path.filename())};
  FileName own(path.filename(), options);
  std::error_code error;
  if (!own.suggestsData())
    return sources;
  for (fs::path other : entriesOf(path.has_parent_path() ? path.parent_path() : ".")) {
    other = path.parent_path() / other.filename();
    FileName name(other.filename(), options);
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

/// Entries with the same slot compete for it. CIFAR's numbered batches each have their own.
auto slotOf(const Entry &entry) {
  std::string batch = entry.source.format == Format::Cifar ? entry.fileName() : "";
  return std::tuple(entry.name.split, entry.hasImages(), batch.substr(0, batch.find('.')));
}

bool haveDistinctSlots(const Entries &entries) {
  std::set<decltype(slotOf(entries.front()))> slots;
  return llvm::all_of(entries, [&](const Entry &entry) {
    return !entry.content || slots.insert(slotOf(entry)).second;
  });
}

/// Keeps one of each group of copies, such as a file and its .gz.
Entries withoutCopies(const Entries &entries) {
  Entries kept;
  for (const Entry &entry : entries) {
    auto twin =
        llvm::find_if(kept, [&](const Entry &other) { return slotOf(other) == slotOf(entry); });
    if (twin == kept.end())
      kept.push_back(entry);
    else if (!haveSameContent(twin->source, entry.source))
      fail("{} and {} both look like the same {}, but differ; remove one, or name the files "
           "x_train, y_train, x_test and y_test",
           twin->source.path, entry.source.path, entry.hasImages() ? "images" : "labels");
  }
  return kept;
}

StoredSamples readEntry(const Entry &entry, const DataRequest &request) {
  StoredSamples samples = (entry.source.format == Format::Text ? readStoredTable : readStoredArray)(
      entry.source, request);
  if (int64_t side = request.shape.width;
      entry.isEmnist() && entry.hasImages() && request.shape.height == side) {
    reorder(samples, {request.shape.size(), side * side, 1, side});
    samples.notes.push_back(entry.source.path +
                            ": EMNIST stores its images transposed; they are turned upright");
  }
  return samples;
}

StoredSamples readPair(const Entry &images, const Entry &labelled, const DataRequest &request) {
  StoredSamples labels = readEntry(labelled, request), samples = readEntry(images, request);
  // pandas heads a bare column with its number, which reads as one more label.
  if (labelled.source.format == Format::Text && labels.count == samples.count + 1 &&
      labels.classNames.empty() && labels.labels.front() == 0) {
    labels.labels.erase(labels.labels.begin());
    samples.notes.push_back(labelled.source.path + ": the 0 in the first row is taken as a header");
  }
  if (std::ssize(labels.labels) != samples.count)
    fail("{} has {} labels, but {} has {} images", labelled.source.path, labels.labels.size(),
         images.source.path, samples.count);
  samples.labels = std::move(labels.labels);
  samples.classNames = std::move(labels.classNames);
  return samples;
}

SplitFiles describeBatches(const Entries &entries, Names &notes) {
  std::vector<Source> batches;
  for (const Entry &entry : entries) {
    if (entry.source.format != Format::Cifar)
      fail("{} lies among CIFAR batches of the same split; move it away", entry.source.path);
    batches.push_back(entry.source);
  }
  std::ranges::sort(batches, naturallyBefore, &Source::path);
  std::string path =
      batches.size() == 1 ? batches[0].path : fs::path(batches[0].path).parent_path().string();
  if (const FileName &name = entries[0].name;
      name.isCifarBatch() && name.split == Split::Train && batches.size() < 5)
    notes.push_back(
        formatted("{}: found only {} of CIFAR-10's 5 training batches", path, batches.size()));
  return {path, path, [=](const DataRequest &request) {
            return StoredSamples{readCifar(batches, request), path};
          }};
}

/// Nothing if there are no images. `given` are the readable entries of one split.
std::optional<SplitFiles> describeSplit(const Entries &given, Names &notes) {
  Entries entries = withoutCopies(given);
  if (llvm::any_of(entries,
                   [](const Entry &entry) { return entry.source.format == Format::Cifar; }))
    return describeBatches(entries, notes);
  auto images = std::ranges::find_if(entries, &Entry::hasImages);
  auto labels = std::ranges::find_if(entries, &Entry::hasLabels);
  if (images == entries.end())
    return std::nullopt;
  if (labels == entries.end() || images->hasLabels())
    return SplitFiles{images->source.path, images->hasLabels() ? images->source.path : "",
                      std::bind_front(readEntry, *images)};
  return SplitFiles{images->source.path, labels->source.path,
                    std::bind_front(readPair, *images, *labels)};
}

fs::path folderOf(const Entry &entry) { return fs::path(entry.source.name).parent_path(); }

/// Each file is a class, or each folder.
StoredSamples readClassFiles(const Entries &entries, bool byFolder, const DataRequest &request) {
  StoredSamples all{{request.shape}, fs::path(entries[0].source.path).parent_path()};
  PixelReader pixels(all, all.path);
  Names names;
  for (const Entry &entry : entries) {
    StoredSamples some = readEntry(entry, request);
    pixels.addBytes({reinterpret_cast<const char *>(some.pixels.data()), some.pixels.size()});
    llvm::for_each(some.reals, [&](float value) { pixels.add(value); });
    std::string name =
        llvm::StringRef(entry.fileName()).rsplit("." + entry.name.extension).first.str();
    if (FileName own(name, request.options); own.split != Split::None && !own.set.empty())
      name = own.set; // As in cat_train.npy.
    names.resize(all.count += some.count, byFolder ? folderOf(entry).filename().string() : name);
    all.isUint16 = some.isUint16;
  }
  setNamedLabels(all, names);
  all.notes.push_back(
      formatted("{} has no labels, so each {} is a class", all.path, byFolder ? "folder" : "file"));
  return all;
}

Collection describeClassFiles(const std::string &path, const Entries &entries,
                              const DataRequest &request) {
  std::map<Split, Entries> bySplit;
  for (const Entry &entry : entries) {
    FileName own(entry.fileName(), request.options), folder(folderOf(entry), request.options);
    if (entry.content) // "train.npy" is a class like any other.
      bySplit[own.set.empty() ? folder.split : entry.name.split].push_back(entry);
    else if (entry.name.extension ==
             llvm::find_if(entries, std::mem_fn(&Entry::hasImages))->name.extension)
      fail("{}", entry.source.fault);
  }
  Collection collection;
  const Entries &first = bySplit.begin()->second;
  bool byFolder = folderOf(first.front()) != folderOf(first.back());
  for (const auto &[split, files] : bySplit)
    collection.splits[split] = {path, path, std::bind_front(readClassFiles, files, byFolder)};
  return collection;
}

/// An unreadable file matters unless the set is whole without it.
void checkNothingIsLost(const Entries &entries, const Collection &collection) {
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
  for (const Entry &entry : entries)
    if (entry.content)
      sets.insert(entry.name.set);
  for (const Entry &entry : entries)
    if (!entry.content && (entry.name.isCifarBatch() || collection.splits.empty() ||
                           (sets.contains(entry.name.set) && isNeeded(entry.name.split))))
      fail("{}", entry.source.fault);
  for (const Entry &entry : entries)
    if (entry.content && !collection.splits.contains(entry.name.split) &&
        isNeeded(entry.name.split))
      fail("{} holds labels, but no file beside it holds their images", entry.source.path);
}

Collection describeSet(const Entries &entries) {
  std::map<Split, Entries> bySplit;
  for (const Entry &entry : entries)
    if (entry.content)
      bySplit[entry.name.split].push_back(entry);
  Collection collection;
  for (const auto &[split, members] : bySplit)
    if (std::optional<SplitFiles> files = describeSplit(members, collection.notes))
      collection.splits[split] = *files;
  checkNothingIsLost(entries, collection);
  collection.isNumberedFromOne = llvm::any_of(
      entries, [](const Entry &entry) { return entry.isEmnist() && entry.name.has("letters"); });
  return collection;
}

bool holdTheSameData(const Entries &a, const Entries &b, const DataRequest &request) {
  auto contentOf = [&](const auto &split) {
    Samples samples = scaledAlone(split.second.readStored(request), request);
    return std::tuple(split.first, samples.labels, samples.pixels, samples.reals);
  };
  return std::ranges::equal(describeSet(a).splits, describeSet(b).splits, {}, contentOf, contentOf);
}

/// Files that do not compete are one set, whatever their names. Others are grouped by name and
/// format.
Entries chooseSet(const std::string &path, const Entries &entries, const DataRequest &request) {
  if (haveDistinctSlots(entries))
    return entries;
  std::map<std::pair<std::string, Format>, Entries> groups;
  for (const Entry &entry : entries)
    if (entry.content)
      groups[{entry.name.set, entry.source.format}].push_back(entry);
  std::vector<Entries> sets;
  for (auto &[key, group] : groups) {
    for (const Entry &entry : entries)
      if (!entry.content && entry.name.set == key.first)
        group.push_back(entry);
    if (std::ranges::any_of(group, &Entry::hasImages) &&
        std::ranges::any_of(group, &Entry::hasLabels))
      sets.push_back(group);
  }
  if (sets.empty())
    return entries;
  for (const Entries &other : llvm::drop_begin(sets))
    if (!holdTheSameData(sets.front(), other, request)) {
      std::string list;
      for (const Entries &set : sets)
        list += "\n  " + std::ranges::min(set, {}, [](const Entry &entry) {
                           return std::pair(!entry.hasImages(), entry.name.split != Split::Train);
                         }).source.path;
      fail("{} holds {} different data sets; give the folder or the training file of one:{}", path,
           sets.size(), list);
    }
  return sets.front();
}

/// CIFAR-100 has two lists.
Names findClassNames(const std::vector<Source> &lists, int64_t classes) {
  Names names;
  for (const Source &list : lists)
    if (std::ssize(names) != classes) {
      names.clear();
      for (RowReader rows(list); rows.next();)
        names.push_back(rows.text());
    }
  return names;
}

Collection describeInventory(const std::string &path, Inventory &inventory,
                             const DataRequest &request, Purpose purpose) {
  const Entries &entries = inventory.entries;
  // A lone picture beside a damaged data file is not the data set.
  bool expectsArrays = llvm::any_of(
      entries, [](const Entry &entry) { return entry.content || entry.name.has("ubyte"); });
  if (std::ranges::none_of(entries, &Entry::hasImages) && inventory.images.size() > expectsArrays)
    return collectImageFolders(std::move(inventory.images), request, purpose);
  bool areClasses = !haveDistinctSlots(entries) && llvm::none_of(entries, [](const Entry &entry) {
    return entry.hasLabels() || FileName(entry.fileName()).role != Role::None;
  });
  Collection collection = areClasses ? describeClassFiles(path, entries, request)
                                     : describeSet(chooseSet(path, entries, request));
  if (collection.splits.empty())
    fail("{}: found no IDX, CSV, NumPy, CIFAR, Parquet, HDF5 or image files here", path);
  if (inventory.images.size() > 1)
    collection.notes.push_back(formatted("left out {} image files, such as {}",
                                         inventory.images.size(), inventory.images.front().path));
  return collection;
}

} // namespace

Collection collect(const std::string &path, const DataRequest &request, Purpose purpose) {
  std::error_code error;
  std::vector<Source> sources = fs::is_directory(path, error)
                                    ? listFolder(path)
                                    : withCompanions(path, request.options, purpose);
  Names files;
  for (const Source &source : sources)
    if (source.format != Format::Unknown && source.format != Format::Text)
      files.push_back(source.path);
  Inventory inventory = takeInventory(std::move(sources), request);
  Collection collection = describeInventory(path, inventory, request, purpose);
  for (auto &split : collection.splits)
    split.second.request = request;
  for (const Entry &entry : inventory.entries)
    if (entry.content)
      files.push_back(entry.source.path);
  collection.files = std::move(files);
  collection.classNames = findClassNames(inventory.classLists, request.classes);
  return collection;
}

} // namespace fusec::data
