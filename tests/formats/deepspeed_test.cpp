// With ZeRO, the real weights are float32 masters in flat vectors, in the optimizer's file of each
// rank. The fixtures have two ranks, and the 15 elements of "w" come before the 3 of "b":
//
//   stage 2   rank 0: w[0:10]           rank 1: w[10:15] b[0:3]
//   stage 3   rank 0: w[0:8] b[0:2]     rank 1: w[8:15] padding b[2] padding

#include "harness.h"

namespace ckavg::format_tests {
namespace {

const std::vector<Sample> kDeepSpeedSamples = {
    {.fixture = "zero2",
     .format = "deepspeed",
     .moment = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt.optimizer_state_dict."
               "base_optimizer_state.state.0.exp_avg",
     .casts = false,
     .required = {{"bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"},
                  {"bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"},
                  {"mp_rank_00_model_states.pt"}}},
    {.fixture = "zero3",
     .format = "deepspeed",
     .moment = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt.optimizer_state_dict."
               "optimizer_state_dict.state.0.exp_avg",
     .casts = false,
     .required = {{"bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"},
                  {"bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"},
                  {"zero_pp_rank_0_mp_rank_00_model_states.pt"},
                  {"zero_pp_rank_1_mp_rank_00_model_states.pt"}}}};
INSTANTIATE_TEST_SUITE_P(DeepSpeed, EveryFormat, testing::ValuesIn(kDeepSpeedSamples), sample_name);

class DeepSpeedFormat : public FormatTest {
 protected:
  static std::string optimizer_file(const std::string& folder, int rank) {
    return folder + "/bf16_zero_pp_rank_" + std::to_string(rank) + "_mp_rank_00_optim_states.pt";
  }

  // The elements from `first` to before `last` of the mean of "w", and then `rest`.
  static Array flat_mean(int first, int last, std::initializer_list<double> rest) {
    const std::vector<double> all = matrix_at(1.5).values;
    std::vector<double> values(all.begin() + first, all.begin() + last);
    values.insert(values.end(), rest);
    return {DType::float32, {values.size()}, values};
  }
};

TEST_F(DeepSpeedFormat, Stage2HasTheMeanInTheMastersAndRoundedInTheModule) {
  load("zero2");
  average({"zero2/1", "zero2/2"}, "average");
  const std::string_view masters = "optimizer_state_dict.single_partition_of_fp32_groups.0";
  EXPECT_EQ(tensor_in(optimizer_file("average", 0), masters), flat_mean(0, 10, {}));
  EXPECT_EQ(tensor_in(optimizer_file("average", 1), masters), flat_mean(10, 15, {-6, -12, -18}));
  EXPECT_EQ(tensor_in("average/mp_rank_00_model_states.pt", "module.w"),
            rounded(matrix_at(1.5), DType::bfloat16));
  EXPECT_EQ(state_in("average", "save"), "1");
  EXPECT_EQ(read("average/latest"), ".");
}

// The fixture's padding is 100 times the number of the save, so a mean of it would be 150.
TEST_F(DeepSpeedFormat, Stage3KeepsTheDonorsPadding) {
  load("zero3");
  average({"zero3/1", "zero3/2"}, "average");
  const std::string_view masters = "optimizer_state_dict.fp32_flat_groups.0";
  EXPECT_EQ(tensor_in(optimizer_file("average", 0), masters), flat_mean(0, 8, {-6, -12}));
  EXPECT_EQ(tensor_in(optimizer_file("average", 1), masters), flat_mean(8, 15, {100, -18, 100}));
}

TEST_F(DeepSpeedFormat, AnExcludedParameterKeepsItsPartOfAFlatVector) {
  load("zero3");
  average({"zero3/1", "zero3/2"}, "average", {.exclude = {"^b$"}});
  EXPECT_EQ(tensor_in(optimizer_file("average", 1), "optimizer_state_dict.fp32_flat_groups.0"),
            flat_mean(8, 15, {100, -12, 100}));
}

// In these fixtures "head.w" is tied to "w", and "b" is frozen and so has no master.
TEST_F(DeepSpeedFormat, AveragesTiedAndFrozenParameters) {
  Arrays expected = model_at(1.5);
  expected["head.w"] = expected["w"];
  expected["b"].dtype = DType::bfloat16;
  for (const std::string run : {"zero2_tied", "zero3_tied"}) {
    load(run);
    average({run + "/1", run + "/2"}, run + "_average");
    EXPECT_EQ(weights_in(run + "_average"), expected) << run;
    EXPECT_TRUE(are_tied(run + "_average", "w", "head.w")) << run;
  }
}

TEST_F(DeepSpeedFormat, AveragesAcrossStagesAndNumbersOfRanks) {
  load("zero2");
  load("zero3_three_ranks");
  average({"zero2/1", "zero3_three_ranks/2"}, "average.safetensors");
  EXPECT_EQ(tensors_in("average.safetensors"), model_at(1.5));
}

TEST_F(DeepSpeedFormat, DropsTheOptimizerOnlyWhereTheModuleIsWhole) {
  load("zero2");
  average({"zero2/1", "zero2/2"}, "average", {.drop_optimizer = true});
  EXPECT_EQ(files_in("average"), (Names{"ckavg.json", "latest", "mp_rank_00_model_states.pt"}));
  EXPECT_EQ(tensor_in("average", "w"), rounded(matrix_at(1.5), DType::bfloat16));

  load("zero3");
  EXPECT_TRUE(average_fails({"zero3/1", "zero3/2"}, ErrorKind::unsupported,
                            {"--drop-optimizer", "zero3/1"}, {.drop_optimizer = true}));
}

TEST_F(DeepSpeedFormat, RefusesFilesOfAnotherSave) {
  load("zero3");
  load("zero3_tied");
  copy(optimizer_file("zero3/1", 1), optimizer_file("zero3/1", 2));
  EXPECT_TRUE(open_fails("zero3/1", ErrorKind::corrupt, {"zero3/1", "rank_2_"}));

  // The tied model has fewer masters.
  const std::string longer = read(optimizer_file("zero3/2", 1));
  copy(optimizer_file("zero3_tied/2", 1), optimizer_file("zero3/2", 1));
  write(optimizer_file("zero3_tied/2", 1), longer);
  EXPECT_TRUE(open_fails("zero3/2", ErrorKind::corrupt, {"zero3/2", "fewer"}));
  EXPECT_TRUE(open_fails("zero3_tied/2", ErrorKind::corrupt, {"zero3_tied/2", "more"}));
}

TEST_F(DeepSpeedFormat, RefusesPipelinesAndExperts) {
  load("zero2");
  write("zero2/1/layer_01-model_states.pt", "");
  EXPECT_TRUE(open_fails("zero2/1", ErrorKind::unsupported, {"pipeline", "layer_01"}));
  write("zero2/2/expp_rank_0_mp_rank_00_optim_states.pt", "");
  EXPECT_TRUE(open_fails("zero2/2", ErrorKind::unsupported, {"experts", "expp_rank_0"}));
}

}  // namespace
}  // namespace ckavg::format_tests
