// The classes of image files where other files give them: tables, or WebDataset's .cls files.
#include "runtime/data/Collection.h"
#include "runtime/data/Table.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>

namespace fusec::data {
namespace {

namespace fs = std::filesystem;

/// "2.0" and "2" are one class.
std::string labelText(std::string_view cell) {
  std::optional<double> number = parseNumber(cell);
  return number && *number == std::floor(*number) ? formatted("{:.0f}", *number)
                                                  : std::string(cell);
}

/// WebDataset's key: a path up to the first dot in the file's name.
std::string sampleKey(const std::string &name) {
  return name.substr(0, name.find('.', name.rfind('/') + 1));
}

std::vector<ListedImage> readSidecars(const std::vector<Source> &images,
                                      const std::vector<Source> &files) {
  std::map<std::string, const Source *> sidecars;
  for (const Source &file : files)
    if (file.name.ends_with(".cls"))
      sidecars[sampleKey(file.name)] = &file;
  std::vector<ListedImage> listed(sidecars.empty() ? 0 : images.size());
  std::set<std::string> seen;
  for (auto [image, entry] : llvm::zip(images, listed)) {
    auto sidecar = sidecars.find(sampleKey(image.name));
    if (sidecar == sidecars.end())
      continue;
    if (!seen.insert(sidecar->first).second)
      fail("{}: this sample has several images, but the model takes one", image.path);
    const Source &file = *sidecar->second;
    if (!file.fault.empty())
      fail("{}", file.fault);
    entry.label = labelText(llvm::StringRef(file.open().take()).trim());
    entry.labelsPath = fs::path(file.path).parent_path();
  }
  for (const auto &[key, file] : sidecars)
    if (!seen.empty() && !seen.contains(key))
      fail("{}: this label has no image", file->path);
  return seen.empty() ? std::vector<ListedImage>() : listed;
}

/// Finds images by their names, with or without folders and extension.
class ImageIndex {
public:
  ImageIndex(const std::vector<Source> &images, const DataOptions &options)
      : images(images), options(options) {
    for (size_t i = 0; i < images.size(); ++i)
      byStem.emplace(fs::path(images[i].name).stem(), i);
  }

