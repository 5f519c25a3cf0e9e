// Finds splits and classes in the folders that image files lie in.
#include "ir/support/Error.h"
#include "runtime/data/Collection.h"

#include <algorithm>
#include <filesystem>
#include <set>

namespace fusec::data {
namespace {

struct Image {
  Source source;
  std::vector<std::string> folders; ///< Those that have not been accounted for, outermost first.
  std::string fileName;
};

using Images = std::vector<Image>;

std::set<std::string> outerFolders(const Images &images) {
  std::set<std::string> names;
  for (const Image &image : images)
    if (!image.folders.empty())
      names.insert(image.folders.front());
  return names;
}

Split splitOfFolder(const std::string &name) { return FileName(name).split; }

bool isLoose(const Image &image) { return image.folders.empty(); }

/// Images beside the folders, such as a preview, belong to no class.
void leaveOutLoose(Images &images, std::vector<std::string> &notes) {
  if (auto loose = std::ranges::find_if(images, isLoose); loose != images.end())
    notes.push_back(formatted("left out the images that lie in no class folder ({}), such as {}",
                              std::ranges::count_if(images, isLoose), loose->source.path));
  std::erase_if(images, isLoose);
}

/// Passes folders that only wrap others, as in "archive/seg_train/seg_train/forest".
void unwrap(Images &images, Split &split, std::vector<std::string> &notes) {
  for (auto names = outerFolders(images); names.size() == 1; names = outerFolders(images)) {
    Split named = splitOfFolder(*names.begin());
    if (named == Split::None &&
        std::ranges::none_of(images, [](const Image &image) { return image.folders.size() > 1; }))
      return;
    split = named == Split::None ? split : named;
    leaveOutLoose(images, notes);
    for (Image &image : images)
      image.folders.erase(image.folders.begin());
  }
}

/// "train" may also be a class among many, as in CIFAR-100.
bool areSplits(const std::set<std::string> &folders) {
  std::multiset<Split> splits;
  for (const std::string &name : folders)
    splits.insert(splitOfFolder(name));
  return splits.contains(Split::Train) &&
         splits.size() - splits.count(Split::None) > splits.count(Split::Train);
}

/// The path up to the folders that are left.
std::string baseOf(const Image &image) {
  std::filesystem::path base = image.source.path;
  for (size_t i = 0; i <= image.folders.size(); ++i)
    base = base.parent_path();
  return base.empty() ? "." : base;
}

Samples readSplit(const Images &images, ImageShape shape, Misfit misfit, bool isLabelled) {
  std::vector<const Source *> files;
  for (const Image &image : images)
    files.push_back(&image.source);
  Samples samples = readImages(files, shape, misfit);
  if (!isLabelled)
    return samples;
  std::set<std::string> classes = outerFolders(images);
  samples.classNames.assign(classes.begin(), classes.end());
  for (const Image &image : images)
    samples.labels.push_back(
        static_cast<int32_t>(std::ranges::lower_bound(samples.classNames, image.folders.front()) -
                             samples.classNames.begin()));
  return samples;
}

SplitFiles describeSplit(Images images, ImageShape shape, Purpose purpose,
                         std::vector<std::string> &notes) {
  // Whatever is given for prediction is classified, with labels only if each image has one.
  bool isLabelled = purpose == Purpose::Training ? !outerFolders(images).empty()
                                                 : std::ranges::none_of(images, isLoose);
  if (isLabelled)
    leaveOutLoose(images, notes);
  // Files are usually numbered across the classes, and this restores their original order.
  std::ranges::stable_sort(images, naturallyBefore, &Image::fileName);
  std::string base = baseOf(images.front());
  Misfit misfit = purpose == Purpose::Training ? Misfit::Refuse : Misfit::Adapt;
  return {base, isLabelled ? base : "", [images = std::move(images), shape, misfit, isLabelled] {
            return readSplit(images, shape, misfit, isLabelled);
          }};
}

} // namespace

Collection collectImageFolders(std::vector<Source> files, const DataRequest &request,
                               Purpose purpose) {
  Images images;
  for (Source &file : files) {
    std::filesystem::path name = std::filesystem::path(file.name).lexically_normal(),
                          folder = name.parent_path();
    images.push_back({std::move(file), {folder.begin(), folder.end()}, name.filename()});
  }
  Collection collection;
  Split split = Split::None;
  unwrap(images, split, collection.notes);
  std::set<std::string> folders = outerFolders(images);
  if (!areSplits(folders)) {
    collection.splits[split] =
        describeSplit(std::move(images), request.shape, purpose, collection.notes);
    return collection;
  }
  for (const std::string &folder : folders) {
    Images inside;
    std::ranges::copy_if(images, std::back_inserter(inside), [&](const Image &image) {
      return !image.folders.empty() && image.folders.front() == folder;
    });
    split = splitOfFolder(folder);
    if (split == Split::None) {
      collection.notes.push_back(formatted("left out {}/{}, which is not named as a split",
                                           baseOf(inside.front()), folder));
      continue;
    }
    unwrap(inside, split, collection.notes);
    if (collection.splits.contains(split))
      fail("{} and {} are named as the same split; move one of them away",
           collection.splits[split].imagesPath, baseOf(inside.front()));
    collection.splits[split] =
        describeSplit(std::move(inside), request.shape, purpose, collection.notes);
  }
  return collection;
}

} // namespace fusec::data
