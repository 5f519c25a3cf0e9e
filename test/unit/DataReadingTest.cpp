// A set is read in one way: what training decided holds for the test split and for prediction, and
// what has two readings is refused.
#include "test/unit/DataFiles.h"

namespace fusec::datatest {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using Words = std::vector<std::string>;

const Field priceField = {"price", {}, Field::Place::Record, 0, true};

DataRequest priceOf(const std::vector<int64_t> &shape) {
  Field x{"x", shape};
  return {.shape = {x.size(), 1, 1}, .fields = {x, priceField}};
}

/// As prediction reads the file "new", with weights that were trained on the others.
Samples afterTraining(const Files &files, DataRequest request, const std::string &content) {
  Dataset data = load(files, request);
  request.classNames = data.classNames;
  request.trainedOptions = DataOptions::fromMetadata(data.options.asMetadata());
  return loadSamples(Folder({{"new", content}}) / "new", request);
}

std::vector<float> valuesOf(const Samples &samples) {
  std::vector<float> values = samples.reals;
  for (uint8_t pixel : samples.pixels)
    values.push_back(static_cast<float>(pixel) / 255);
  return values;
}

TEST(DecimalMarks, AreThoseOfTheWholeTable) {
  auto read = [](const std::string &rows) {
    return loadSamples(Folder({{"a.csv", rows}}) / "a.csv", priceOf({1})).reals;
  };
  EXPECT_THAT(read("x,price\n\"1,050\",2\n950,2.5\n"), ElementsAre(1050, 950));
  EXPECT_THAT(read("x,price\n\"1,050\",2\n\"-1,234,567\",2\n"), ElementsAre(1050, -1234567));
  EXPECT_THAT(read("x,price\n\"1,050\",2\n\"1,234.5\",2\n"), ElementsAre(1050, 1234.5));
  EXPECT_THAT(read("x;price\n1,250;2\n1.050;0,5\n"), ElementsAre(1.25, 1050));
  EXPECT_THAT(read("x;price\n1.234,5;2\n1.050;2\n"), ElementsAre(1234.5, 1050));
  EXPECT_THAT(read("x,price\n1.250,2\n1e3,2\n"), ElementsAre(1.25, 1000));
  for (const char *rows : {"x,price\n950,2\n\"1,050\",2\n", "x;price\n950;2\n1.050;2\n",
                           "x\tprice\n0.5\t0,5\n1,050\t2\n"})
    EXPECT_THAT(errorOf([&] { read(rows); }),
                AllOf(HasSubstr("a.csv: column 'x': sample 2"), HasSubstr("thousands")));
  EXPECT_THAT(errorOf([&] { read("x,price\n\"1,05,0\",2\n"); }), HasSubstr("not a number"));
  EXPECT_THAT(refusal({{"a.csv", "label,p1,p2\n0,1,2\n1,\"1,050\",2\n"}}, {{2, 1, 1}, 2}),
              AllOf(HasSubstr("a.csv:3: column 2 is '1,050'"), HasSubstr("thousands")));
}

TEST(DecimalMarks, OfTrainingServeARowThatShowsNone) {
  EXPECT_THAT(
      afterTraining({{"a.csv", "x;price\n0,5;1\n2;1\n"}}, priceOf({1}), "x;price\n1,250;1\n").reals,
      ElementsAre(1.25));
}

TEST(Columns, AreFoundByTheirNamesInTraining) {
  Files named = {{"train.csv", "t-2,t-1,t+1,price\n1,2,3,0\n1,2,3,1\n"}};
  Files labelled = {{"train.csv", "t-2,t-1,t+1,label\n0.1,0.3,0.7,0\n0.1,0.3,0.7,1\n"}};
  EXPECT_THAT(load(named, priceOf({3})).train.reals, ElementsAre(1, 2, 3));
  EXPECT_THAT(afterTraining(named, priceOf({3}), "T+1,note,t-2,t-1\n6,a,4,5\n").reals,
              ElementsAre(4, 5, 6));
  EXPECT_THAT(afterTraining(labelled, {{3, 1, 1}, 2}, "t+1,label,t-2,t-1\n0.7,1,0.1,0.3\n").reals,
              ElementsAre(0.1F, 0.3F, 0.7F));
  Files lags = {{"train.csv", "x-3,x-2,x-1,price\n1,2,3,0\n1,2,3,1\n"}};
  EXPECT_THAT(load(lags, priceOf({3})).train.reals, ElementsAre(1, 2, 3));
}

TEST(Columns, OfAnotherNameAreRefused) {
  auto difference = AllOf(HasSubstr("test.csv lacks the training table's column 't-1'"),
                          HasSubstr("has 't+1' instead"));
  EXPECT_THAT(refusal({{"train.csv", "a,t-1,price\n1,2,0\n"}, {"test.csv", "a,t+1,price\n1,2,0\n"}},
                      priceOf({2})),
              difference);
  EXPECT_THAT(refusal({{"train.csv", "a,t-1,label\n1,2,0\n"}, {"test.csv", "a,t+1,label\n1,2,0\n"}},
                      {{2, 1, 1}, 2}),
              difference);
  // Names that only count say nothing but the order.
  EXPECT_THAT(load({{"train.csv", "p0,p1,label\n1,2,0\n"}, {"test.csv", "c1,c2,label\n3,4,0\n"}},
                   {{2, 1, 1}, 2})
                  .test.pixels,
              ElementsAre(3, 4));
}

TEST(Columns, ATestTableWithoutTheTargetIsOnlyPredicted) {
  Folder folder({{"train.csv", "id,a,b,price\n0,1,2,3\n1,1,2,3\n"},
                 {"test.csv", "id,a,b\n2,4,5\n"},
                 {"sample_submission.csv", "id,price\n2,0\n"}});
  Dataset data = loadDataset(folder.path(), priceOf({2}));
  EXPECT_THAT(joined(data.notes), HasSubstr("test.csv is not used: it has no targets"));
  EXPECT_THAT(data.test.reals, ElementsAre(1, 2));
  EXPECT_THAT(loadSamples(folder.path(), priceOf({2})).reals, ElementsAre(4, 5));
}

TEST(Columns, TwoThatCouldBeTheLabelsAreRefused) {
  EXPECT_THAT(refusal({{"a.csv", "class,target,p1,p2\n0,1,9,9\n1,0,9,9\n"}}, {{2, 1, 1}, 2}),
              HasSubstr("each of 'class', 'target' could be the labels"));
}

TEST(Columns, RowsOfAnUnknownSplitAreNotTrainedOn) {
  Dataset data = load({{"a.csv", "label,p1,p2,split\n0,1,2,train\n1,3,4,holdout\n1,5,6,test\n"}},
                      {{2, 1, 1}, 2});
  EXPECT_THAT(data.train.pixels, ElementsAre(1, 2));
}

TEST(Columns, AndFlatArraysFollowTheStatedLayout) {
  DataRequest request = priceOf({2, 2});
  request.options.layout = PixelLayout::ChannelsLast;
  for (const std::string &content : {std::string("x0,x1,x2,x3\n1,2,3,4\n"),
                                     npy("<i4", "1, 4", packed<int32_t>(std::vector{1, 2, 3, 4}))})
    EXPECT_THAT(loadSamples(Folder({{"x", content}}) / "x", request).reals,
                ElementsAre(1, 3, 2, 4));
}

TEST(Encodings, OfFilesThatAreClassesHaveToAgree) {
  EXPECT_THAT(refusal({{"cat.npy", npy("|u1", "1, 3", "abc")},
                       {"dog.npy", npy("<f4", "1, 3", packed<float>(std::vector{0.1, 0.2, 0.3}))}},
                      {{1, 1, 3}, 2}),
              HasSubstr("different types"));
}

TEST(Totals, AreNoSample) {
  std::string rows = "town,x,price\n";
  for (int i = 1; i <= 6; ++i)
    rows += formatted("t{},{},{}\n", i, i, 2 * i);
  for (const char *last : {"Total,21,42\n", "Gesamt,21,42\n", ",21,42\n", "Average:,3.5,7\n"})
    EXPECT_THAT(refusal({{"a.csv", rows + last}}, priceOf({1})),
                HasSubstr("a.csv:8: this row looks like a total"));
  EXPECT_EQ(refusal({{"a.csv", rows + "t7,21,41\n"}}, priceOf({1})), "no error");
  std::string pets = "label,p1,p2\ncat,1,2\nsum,3,4\n";
  EXPECT_THAT(refusal({{"a.csv", pets + "Total,4,6\n"}}, {{2, 1, 1}, 3}), HasSubstr("a total"));
  EXPECT_EQ(refusal({{"a.csv", pets + "sum,5,6\n"}}, {{2, 1, 1}, 2}), "no error");
}

TEST(Encodings, ScaleNewSamplesWhateverElseIsInTheirFile) {
  auto bytes = [](std::vector<int> v) {
    return npy("|u1", formatted("{}, 1, 2", v.size() / 2), packed<uint8_t>(v));
  };
  auto floats = [](std::vector<double> v) {
    return npy("<f4", formatted("{}, 1, 2", v.size() / 2), packed<float>(v));
  };
  for (const DataRequest &request : {priceOf({1, 2}), DataRequest{{1, 1, 2}, 2}}) {
    auto read = [&](const std::string &trained, const std::string &content) {
      return valuesOf(afterTraining({{"x.npy", trained}, {"y.npy", npy("|u1", "2,", {0, 1})}},
                                    request, content));
    };
    std::string bright = bytes({0, 255, 7, 9}), fractions = floats({0, 1, 0.2, 0.4});
    auto dark = Each(testing::FloatEq(1.0F / 255)), grey = Each(testing::FloatEq(0.2F));
    EXPECT_THAT(read(bright, bytes({1, 1})), dark);
    EXPECT_THAT(read(fractions, bytes({1, 1})), dark);
    EXPECT_THAT(read(bright, floats({51, 51})), grey);
    EXPECT_THAT(read(bright, floats({0.2, 0.2})), grey);
    EXPECT_THAT(read(fractions, floats({51, 51})), grey);
    EXPECT_THAT(read(bytes({0, 1, 1, 0}), bytes({1, 1})), Each(1));
    EXPECT_THAT(read(floats({-9, 9, 0, 0}), bytes({3, 3})), Each(3));
    EXPECT_THAT(errorOf([&] { read(bright, floats({0, 1})); }), HasSubstr("is unclear"));
    EXPECT_THAT(errorOf([&] { read(bytes({0, 1, 1, 0}), bytes({0, 2})); }), HasSubstr("0 and 1"));
  }
}

TEST(Encodings, SmallBytesOfATargetAreNoPixels) {
  DataRequest request = priceOf({1});
  request.fields[1].shape = {1, 2};
  EXPECT_THAT(
      refusal({{"x.npy", npy("|u1", "2,", "ab")}, {"price.npy", npy("|u1", "2, 2", {0, 1, 2, 1})}},
              request),
      HasSubstr("price.npy: these bytes reach only 2"));
}

TEST(SignalRows, NeedNoHeaderAndMayHaveSignsAsLabels) {
  DataRequest request{
      .shape = {1, 1, 3},
      .classes = 2,
      .fields = {{"x", {1, 3}}, {"label", {}, Field::Place::Labels, 0, true, false, 2}}};
  Dataset data =
      load({{"A_TRAIN.tsv", "1\t0.5\t40\t60.5\n-1\t0\t1\t2.5\n"}, {"A_TEST.tsv", "-1\t7\t8\t9\n"}},
           request);
  EXPECT_THAT(data.train.reals, ElementsAre(0.5, 40, 60.5, 0, 1, 2.5));
  EXPECT_THAT(data.test.reals, ElementsAre(7, 8, 9));
  EXPECT_THAT(data.train.labels, ElementsAre(1, 0));
  EXPECT_EQ(data.classNames, (Words{"-1", "1"}));
  EXPECT_THAT(refusal({{"a.csv", "label,p1\n0,9\n1,9\n-1,9\n"}}, {{1, 1, 1}, 3}),
              HasSubstr("sample 3 has the label -1"));
}

/// The pixels of each are its place in the list.
Files numberedPictures(const Words &paths) {
  Files files;
  for (size_t i = 0; i < paths.size(); ++i)
    files[paths[i]] = png(std::vector<uint8_t>(8, i), 2, 4);
  return files;
}

const DataRequest twoKinds{{1, 2, 4}, 2};

std::vector<int> placesOf(const Samples &samples) {
  std::vector<int> places;
  for (int i = 0; i < samples.count; ++i)
    places.push_back(imageAt(samples, i)[0]);
  return places;
}

TEST(ListedImages, TakeTheirClassesFromTablesOrFilesBesideThem) {
  Files apart = numberedPictures({"train/1.png", "train/2.png", "test/1.png"});
  Files parts = numberedPictures({"part_1/a.png", "part_2/b.png", "part_2/c.png"});
  for (const Files &files :
       {apart + Files{{"train.csv", ",id,breed\n0,2,cat\n1,1,dog\n"},
                      {"test.csv", "id,breed\n1,dog\n"}},
        apart + Files{{"all.tsv", "train/1.png\tdog\ntrain/2.png\tcat\ntest/1.png\tdog\n"}},
        apart + Files{{"train/1.cls", "dog\n"}, {"train/2.cls", "cat"}, {"test/1.cls", "dog"}},
        parts + Files{{"meta.csv", "age;file;label;split\n3;a.png;dog;train\n4;b.png;cat;train\n"
                                   "5;c.png;dog;test\n"}}}) {
    Dataset data = load(files, twoKinds);
    EXPECT_EQ(data.classNames, (Words{"cat", "dog"}));
    EXPECT_THAT(placesOf(data.train), ElementsAre(0, 1));
    EXPECT_THAT(data.train.labels, ElementsAre(1, 0));
    EXPECT_THAT(placesOf(data.test), ElementsAre(2));
    EXPECT_THAT(data.test.labels, ElementsAre(1));
  }
}

TEST(ListedImages, ASampleSubmissionGivesNoLabels) {
  Folder folder(
      numberedPictures({"train/a.png", "train/b.png", "test/c.png"}) +
      Files{{"labels.csv", "id,label\na,0\nb,1\n"}, {"sample_submission.csv", "id,label\nc,0\n"}});
  EXPECT_THAT(joined(loadDataset(folder.path(), twoKinds).notes), HasSubstr("it has no labels"));
  EXPECT_THAT(placesOf(loadSamples(folder.path(), twoKinds)), ElementsAre(2));
}

TEST(ListedImages, TwoReadingsAreRefused) {
  Files files = numberedPictures({"day/a.png", "day/b.png", "night/c.png"});
  auto classes = [&](const std::string &table, const std::string &column = "") {
    DataRequest request = twoKinds;
    request.options.labelColumn = column;
    return load(files + Files{{"t.csv", table}}, request).classNames;
  };
  std::string pets = "id,pet\na,cat\nb,dog\nc,cat\n";
  EXPECT_THAT(errorOf([&] { classes(pets); }), HasSubstr("t.csv: the classes could be"));
  EXPECT_EQ(classes(pets, "pet"), (Words{"cat", "dog"}));
  EXPECT_EQ(classes(pets, "folder"), (Words{"day", "night"}));
  EXPECT_EQ(classes("id,label\na,0\nb,0\nc,1\n"), (Words{"day", "night"}));
  EXPECT_EQ(classes("id,width\na,7\nb,8\nc,9\n"), (Words{"day", "night"}));
  EXPECT_THAT(errorOf([&] { classes(pets + "c,dog\n", "pet"); }), HasSubstr("c has two classes"));
}

TEST(Axes, SamplesOnTheLastAreNamed) {
  EXPECT_THAT(refusal({{"x.npy", npy("|u1", "2, 4, 3", std::string(24, 'a'))},
                       {"y.npy", npy("|u1", "3,", {0, 1, 0})}},
                      twoKinds),
              HasSubstr("move that axis to the front"));
}

TEST(Parts, AreNoClasses) {
  std::string flat = npy("|u1", "1, 2, 4", "abcdefgh");
  for (const Files &files : {numberedPictures({"images_001/a.png", "images_002/b.png"}),
                             numberedPictures({"part1/cat/a.png", "part2/dog/b.png"}),
                             Files{{"shard_0.npy", flat}, {"shard_1.npy", flat}}})
    EXPECT_THAT(refusal(files, twoKinds), HasSubstr("parts of one set"));
  EXPECT_THAT(refusal(numberedPictures({"a/cat/1.png", "b/cat/2.png", "b/dog/3.png"}), twoKinds),
              HasSubstr("could be classes, or splits"));
  EXPECT_EQ(load(numberedPictures({"class_1/a.png", "class_2/b.png"}), twoKinds).classNames,
            (Words{"class_1", "class_2"}));
}

} // namespace
} // namespace fusec::datatest