  /// Among those of one name, the one in `split`.
  [[nodiscard]] std::optional<size_t> find(std::string name, Split split) const {
    std::ranges::replace(name, '\\', '/');
    fs::path wanted = name;
    bool hasExtension = FileName(name).suggestsImage();
    // The table may know more of a path than lies below the set's folder, or less.
    auto sharedParts = [&](const fs::path &path) {
      fs::path own = hasExtension ? path : fs::path(path).replace_extension();
      std::vector<fs::path> ours(own.begin(), own.end()), theirs(wanted.begin(), wanted.end());
      return std::ranges::mismatch(llvm::reverse(ours), llvm::reverse(theirs)).in1 - ours.rbegin();
    };
    std::optional<size_t> best;
    std::pair<int64_t, bool> bestFit = {1, false};
    bool isTie = false;
    for (const auto &[stem, i] :
         llvm::make_range(byStem.equal_range(hasExtension ? wanted.stem() : wanted.filename()))) {
      fs::path path = images[i].name;
      std::pair<int64_t, bool> fit = {sharedParts(path),
                                      FileName(path.parent_path(), options).split == split};
      if (fit >= bestFit) {
        isTie = best && fit == bestFit;
        best = i;
        bestFit = fit;
      }
    }
    return isTie ? std::nullopt : best;
  }

private:
  const std::vector<Source> &images;
  const DataOptions &options;
  std::multimap<std::string, size_t> byStem;
};

/// A table with a column that names the images.
struct ImageList : Table {
  std::string path;
  Split split = Split::None;
  std::vector<Names> columns;
  size_t keyColumn = 0;
  std::vector<std::optional<size_t>> images; ///< Of each row.
};

std::optional<ImageList> readImageList(const Source &file, const ImageIndex &index,
                                       size_t imageCount, const DataOptions &options) {
  FileName name(file.name, options);
  // A competition's sample submission has made-up labels for the test images.
  if (file.format != Format::Text || name.extension == "cls" || name.has("submission"))
    return std::nullopt;
  ImageList list{findHeader(file), file.path, name.split};
  list.columns.resize(list.width);
  RowReader rows(file);
  for (int64_t row = -list.rowsBefore; rows.next(); ++row)
    if (const Cells &cells = rows.fields(list.separator); row >= 0 && !isComment(rows))
      for (size_t i = 0; i < list.width; ++i)
        list.columns[i].emplace_back(i < cells.size() ? cells[i] : "");

  auto find = [&](const std::string &cell) {
    return index.find(cell, list.split == Split::None ? Split::Train : list.split);
  };
  std::pair<size_t, bool> best = {0, false};
  for (size_t i = 0; i < list.width; ++i) {
    std::set<std::optional<size_t>> named = {std::nullopt};
    for (const std::string &cell : list.columns[i])
      named.insert(find(cell));
    // Row numbers also match files that are numbered.
    std::pair fit = {named.size() - 1, !isIndexName(list.header[i]) ||
                                           lettersAndDigits(list.header[i]).ends_with("id")};
    if (fit > best)
      best = fit, list.keyColumn = i;
  }
  if (best.first == 0 || 2 * best.first < std::min(imageCount, list.columns[0].size()))
    return std::nullopt;
  if (find(list.header[list.keyColumn])) { // There is no header.
    for (auto [column, cell] : llvm::zip(list.columns, list.header))
      column.insert(column.begin(), cell);
    list.header = numbersAsNames(list.width, 1);
  }
  llvm::transform(list.columns[list.keyColumn], std::back_inserter(list.images), find);
  return list;
}

/// The names of the folders that the listed images lie in, at each depth.
std::vector<Names> foldersOf(const ImageList &list, const std::vector<Source> &images) {
  std::vector<Names> levels;
  for (size_t row = 0; row < list.images.size(); ++row) {
    size_t level = 0;
    if (std::optional<size_t> image = list.images[row])
      for (const fs::path &folder : fs::path(images[*image].name).parent_path()) {
        levels.resize(std::max(levels.size(), level + 1), Names(list.images.size()));
        levels[level++][row] = folder;
      }
  }
  return levels;
}

Names distinct(const Names &names) {
  std::set<std::string> set(names.begin(), names.end());
  set.erase("");
  return {set.begin(), set.end()};
}

bool groupAlike(const Names &folders, const Names &labels) {
  std::set<std::pair<std::string, std::string>> pairs;
  std::set<std::string> used;
  for (auto [folder, label] : llvm::zip(folders, labels))
    if (!folder.empty())
      pairs.emplace(folder, label), used.insert(label);
  return pairs.size() == distinct(folders).size() && pairs.size() == used.size();
}

/// Nothing if the table has no labels, or leaves them to the folders.
std::optional<size_t> chooseLabelColumn(const ImageList &list, const std::vector<Source> &images,
                                        const DataRequest &request) {
  std::vector<size_t> others;
  Names otherNames;
  for (size_t i = 0; i < list.width; ++i)
    if (i != list.keyColumn && !isIndexName(list.header[i]) && !isSplitName(list.header[i])) {
      others.push_back(i);
      otherNames.push_back(list.header[i]);
    }
  const std::string &stated = request.options.labelColumn;
  if (auto column = list.findColumn(stated.empty() ? request.trainedOptions.labelColumn : stated))
    return column;
  if (others.empty() || (!stated.empty() && list.split > Split::Train))
    return std::nullopt;
  if (!stated.empty())
    fail("{}: there is no column '{}'{}", list.path, stated, suggestion(stated, list.header));

  auto couldBeClasses = [&](const Names &names) {
    return std::ssize(names) > 1 && std::ssize(names) <= request.classes;
  };
  std::optional<size_t> column = others.size() == 1 ? others[0] : list.namedLabelColumn();
  auto isClassColumn = [&](size_t i) { return couldBeClasses(distinct(list.columns[i])); };
  for (const Names &folders : foldersOf(list, images)) {
    Names names = distinct(folders);
    auto isSplit = [&](auto &name) { return FileName(name, request.options).split != Split::None; };
    if (!couldBeClasses(names) || areParts(names) || llvm::all_of(names, isSplit))
      continue;
    if (llvm::none_of(others, isClassColumn) ||
        llvm::any_of(others, [&](size_t i) { return groupAlike(folders, list.columns[i]); }))
      return std::nullopt;
    fail("{}: the classes could be in this table or be the folders {}; give --label-column one of "
         "{}, or 'folder'",
         list.path, listNames(names), listNames(otherNames));
  }
  if (!column && list.split <= Split::Train && llvm::any_of(others, isClassColumn))
    fail("{}: give --label-column the column with the classes of these images, one of {}",
         list.path, listNames(otherNames));
  return column;
}

} // namespace

bool namesImages(const Source &table, const std::vector<Source> &images,
                 const DataOptions &options) {
  return readImageList(table, ImageIndex(images, options), images.size(), options).has_value();
}

std::vector<Source> findNamedImages(const Names &cells, const std::vector<Source> &images,
                                    Split split, const DataOptions &options,
                                    const std::string &path) {
  ImageIndex index(images, options);
  std::vector<Source> found;
  Names strays;
  for (const std::string &cell : cells)
    if (std::optional<size_t> image = index.find(cell, split))
      found.push_back(images[*image]);
    else
      strays.push_back(cell);
  if (strays.size() > found.size())
    return {};
  if (!strays.empty())
    fail("{}: there is no image, or more than one, for {}", path, listNames(strays));
  return found;
}

std::vector<ListedImage> readImageLabels(const std::vector<Source> &images,
                                         const std::vector<Source> &labelFiles,
                                         const DataRequest &request, Purpose purpose,
                                         Names &notes) {
  const std::string &stated = request.options.labelColumn;
  if (labelFiles.empty() || request.classes == 0 ||
      (stated.empty() ? request.trainedOptions.labelColumn : stated) == "folder")
    return {};
  if (std::vector<ListedImage> listed = readSidecars(images, labelFiles); !listed.empty())
    return listed;
  ImageIndex index(images, request.options);
  std::vector<ListedImage> listed(images.size());
  std::set<size_t> named;
  std::string stray; // About a row without an image.
  for (const Source &file : labelFiles) {
    std::optional<ImageList> list = readImageList(file, index, images.size(), request.options);
    if (!list)
      continue;
    std::optional<size_t> labels = chooseLabelColumn(*list, images, request);
    auto splits = llvm::find_if(list->header, isSplitName);
    const Names &keys = list->columns[list->keyColumn];
    for (size_t row = 0; row < keys.size(); ++row) {
      std::optional<size_t> image = list->images[row];
      if (!image)
        continue;
      ListedImage &entry = listed[*image];
      named.insert(*image);
      Split split =
          splits == list->header.end()
              ? list->split
              : FileName(list->columns[splits - list->header.begin()][row], request.options).split;
      std::string label = labels ? labelText(list->columns[*labels][row]) : "";
      if (!label.empty() && !entry.label.empty() && entry.label != label)
        fail("{}: {} has two classes, '{}' and '{}'", file.path, keys[row], entry.label, label);
      if (labels && split != Split::None && entry.split != Split::None && entry.split != split)
        fail("{}: {} is in two splits", file.path, keys[row]);
      entry.split = split == Split::None ? entry.split : split;
      if (!label.empty())
        entry.label = label, entry.labelsPath = file.path;
    }
    if (auto absent = llvm::find(list->images, std::nullopt);
        labels && absent != list->images.end())
      stray = formatted("{}: there is no image, or more than one, for {} of its rows, such as '{}'",
                        file.path, llvm::count(list->images, std::nullopt),
                        keys[absent - list->images.begin()]);
  }
  // A table may describe more than was downloaded. With images left over, a name is misspelt.
  if (!stray.empty() && named.size() < images.size() && purpose == Purpose::Training)
    fail("{}", stray);
  if (!stray.empty())
    notes.push_back(stray);
  bool hasLabels = llvm::any_of(listed, [](auto &entry) { return !entry.label.empty(); });
  return hasLabels ? listed : std::vector<ListedImage>();
}

} // namespace fusec::data
