// Each of verl's ranks saves a state dict of DTensors. The folder of a step has them in "actor". In
// the fixture, two ranks cut "w" and "b" along the first axis, and both hold "count".

#include "harness.h"

namespace ckavg::format_tests {
namespace {

const std::vector<Sample> kVerlSamples = {
    {.fixture = "verl",
     .format = "verl",
     .casts = false,
     .required = {{"actor/model_world_size_2_rank_0.pt"}, {"actor/model_world_size_2_rank_1.pt"}}}};
INSTANTIATE_TEST_SUITE_P(Verl, EveryFormat, testing::ValuesIn(kVerlSamples), sample_name);

class VerlFormat : public FormatTest {
 protected:
  void SetUp() override { load_as("formats/verl", "run"); }
};

TEST_F(VerlFormat, AveragesTheFolderOfTheRanksItself) {
  EXPECT_EQ(open("run/1/actor")->format.name, "verl");
  average({"run/1/actor", "run/2/actor"}, "average");
  EXPECT_EQ(weights_in("average"), model_at(1.5));
  EXPECT_EQ(files_in("average"),
            (Names{"ckavg.json", "model_world_size_2_rank_0.pt", "model_world_size_2_rank_1.pt"}));
}

// Only the first rank's copy of a replicated tensor is read, but the trainer loads each rank's.
TEST_F(VerlFormat, WritesAReplicatedTensorToEveryRank) {
  average({"run/1", "run/2"}, "average");
  const std::string_view second = "average/actor/model_world_size_2_rank_1.pt";
  // The storages are those of "w", the device mesh, "b" and "count".
  EXPECT_EQ(zip_member(second, "archive/data/2"), float_bytes(floats({-18})));
  EXPECT_EQ(zip_member(second, "archive/data/3"), std::string("\x0f\0\0\0\0\0\0\0", 8));
}

TEST_F(VerlFormat, ConvertsToAModelFolderWithTheActorsConfig) {
  write("run/1/actor/huggingface/config.json", R"({"dtype": "float32"})");
  average({"run/1", "run/2"}, "average", {.dtype = "float16", .format = OutputFormat::safetensors});
  EXPECT_EQ(files_in("average"), (Names{"ckavg.json", "config.json", "model.safetensors"}));
  EXPECT_EQ(read("average/config.json"), R"({"dtype": "float16"})");
  EXPECT_EQ(tensor_in("average", "w"), rounded(matrix_at(1.5), DType::float16));
}

TEST_F(VerlFormat, AveragesTheCriticBesideTheActor) {
  copy("run/1/actor", "run/1/critic");
  copy("run/2/actor", "run/2/critic");
  average({"run/1", "run/2"}, "average");
  EXPECT_EQ(weights_in("average"), model_at(1.5));
  EXPECT_EQ(weights_in("average/critic"), with_donors_counter(1.5, 1));
}

TEST_F(VerlFormat, RefusesTheFilesOfTwoSaves) {
  copy("run/1/actor/model_world_size_2_rank_0.pt", "run/1/actor/model_world_size_4_rank_0.pt");
  EXPECT_TRUE(open_fails("run/1", ErrorKind::corrupt, {"run/1/actor", "two saves"}));
}

TEST_F(VerlFormat, RefusesARankWithOtherTensors) {
  load_as("formats/torch_zip/1.pt", "run/1/actor/model_world_size_2_rank_1.pt");
  EXPECT_TRUE(open_fails("run/1", ErrorKind::corrupt, {"model_world_size_2_rank_1.pt"}));
}

}  // namespace
}  // namespace ckavg::format_tests
