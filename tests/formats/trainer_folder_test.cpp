// The folder that accelerate or Trainer saves when FSDP or DeepSpeed holds the model. The fixture
// is of FSDP. The other cases put the folder together from the fixtures of its parts.

#include "harness.h"

namespace ckavg::format_tests {
namespace {

const std::vector<Sample> kTrainerFolderSamples = {
    {.fixture = "trainer_folder",
     .format = "trainer-folder",
     .required = {{"pytorch_model_fsdp_0/__0_0.distcp", ErrorKind::io},
                  {"pytorch_model_fsdp_0/__1_0.distcp", ErrorKind::io},
                  {"pytorch_model_fsdp_0/.metadata"}},
     .copied = {"random_states_0.pkl"}}};
INSTANTIATE_TEST_SUITE_P(TrainerFolder, EveryFormat, testing::ValuesIn(kTrainerFolderSamples),
                         sample_name);

class TrainerFolderFormat : public FormatTest {
 protected:
  // Makes the folders "1" and "2". Each has a tag of ZeRO stage 2, named after its own step.
  void load_tags(bool with_model_folder) {
    for (const std::string save : {"1", "2"}) {
      load_as("formats/zero2/" + save, save + "/global_step" + save);
      write(save + "/latest", "global_step" + save);
      if (with_model_folder) load_as("formats/model_folder/" + save, save);
    }
  }
};

TEST_F(TrainerFolderFormat, ATagByItselfIsTheModel) {
  load_tags(false);
  EXPECT_EQ(open("1")->format.name, "trainer-folder");
  EXPECT_EQ(state_in("2", "save"), "2");
  average({"1", "2"}, "average");
  EXPECT_EQ(weights_in("average"), model_at(1.5));
  EXPECT_EQ(weights_in("average/global_step1"), model_at(1.5));
  EXPECT_EQ(read("average/latest"), "global_step1");
}

// Training resumes from the tag, so an average of the model's shards alone would be lost.
TEST_F(TrainerFolderFormat, ATagBesideTheModelIsAveragedToo) {
  load_tags(true);
  EXPECT_EQ(open("1")->format.name, "model-folder");
  EXPECT_EQ(average({"1", "2"}, "average"), Names());
  EXPECT_EQ(tensor_in("average/model-00001-of-00002.safetensors", "w"), matrix_at(1.5));
  EXPECT_EQ(tensor_in("average/global_step1", "w"), matrix_at(1.5));
}

TEST_F(TrainerFolderFormat, ATagBesideTheModelIsLeftOutIfDroppedOrIncomplete) {
  const Names model_alone = {"ckavg.json", "config.json", "model-00001-of-00002.safetensors",
                             "model-00002-of-00002.safetensors", "model.safetensors.index.json"};
  load_tags(true);
  EXPECT_EQ(average({"1", "2"}, "dropped", {.drop_optimizer = true}), Names());
  EXPECT_EQ(files_in("dropped"), model_alone);

  erase("1/global_step1/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt");
  EXPECT_EQ(average({"1", "2"}, "incomplete"), Names{"weights-left-out"});
  EXPECT_EQ(files_in("incomplete"), model_alone);
}

TEST_F(TrainerFolderFormat, AveragesAFullStateDictOfFsdp) {
  load_as("formats/speechbrain/1/model.ckpt", "1/pytorch_model_fsdp.bin");  // A bare state dict.
  load_as("formats/speechbrain/2/model.ckpt", "2/pytorch_model_fsdp.bin");
  EXPECT_EQ(open("1")->format.name, "trainer-folder");
  average({"1", "2"}, "average");
  EXPECT_EQ(tensors_in("average/pytorch_model_fsdp.bin"), model_at(1.5));
}

TEST_F(TrainerFolderFormat, AFolderOfSeveralTagsIsARunAndNotACheckpoint) {
  load_as("formats/zero2/1", "run/global_step1");
  load_as("formats/zero2/2", "run/global_step2");
  EXPECT_TRUE(open_fails("run", ErrorKind::selection, {"--last"}));
}

TEST_F(TrainerFolderFormat, RefusesALocalStateDictForEachRank) {
  write("local/pytorch_model_fsdp_rank0.bin", "");
  EXPECT_TRUE(open_fails("local", ErrorKind::unsupported, {"local", "SHARDED_STATE_DICT"}));
}

}  // namespace
}  // namespace ckavg::format_tests
