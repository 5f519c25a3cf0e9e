// Atomic files, safetensors and the cache.
#include "runtime/device/Cache.h"
#include "runtime/files/Safetensors.h"
#include "test/unit/DataFiles.h"

#include <csignal>
#include <thread>

#include <sys/resource.h>
#include <unistd.h>

namespace fusec::datatest {
namespace {

namespace fs = std::filesystem;

TEST(Files, WritingKeepsLinksAndPermissions) {
  Folder folder(Files{{"real", "old"}});
  fs::permissions(folder / "real", fs::perms::owner_all);
  fs::create_symlink("real", folder / "link");
  writeFile(folder / "link", "new");
  EXPECT_EQ(readFile(folder / "real"), "new");
  EXPECT_EQ(fs::status(folder / "real").permissions(), fs::perms::owner_all);
  EXPECT_EQ(folder.entryCount(), 2);
}

TEST(Files, AFailedWriteKeepsThePreviousFile) {
  Folder folder(Files{{"file", "old"}});
  rlimit before = {};
  getrlimit(RLIMIT_FSIZE, &before);
  rlimit small = {10, before.rlim_max};
  auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  std::string error = errorOf([&] { writeFile(folder / "file", std::string(100, 'x')); });
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(error, HasSubstr("cannot write " + folder / "file"));
  EXPECT_EQ(readFile(folder / "file"), "old");
  EXPECT_EQ(folder.entryCount(), 1);
}

TEST(Files, UnwritablePathsAreFoundEarly) {
  Folder folder(Files{{"file", ""}});
  checkWritable(folder / "new");
  EXPECT_EQ(folder.entryCount(), 1);
  EXPECT_THAT(errorOf([&] { checkWritable(folder / "no/new"); }), HasSubstr("does not exist"));
  for (const std::string &path :
       {folder.path(), folder / "file/new", folder / std::string(300, 'x'), std::string()})
    EXPECT_THAT(errorOf([&] { checkWritable(path); }), HasSubstr("cannot write"));
  EXPECT_THAT(errorOf([&] { readFile(folder.path()); }), HasSubstr("cannot read"));
}

TEST(Safetensors, Version1IsReadAndWrittenUnchanged) {
  SavedTensors saved{
      {{"conv.weight", {{2, 1}, {1.5F, -2}}}, {"alpha", {{}, {0.25F}}}, {"empty", {{0, 3}, {}}}},
      {{"epoch", "3"}}};
  SavedTensors read = readSafetensors("test/data/saved/version1.safetensors");
  EXPECT_EQ(read.tensors, saved.tensors);
  EXPECT_EQ(read.metadata.at("epoch"), "3");
  EXPECT_EQ(serializeSafetensors(saved), readFile("test/data/saved/version1.safetensors"));
}

std::string withHeader(const std::string &header, const std::string &data = "") {
  return packed<uint64_t>(std::vector{header.size()}) + header + data;
}

TEST(Safetensors, OtherTypesAreConverted) {
  auto tensors = readSafetensors("test/data/saved/foreign.safetensors").tensors;
  EXPECT_EQ(tensors["half"].values, (std::vector{1.5F, -2.0F, 0x1p-24F}));
  EXPECT_EQ(tensors["single"], (SavedTensor{{2, 2}, {1, 2, 3, 4}}));
  EXPECT_EQ(tensors["double"].values, std::vector{0.25F});
  EXPECT_EQ(tensors["norm.num_batches_tracked"].values, std::vector{-7.0F});
  EXPECT_FALSE(tensors["norm.num_batches_tracked"].isFloatingPoint());
  std::string brain =
      withHeader(R"({"b":{"dtype":"BF16","shape":[],"data_offsets":[0,2]}})", "\xc0\xbf");
  EXPECT_EQ(parseSafetensors(brain, "f").tensors["b"].values, std::vector{-1.5F});
}

TEST(Safetensors, DamageIsNamed) {
  auto tensor = [](const char *dtype, const char *shape, const char *offsets,
                   const std::string &more = "") {
    return formatted(R"({{"w":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}}{}}})", dtype, shape,
                     offsets, more);
  };
  std::string good = tensor("F32", "1", "0,4");
  const std::pair<std::string, const char *> cases[] = {
      {"", "only 0 bytes"},
      {"PK\3\4 and so on", "torch.save"},
      {"<html></html>", "not a safetensors file"},
      {withHeader(good).substr(0, 20), "cut short: the header"},
      {withHeader(good, "abc"), "cut short: tensor 'w'"},
      {withHeader(good, "abcde"), "1 stray bytes"},
      {withHeader("{oops"), "header is damaged"},
      {withHeader("{\"a\":" + std::string(100000, '[')), "nested too deeply"},
      {withHeader(tensor("F8_E4M3", "1", "0,1"), "a"), "unsupported type F8_E4M3"},
      {withHeader(tensor("F32", "-1", "0,4"), "abcd"), "no valid shape"},
      {withHeader(tensor("F32", "4294967296,4294967296", "0,0")), "does not match its 0 bytes"},
      {withHeader(
           tensor("F32", "1", "0,4", R"(,"x":{"dtype":"U8","shape":[],"data_offsets":[3,4]})"),
           "abcd"),
       "'x' overlaps"},
      {withHeader(R"({"__metadata__":{"fusec_format":"2"}})"), "format version 2, but this fusec"}};
  for (const auto &damaged : cases)
    EXPECT_THAT(errorOf([&] { parseSafetensors(damaged.first, "file.st"); }),
                testing::AllOf(HasSubstr("file.st: "), HasSubstr(damaged.second)));
}

TEST(Cache, BuildsOncePerKeyAndAgainAfterDamage) {
  Folder folder;
  int builds = 0;
  auto get = [&](const Cache::Key &key) {
    return Cache(folder / "c", 1000).bytes(key, [&] { return std::to_string(++builds); });
  };
  EXPECT_EQ(get({"a", "b"}), "1");
  EXPECT_EQ(get({"a", "b"}), "1");
  std::string entry = fs::directory_iterator(folder / "c")->path();
  writeFile(entry, readFile(entry) + "!");
  EXPECT_EQ(get({"a", "b"}), "2");
  EXPECT_EQ(get({"a", "b"}), "2");
  EXPECT_EQ(get({"ab", ""}), "3");
}

TEST(Cache, IsPrivate) {
  Folder folder;
  fs::permissions(folder.path(), fs::perms::all);
  Cache cache(folder.path(), 1000);
  EXPECT_EQ(fs::status(folder.path()).permissions(), fs::perms::owner_all);
}

TEST(Cache, DistrustsAnotherUsersFiles) {
  Folder folder;
  Cache cache(folder.path(), 1000);
  cache.store({"k"}, "planted");
  if (chown(fs::directory_iterator(folder.path())->path().c_str(), geteuid() + 1, -1) != 0)
    GTEST_SKIP() << "only root can give a file away";
  EXPECT_FALSE(cache.find({"k"}));
  ASSERT_EQ(chown(folder.path().c_str(), geteuid() + 1, -1), 0);
  EXPECT_THAT(Cache(folder.path(), 1000).problem(), HasSubstr("belongs to another user"));
}

TEST(Cache, DropsTheLeastRecentlyUsed) {
  Folder folder;
  Cache cache(folder.path(), 2500);
  auto age = [&] {
    for (const fs::directory_entry &entry : fs::directory_iterator(folder.path()))
      fs::last_write_time(entry, entry.last_write_time() - std::chrono::hours(1));
  };
  for (const char *key : {"used", "unused"}) {
    cache.store({key}, std::string(1000, 'x'));
    age();
  }
  EXPECT_TRUE(cache.find({"used"}));
  cache.store({"new"}, std::string(1000, 'x'));
  EXPECT_TRUE(cache.find({"used"}));
  EXPECT_FALSE(cache.find({"unused"}));
  EXPECT_LE(cache.usedBytes(), 2500U);
}

TEST(Cache, FilesOutliveEvictionUnderContention) {
  Folder folder;
  Cache shared(folder.path(), 300);
  auto work = [&](int thread) {
    Cache own(folder.path(), 300);
    for (int i = 0; i < 20; ++i) {
      std::string key = std::to_string(i % 7);
      std::string path = (thread % 2 ? own : shared).file({key}, [&](const std::string &output) {
        writeFile(output, key);
      });
      EXPECT_EQ(readFile(path), key);
    }
    EXPECT_EQ(own.problem(), "");
  };
  std::jthread threads[] = {std::jthread(work, 0), std::jthread(work, 1), std::jthread(work, 2),
                            std::jthread(work, 3)};
}

TEST(Cache, GoesOnWhenItsFolderStopsTakingFiles) {
  Folder folder;
  Cache cache(folder / "cache", 1000);
  auto build = [](const std::string &output) { writeFile(output, "built"); };
  cache.file({"first"}, build);
  fs::remove_all(folder / "cache");
  EXPECT_EQ(readFile(cache.file({"second"}, build)), "built");
  EXPECT_THAT(cache.problem(), HasSubstr("set FUSEC_CACHE"));
}

TEST(Cache, WorksWithoutItsFolder) {
  Folder folder(Files{{"file", ""}});
  Cache cache(folder / "file/cache", 1000);
  EXPECT_THAT(cache.problem(), HasSubstr("set FUSEC_CACHE"));
  EXPECT_EQ(
      readFile(cache.file({"k"}, [](const std::string &output) { writeFile(output, "built"); })),
      "built");
  EXPECT_EQ(cache.find({"k"}), "built");
}

} // namespace
} // namespace fusec::datatest
