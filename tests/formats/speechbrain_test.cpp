// SpeechBrain saves a folder with CKPT.yaml, and a file NAME.ckpt for each object of the recipe.

#include "harness.h"

namespace ckavg::format_tests {
namespace {

const std::vector<Sample> kSpeechBrainSamples = {
    {.fixture = "speechbrain",
     .format = "speechbrain",
     .moment = "optimizer.ckpt.state.0.momentum_buffer",
     .required = {{.name = "model.ckpt", .called = "module"}},
     .copied = {"CKPT.yaml", "counter.ckpt"}}};
INSTANTIATE_TEST_SUITE_P(SpeechBrain, EveryFormat, testing::ValuesIn(kSpeechBrainSamples),
                         sample_name);

class SpeechBrainFormat : public FormatTest {
 protected:
  void SetUp() override { load_as("formats/speechbrain", "run"); }
};

TEST_F(SpeechBrainFormat, HasTheStateOfItsYaml) {
  EXPECT_EQ(state_in("run/2", "WER"), "0.5");
  EXPECT_EQ(state_in("run/2", "end-of-epoch"), "true");
}

TEST_F(SpeechBrainFormat, WithNoObjectCalledModelEveryModuleIsAveraged) {
  for (const std::string save : {"run/1", "run/2"}) {
    copy(save + "/model.ckpt", save + "/encoder.ckpt");
    copy(save + "/model.ckpt", save + "/decoder.ckpt");
    erase(save + "/model.ckpt");
  }
  average({"run/1", "run/2"}, "average");
  EXPECT_EQ(names_in("average", Role::weight), (Names{"decoder.b", "decoder.count", "decoder.w",
                                                      "encoder.b", "encoder.count", "encoder.w"}));
  EXPECT_EQ(tensors_in("average/encoder.ckpt"), model_at(1.5));
  EXPECT_EQ(tensors_in("average/decoder.ckpt"), model_at(1.5));
}

TEST_F(SpeechBrainFormat, DropsTheOptimizersFile) {
  average({"run/1", "run/2"}, "average", {.drop_optimizer = true});
  EXPECT_EQ(files_in("average"), (Names{"CKPT.yaml", "ckavg.json", "counter.ckpt", "model.ckpt"}));
}

TEST_F(SpeechBrainFormat, NamesAYamlFileThatIsMalformed) {
  write("run/1/CKPT.yaml", "WER: [0.5");
  EXPECT_TRUE(open_fails("run/1", ErrorKind::corrupt, {"run/1/CKPT.yaml"}));
}

}  // namespace
}  // namespace ckavg::format_tests
