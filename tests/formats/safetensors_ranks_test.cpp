// torch's HuggingFaceStorageWriter has each rank write a safetensors file, whose metadata says
// where the rank's shares belong. In the fixture, two ranks cut "w" between its rows.

#include "harness.h"

namespace ckavg::format_tests {
namespace {

const std::vector<Sample> kSafetensorsRanksSamples = {
    {.fixture = "safetensors_ranks",
     .format = "safetensors-ranks",
     .casts = false,
     .has_checksums = false,
     // Nothing states the number of ranks, so the last file's absence is a case of its own below.
     .required = {{.name = "shard-00001-model-00001-of-00001.safetensors",
                   .called = "shard-00001-model-"}}}};
INSTANTIATE_TEST_SUITE_P(SafetensorsRanks, EveryFormat, testing::ValuesIn(kSafetensorsRanksSamples),
                         sample_name);

class SafetensorsRanksFormat : public FormatTest {
 protected:
  void SetUp() override { load_as("formats/safetensors_ranks", "run"); }

  static std::string second_rank(const std::string& folder) {
    return folder + "/shard-00002-model-00001-of-00001.safetensors";
  }
};

TEST_F(SafetensorsRanksFormat, EachRankOfTheOutputHasItsOwnShare) {
  average({"run/1", "run/2"}, "average");
  Array last_row = matrix_at(1.5);
  last_row.shape = {1, 5};
  last_row.values.erase(last_row.values.begin(), last_row.values.begin() + 10);
  EXPECT_EQ(tensor_in(second_rank("average"), "w"), last_row);
  EXPECT_EQ(tensor_in(second_rank("average"), "b"), floats({-18}));
}

TEST_F(SafetensorsRanksFormat, JoinsTheSharesInOneFile) {
  average({"run/1", "run/2"}, "average.safetensors");
  EXPECT_EQ(tensors_in("average.safetensors"), model_at(1.5));
}

TEST_F(SafetensorsRanksFormat, AMissingLastRankShowsAsAMismatch) {
  erase(second_rank("run/2"));
  EXPECT_TRUE(average_fails({"run/1", "run/2"}, ErrorKind::mismatch, {"run/2"}));
}

TEST_F(SafetensorsRanksFormat, RefusesSharesThatDoNotMakeUpATensor) {
  replace(second_rank("run/1"), "[2, 0]", "[1, 0]");
  EXPECT_TRUE(open_fails("run/1", ErrorKind::corrupt, {"run/1", "'w'"}));
  replace(second_rank("run/2"), "[2, 0]", "[3, 0]");
  EXPECT_TRUE(open_fails("run/2", ErrorKind::corrupt, {"run/2", "'w'"}));
}

TEST_F(SafetensorsRanksFormat, RefusesAShareWithoutAnOffsetForEachAxis) {
  replace(second_rank("run/1"), "[2, 0]", "[2]   ");
  EXPECT_TRUE(open_fails("run/1", ErrorKind::corrupt, {second_rank("run/1"), "'w'"}));
}

}  // namespace
}  // namespace ckavg::format_tests
