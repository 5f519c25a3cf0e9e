// Finds splits and classes in the folders that image files lie in.
#include "runtime/data/Collection.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <regex>

namespace fusec::data {
namespace {

struct Image {
  Source source;
  Names folders; ///< Those that have not been accounted for, outermost first.
  std::string fileName;
  ListedImage listed;
};

using Images = std::vector<Image>;
using Folders = std::set<std::string>;

Folders foldersAt(const Images &images, size_t level = 0) {
  Folders names;
  for (const Image &image : images)
    if (level < image.folders.size())
      names.insert(image.folders[level]);
  return names;
}

Images within(Images images, const std::string &folder) {
  std::erase_if(images, [&](const Image &image) {
    return image.folders.empty() || image.folders[0] != folder;
  });
  return images;
}

bool isLoose(const Image &image) { return image.folders.empty(); }

/// Images beside the folders, such as a preview, belong to no class.
void leaveOutLoose(Images &images, Names &notes) {
  if (auto loose = std::ranges::find_if(images, isLoose); loose != images.end())
    note(notes, "left out the images that lie in no class folder ({}), such as {}",
         std::ranges::count_if(images, isLoose), loose->source.path);
  std::erase_if(images, isLoose);
}

/// Passes folders that only wrap others, as in "archive/seg_train/seg_train/forest".
void unwrap(Images &images, Split &split, const DataOptions &options, Names &notes) {
  for (Folders names = foldersAt(images); names.size() == 1; names = foldersAt(images)) {
    Split named = FileName(*names.begin(), options).split;
    if (named == Split::None && foldersAt(images, 1).empty())
      return;
    split = named == Split::None ? split : named;
    leaveOutLoose(images, notes);
    for (Image &image : images)
      image.folders.erase(image.folders.begin());
  }
}

/// "train" may also be a class among many, as in CIFAR-100. Then it has no classes inside.
bool areSplits(const Images &images, size_t level, const DataRequest &request) {
  Folders folders = foldersAt(images, level), inner;
  std::multiset<Split> splits;
  for (const std::string &name : folders)
    if (*splits.insert(FileName(name, request.options).split) == Split::Train && level == 0)
      inner = foldersAt(within(images, name), 1);
  return splits.contains(Split::Train) &&
         (splits.size() - splits.count(Split::None) > splits.count(Split::Train) ||
          (inner.size() > 1 &&
           (std::ssize(inner) == request.classes || std::ssize(folders) != request.classes)));
}

/// The path up to the folders that are left.
std::string baseOf(const Image &image) {
  std::filesystem::path base = image.source.path;
  for (size_t i = 0; i <= image.folders.size(); ++i)
    base = base.parent_path();
  return base.empty() ? "." : base;
}

SplitFiles describeImageSplit(Images images, const DataRequest &request, Purpose purpose,
                              Names &notes) {
  // Whatever is given for prediction is classified, with labels only if each image has one.
  bool isLabelled = purpose == Purpose::Training ? !foldersAt(images).empty()
                                                 : std::ranges::none_of(images, isLoose);
  if (isLabelled)
    leaveOutLoose(images, notes);
  // Files are usually numbered across the classes, and this restores their original order.
  std::ranges::stable_sort(images, naturallyBefore, &Image::fileName);
  std::string base = baseOf(images.front());
  if (Folders names = foldersAt(images); purpose == Purpose::Training && request.classes > 0)
    checkAreNotParts({names.begin(), names.end()}, base, request.options);
  std::vector<Source> files;
  Names classes;
  for (Image &image : images) {
    files.push_back(std::move(image.source));
    if (isLabelled)
      classes.push_back(image.folders.front());
  }
  return {base, isLabelled ? base : "", std::bind_front(readImages, std::move(files), classes)};
}

/// Where files give the classes, folders give at most the splits.
Collection collectListedImages(Images images, const DataOptions &options, Purpose purpose,
                               Names notes) {
  std::ranges::stable_sort(images, naturallyBefore, &Image::fileName);
  std::map<Split, Images> labelled, unlabelled;
  for (Image &image : images) {
    Split split = image.listed.split;
    if (split == Split::None)
      split = FileName(std::filesystem::path(image.source.name).parent_path(), options).split;
    (image.listed.label.empty() ? unlabelled : labelled)[split].push_back(std::move(image));
  }
  for (auto &[split, some] : unlabelled)
    if (!labelled.contains(split) && (split != Split::None || labelled.empty()))
      labelled[split] = std::move(some);
    else if (purpose == Purpose::Prediction && !labelled.contains(Split::Test))
      labelled[Split::Test] = std::move(some);
    else
      note(notes, "left out the images that have no label ({}), such as {}", some.size(),
           some.front().source.path);
  Collection collection{.notes = std::move(notes)};
  for (auto &[split, some] : labelled) {
    std::vector<Source> files;
    Names classes;
    for (const Image &image : some) {
      files.push_back(image.source);
      if (!image.listed.label.empty())
        classes.push_back(image.listed.label);
    }
    std::filesystem::path folder = some.front().source.path;
    while (llvm::any_of(
               files,
               [&](const Source &file) { return !file.path.starts_with(folder.string() + "/"); }) &&
           folder.has_relative_path())
      folder = folder.parent_path();
    collection.splits[split] = {folder, some.front().listed.labelsPath,
                                std::bind_front(readImages, std::move(files), classes)};
  }
  return collection;
}

Collection collectImageFolders(Images images, const DataRequest &request, Purpose purpose) {
  Collection collection;
  Split split = Split::None;
  unwrap(images, split, request.options, collection.notes);
  Folders folders = foldersAt(images), inner = foldersAt(images, 1);
  bool mayHoldSplits = request.options.trainSplit != ".";
  if (mayHoldSplits && !areSplits(images, 0, request) && areSplits(images, 1, request))
    for (Image &image : images)
      if (image.folders.size() > 1) // As in cat/train/1.png.
        std::swap(image.folders[0], image.folders[1]);
  if (!mayHoldSplits || !areSplits(images, 0, request)) {
    auto isInLast = [&](const std::string &name) {
      return foldersAt(within(images, *folders.rbegin()), 1).contains(name);
    };
    if (mayHoldSplits && purpose == Purpose::Training && split == Split::None &&
        folders.size() > 1 && std::ssize(inner) == request.classes &&
        llvm::any_of(foldersAt(within(images, *folders.begin()), 1), isInLast))
      fail("{}: '{}' and '{}' could be classes, or splits with the classes inside; name the splits "
           "with --train-split and --test-split, or give '--train-split .' if they are classes",
           baseOf(images.front()), *folders.begin(), *folders.rbegin());
    if (purpose == Purpose::Training && request.classes > 1 && folders.size() == 1)
      fail("{}: all images are in the one folder '{}', and no table beside it names them; training "
           "needs a folder for each class, or a CSV file of file names and labels",
           baseOf(images.front()), *folders.begin());
    collection.splits[split] =
        describeImageSplit(std::move(images), request, purpose, collection.notes);
    return collection;
  }
  std::map<Split, Folders> classes;
  for (const std::string &folder : foldersAt(images)) {
    Images inside = within(images, folder);
    split = FileName(folder, request.options).split;
    if (split == Split::None || split == Split::Unused) {
      note(collection.notes,
           "left out {}/{}, which is not named as a split; --test-split can name it",
           baseOf(inside.front()), folder);
      continue;
    }
    unwrap(inside, split, request.options, collection.notes);
    if (collection.splits.contains(split))
      fail("{} and {} are named as the same split; choose one with --train-split or --test-split",
           collection.splits[split].imagesPath, baseOf(inside.front()));
    classes[split] = foldersAt(inside);
    collection.splits[split] =
        describeImageSplit(std::move(inside), request, purpose, collection.notes);
  }
  for (auto &[other, names] : classes) // As in test/images/1.png.
    if (names.size() == 1 && !classes[Split::Train].contains(*names.begin()))
      collection.splits[other].labelsPath.clear();
  return collection;
}

} // namespace

Collection collectImageFiles(std::vector<Source> files, const std::vector<Source> &labelFiles,
                             const DataRequest &request, Purpose purpose) {
  Names notes;
  std::vector<ListedImage> listed = readImageLabels(files, labelFiles, request, purpose, notes);
  Images images;
  for (Source &file : files) {
    std::filesystem::path name = std::filesystem::path(file.name).lexically_normal(),
                          folder = name.parent_path();
    images.push_back({std::move(file),
                      {folder.begin(), folder.end()},
                      name.filename(),
                      listed.empty() ? ListedImage() : listed[images.size()]});
  }
  return listed.empty() ? collectImageFolders(std::move(images), request, purpose)
                        : collectListedImages(std::move(images), request.options, purpose, notes);
}

bool areParts(const Names &names) {
  static const std::regex part(
      R"((^|[^a-z])(part|shard|chunk|batch|fold|images|data)[-_ ]?\d|(^|[-_])\d{3,}\.(tar|tgz|zip))",
      std::regex::icase);
  return names.size() > 1 &&
         llvm::all_of(names, [](const std::string &name) { return std::regex_search(name, part); });
}

void checkAreNotParts(const Names &classes, const std::string &path, const DataOptions &options) {
  if (options.labelColumn != "folder" && areParts(classes))
    fail("{}: {} are named as parts of one set, and nothing gives its labels; join them, add a "
         "table of file names and labels, or give '--label-column folder' if they are classes",
         path, listNames(classes));
}

} // namespace fusec::data
