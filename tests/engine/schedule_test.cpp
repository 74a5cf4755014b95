#include "engine/schedule.h"

#include <random>

#include "testing.h"

namespace ckavg {
namespace {

TEST(Schedule, CopiesAreSpreadAmongSums) {
  Schedule schedule;
  schedule.add(0, 2, 0, false);
  schedule.add(1, 4, 0, true);
  std::vector<size_t> jobs;
  for (uint64_t i = 0; i < schedule.total(); ++i) jobs.push_back(schedule.locate(i).job);
  EXPECT_THAT(jobs, testing::ElementsAre(1, 1, 0, 1, 1, 0));
}

TEST(Schedule, EachChunkComesOnceInOrderWithTwoFilesOpenAtMost) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat.
  for (int round = 0; round < 200; ++round) {
    Schedule schedule;
    std::vector<uint64_t> sizes;
    std::vector<size_t> files;
    for (size_t file = 0; file < 9; file += random() % 3) {
      sizes.push_back(random() % 6);
      files.push_back(file);
      schedule.add(sizes.size() - 1, sizes.back(), file, random() % 2 == 0);
    }
    std::vector<uint64_t> done(sizes.size());
    size_t pair = 0;
    for (uint64_t i = 0; i < schedule.total(); ++i) {
      const auto [job, chunk] = schedule.locate(i);
      ASSERT_EQ(chunk, done.at(job)++);
      ASSERT_GE(files[job] / 2, pair);
      pair = files[job] / 2;
    }
    ASSERT_EQ(done, sizes);
  }
}

}  // namespace
}  // namespace ckavg
