// What every store promises.

#include "store/store.h"

#include "base/text.h"
#include "store/files.h"
#include "store/memory/memory_store.h"
#include "testing.h"

namespace ckavg {
namespace {

using testing::ElementsAre;
using Files = std::map<std::string, std::string>;

// tests/remote starts a server, and runs these again with this set to a bucket's URL.
constexpr const char* kBucket = "CKAVG_TEST_BUCKET";

std::vector<std::string> stores() {
  if (!environment({kBucket}).empty()) return {"bucket"};
  return {"local", "memory"};
}

class AnyStore : public testing::TestWithParam<std::string> {
 protected:
  Location at(const std::string& name) const {
    if (GetParam() == "bucket") return environment({kBucket}) / (scratch_ / name).relative_path();
    return GetParam() == "memory" ? Location("mem://disk") / name : scratch_ / name;
  }

  Store& store() const { return store_of(at("")); }

  void write(const std::string& name, const std::string& bytes) const {
    replace_small_file(at(name), bytes, false);
  }

  std::unique_ptr<Draft> draft_of(const std::string& folder, const Files& files) const {
    std::unique_ptr<Draft> draft = store().begin(at(folder), Form::folder, false);
    for (const auto& [name, bytes] : files) {
      const std::unique_ptr<Sink> sink = draft->create(name, bytes.size());
      sink->write(0, bytes);
      sink->finish();
    }
    return draft;
  }

  Files read(const std::string& name) const {
    Files files;
    for (const auto& [file, version] : snapshot_of(at(name))) {
      files[file] = read_small_file(file_in(at(name), file));
    }
    return files;
  }

 private:
  ScratchFolder scratch_;
  MemoryStore memory_;
};

TEST_P(AnyStore, ListsAndDescribesWhatItHolds) {
  write("run/b=1 é", "four");
  write("run/a/deep", "");
  EXPECT_THAT(list_folder(at("run")), ElementsAre("a", "b=1 é"));
  EXPECT_TRUE(is_folder(at("run/a")));
  EXPECT_EQ(status_of(at("run/b=1 é")).version.size, 4);
  EXPECT_FALSE(is_taken(at("run/b")));
  EXPECT_TRUE(same_file(at("run/a/../b=1 é"), at("run/b=1 é")));
  EXPECT_FALSE(same_file(at("run/none"), at("run/none")));
  EXPECT_THAT([&] { open_input(at("run/none")); }, fails(ErrorKind::io, "run/none"));
}

TEST_P(AnyStore, AnOpenFileIsTheVersionThatWasOpened) {
  write("file", "old");
  const SourcePtr file = open_input(at("file"));
  write("file", "newer");
  EXPECT_EQ(file->read(0, 3), "old");
  EXPECT_NE(file->version(), open_input(at("file"))->version());
  EXPECT_THAT([&] { file->check_in_place(); }, fails(ErrorKind::io, "changed"));
}

TEST_P(AnyStore, ADraftIsUnseenUntilItIsCommitted) {
  write("place/other", "");
  draft_of("place/out", {{"abandoned", "1"}});
  const std::unique_ptr<Draft> draft = draft_of("place/out", {{"a", "1"}, {"sub/b", "2"}});
  EXPECT_THAT(list_folder(at("place")), ElementsAre("other"));
  ASSERT_TRUE(draft->commit({}, {}));
  EXPECT_EQ(read("place/out"), (Files{{"a", "1"}, {"sub/b", "2"}}));
}

TEST_P(AnyStore, ACommitReplacesOnlyWhatWasSeen) {
  write("out/old", "1");
  const std::unique_ptr<Draft> draft = draft_of("out", {{"new", "2"}});
  const Snapshot seen = snapshot_of(at("out"));
  write("out/log/late", "3");
  EXPECT_FALSE(draft->commit(seen, {}));
  EXPECT_EQ(read("out"), (Files{{"log/late", "3"}, {"old", "1"}}));

  const Snapshot seen_again = snapshot_of(at("out"));
  write("out/log/late", "longer");
  ASSERT_TRUE(draft->commit(seen_again, {"log/late"}));
  EXPECT_EQ(read("out"), (Files{{"log/late", "longer"}, {"new", "2"}}));
}

TEST_P(AnyStore, OfTwoWhoSawTheSameOnlyOneWrites) {
  for (const char* round : {"create", "replace"}) {
    const Snapshot seen = snapshot_of(at("file"));
    EXPECT_TRUE(write_small_file(at("file"), round, seen, false));
    EXPECT_FALSE(write_small_file(at("file"), "late", seen, false));
    EXPECT_EQ(read_small_file(at("file")), round);
  }
}

TEST_P(AnyStore, RemovesOnlyWhatWasSeen) {
  write("folder/a", "1");
  const Snapshot seen = snapshot_of(at("folder"));
  write("folder/a", "2");
  EXPECT_FALSE(store().remove(at("folder"), seen));
  EXPECT_EQ(read("folder"), (Files{{"a", "2"}}));
  EXPECT_TRUE(store().remove(at("folder"), snapshot_of(at("folder"))));
  EXPECT_FALSE(is_taken(at("folder")));
  EXPECT_TRUE(store().remove(at("folder"), seen));
}

TEST_P(AnyStore, ALargeFileIsWrittenInAnyOrderAndCanBeAdopted) {
  constexpr size_t kChunk = 1'000'003;
  const auto chunk = [](size_t i) { return std::string(kChunk, static_cast<char>('a' + i)); };
  const std::unique_ptr<Draft> draft = store().begin(at("large"), Form::file, false);
  const std::unique_ptr<Sink> sink = draft->create("", 18 * kChunk);
  for (size_t i = 0; i < 18; ++i) sink->write(i * 7 % 18 * kChunk, chunk(i * 7 % 18));
  sink->finish();
  ASSERT_TRUE(draft->commit({}, {}));

  const std::unique_ptr<Draft> folder = draft_of("out", {{"empty", ""}});
  folder->adopt("copy", at("large"));
  ASSERT_TRUE(folder->commit({}, {}));
  const SourcePtr copy = open_input(at("out/copy"));
  for (size_t i = 0; i < 18; ++i) EXPECT_TRUE(copy->read(i * kChunk, kChunk) == chunk(i)) << i;
  EXPECT_EQ(read_small_file(at("out/empty")), "");
}

TEST_P(AnyStore, AMoveReplacesNothing) {
  write("a", "1");
  write("b", "2");
  EXPECT_FALSE(store().move(at("a"), at("b")));
  EXPECT_TRUE(store().move(at("a"), at("c")));
  EXPECT_EQ(read(""), (Files{{"b", "2"}, {"c", "1"}}));
}

TEST_P(AnyStore, ALockMakesOthersWaitUntilItIsReleased) {
  Lock held = store().lock(at("lock"), false, [] { FAIL() << "nobody had it"; });
  int waits = 0;
  store().lock(at("lock"), false, [&] {
    if (++waits == 2) held.reset();
  });
  EXPECT_EQ(waits, 2);
}

INSTANTIATE_TEST_SUITE_P(, AnyStore, testing::ValuesIn(stores()),
                         [](const auto& row) { return row.param; });

}  // namespace
}  // namespace ckavg
