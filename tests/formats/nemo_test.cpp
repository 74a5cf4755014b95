// NeMo's two formats: a .nemo file is a tar archive around a torch file, and NeMo 2 saves a folder
// around a distributed checkpoint.

#include "codec/tar.h"
#include "harness.h"

namespace ckavg::format_tests {
namespace {

const std::vector<Sample> kNemoSamples = {
    {.fixture = "nemo", .format = "nemo", .suffix = ".nemo"},
    {.fixture = "nemo_folder",
     .format = "nemo-folder",
     .required = {{"weights/__0_0.distcp", ErrorKind::io}, {"weights/.metadata"}},
     .copied = {"context/model.yaml", "weights/common.pt"}}};
INSTANTIATE_TEST_SUITE_P(Nemo, EveryFormat, testing::ValuesIn(kNemoSamples), sample_name);

class NemoFormat : public FormatTest {
 protected:
  // The bytes of each member of a tar archive, by its name.
  static std::map<std::string, std::string> members_of(std::string_view file) {
    const SourcePtr archive = source_from_bytes("the archive", read(file));
    std::map<std::string, std::string> members;
    for (auto member = tar::read_member(*archive, 0); member;
         member = tar::read_member(*archive, member->end())) {
      members[member->name] = archive->read(member->offset, member->size);
    }
    return members;
  }
};

// The cast and the record of the inputs change the size of the weights, which moves what follows.
TEST_F(NemoFormat, ReplacesOnlyTheWeightsInAnArchive) {
  load("nemo");
  average({"nemo/1.nemo", "nemo/2.nemo"}, "average.nemo", {.dtype = "bfloat16"});
  std::map<std::string, std::string> members = members_of("average.nemo");
  std::string tokenizer;  // The name is too long for a tar header, and so has a header of its own.
  for (int i = 0; i < 30; ++i) tokenizer += "long";
  EXPECT_EQ(members[tokenizer + "_tokenizer.model"], "pieces");
  EXPECT_EQ(members["model_config.yaml"], "target: Model\n");
  write("unpacked.ckpt", members["model_weights.ckpt"]);
  EXPECT_EQ(tensor_in("unpacked.ckpt", "w"), rounded(matrix_at(1.5), DType::bfloat16));
  EXPECT_EQ(members.size(), 3U);
  EXPECT_EQ(read("average.nemo").size() % 512, 0U);
}

TEST_F(NemoFormat, RecognisesAnArchiveByItsMembersUnderAnyName) {
  load_as("formats/nemo/1.nemo", "model.tar");
  EXPECT_EQ(open("model.tar")->format.name, "nemo");
}

// Each new name has the letters of the old one, so the tar header's checksum still holds.
TEST_F(NemoFormat, RefusesAnArchiveWithoutWholeWeights) {
  load("nemo");
  replace("nemo/1.nemo", "./model_weights.ckpt", "./weights_model.ckpt");
  EXPECT_TRUE(open_fails("nemo/1.nemo", ErrorKind::corrupt, {"1.nemo", "model_weights.ckpt"}));
  replace("nemo/2.nemo", "./model_weights.ckpt", "model_weights/..ckpt");
  EXPECT_TRUE(open_fails("nemo/2.nemo", ErrorKind::unsupported, {"2.nemo", "ranks"}));
}

TEST_F(NemoFormat, RefusesACompressedArchive) {
  write("packed.nemo", "\x1f\x8b and the rest of a gzip stream");
  EXPECT_TRUE(open_fails("packed.nemo", ErrorKind::unsupported, {"packed.nemo", "gunzip"}));
}

TEST_F(NemoFormat, PacksTorchCheckpointsIntoTheArchiveBesideThem) {
  load("torch_zip");
  EXPECT_TRUE(average_fails({"torch_zip/1.pt", "torch_zip/2.pt"}, ErrorKind::selection,
                            {"refused.nemo"}, {}, "refused.nemo"));

  load_as("formats/nemo/2.nemo", "torch_zip/final.nemo");
  average({"torch_zip/1.pt", "torch_zip/2.pt"}, "average.nemo");
  EXPECT_EQ(tensors_in("average.nemo"), model_at(1.5));
  EXPECT_EQ(members_of("average.nemo")["model_config.yaml"], "target: Model\n");
}

TEST_F(NemoFormat, AFoldersStateIsInItsCommonFile) {
  load("nemo_folder");
  EXPECT_EQ(state_in("nemo_folder/2", "global_step"), "2");
}

}  // namespace
}  // namespace ckavg::format_tests
