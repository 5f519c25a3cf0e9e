#include "test/unit/DataFiles.h"

#include <set>

namespace fusec::datatest {
namespace {

const std::string images = "train-images-idx3-ubyte", labels = "train-labels-idx1-ubyte";

Files mapped(const Files &files,
             const std::function<Files(std::string, const std::string &)> &change) {
  Files result;
  for (const auto &[name, content] : files)
    result.merge(change(name, content));
  return result;
}

Files gzipped(const Files &files) {
  return mapped(files, [](const std::string &name, const std::string &bytes) {
    return Files{{name + ".gz", gzip(bytes)}};
  });
}

Files npyFiles(const std::string &type, const std::string &sample,
               const std::function<std::string(const Samples &)> &data) {
  Files files;
  for (const auto &[name, split] : {std::pair{"train", trainSplit}, {"test", testSplit}}) {
    files[formatted("x_{}.npy", name)] =
        npy(type, formatted("{}, {}", split.count, sample), data(split));
    files[formatted("y_{}.npy", name)] =
        npy("<i8", formatted("{},", split.count), packed<int64_t>(split.labels));
  }
  return files;
}

template <typename T> Files npyFiles(const std::string &type, double scale = 1, double offset = 0) {
  return npyFiles(type, "4, 6",
                  [&](const Samples &s) { return packed<T>(s.pixels, scale, offset); });
}

TEST(Dataset, IdxInItsUsualLayouts) {
  Files dotted = mapped(idxFiles(), [](std::string name, const std::string &bytes) {
    return Files{{name.replace(name.find("-idx"), 1, "."), bytes}};
  });
  Files nested = mapped(idxFiles(), [](const std::string &name, const std::string &bytes) {
    return Files{{name + "/" + name, bytes}};
  });
  std::string whole = idxImages(trainSplit);
  expectTheSet({{"plain", idxFiles()},
                {"gzip", gzipped(idxFiles())},
                {"gzip twice", idxFiles() + Files{{images, gzip(gzip(whole))}}},
                {"gzip in members",
                 idxFiles() + Files{{images, gzip(whole.substr(0, 50)) + gzip(whole.substr(50))}}},
                {"Kaggle", dotted + nested},
                {"torchvision", idxFiles("MNIST/raw/") + gzipped(idxFiles("MNIST/raw/"))},
                {"clutter", idxFiles() + Files{{"README.md", "hello"},
                                               {"train.py", "x = 1"},
                                               {"._" + images, "junk"},
                                               {"log.csv", "epoch,loss\n1,0.5\n"},
                                               {"preview.png", png({1}, 1, 1)}}}});
}

TEST(Dataset, FilesOfRealTools) {
  for (const char *name :
       {"keras.npz", "medmnist.npz", "floats.npz", "pandas", "idx.tar.gz", "png.tar.gz"}) {
    SCOPED_TRACE(name);
    expectTheSet(loadDataset(std::string("test/data/sets/") + name, tinyRequest));
  }
}

TEST(Dataset, ArchiveInsideAnotherFile) {
  expectTheSet(load({{"set.npz.gz", gzip(readFile("test/data/sets/keras.npz"))}}));
}

TEST(Dataset, EveryScaleOfEightBitImagesGivesTheSameBytes) {
  auto bytes = [](const Samples &s) { return packed<uint8_t>(s.pixels); };
  expectTheSet({{"int64", npyFiles<int64_t>("<i8")},
                {"uint16", npyFiles<uint16_t>("<u2")},
                {"full uint16", npyFiles<uint16_t>("<u2", 257)},
                {"float to 255", npyFiles<float>("<f4")},
                {"float to 1", npyFiles<float>("<f4", 1.0 / 255)},
                {"double to 1", npyFiles<double>("<f8", 1.0 / 255)},
                {"channel first", npyFiles("|u1", "1, 4, 6", bytes)},
                {"flat", npyFiles("|u1", "24", bytes)}});
}

TEST(Dataset, OtherImagesStayReal) {
  Dataset data = load(npyFiles<float>("<f4", 0.01, -1));
  EXPECT_TRUE(data.train.pixels.empty());
  EXPECT_FLOAT_EQ(data.train.reals.at(1), 0.01F * 11 - 1);
  EXPECT_THAT(joined(data.notes), HasSubstr("left as they are"));
  EXPECT_FLOAT_EQ(load(npyFiles<float>("<f4", 0.9)).train.reals.at(1), 0.9F * 11 / 255);
  EXPECT_THAT(refusal(npyFiles<int32_t>("<i4", 4)), HasSubstr("must be in 0..255"));
  EXPECT_THAT(refusal(npyFiles<float>("<f4", NAN)),
              HasSubstr("x_train.npy: image 1 has a pixel that is"));
}

TEST(Dataset, ChannelsLastAreMovedFirst) {
  Files files = {{"x.npy", npy("|u1", "2, 1, 2, 3", "ADGBEHadgbeh")},
                 {"y.npy", npy("|u1", "2,", {0, 1})}};
  EXPECT_EQ(packed<char>(loadSamples(Folder(files).path(), {{3, 1, 2}, 2}).pixels), "ABDEGHabdegh");
}

TEST(Dataset, EmnistIsTurnedUprightAndItsLettersStartAtZero) {
  Samples stored{{1, 2, 2}, 2, {1, 3, 2, 4, 5, 7, 6, 8}, {}, {1, 19}};
  Folder folder(idxFiles("emnist-letters-", stored, stored) +
                idxFiles("emnist-digits-", synthetic(0, 2, {1, 2, 2}), stored));
  Dataset data = loadDataset(folder / "emnist-letters-" + images, {{1, 2, 2}, 26});
  EXPECT_EQ(data.test.pixels, (std::vector<uint8_t>{1, 2, 3, 4, 5, 6, 7, 8}));
  EXPECT_EQ(data.test.labels, (std::vector<int32_t>{0, 18}));
  EXPECT_THAT(errorOf([&] {
                loadDataset(folder.path(), {{1, 2, 2}, 26});
              }),
              HasSubstr("2 different data sets"));
}

TEST(Dataset, CifarBatches) {
  DataRequest request{{3, 32, 32}, 10};
  Samples all = synthetic(0, 6, request.shape);
  Files files = {{"cifar/batches.meta.txt", "airplane\nautomobile\n\n"}};
  for (int i = 0; i < 6; ++i)
    files[i < 5 ? formatted("cifar/data_batch_{}.bin", i + 1) : "cifar/test_batch.bin"] =
        static_cast<char>(all.labels[i]) + packed<uint8_t>(imageAt(all, i));
  Dataset data = load(files, request);
  EXPECT_EQ(data.train.pixels, synthetic(0, 5, request.shape).pixels);
  EXPECT_EQ(data.train.labels, (std::vector<int32_t>{0, 1, 2, 0, 1}));
  EXPECT_EQ(data.test.pixels, imageAt(all, 5));
  EXPECT_EQ(data.classNames.at(1), "automobile");
  EXPECT_THAT(refusal(files), HasSubstr("3x32x32, but the model takes 1x4x6"));
  EXPECT_THAT(refusal(files + Files{{"cifar/data_batch_3.bin", "\1\2"}}, request),
              HasSubstr("data_batch_3.bin: cut short"));
  EXPECT_THAT(refusal(files + Files{{"cifar/data_batch_3.bin", ""}}, request),
              HasSubstr("data_batch_3.bin: the file is empty"));
}

TEST(Dataset, DamageIsNamed) {
  std::string whole = idxImages(trainSplit), flipped = gzip(whole),
              huge = idx({INT32_MAX, 4, 6}, "abc");
  flipped[flipped.size() - 6] ^= 1;
  const std::tuple<std::string, std::string, std::string> cases[] = {
      {images, whole.substr(0, 100), "cut short"},
      {images, whole.substr(0, 6), "cut short"},
      {images, whole + "x", "too long"},
      {images, gzip(whole).substr(0, 100), "cut short"},
      {images, flipped, "gzip stream is damaged"},
      {images, huge, "cut short"},
      {images, gzip(huge), "cut short"},
      {images, "<!DOCTYPE html>", "web page"},
      {images, "version https://git-lfs.github.com/spec/v1", "git lfs pull"},
      {images, idx({12, 6, 4}, whole.substr(16)), "the model takes images of 1x4x6"},
      {labels, "", "empty"},
      {labels, idx({2}, {0, 1}), "has 2 labels"},
      {labels, idx({12}, std::string(11, 0) + '\3'), "sample 12 has the label 3"},
      {"t10k-images-idx3-ubyte", "Not Found", "no rows of 24 pixels"},
      {"t10k-labels-idx1-ubyte", "", "empty"},
      {images + ".gz", gzip(idxImages(synthetic(1, 12))), "but differ"}};
  for (const auto &[name, content, cause] : cases)
    EXPECT_THAT(refusal(idxFiles() + Files{{name, content}}),
                testing::AllOf(HasSubstr(name), HasSubstr(cause)));
}

TEST(Dataset, DamagedArchivesAreNamed) {
  std::string zip = readFile("test/data/sets/keras.npz"),
              tar = readFile("test/data/sets/idx.tar.gz"), flipped = zip;
  flipped[300] ^= 1;
  EXPECT_THAT(refusal({{"a.npz", zip.substr(0, 500)}}),
              HasSubstr("a.npz: the archive is cut short"));
  EXPECT_THAT(refusal({{"a.npz", flipped}}), HasSubstr("a.npz: the archive is cut short, damaged"));
  EXPECT_THAT(refusal({{"a.tgz", tar.substr(0, tar.size() - 99)}}), HasSubstr("a.tgz: cut short"));
  EXPECT_THAT(refusal({{"x.npy", npy("|O", "3,", "")}}), HasSubstr("pickled objects"));
}

TEST(Dataset, MissingHalvesAreNamed) {
  auto without = [](const std::vector<std::string> &names) {
    Files files = idxFiles();
    for (const std::string &name : names)
      files.erase(name);
    return refusal(files);
  };
  EXPECT_THAT(without({labels}), HasSubstr("have no labels"));
  EXPECT_THAT(without({images}), HasSubstr("no file beside it holds their images"));
  EXPECT_THAT(without({images, labels}), HasSubstr("no training split"));
  EXPECT_THAT(refusal({}), HasSubstr("found no IDX"));
}

TEST(Dataset, HoldOutIsSeededDisjointAndStated) {
  Samples all = synthetic(0, 100);
  Files files = {{images, idxImages(all)}, {labels, idxLabels(all)}};
  Dataset data = load(files);
  EXPECT_EQ(data.test.count, 10);
  EXPECT_THAT(joined(data.notes), HasSubstr("10 of the 100 samples are held out"));
  EXPECT_EQ(load(files).test.pixels, data.test.pixels);
  EXPECT_NE(load(files, {all.shape, 3, /*seed=*/1}).test.pixels, data.test.pixels);
  auto pairsOf = [](const Samples &samples) {
    std::multiset<std::pair<std::vector<uint8_t>, int>> pairs;
    for (int64_t i = 0; i < samples.count; ++i)
      pairs.emplace(imageAt(samples, i), samples.labels[i]);
    return pairs;
  };
  auto both = pairsOf(data.train);
  both.merge(pairsOf(data.test));
  EXPECT_EQ(both, pairsOf(all));
}

TEST(Dataset, ClassesAreComparedWithTheModel) {
  EXPECT_THAT(joined(load(idxFiles(), {tinyRequest.shape, 5}).notes),
              HasSubstr("only 3 of the model's 5"));
  Dataset data =
      load(idxFiles() +
           Files{{labels, idx({12}, packed<uint8_t>(trainSplit.labels, 1, 1))},
                 {"t10k-labels-idx1-ubyte", idx({6}, packed<uint8_t>(testSplit.labels, 1, 1))}});
  expectTheSet(data);
  EXPECT_THAT(joined(data.notes), HasSubstr("labels run from 1 to 3"));
}

TEST(Dataset, AFileBringsItsCompanionsButNeverOtherTrainingData) {
  Folder folder(idxFiles());
  expectTheSet(loadDataset(folder / images, tinyRequest));
  EXPECT_EQ(loadDataset(folder / "t10k-images-idx3-ubyte", tinyRequest).train.count, 5);
  EXPECT_EQ(loadSamples(folder / images, tinyRequest).labels, trainSplit.labels);
  EXPECT_EQ(loadSamples(folder.path(), tinyRequest).pixels, testSplit.pixels);
}

TEST(Dataset, NamesAreLookedUp) {
  Folder first(idxFiles("Tiny_Set/raw/") + idxFiles("loose-")),
      cache(idxFiles("datasets/cached/") + idxFiles("datasets/tinyset/", testSplit));
  ScopedVariable data("FUSEC_DATA", first.path()), cacheFolder("FUSEC_CACHE", cache.path());
  for (const char *name : {"tiny-set", "loose", "cached"})
    expectTheSet(loadDataset(name, tinyRequest));
  EXPECT_THAT(errorOf([] { loadDataset("cachd", tinyRequest); }),
              HasSubstr("did you mean 'cached'"));
  EXPECT_THAT(errorOf([] { loadDataset("no/tiny-set", tinyRequest); }), HasSubstr("no such file"));
}

// CSV.

struct Style {
  std::string before = "label,", after; ///< Around the names of the pixel columns.
  std::string column = "pixel{}";       ///< Empty for no header.
  std::string row = "{1},{2}\n";        ///< Of the row's number, its label and its pixels.
  std::string pixel = "{:.0f}";
  double scale = 1;
  std::map<char, std::string> replacements;
};

template <typename... Args> std::string filled(const std::string &pattern, Args... arguments) {
  return formatArguments(pattern, fmt::make_format_args(arguments...));
}

std::string csv(const Samples &samples, const Style &style = {}) {
  std::string text, replaced;
  for (int i = 0; i < 24 && !style.column.empty(); ++i)
    text +=
        (i ? "," : style.before) + filled(style.column, i) + (i == 23 ? style.after + "\n" : "");
  for (int i = 0; i < samples.count; ++i) {
    std::string pixels;
    for (uint8_t value : imageAt(samples, i))
      pixels += (pixels.empty() ? "" : ",") + filled(style.pixel, value * style.scale);
    text += filled(style.row, i, samples.labels[i], pixels);
  }
  for (char c : text)
    replaced += style.replacements.contains(c) ? style.replacements.at(c) : std::string(1, c);
  return replaced;
}

Files csvFiles(const Style &style) {
  return {{"set_train.csv", csv(trainSplit, style)}, {"set_test.csv", csv(testSplit, style)}};
}

TEST(Csv, Dialects) {
  Files utf16 = mapped(csvFiles({.replacements = {{',', "\t"}}}), [](const std::string &name,
                                                                     const std::string &text) {
    return Files{{name, "\xff\xfe" + packed<uint16_t>(std::vector(text.begin(), text.end()))}};
  });
  expectTheSet(
      {{"Kaggle", csvFiles({})},
       {"gzip", gzipped(csvFiles({}))},
       {"UTF-16", utf16},
       {"no header", csvFiles({.column = ""})},
       {"no header, label last", csvFiles({.column = "", .row = "{2},{1}\n"})},
       {"no header, index", csvFiles({.column = "", .row = "{0},{1},{2}\n"})},
       {"numbered columns", csvFiles({.before = "", .after = ",24", .column = "{}"})},
       {"label last", csvFiles({.before = "id,", .after = ",Class", .row = "{0},{2},{1}\n"})},
       {"more columns", csvFiles({.after = ",remark", .row = "{1},{2},\"a, b\nc\"\n"})},
       {"savetxt",
        csvFiles({.before = "# label,", .pixel = "{:.18e}", .replacements = {{',', " "}}})},
       {"quoted", csvFiles({.column = "\"1x{}\"", .row = "\"{1}\",{2}\n", .pixel = "\"{:.0f}\""})},
       {"padded", csvFiles({.row = " {1}.0, {2},,\n\n,,,\n", .pixel = "{:4.0f}"})},
       {"old Mac", csvFiles({.replacements = {{'\n', "\r"}}})},
       {"spreadsheet", csvFiles({.before = "\xef\xbb\xbfMy digits,,\n\nlabel,",
                                 .pixel = "{:.4f}",
                                 .scale = 1.0 / 255,
                                 .replacements = {{',', ";"}, {'.', ","}, {'\n', "\r\n"}}})},
       {"labels apart",
        csvFiles({.before = "", .row = "{2}\n"}) +
            Files{{"set_train_labels.csv", "label\n0\n1\n2\n0\n1\n2\n0\n1\n2\n0\n1\n2\n"},
                  {"set_test_labels.csv", ",0\n0,0\n1,1\n2,2\n3,0\n4,1\n5,2"}}},
       {"beside the same IDX", csvFiles({}) + idxFiles()}});
}

TEST(Csv, NamedClassesAreSorted) {
  Dataset data = load(csvFiles({.row = "kind {1},{2}\n"}));
  expectTheSet(data);
  EXPECT_EQ(data.classNames, (std::vector<std::string>{"kind 0", "kind 1", "kind 2"}));
}

TEST(Csv, KagglesUnlabelledTestFileIsOnlyPredicted) {
  Folder folder({{"train.csv", csv(trainSplit)},
                 {"test.csv", csv(testSplit, {.before = "", .row = "{2}\n"})},
                 {"sample_submission.csv", "ImageId,Label\n1,0\n"}});
  EXPECT_THAT(joined(loadDataset(folder.path(), tinyRequest).notes),
              HasSubstr("test.csv is not used: it has no labels"));
  Samples samples = loadSamples(folder.path(), tinyRequest);
  EXPECT_EQ(samples.pixels, testSplit.pixels);
  EXPECT_TRUE(samples.labels.empty());
}

TEST(Csv, FaultsAreNamedWithTheirLine) {
  std::string good = csv(trainSplit), row = csv(synthetic(0, 1), {.column = ""});
  auto refusalOf = [](const std::string &text) { return refusal({{"a.csv", text}}); };
  EXPECT_THAT(refusalOf("#N/A" + row.substr(1) + row), HasSubstr("a.csv:1: the label is '#N/A'"));
  EXPECT_THAT(refusalOf(good + "1,2,3"), HasSubstr("a.csv:14: the row has 3 values"));
  EXPECT_THAT(refusalOf(good + "0,x" + row.substr(3)), HasSubstr("a.csv:14: column 2 is 'x'"));
  EXPECT_THAT(refusalOf(good + "0,nan" + row.substr(3)), HasSubstr("a.csv:14: column 2 is 'nan'"));
  EXPECT_THAT(refusalOf(good + "0,256" + row.substr(3)),
              HasSubstr("image 13 has the pixel value 256"));
  EXPECT_THAT(refusalOf(good + "1.5" + row.substr(1)), HasSubstr("a.csv:14: the label is 1.5"));
  EXPECT_THAT(refusalOf(good + "Total" + row.substr(1)),
              HasSubstr("a.csv:14: the label is 'Total'"));
  EXPECT_THAT(refusalOf(good + "\"" + row), HasSubstr("a.csv:14: a quote is not closed"));
  EXPECT_THAT(refusalOf("1,2,3,4\n" + row + row), HasSubstr("a.csv:1: the row has 4 values"));
  EXPECT_THAT(refusal({{"a.csv", good}}, {{1, 5, 5}, 3}), HasSubstr("a label and 25 pixels"));
  EXPECT_THAT(refusal({{"a.csv", "1,9,9,9,2\n2,9,9,9,1\n"}}, {{1, 2, 2}, 3}),
              HasSubstr("both the first and the last"));
}

// Image files.

Files classFolders(const std::string &prefix, const Samples &samples,
                   const std::vector<std::string> &classes = {"0", "1", "2"}) {
  Files files;
  for (int i = 0; i < samples.count; ++i)
    files[formatted("{}{}/img{}.png", prefix, classes[samples.labels[i]], i)] =
        png(imageAt(samples, i), 4, 6);
  return files;
}

TEST(ImageFolders, Layouts) {
  std::vector<std::string> named = {"bus", "train", "van"};
  Files vehicles =
      classFolders("train/", trainSplit, named) + classFolders("val/", testSplit, named);
  expectTheSet({{"numbered", classFolders("train/", trainSplit) + classFolders("test/", testSplit) +
                                 Files{{"train/0/Thumbs.db", "\1"}, {"cover.png", png({1}, 1, 1)}}},
                {"wrapped", classFolders("a/seg_train/seg_train/", trainSplit) +
                                classFolders("a/seg_test/seg_test/", testSplit)},
                {"named", vehicles}});
  EXPECT_EQ(load(vehicles).classNames, named);
  EXPECT_EQ(load(classFolders("", trainSplit, named)).classNames, named);
  EXPECT_EQ(
      load(classFolders("train/", trainSplit) + classFolders("test/", synthetic(2, 1))).test.labels,
      std::vector{2});
}

TEST(ImageFolders, FaultsAreNamed) {
  Files good = classFolders("train/", trainSplit) + classFolders("test/", testSplit);
  std::string image = good.at("train/0/img0.png"), jpeg = readFile("test/data/images/grey.jpg");
  auto with = [&](const std::string &name, const std::string &content) {
    return refusal(good + Files{{name, content}});
  };
  EXPECT_THAT(with("train/0/a.png", image.substr(0, 60)),
              HasSubstr("a.png: cannot decode this PNG"));
  EXPECT_THAT(with("train/0/a.jpg", jpeg.substr(0, jpeg.size() - 20)),
              HasSubstr("a.jpg: cannot decode this JPEG"));
  EXPECT_THAT(with("train/0/a.png", ""), HasSubstr("a.png: the file is empty"));
  EXPECT_THAT(with("train/0/a.gif", "Not Found"), HasSubstr("a.gif: the content is not PNG, JPEG"));
  EXPECT_THAT(with("train/0/a.png", png({1}, 1, 1)),
              HasSubstr("a.png: the image is 1x1x1, but the model takes 1x4x6"));
  EXPECT_THAT(with("train/3/a.png", image),
              HasSubstr("has 4 classes ('0', '1', '2', '3'), but the model has 3"));
  EXPECT_THAT(with("test/cat/a.png", image), HasSubstr("'cat' is not in the training set"));
  EXPECT_THAT(refusal({{"a.png", image}, {"b.png", image}}), HasSubstr("have no labels"));
}

TEST(Images, PixelFormatsAndExifTurnsGiveTheSameImage) {
  Samples samples = loadSamples("test/data/images", tinyRequest);
  ASSERT_EQ(samples.count, 7);
  EXPECT_EQ(joined(samples.notes), "");
  for (int i = 0; i < samples.count; ++i)
    for (int j = 0; j < 24; ++j)
      EXPECT_NEAR(imageAt(samples, i)[j], imageAt(trainSplit, 1)[j],
                  samples.names[i].ends_with("jpg") ? 2 : 0)
          << samples.names[i];
}

TEST(Images, PredictionAdaptsImagesAndSaysSo) {
  auto predict = [](const std::string &file, ImageShape shape) {
    return loadSamples(Folder({{"a.png", file}}) / "a.png", {shape, 3});
  };
  Samples shrunk = predict(png({0, 0, 210, 210}, 1, 4), {1, 1, 2});
  EXPECT_EQ(shrunk.pixels, (std::vector<uint8_t>{30, 180}));
  EXPECT_THAT(joined(shrunk.notes), HasSubstr("a.png was resized to 1x2"));
  Samples grey = predict(png({255, 0, 0}, 1, 1, PNG_FORMAT_RGB), {1, 1, 1});
  EXPECT_EQ(grey.pixels, std::vector<uint8_t>{76});
  EXPECT_THAT(joined(grey.notes), HasSubstr("from colour to grey"));
  Samples ink = predict(png({0, 255, 0, 0}, 1, 2, PNG_FORMAT_GA), {3, 1, 2});
  EXPECT_EQ(ink.pixels, (std::vector<uint8_t>{0, 255, 0, 255, 0, 255}));
  EXPECT_THAT(joined(ink.notes), HasSubstr("white background"));
}

TEST(Images, FoldersAreLabelsOnlyIfTheyMatchTheModel) {
  EXPECT_EQ(loadSamples(Folder(classFolders("", synthetic(1, 2))).path(), tinyRequest).labels,
            (std::vector{1, 2}));
  Samples unsure =
      loadSamples(Folder(classFolders("", synthetic(1, 2), {"a", "b", "c"})).path(), tinyRequest);
  EXPECT_TRUE(unsure.labels.empty());
  EXPECT_THAT(joined(unsure.notes), HasSubstr("not used as labels"));
  DataRequest trained{.shape = tinyRequest.shape, .classes = 3, .classNames = {"a", "b", "c"}};
  EXPECT_EQ(
      loadSamples(Folder(classFolders("", synthetic(1, 2), trained.classNames)).path(), trained)
          .labels,
      (std::vector{1, 2}));
}

} // namespace
} // namespace fusec::datatest
