// Megatron's format "torch" has a subfolder for each rank of tensor parallelism. Nothing says how
// the shares fit together, so each is averaged by itself. In the fixture, the second rank's values
// have the opposite sign.

#include "harness.h"

namespace ckavg::format_tests {
namespace {

Arrays megatron_shares(double save, int /*donor*/) {
  Arrays shares;
  for (auto [name, array] : model_at(save)) {
    shares["mp_rank_00." + name] = array;
    for (double& value : array.values) value = -value;
    shares["mp_rank_01." + name] = array;
  }
  return shares;
}

const std::vector<Sample> kMegatronSamples = {
    {.fixture = "megatron_ranks",
     .format = "megatron-ranks",
     .weights = megatron_shares,
     .moment = "mp_rank_01/model_optim_rng.pt.optimizer.m",
     .required = {{.name = "mp_rank_00/model_optim_rng.pt", .called = "mp_rank_00"},
                  {.name = "mp_rank_01/model_optim_rng.pt", .called = "mp_rank_01"}}}};
INSTANTIATE_TEST_SUITE_P(MegatronRanks, EveryFormat, testing::ValuesIn(kMegatronSamples),
                         sample_name);

class MegatronRanksFormat : public FormatTest {
 protected:
  void SetUp() override { load_as("formats/megatron_ranks", "run"); }
};

TEST_F(MegatronRanksFormat, HasTheStateOfItsFirstRank) {
  EXPECT_EQ(state_in("run/1", "args/tensor_model_parallel_size"), "2");
}

TEST_F(MegatronRanksFormat, RefusesToConvertSharesToWholeTensors) {
  EXPECT_TRUE(average_fails({"run/1", "run/2"}, ErrorKind::unsupported, {"run/1", "parallelism"},
                            {.format = OutputFormat::safetensors}));
}

TEST_F(MegatronRanksFormat, ASingleRankHasWholeTensors) {
  load_as("formats/torch_zip/1.pt", "1/mp_rank_00/model_optim_rng.pt");
  load_as("formats/torch_zip/2.pt", "2/mp_rank_00/model_optim_rng.pt");
  EXPECT_EQ(open("1")->format.name, "megatron-ranks");
  average({"1", "2"}, "average.safetensors");
  EXPECT_EQ(tensors_in("average.safetensors"), model_at(1.5));
}

TEST_F(MegatronRanksFormat, NamesTheFileThatARanksFolderLacks) {
  erase("run/1/mp_rank_01/model_optim_rng.pt");
  write("run/1/mp_rank_01/notes.txt", "text");
  EXPECT_TRUE(open_fails("run/1", ErrorKind::corrupt, {"mp_rank_01/model_optim_rng.pt"}));
}

}  // namespace
}  // namespace ckavg::format_tests
